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

from ppx_hooks._support import codec, layouts, modules
from ppx_hooks._support.codec import Place
from ppx_hooks._support.layouts import Box, Layout
from ppx_hooks.checkpoints import archive, folders, shard_files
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
def _opened(path: Location) -> Iterator[tuple[dict[str, Any], Location]]:
    try:
        top = archive.read(path / folders.STATE)
        yield top, path / top.get("shards", folders.SHARDS)
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"{path} is damaged: {error}") from None


def _format_1() -> Any:
    return importlib.import_module("ppx_hooks.checkpoints.format_1_shards")  # Slow to import.


def verify(path: Location) -> None:
    """Raise DamagedCheckpointError unless every file is as it was written."""
    with _opened(path) as (top, folder):
        if "seals" not in top:
            _format_1().verify(folder, top["files"])
        for name, seal in top.get("seals", {}).items():
            with (folder / name).open() as file:
                shard_files.ShardFile(folder / name, file, seal).verify()


def read(path: Location, select: Callable[[Any], Any], targets: Targets, verified: bool) -> Any:
    """Load the part that `select` picks, with each tensor sharded as its target is, or whole.

    What is read is verified. Format 1 can only be verified whole, which `verified` asks for.
    """
    markers: dict[str, dict[str, Any]] = {}
    tensors: dict[str, Tensor] = {}

    def allocate(place: Place, marker: dict[str, Any]) -> Tensor:
        if (key := marker[_MARKER]) not in tensors:
            like, dtype = targets.of_sharded(place, _layout_in(marker)), marker["dtype"]
            markers[key] = marker
            if like is None:
                tensors[key] = torch.empty(marker["shape"], dtype=dtype, device="cpu")
            else:
                tensors[key] = torch.empty_like(like, dtype=dtype)
        return tensors[key]

    with _opened(path) as (top, folder):
        state = codec.replaced(select(top["state"]), _is_marker, allocate)
        wanted = {key: tensor for key, tensor in tensors.items() if not tensor.is_meta}
        if "seals" in top:
            _load(folder, top["seals"], [(markers[key], t) for key, t in wanted.items()])
        else:
            if verified:
                _format_1().verify(folder, top["files"])
            if wanted:
                _format_1().load(folder, wanted)
    return state


def _is_marker(value: Any) -> bool:
    return isinstance(value, dict) and _MARKER in value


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
