"""A checkpoint in a folder, for tensors that are spread over ranks.

``shards/<rank>.bin`` holds a rank's pieces of those tensors. ``state.pt`` holds the rest, a marker
in place of each of them, and the seal of each file in ``shards/``. It is written last, and the
checkpoint exists from then on. `records.layout` explains the flag beside an unfinished one.

A marker says how its tensor was cut, from which a reader works out the files that it needs. A list
of every piece, as torch's distributed checkpoint has, would grow with the tensors times the ranks,
and each rank would have to read it.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support.models import layouts, modules
from ppx_hooks._support.serialization import walk
from ppx_hooks._support.serialization.walk import Place
from ppx_hooks.checkpoints import archive, shard_files
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.shard_files import MARKER
from ppx_hooks.checkpoints.targets import Targets
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.records.layout import SHARDS, STATE
from ppx_hooks.storage import Location


def write(path: Location, state: Any, ranks: Ranks) -> None:
    """Save `state` on all ranks together. One that is at `path` stays until this is whole."""
    name = ranks.on_main("beginning a checkpoint", lambda: _begin(path))
    stored: dict[str, Any] = {"seals": {}}

    def store() -> None:
        stored["state"], pieces = _split(state, ranks.rank)
        if pieces:
            file = path / name / f"{ranks.rank}.bin"
            stored["seals"][file.name] = shard_files.write(file, pieces)
            path.wait()

    def commit() -> None:
        files = {file: seal for part in seals for file, seal in part.items()}
        archive.write(path / STATE, {"state": stored["state"], "seals": files, "shards": name})
        path.wait()
        for entry in path.iterdir():  # The shards of the checkpoint that this one has replaced.
            if entry.name != name and re.fullmatch(rf"{SHARDS}(\.\d+)?", entry.name):
                entry.remove()
        path.unfinished.remove()

    try:
        ranks.on_each("storing the shards of a checkpoint", store)
        seals = ranks.to_main("the seals of the shards", stored["seals"])
    except Exception:
        if ranks.is_main:
            with contextlib.suppress(Exception):  # The next run's start clears what is left.
                (path / name if (path / STATE).is_file() else path).remove()
                path.unfinished.remove()
        raise
    ranks.on_main("completing a checkpoint", commit)


def _begin(path: Location) -> str:
    """Raise the flag, and return the name of a new folder for the shards."""
    if path.is_file():
        path.set_aside()
    path.unfinished.write_bytes(b"")
    path.wait()
    return path.free_name(".", SHARDS).name if (path / SHARDS).exists() else SHARDS


def remove(path: Location) -> None:
    """Delete a checkpoint, so that a crash half-way leaves debris and no damaged one."""
    path.unfinished.write_bytes(b"")
    path.wait()
    for part in (path / STATE, path, path.unfinished):
        part.remove()


def _split(state: Any, rank: int) -> tuple[Any, dict[str, Tensor]]:
    """Return the state with markers for its sharded tensors, and the pieces that a rank stores."""
    markers: dict[int, dict[str, Any]] = {}
    pieces: dict[str, Tensor] = {}
    writers_of = functools.cache(_writers_of)  # Markers share a list, so it is saved once.

    def mark(_: Place, tensor: Any) -> Any:
        if id(tensor) not in markers:
            key, cuts = str(len(markers)), layouts.layout_of(tensor).cuts
            writers = writers_of(tensor.device_mesh, *layouts.cutting_axes(tensor))
            if rank in writers and all(layouts.own_box(tensor)):
                pieces[key] = tensor.to_local()
            form = {"shape": tensor.shape, "dtype": tensor.dtype}
            markers[id(tensor)] = {MARKER: key, **form, "cuts": cuts, "ranks": writers}
        return markers[id(tensor)]

    return walk.replaced(state, modules.is_sharded, mark), pieces


def _writers_of(mesh: Any, *axes: int) -> list[int]:
    """List the rank that stores each piece that these axes cut. Of replicas, the first does."""
    replicating = [axis for axis in range(mesh.ndim) if axis not in axes]
    first = mesh.mesh.permute([*replicating, *axes])[(0,) * len(replicating)]
    # A mesh without rank 0 is one of several that hold the same, as tensor peers do.
    return first.flatten().tolist() if 0 in mesh.mesh else []


class ShardedFolder:
    """A sharded checkpoint that is being read. All that is read of it is verified.

    Attributes:
        state: The saved state, with its markers.
    """

    def __init__(self, path: Location) -> None:
        self._path = path
        with self._missing_is_damage():
            top = archive.read(path / STATE)
        self.state = top["state"]
        if "seals" in top:
            self._shards: Any = shard_files.Shards(path / top["shards"], top["seals"])
        else:
            from ppx_hooks.migrations.shards import OldShards

            self._shards = OldShards(path, top, archive.require)

    @contextlib.contextmanager
    def _missing_is_damage(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            raise DamagedCheckpointError(f"{self._path} is damaged: {error}") from None

    def verify(self, rank: int | None = None) -> None:
        """Raise DamagedCheckpointError unless every file, or that of one rank, is as written."""
        with self._missing_is_damage():
            self._shards.verify(rank)

    def filled(self, part: Any, targets: Targets) -> Any:
        """Return a part of `state` with a tensor in place of each marker."""
        tensors = self.load(dict(walk.leaves(part, walk.marked(MARKER))), targets)
        return walk.replaced(part, walk.marked(MARKER), lambda place, _: tensors[place])

    def load(self, markers: dict[Place, Any], targets: Targets) -> dict[Place, Tensor]:
        """Return each marker's tensor, which is sharded as its target is, or whole.

        Markers of one tensor give one tensor, unless they differ in their ``tie``.
        """
        made: dict[Any, tuple[Any, Tensor]] = {}
        found = {}
        for place, marker in markers.items():
            if (key := (marker[MARKER], marker.get("tie"))) not in made:
                like = targets.of_sharded(place, shard_files.layout_in(marker))
                if like is None:
                    tensor = torch.empty(marker["shape"], dtype=marker["dtype"], device="cpu")
                else:
                    tensor = torch.empty_like(like, dtype=marker["dtype"])
                made[key] = marker, tensor
            found[place] = made[key][1]
        if wanted := [(marker, tensor) for marker, tensor in made.values() if not tensor.is_meta]:
            with self._missing_is_damage(), torch.no_grad():
                self._shards.load(wanted)
        return found
