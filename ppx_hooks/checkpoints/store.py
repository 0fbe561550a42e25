"""Find, verify, read and remove checkpoints of either form."""

import importlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torch import nn

from ppx_hooks._support import modules
from ppx_hooks.checkpoints import archive
from ppx_hooks.checkpoints.archive import DamagedCheckpointError


def sharded() -> Any:
    """Return the module for sharded checkpoints, which is slow to import and rarely needed."""
    return importlib.import_module("ppx_hooks.checkpoints.sharded")


def name_of(iteration: int, suffix: str = "") -> str:
    """Return the name of the checkpoint of an iteration."""
    return f"iter_{iteration}{suffix}.pt"


def listed(folder: Path, suffix: str = "") -> dict[int, Path]:
    """Return a folder's checkpoints by iteration, the newest first."""
    pattern = re.compile(rf"iter_([0-9]+){re.escape(suffix)}\.pt")
    paths = folder.iterdir() if folder.is_dir() else ()
    found = {int(match[1]): path for path in paths if (match := pattern.fullmatch(path.name))}
    return dict(sorted(found.items(), reverse=True))


def verify(path: Path) -> None:
    """Raise DamagedCheckpointError unless the checkpoint is as it was written."""
    (sharded() if path.is_dir() else archive).verify(path)


def first_sound(paths: Iterable[Path]) -> tuple[Path | None, list[Path]]:
    """Return the first sound checkpoint and the damaged ones before it. All damaged is an error."""
    damaged: list[Path] = []
    for path in paths:
        try:
            verify(path)
        except DamagedCheckpointError:
            damaged.append(path)
        else:
            return path, damaged
    if damaged:
        raise DamagedCheckpointError(
            f"Every checkpoint in {damaged[0].parent} is damaged: "
            f"{', '.join(path.name for path in damaged)}. Restore one from a backup, or remove "
            "them to train from the start."
        )
    return None, []


def read(
    path: Path, like: Iterable[nn.Module] = (), select: Callable[[Any], Any] | None = None
) -> Any:
    """Load a verified checkpoint, or the part of it that `select` picks.

    Sharded tensors come sharded if the models in `like` are, and otherwise whole.
    """
    pick = select or (lambda state: state)
    if not path.is_dir():
        return pick(archive.read(path, mapped=select is not None))
    tensors: Any = (p for model in like for p in model.parameters() if modules.is_sharded(p))
    return sharded().read(path, next((p.device_mesh for p in tensors), None), pick)


def remove(path: Path) -> None:
    """Delete a checkpoint, if it is there."""
    if path.is_dir():
        sharded().remove(path)
    else:
        path.unlink(missing_ok=True)
