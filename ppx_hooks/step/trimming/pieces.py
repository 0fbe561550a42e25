"""A piece as the planner sees it on the host, and how it gets to the device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ppx_hooks.batches.splitting import columns
from ppx_hooks.batches.structure import Path, known_size, map_batch
from ppx_hooks.step.counting.terms import IGNORED, Piece, is_zero
from ppx_hooks.step.trimming.head import ScoredBatch
from ppx_hooks.step.trimming.rows import RowTable


class Planned(NamedTuple):
    """The rows that one pass computes.

    Attributes:
        samples: Their number. A filler, which only keeps a rank in step with the others, has 0.
        rows: Their places in the `RowTable` that they were taken from.
        widths: Their width on each axis of those `RowTable`.
        head: If the output head is to run only where it is scored: the path of the labels, and
            the shift. That is 1 if a label follows its logits, as in a causal model, and else 0.
        given: The loader's own piece, if this is that unchanged.
    """

    batch: Any
    samples: int
    rows: Sequence[int] = ()
    widths: Sequence[int] = ()
    head: tuple[Path, int] | None = None
    given: Piece | None = None

    @property
    def size(self) -> int:
        """Its positions, or its samples if it has no rows of tokens."""
        return self.samples * (sum(self.widths) or 1)


def as_planned(piece: Piece, is_count: bool = False) -> Planned:
    """Return a loader's batch as the planner takes it. `is_count` says that `samples` is none."""
    batch = piece.batch if piece.on_host is None else piece.on_host
    samples = (known_size(batch) or 1) if is_count and not is_zero(piece.samples) else piece.samples
    return Planned(batch, int(samples), given=piece)


def planned(
    table: RowTable, rows: Sequence[int], widths: Sequence[int], shift: int | None
) -> Planned:
    """Return the piece of some rows, cut to a width for each axis."""
    head = None if shift is None or table.labels is None else (table.labels, shift)
    return Planned(table.take(rows, widths).batch, len(rows), rows, widths, head)


def on_device(
    piece: Planned, move: Callable[[Any], Any] | None, count: Callable[[Any], Any] | None
) -> Piece:
    """Return what a pass takes. Its `on_host` has the labels in their usual places.

    Args:
        count: The Handler's, if the script has given one.
    """
    if piece.given is not None:
        return piece.given
    # The script may pop a key from the batch that it gets, so that is a copy.
    batch = map_batch(piece.batch, lambda part: part) if move is None else move(piece.batch)
    if piece.head is not None:
        (path, shift), size = piece.head, len(piece.rows)
        scored = _scored_only(columns(piece.batch, size)[0][path], shift)
        positions, labels = scored if move is None else move(scored)
        found, rebuild = columns(batch, size)
        batch = ScoredBatch(rebuild((found | {path: labels}).values()), positions, batch)
    samples = count(piece.batch) if count is not None and piece.samples else piece.samples
    return Piece(batch, samples, piece.batch)


def _scored_only(labels: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    """Return the flat positions that predict a label, and one row of labels that matches them.

    Both have one more position, which is not scored. The loss can then shift the row as it would
    any other, and a piece without labels is not empty.
    """
    predicted = F.pad(labels[:, shift:], (0, shift), value=IGNORED).flatten()
    scored = (predicted != IGNORED).nonzero().flatten()
    row = F.pad(predicted[scored], (shift, 1 - shift), value=IGNORED)
    return torch.cat([scored, scored.new_zeros(1)]), row[None]
