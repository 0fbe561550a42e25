"""``ppx export``."""

import argparse
import contextlib
from typing import Any

from rich.filesize import decimal

from ppx_hooks import storage
from ppx_hooks._support.console.messages import printable, say
from ppx_hooks.records import files, status


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Write the file, and return where it is from."""
    source, target = storage.location(options.run), storage.location(options.file)
    # This also keeps swapped arguments from overwriting a checkpoint.
    if not target.name.endswith(".safetensors"):
        raise ValueError(f"{target} would be a safetensors file, so end its name in .safetensors.")
    from ppx_hooks.checkpoints import finding, store, weights

    if options.best:
        if not finding.best_folders(source / "best"):
            raise FileNotFoundError(f"{source} has no best checkpoint. Those come from KeepBest.")
        source = source / "best"
    # The run may keep its checkpoints in another folder, or under a suffix.
    latest = None
    with contextlib.suppress(files.UnreadableError):  # Then the usual place is all that is known.
        latest = None if source.is_file() else files.read(source, files.STATUS)
    if latest and (paths := [path for _, path in status.own_checkpoints(source, latest)]):
        checkpoint, _, damaged = store.first_sound(paths, store.verify)
        if damaged:
            say(f"{damaged[0]} is damaged. Using {checkpoint}.")
    else:
        checkpoint, _ = finding.load_first(source, store.verify)
    weights.export_safetensors(
        checkpoint, target, name=options.model, trained_only=options.trained_only
    )
    return {"checkpoint": str(checkpoint), "file": str(target), "bytes": target.size()}


def show(result: dict[str, Any], options: argparse.Namespace) -> None:
    """Print where the weights have gone."""
    size = decimal(result["bytes"])
    print(printable(f"Wrote {result['file']} ({size}) from {result['checkpoint']}."))
