"""A piece: the rows that one pass computes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ppx_hooks.batches.structure import flatten
from ppx_hooks.step.counting.terms import IGNORED
from ppx_hooks.step.trimming.rows import Rows


class Piece(NamedTuple):
    """One pass of an update or an evaluation.

    Attributes:
        samples: Its rows. A filler, which only keeps a rank in step with the others, has 0.
        scored: The flat positions at which the output head runs, or None for all of them.
        rows: Its rows' places in the `Rows` that it was taken from.
        widths: Its width on each axis of those `Rows`.
    """

    batch: Any
    samples: int
    scored: Tensor | None = None
    rows: Sequence[int] = ()
    widths: Sequence[int] = ()


def piece_of(table: Rows, rows: Sequence[int], widths: Sequence[int], shift: int | None) -> Piece:
    """Return the piece of some rows, cut to a width for each axis.

    Args:
        shift: By how many positions a label follows the logits that predict it: 1 in a causal
            model, 0 in a masked one. With None, the head runs at all positions.
    """
    taken = table.take(rows, widths)
    if shift is None or taken.labels is None:
        return Piece(taken.batch, taken.size, None, rows, widths)
    scored, labels = _scored_only(taken.columns[taken.labels], shift)
    batch = flatten(taken.skeleton)[1]({**taken.columns, taken.labels: labels}.values())
    return Piece(batch, taken.size, scored, rows, widths)


def _scored_only(labels: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    """Return the positions that predict a label, and one row of labels that matches them.

    Both have one more position, which is not scored. The loss can then shift the row as it would
    any other, and a piece without labels is not empty.
    """
    predicted = F.pad(labels[:, shift:], (0, shift), value=IGNORED).flatten()
    scored = (predicted != IGNORED).nonzero().flatten()
    row = F.pad(predicted[scored], (shift, 1 - shift), value=IGNORED)
    return torch.cat([scored, scored.new_zeros(1)]), row[None]
