"""A checkpoint in a folder, for tensors that are spread over ranks.

``shards/<rank>.bin`` holds a rank's pieces of those tensors. ``state.pt`` holds the rest, a marker
in place of each of them, and the seal of each file in ``shards/``. It is written last, and the
checkpoint exists from then on. `records.layout` explains the flag beside an unfinished one.

A marker says how its tensor was cut, from which a reader works out the files that it needs. A list
of every piece, as torch's distributed checkpoint has, would grow with the tensors times the ranks,
and each rank would have to read it.
"""

import collections
import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support.models import layouts, modules
from ppx_hooks._support.models.layouts import Box, ShardLayout
from ppx_hooks._support.serialization import codec, walk
from ppx_hooks._support.serialization.walk import Place
from ppx_hooks.checkpoints import archive, frozen, shard_files
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.targets import Targets
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.records.layout import SHARDS, STATE
from ppx_hooks.storage import Location

_MARKER = "__shard__"


def write(path: Location, state: Any, ranks: Ranks) -> None:
    """Save `state` on all ranks together. One that is at `path` stays until this is whole."""
    name = ranks.on_main("beginning a checkpoint", lambda: _begin(path))
    pieces, own = _Pieces(ranks.rank), {}

    def store() -> None:
        pieces.rest = codec.map_tensors(state, pieces.mark)
        if pieces.own:
            file = path / name / _file_of(ranks.rank)
            own[file.name] = shard_files.write(file, pieces.own)
            path.wait()

    def commit() -> None:
        files = {file: seal for part in seals for file, seal in part.items()}
        archive.write(path / STATE, {"state": pieces.rest, "seals": files, "shards": name})
        path.wait()
        for entry in path.iterdir():  # The shards of the checkpoint that this one has replaced.
            if entry.name != name and re.fullmatch(rf"{SHARDS}(\.\d+)?", entry.name):
                entry.remove()
        path.unfinished.remove()

    try:
        ranks.on_each("storing the shards of a checkpoint", store)
        seals = ranks.to_main("the seals of the shards", own)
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


def _file_of(rank: int) -> str:
    return f"{rank}.bin"


class _Pieces:
    """Takes the sharded tensors out of a state.

    Attributes:
        own: The pieces that this rank stores, by key. Of several replicas, the first does.
        rest: The state with a marker for each sharded tensor.
    """

    def __init__(self, rank: int) -> None:
        self.own: dict[str, Tensor] = {}
        self.rest: Any = None
        self._rank = rank
        self._markers: dict[Any, dict[str, Any]] = {}
        self._writers: dict[Any, list[int]] = {}

    def mark(self, tensor: Any) -> Any:
        if not modules.is_sharded(tensor):
            return tensor
        if id(tensor) not in self._markers:
            key, writers = str(len(self._markers)), self._writers_of(tensor)
            if self._rank in writers and all(layouts.own_box(tensor)):
                self.own[key] = tensor.to_local()
            form = {"shape": tensor.shape, "dtype": tensor.dtype}
            cuts = {"cuts": layouts.layout_of(tensor).cuts, "ranks": writers}
            self._markers[id(tensor)] = {_MARKER: key, **form, **cuts}
        return self._markers[id(tensor)]

    def _writers_of(self, tensor: Any) -> list[int]:
        """List the rank that stores each piece. Markers share the list, so it is saved once."""
        mesh, axes = tensor.device_mesh, layouts.cutting_axes(tensor)
        if (key := (mesh, *axes)) not in self._writers:
            replicating = [axis for axis in range(mesh.ndim) if axis not in axes]
            first = mesh.mesh.permute([*replicating, *axes])[(0,) * len(replicating)]
            # A mesh without rank 0 is one of several that hold the same, as tensor peers do.
            self._writers[key] = first.flatten().tolist() if 0 in mesh.mesh else []
        return self._writers[key]


@contextlib.contextmanager
def _missing_is_damage(path: Location) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"{path} is damaged: {error}") from None


def markers_in(pack: Location) -> dict[str, dict[str, Any]]:
    """Return by digest the markers of the tensors in a pack of frozen ones."""
    return _Folder(pack).state  # type: ignore[no-any-return]


def _pack_of(path: Location, marker: dict[str, Any]) -> Location:
    folder, pack = marker["folder"], marker["pack"]
    for place in frozen.places_of(path, folder, pack):
        with contextlib.suppress(PermissionError):
            if place.is_dir():
                return place
    raise DamagedCheckpointError(
        f"{path} keeps frozen tensors in {folder}/{pack}, which is in none of the folders above "
        f"it. Copy the run's {folder} folder along with it."
    )


