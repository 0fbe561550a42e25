"""Which part of a sharded tensor each rank holds."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

#: A block of a tensor, as a range for each dimension.
Box = tuple[range, ...]


@dataclasses.dataclass(frozen=True)
class ShardLayout:
    """How a tensor is divided into pieces.

    Attributes:
        cuts: (dimension, number of parts). Each divides the parts that the one before has left,
            as ``torch.chunk`` does.
    """

    shape: tuple[int, ...]
    cuts: tuple[tuple[int, int], ...]

    @property
    def whole(self) -> Box:
        """The box of the whole tensor."""
        return tuple(map(range, self.shape))

    def box(self, parts: Sequence[int]) -> Box:
        """Return the piece that is part ``parts[n]`` of each cut ``n``."""
        box = self.whole
        for (dimension, count), part in zip(self.cuts, parts, strict=True):
            box = _part(box, dimension, count, part)
        return box

    def pieces_in(self, wanted: Box) -> Iterator[tuple[int, Box]]:
        """Yield the number and the box of each piece that overlaps `wanted`, and visit no other."""

        def search(number: int, box: Box, depth: int) -> Iterator[tuple[int, Box]]:
            if not all(shared := overlap(box, wanted)):
                return
            if depth == len(self.cuts):
                yield number, box
                return
            dimension, count = self.cuts[depth]
            start, step = box[dimension].start, -(-len(box[dimension]) // count)
            first, last = ((shared[dimension][end] - start) // step for end in (0, -1))
            for part in range(first, last + 1):
                inner = _part(box, dimension, count, part)
                yield from search(number * count + part, inner, depth + 1)

        return search(0, self.whole, 0)


def _part(box: Box, dimension: int, count: int, part: int) -> Box:
    step = -(-len(box[dimension]) // count)
    return *box[:dimension], box[dimension][part * step : (part + 1) * step], *box[dimension + 1 :]


def overlap(first: Box, second: Box) -> Box:
    """Return what two boxes share."""
    pairs = zip(first, second, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def slices(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """Return the index of `box` in a tensor that is whole, or that holds only the box `within`."""
    starts = [0] * len(box) if within is None else [outer.start for outer in within]
    return tuple(slice(r.start - s, r.stop - s) for r, s in zip(box, starts, strict=True))


def cutting_axes(tensor: Any) -> list[int]:
    """List the axes of a DTensor's mesh that divide it, in the order in which they do."""
    from torch.distributed.tensor import Shard  # Slow to import, and rarely needed.

    placements = tensor.placements
    if any(placement.is_partial() for placement in placements):
        raise ValueError(
            f"A tensor of shape {tuple(tensor.shape)} is a partial sum on each rank, and so has "
            "no value yet. Keep its full_tensor(), or redistribute it."
        )
    axes = [axis for axis, placement in enumerate(placements) if not placement.is_replicate()]
    # FSDP comes first in the mesh, but divides what tensor parallelism has left on a rank. It marks
    # that with a placement of another class.
    return sorted(axes, key=lambda axis: type(placements[axis]) is not Shard)


def layout_of(tensor: Any) -> ShardLayout:
    """Return how a DTensor is divided."""
    mesh, placements = tensor.device_mesh, tensor.placements
    cuts = ((placements[axis].dim, mesh.size(axis)) for axis in cutting_axes(tensor))
    return ShardLayout(tuple(tensor.shape), tuple(cuts))


def own_box(tensor: Any) -> Box:
    """Return the part of a DTensor that this rank holds."""
    coordinate = tensor.device_mesh.get_coordinate()
    box = layout_of(tensor).box([coordinate[axis] for axis in cutting_axes(tensor)])
    local = tensor.to_local()
    if tuple(map(len, box)) != local.shape and (all(box) or local.numel()):
        raise ValueError(
            f"A tensor of shape {tuple(tensor.shape)} is sharded as {tensor.placements}, but this "
            f"rank's part has shape {tuple(local.shape)}. Divide it as torch.chunk does."
        )
    return box


@torch.no_grad()
def take_own_part(sharded: Any, whole: Any) -> None:
    """Set this rank's part of a DTensor from anything that can be sliced, and read no more."""
    if all(box := own_box(sharded)):
        sharded.to_local().copy_(whole[slices(box)])


def sharded_like(target: Any, whole: Tensor) -> Any:
    """Return a tensor that every rank has, sharded as `target` is. No message is needed."""
    sharded = torch.empty_like(target, dtype=whole.dtype)
    take_own_part(sharded, whole)
    return sharded


def are_alike(first: Any, second: Any) -> bool:
    """Return whether two DTensors are spread over the ranks in the same way."""
    return bool(first.device_mesh == second.device_mesh and first.placements == second.placements)
