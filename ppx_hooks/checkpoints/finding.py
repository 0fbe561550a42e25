"""Find the checkpoint that a path or a URL stands for."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

from ppx_hooks import storage
from ppx_hooks._support.console.messages import say
from ppx_hooks.checkpoints import store
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.records import files, layout
from ppx_hooks.storage import Location, PathOrUrl

T = TypeVar("T")
BEST_RECORD = "best.json"
_KEPT = {"value": float | int, "iteration": int}
_BEST_SHAPE = {"key": str, "mode": str, "kept": [_KEPT], "replaced": [int]}


def suffix_name(suffix: str) -> str:
    """Return a suffix as it is spelled in the names of checkpoints."""
    return storage.file_name(suffix, longest=220)


def read_best_record(folder: Location) -> dict[str, Any]:
    """Return what `KeepBest` has noted of the checkpoints in its folder."""
    with contextlib.suppress(ValueError):
        record = json.loads((folder / BEST_RECORD).read_bytes())
        if files.fits(record, _BEST_SHAPE) and files.fits(record.get("spare", []), [_KEPT]):
            return record  # type: ignore[no-any-return]
    raise DamagedCheckpointError(
        f"{folder / BEST_RECORD} is damaged. The checkpoints beside it can be loaded by their "
        "own names."
    )


def best_folders(parent: Location) -> list[Location]:
    """Return the folders of `KeepBest` in a folder, without those that were set aside."""
    return [
        folder
        for folder in parent.iterdir()
        if not re.search(r"\.(old|damaged)\d+$", folder.name) and (folder / BEST_RECORD).is_file()
    ]


def load_first(
    source: PathOrUrl,
    load: Callable[[Location], T],
    epoch: int | None = None,
    suffix: str = "",
    ranks: Ranks | None = None,
) -> tuple[Location, T]:
    """Return the checkpoint that `source` stands for, and what `load` gives for it.

    That is the source itself, the best sound one in a folder of `KeepBest`, or the newest sound
    one in a run's folder or in its ``checkpoints``. With an `epoch`, it is the one from its end.
    Of `ranks`, the first looks for it, and all call `load`.
    """
    path, ranks = storage.location(source), ranks or Ranks()

    def find() -> list[Location]:
        found = [path] if layout.is_checkpoint(path) else _candidates(path, suffix_name(suffix))
        return found if epoch is None else [_from_end_of(epoch, found, path)]

    paths = ranks.on_main("finding a checkpoint", find)
    if paths == [path] or epoch is not None:
        return paths[0], load(paths[0])
    found, loaded, damaged = store.first_sound(paths, load)
    if damaged and ranks.is_main:
        say(f"{damaged[0]} is damaged. Using {found}.")
    return found, loaded


def _candidates(path: Location, suffix: str) -> list[Location]:
    if (path / BEST_RECORD).is_file():
        bests = [path]
    elif listed := layout.listed(path, suffix) or layout.listed(path / "checkpoints", suffix):
        return list(listed.values())
    else:
        bests = best_folders(path)
    if len(bests) > 1:
        raise ValueError(f"Choose one of {[str(folder) for folder in bests]}.")
    if bests:
        present = layout.listed(bests[0])
        iterations = [item["iteration"] for item in read_best_record(bests[0])["kept"]]
        if kept := [present[iteration] for iteration in iterations if iteration in present]:
            return kept
    raise FileNotFoundError(
        f"There is no checkpoint at {path}. It is no file, and a look into it as a folder found "
        f"no iter_<number>{suffix}.pt."
    )


def _from_end_of(epoch: int, candidates: list[Location], source: Location) -> Location:
    def epoch_ended(state: Any) -> Any:
        return state["epoch"] if state["iteration"] == state["epoch_starts"][1] else None

    others = set()
    for path in candidates:
        # Only the one that is chosen is verified, which reads the whole file.
        with contextlib.suppress(DamagedCheckpointError, RuntimeError):
            if (ended := store.read(path, verified=False, select=epoch_ended)) == epoch:
                return path
            others.add(ended)
    raise FileNotFoundError(
        f"{source} has no sound checkpoint from the end of epoch {epoch}. It has those of epochs "
        f"{sorted(filter(None, others))}."
    )