def verify(path: Location, rank: int | None = None) -> None:
    """Raise DamagedCheckpointError unless every file, or that of one rank, is as it was written."""
    folder = _Folder(path)
    folder.verify(rank)
    packs = {marker["pack"]: marker for _, marker in walk.leaves(folder.state, frozen.is_marker)}
    for marker in packs.values():
        verify(_pack_of(path, marker), rank)


def read(path: Location, select: Callable[[Any], Any], targets: Targets) -> Any:
    """Load and verify what `select` picks. Each tensor is sharded as its target is, or whole."""
    own = _Folder(path)
    packs: dict[str, _Folder] = {}

    def allocate(place: Place, marker: dict[str, Any]) -> Tensor:
        if not frozen.is_marker(marker):
            return own.allocate(marker[_MARKER], marker, targets, place)
        if marker["pack"] not in packs:
            packs[marker["pack"]] = _Folder(_pack_of(path, marker))
        pack = packs[marker["pack"]]
        # Tensors that are merely equal have one digest, and may be sharded in different ways.
        return pack.allocate(place, pack.state[marker[frozen.MARKER]], targets, place)

    state = walk.replaced(select(own.state), walk.marked(_MARKER, frozen.MARKER), allocate)
    for folder in (own, *packs.values()):
        folder.load()
    return state


class _Folder:
    """A sharded checkpoint that is being read: `allocate` each wanted tensor, then `load` all.

    Attributes:
        state: The saved state, with its markers.
    """

    def __init__(self, path: Location) -> None:
        with _missing_is_damage(path):
            top = archive.read(path / STATE)
        self._path, self.state = path, top["state"]
        self._wanted: dict[Any, tuple[dict[str, Any], Tensor]] = {}
        if "seals" in top:
            self._shards: Any = _Shards(path / top["shards"], top["seals"])
        else:
            from ppx_hooks.migrations.shards import OldShards

            self._shards = OldShards(path, top, archive.require)

    def verify(self, rank: int | None) -> None:
        with _missing_is_damage(self._path):
            self._shards.verify(rank)

    def allocate(self, name: Any, marker: dict[str, Any], targets: Targets, place: Place) -> Tensor:
        """Return an empty tensor for a marker, and the same one for the same `name` again."""
        if name not in self._wanted:
            like, dtype = targets.of_sharded(place, _layout_in(marker)), marker["dtype"]
            if like is None:
                tensor = torch.empty(marker["shape"], dtype=dtype, device="cpu")
            else:
                tensor = torch.empty_like(like, dtype=dtype)
            self._wanted[name] = marker, tensor
        return self._wanted[name][1]

    def load(self) -> None:
        if wanted := [(marker, t) for marker, t in self._wanted.values() if not t.is_meta]:
            with _missing_is_damage(self._path), torch.no_grad():
                self._shards.load(wanted)


def _layout_in(marker: dict[str, Any]) -> ShardLayout:
    return ShardLayout(tuple(marker["shape"]), marker.get("cuts", ()))


class _Shards:
    """The files of all ranks."""

    def __init__(self, folder: Location, seals: dict[str, shard_files.Seal]) -> None:
        self._folder, self._seals = folder, seals

    @contextlib.contextmanager
    def _open(self, name: str) -> Iterator[shard_files.ShardFile]:
        with (self._folder / name).open() as file:
            yield shard_files.ShardFile(self._folder / name, file, self._seals[name])

    def verify(self, rank: int | None) -> None:
        for name in self._seals:
            if rank is None or name == _file_of(rank):
                with self._open(name) as file:
                    file.verify()

    def load(self, wanted: list[tuple[Any, Tensor]]) -> None:
        """Fill each tensor from the pieces that overlap it, and open each file once."""
        copies: dict[int, list[tuple[str, Box, Tensor, Box]]] = collections.defaultdict(list)
        for marker, tensor in wanted:
            layout, local = _layout_in(marker), modules.local_part(tensor)
            box = layouts.own_box(tensor) if modules.is_sharded(tensor) else layout.whole
            for number, piece in layout.pieces_in(box):
                copies[marker["ranks"][number]].append((marker[_MARKER], piece, local, box))
        for rank, own in copies.items():
            with self._open(_file_of(rank)) as file:
                for copy in own:
                    file.copy(*copy)
