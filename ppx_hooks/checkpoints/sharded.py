"""A checkpoint in a folder, for tensors that are spread over ranks.

``shards/<rank>.bin`` holds a rank's pieces of those tensors. ``state.pt`` holds the rest, a marker
in place of each of them, and the seal of each file in ``shards/``. It is written last, and the
checkpoint exists from then on.

A marker says how its tensor was cut, from which a reader works out the files that it needs. A list
of every piece, as torch's distributed checkpoint has, would grow with the tensors times the ranks,
and each rank would have to read it.
"""

import collections
import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support.models import layouts, modules
from ppx_hooks._support.models.layouts import Box, Layout
from ppx_hooks._support.serialization import codec
from ppx_hooks._support.serialization.walk import Place
from ppx_hooks.checkpoints import archive, folders, frozen, shard_files
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.targets import Targets
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.storage import Location

_MARKER = "__shard__"


def write(path: Location, state: Any, ranks: Ranks) -> None:
    """Save `state` on all ranks together. One that is at `path` stays until this is whole."""
    name = ranks.on_main("beginning a checkpoint", lambda: folders.begin(path))
    pieces, own = _Pieces(ranks.rank), {}

    def store() -> None:
        pieces.rest = codec.map_tensors(state, pieces.mark)
        if pieces.own:
            file = path / name / _file_of(ranks.rank)
            own[file.name] = shard_files.write(file, pieces.own)
            path.wait()

    def commit() -> None:
        files = {file: seal for part in seals for file, seal in part.items()}
        archive.write(path / folders.STATE, {"state": pieces.rest, "seals": files, "shards": name})
        folders.complete(path, name)

    try:
        ranks.on_each("storing the shards of a checkpoint", store)
        seals = ranks.to_main("the seals of the shards", own)
    except Exception:
        if ranks.is_main:
            with contextlib.suppress(Exception):  # The next run's start clears what is left.
                folders.give_up(path, name)
        raise
    ranks.on_main("completing a checkpoint", commit)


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


@contextlib.contextmanager
def _opened(path: Location) -> Iterator[tuple[dict[str, Any], Location]]:
    with _missing_is_damage(path):
        top = archive.read(path / folders.STATE)
        yield top, path / top.get("shards", folders.SHARDS)


def _format_1() -> Any:
    return importlib.import_module("ppx_hooks.checkpoints.format_1_shards")  # Slow to import.


def markers_in(pack: Location) -> dict[str, dict[str, Any]]:
    """Return by digest the markers of the tensors in a pack of frozen ones."""
    with _opened(pack) as (top, _):
        return top["state"]  # type: ignore[no-any-return]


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
    packs: dict[str, dict[str, Any]] = {}
    with _opened(path) as (top, folder):
        if "seals" not in top:
            _format_1().verify(folder, top["files"])
        for name, seal in top.get("seals", {}).items():
            if rank is None or name == _file_of(rank):
                with (folder / name).open() as file:
                    shard_files.ShardFile(folder / name, file, seal).verify()
    codec.replaced(top["state"], _is_frozen, lambda _, of: packs.setdefault(of["pack"], of))
    for marker in packs.values():
        verify(_pack_of(path, marker), rank)


def read(path: Location, select: Callable[[Any], Any], targets: Targets, verified: bool) -> Any:
    """Load the part that `select` picks, with each tensor sharded as its target is, or whole.

    What is read is verified. Format 1 can only be verified whole, which `verified` asks for.
    """
    own = _Reading(path, targets)
    packs: dict[str, _Reading] = {}

    def allocate(place: Place, marker: dict[str, Any]) -> Tensor:
        if not _is_frozen(marker):
            return own.allocate(place, marker, marker[_MARKER])
        if marker["pack"] not in packs:
            packs[marker["pack"]] = _Reading(_pack_of(path, marker), targets)
        pack = packs[marker["pack"]]
        # Tensors that are merely equal have one digest, and may be sharded in different ways.
        return pack.allocate(place, pack.state[marker[frozen.MARKER]], place)

    state = codec.replaced(select(own.state), lambda v: _is_marker(v) or _is_frozen(v), allocate)
    for reading in (own, *packs.values()):
        reading.load(verified)
    return state


class _Reading:
    """The tensors that are wanted of one folder."""

    def __init__(self, path: Location, targets: Targets) -> None:
        self._path, self._targets = path, targets
        with _opened(path) as (self._top, self._folder):
            self.state = self._top["state"]
        self._wanted: dict[Any, tuple[dict[str, Any], Tensor]] = {}

    def allocate(self, place: Place, marker: dict[str, Any], identity: Any) -> Tensor:
        if identity not in self._wanted:
            like, dtype = self._targets.of_sharded(place, _layout_in(marker)), marker["dtype"]
            if like is None:
                tensor = torch.empty(marker["shape"], dtype=dtype, device="cpu")
            else:
                tensor = torch.empty_like(like, dtype=dtype)
            self._wanted[identity] = marker, tensor
        return self._wanted[identity][1]

    def load(self, verified: bool) -> None:
        top, folder = self._top, self._folder
        wanted = [
            (marker, tensor) for marker, tensor in self._wanted.values() if not tensor.is_meta
        ]
        with _missing_is_damage(self._path):
            if "seals" in top:
                _load(folder, top["seals"], wanted)
                return
            if verified:
                _format_1().verify(folder, top["files"])
            if wanted:
                _format_1().load(folder, {marker[_MARKER]: tensor for marker, tensor in wanted})


def _is_marker(value: Any) -> bool:
    return isinstance(value, dict) and _MARKER in value


def _is_frozen(value: Any) -> bool:
    return isinstance(value, dict) and frozen.MARKER in value


def _layout_in(marker: dict[str, Any]) -> Layout:
    return Layout(tuple(marker["shape"]), marker.get("cuts", ()))


@torch.no_grad()
def _load(folder: Location, seals: dict[str, Any], wanted: list[tuple[Any, Tensor]]) -> None:
    copies: dict[int, list[tuple[str, Box, Tensor, Box]]] = collections.defaultdict(list)
    for marker, tensor in wanted:
        layout, local = _layout_in(marker), modules.local_part(tensor)
        box = layouts.own_box(tensor) if modules.is_sharded(tensor) else layout.whole
        for number, piece in layout.pieces_in(box):
            copies[marker["ranks"][number]].append((marker[_MARKER], piece, local, box))
    for rank, own in copies.items():
        path = folder / _file_of(rank)
        with path.open() as file:
            reader = shard_files.ShardFile(path, file, seals[path.name])
            for copy in own:
                reader.copy(*copy)
