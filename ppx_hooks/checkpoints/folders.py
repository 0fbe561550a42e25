"""How a checkpoint that is a folder comes and goes in one step, without renaming anything.

It exists while it has its ``state.pt``. For as long as it is being written or deleted, a hidden
flag stands beside it. So a folder without its ``state.pt`` is debris if it has the flag, and
damaged if it has not.
"""

from ppx_hooks.storage import Location

STATE = "state.pt"
SHARDS = "shards"


def begin(path: Location) -> str:
    """Raise the flag, and return the name of a new folder for the shards."""
    if path.is_file():
        path.set_aside()
    path.unfinished.write_bytes(b"")
    path.wait()
    return path.free_name(".", SHARDS).name if (path / SHARDS).exists() else SHARDS


def complete(path: Location, shards: str) -> None:
    """Delete the shards of the checkpoint that this one has replaced, and lower the flag."""
    path.wait()
    for entry in path.iterdir():
        if entry.name not in (STATE, shards):
            entry.remove()
    path.unfinished.remove()


def give_up(path: Location, shards: str) -> None:
    """Undo `begin`."""
    (path / shards if (path / STATE).is_file() else path).remove()
    path.unfinished.remove()


def remove(path: Location) -> None:
    """Delete a checkpoint."""
    path.unfinished.write_bytes(b"")
    path.wait()
    for part in (path / STATE, path, path.unfinished):
        part.remove()


def is_debris(path: Location) -> bool:
    """Return whether a folder that has the flag is no checkpoint."""
    return path.is_dir() and not (path / STATE).is_file()
