"""Read, verify and remove checkpoints of either form: a file, or a folder of shards."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from ppx_hooks.checkpoints import archive, frozen, sharded
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.targets import Models, Targets
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import Location

T = TypeVar("T")


def read_into_run(path: Location, manager: ExtensionsManager, ranks: Ranks) -> Any:
    """Have all `ranks` read the parts of a checkpoint that they need for the manager's run."""
    models, targets = manager.models, Targets(manager.models, manager.optimizers)
    if not ranks.on_main("the form of a checkpoint", path.is_file):
        return together(ranks, lambda: read(path, models, targets))
    # Rank 0 verifies a file first. The others need not, if that would cost them a download or
    # more than their own part.
    verifies = not (targets or path.is_remote)
    state = together(ranks, lambda: read(path, models, targets) if ranks.is_main else None)
    return together(
        ranks, lambda: state if ranks.is_main else read(path, models, targets, verifies)
    )


def read(
    path: Location,
    models: Models | None = None,
    targets: Targets | None = None,
    verified: bool = True,
    select: Callable[[Any], Any] | None = None,
) -> Any:
    """Load a checkpoint, with its frozen tensors.

    Args:
        models: A frozen tensor that they hold already is given as theirs.
        targets: Of a tensor that has one, only this rank's part is loaded. Others come whole.
        verified: Whether to check a file's checksum, for which all of it is read.
        select: Picks the part of the state to load. The tensors of a file then stay mapped, and
            take memory only once they are used.
    """
    targets, mapped = targets or Targets(), bool(targets or select)
    if is_file := path.is_file():
        state = archive.read(path, mapped, verified)
        state = select(state) if select else state
    else:
        folder = sharded.ShardedFolder(path)
        state = folder.filled(select(folder.state) if select else folder.state, targets)
    state = frozen.filled(path, state, models or {}, targets, mapped)
    return targets.own_parts(state) if is_file and targets and not select else state


def together(ranks: Ranks, load: Callable[[], T]) -> T:
    """Have each rank load its own part. If one finds damage, all raise DamagedCheckpointError."""
    loaded: list[T] = []

    def attempt() -> str | None:
        try:
            loaded.append(load())
        except DamagedCheckpointError as error:
            return str(error)
        return None

    if damage := next(filter(None, ranks.on_each("reading a checkpoint", attempt)), None):
        raise DamagedCheckpointError(damage)
    return loaded[0]


def first_sound(
    paths: Iterable[Location], load: Callable[[Location], T]
) -> tuple[Location, T, list[Location]]:
    """Return the first checkpoint that loads, what `load` gave, and the damaged ones before it."""
    damaged: dict[Location, str] = {}
    for path in paths:
        try:
            return path, load(path), list(damaged)
        except DamagedCheckpointError as error:
            damaged[path] = str(error)
    first, cause = next(iter(damaged.items()))
    raise DamagedCheckpointError(
        f"Every checkpoint in {first.parent} is damaged: {', '.join(p.name for p in damaged)}. "
        f"{cause} Restore one from a backup, or remove them to train from the start."
    )


def verify(path: Location) -> None:
    """Raise DamagedCheckpointError unless the checkpoint is as it was written.

    The frozen tensors of a file are left out, since the script's model can stand in for them.
    """
    if path.is_file():
        archive.verify(path)
    else:
        folder = sharded.ShardedFolder(path)
        folder.verify()
        frozen.verify_packs(path, folder.state, set())


def remove(path: Location, is_sharded: bool = True) -> None:
    """Delete a checkpoint, if it is there. A store is asked for its form only if `is_sharded`."""
    if (is_sharded or not path.is_remote) and path.is_dir():
        sharded.remove(path)
    else:
        path.remove()
