"""The names of a run's checkpoints, and which of them exist.

A checkpoint is a file, or a folder of shards. A folder cannot be renamed into place in an object
store, so it exists while it has its ``state.pt``. For as long as it is being written or deleted, a
hidden flag stands beside it. Without its ``state.pt`` it is debris if it has the flag, and damaged
if it has not.
"""

import re

from ppx_hooks.storage import Location

STATE, SHARDS = "state.pt", "shards"


def name_of(iteration: int, suffix: str = "") -> str:
    """Return the name of the checkpoint of an iteration."""
    return f"iter_{iteration}{suffix}.pt"


def _pattern(suffix: str) -> str:
    return rf"iter_([0-9]+){re.escape(suffix)}\.pt"


def _is_debris(flagged: Location) -> bool:
    return flagged.is_dir() and not (flagged / STATE).is_file()


def is_checkpoint(path: Location) -> bool:
    """Tell a checkpoint, which may be damaged and lack a part, from a folder that holds some."""
    if path.is_file():
        return True
    parts = [(path / name).exists() for name in (SHARDS, STATE)]
    return any(parts) if ".pt" in path.name else all(parts)


def listed(folder: Location, suffix: str = "") -> dict[int, Location]:
    """Return a folder's checkpoints by iteration, the newest first."""
    paths = set(folder.iterdir())
    found = {
        int(match[1]): path
        for path in paths
        if (match := re.fullmatch(_pattern(suffix), path.name))
        and not (path.unfinished in paths and _is_debris(path))
    }
    return dict(sorted(found.items(), reverse=True))


def remove_debris(folder: Location, suffix: str = "") -> None:
    """Delete what killed writes of checkpoints have left in a folder."""
    for path in folder.iterdir():
        if match := re.fullmatch(rf"\.+({_pattern(suffix)})(\.partial)+", path.name):
            if _is_debris(folder / match[1]):
                (folder / match[1]).remove()
            path.remove()
