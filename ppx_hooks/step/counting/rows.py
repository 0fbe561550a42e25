"""Chooses the batches and the rows that an experiment runs on."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppx_hooks.batches.splitting import CannotSplitError, concatenate, take_rows
from ppx_hooks.batches.structure import leaves, map_batch
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step.counting.terms import IGNORED, Piece

#: An experiment takes 5 rows, or up to 64 if they hold no more numbers than this together.
FEW_ROWS, _MANY_ROWS, FEW_NUMBERS = 5, 64, 2**14
_MOST_PIECES = 4


def shared_pieces(pieces: Sequence[Piece], device: torch.device, ranks: Ranks) -> list[Piece]:
    """Return a few of the ranks' pieces, the same on each. The one with most to show is first."""
    own = [piece for piece in pieces if piece.samples]
    offers = ranks.exchange("a look at the loss", [_variety(piece) for piece in own])
    ranked = [(v, -rank, -n) for rank, offer in enumerate(offers) for n, v in enumerate(offer)]
    ranked.sort(reverse=True)
    ranked[1:] = sorted(ranked[1:], key=lambda offer: offer[0][1])  # The emptiest differ most.
    chosen = [(-rank, -number) for _, rank, number in ranked[:_MOST_PIECES]]
    if ranks.size == 1:
        return [own[number] for _, number in chosen]
    mine = {n: _moved(own[n], torch.device("cpu")) for rank, n in chosen if rank == ranks.rank}
    sent = ranks.exchange("a look at the loss", mine)
    return [_moved(sent[rank][number], device) for rank, number in chosen]


def _moved(piece: Piece, device: torch.device) -> Piece:
    return piece._replace(batch=map_batch(piece.batch, lambda part: part.to(device)), on_host=None)


def _variety(piece: Piece) -> tuple[float, float]:
    """Return how much the rows of a piece differ in their padding, and how full they are."""
    fullness = _fullness(piece.batch, piece.samples)
    return max(fullness) - min(fullness), sum(fullness) / len(fullness)


def _fullness(data: Any, size: int) -> list[float]:
    """Return for each row how many of its numbers are not one of the usual paddings."""
    total = [0.0] * size
    for leaf in leaves(data):
        if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested:
            if leaf.shape[:1] == (size,) and leaf.numel():
                kept = ~leaf.isnan() if leaf.is_floating_point() else (leaf.long() != IGNORED)
                # A 0 may be a token like any other, so it only breaks ties.
                is_token = leaf.ndim > 1 and not leaf.is_floating_point()
                for mask, weight in ((kept, 1.0), (leaf != 0, 1e-3))[: 1 + is_token]:
                    counts = mask.reshape(size, -1).sum(1).tolist()
                    total = [a + weight * b for a, b in zip(total, counts, strict=True)]
    return total


class Rows:
    """A batch or an output, of which an experiment takes rows along one axis.

    Attributes:
        first, rest: The two parts that the experiment compares.
    """

    def __init__(self, parts: Sequence[Any], sizes: Sequence[int], axis: int = 0) -> None:
        self._axis = axis
        parts = [self._turned(part) for part in parts]
        self._data, self.size = parts[0], sizes[0]
        numbers = numbers_in(self._data)
        wanted = min(max(FEW_NUMBERS * self.size // max(numbers, 1), 2), _MANY_ROWS)
        for part, size in zip(parts[1:], sizes[1:], strict=True):
            if self.size < min(wanted, FEW_ROWS):
                with contextlib.suppress(CannotSplitError):
                    self._data = concatenate([self._data, part], [self.size, size])
                    self.size += size
        # Rows from the fullest to the emptiest are the likeliest to tell counts apart.
        fullness = _fullness(self._data, self.size)
        self.by_fullness = sorted(range(self.size), key=lambda row: -fullness[row])
        taken = min(max(wanted, FEW_ROWS), self.size)
        places = (round(n * (self.size - 1) / max(taken - 1, 1)) for n in range(taken))
        chosen = [self.by_fullness[place] for place in places]
        cut = max(round(taken * 0.4), 1)  # Parts of one size would fit a constant divisor too.
        self.first, self.rest = chosen[:cut], chosen[cut:]

    def take(self, rows: Sequence[int]) -> Any:
        """Return these rows."""
        return self._turned(take_rows(self._data, rows, self.size))

    def _turned(self, data: Any) -> Any:
        def turn(part: Any) -> Any:
            return part.transpose(0, 1).contiguous() if getattr(part, "ndim", 0) > 1 else part

        return map_batch(data, turn) if self._axis else data


def numbers_in(data: Any) -> int:
    """Return the elements of all tensors in a batch or an output."""
    return sum(leaf.numel() for leaf in leaves(data) if isinstance(leaf, Tensor))
