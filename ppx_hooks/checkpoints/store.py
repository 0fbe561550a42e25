"""Read, verify and remove checkpoints of either form: a file, or a folder of shards."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

from ppx_hooks.checkpoints import archive, sharded
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.frozen import PackReader
from ppx_hooks.checkpoints.targets import Targets
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.records.layout import listed as listed
from ppx_hooks.records.layout import name_of as name_of
from ppx_hooks.records.layout import remove_debris as remove_debris
from ppx_hooks.storage import Location

T = TypeVar("T")
Models = Mapping[str, nn.Module]


def remove(path: Location, is_sharded: bool = True) -> None:
    """Delete a checkpoint, if it is there. A store is asked for its form only if `is_sharded`."""
    if (is_sharded or not path.is_remote) and path.is_dir():
        sharded.remove(path)
    else:
        path.remove()


def verify(path: Location) -> None:
    """Raise DamagedCheckpointError unless the checkpoint is as it was written."""
    if path.is_file():
        archive.verify(path)
    else:
        sharded.verify(path)


def read(
    path: Location,
    models: Models | None = None,
    targets: Targets | None = None,
    verified: bool = True,
) -> Any:
    """Load a checkpoint into memory that nothing else holds.

    Args:
        models: A frozen tensor that they hold already is given as theirs.
        targets: Of a tensor that has one, only this rank's part is loaded. Others come whole.
        verified: False says that another rank verifies the file, which spares a costly read.
    """
    models, targets = models or {}, targets or Targets()
    if not path.is_file():
        return sharded.read(path, lambda state: state, targets)
    verified = verified or not (targets or path.is_remote)  # Ranks may see different disks.
    state = archive.read(path, mapped=bool(targets), verified=verified)
    state = with_frozen(state, PackReader(path, mapped=bool(targets)), models)
    return targets.own_parts(state) if targets else state


def with_frozen(state: Any, reader: PackReader, models: Models) -> Any:
    """Put the frozen tensors back into the state of a run that was read from a file."""
    for part in ("models", "training_models"):
        if isinstance(state, dict) and "format" in state and part in state:
            state[part] = {n: reader.filled(w, models.get(n)) for n, w in state[part].items()}
    return state


def read_part(
    path: Location,
    select: Callable[[Any], T],
    verified: bool = True,
    targets: Targets | None = None,
) -> T:
    """Load only what `select` picks of a checkpoint. Frozen tensors are left as markers."""
    if path.is_file():
        return select(archive.read(path, mapped=True, verified=verified))
    return sharded.read(path, select, targets or Targets())  # type: ignore[no-any-return]


def read_into_run(path: Location, manager: ExtensionsManager, ranks: Ranks) -> Any:
    """Have all `ranks` read the parts of a checkpoint that they need for the manager's run."""
    targets = Targets(manager.models, manager.optimizers)
    return together(ranks, lambda: read(path, manager.models, targets))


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
    damaged: dict[Location, DamagedCheckpointError] = {}
    for path in paths:
        try:
            return path, load(path), list(damaged)
        except DamagedCheckpointError as error:
            damaged[path] = error.with_traceback(None)  # Its frames hold what was loaded.
    first, cause = next(iter(damaged.items()))
    raise DamagedCheckpointError(
        f"Every checkpoint in {first.parent} is damaged: {', '.join(p.name for p in damaged)}. "
        f"{cause} Restore one from a backup, or remove them to train from the start."
    )
