"""The rows of one or more batches, from which pieces of any rows are made."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppx_hooks.batches import splitting
from ppx_hooks.batches.splitting import CannotSplitError
from ppx_hooks.batches.structure import Path, is_sequence, leaves, walk
from ppx_hooks.step.counting.terms import IGNORED, Piece
from ppx_hooks.step.trimming.axes import Axis, find_axes
from ppx_hooks.step.trimming.grouping import Integers

# A sample keeps the padding of its rows up to about this many positions in all.
_SAMPLE_POSITIONS = 256


class Cut(NamedTuple):
    """The rows of a table that one pass computes, and their width on each axis.

    Attributes:
        shift: If given, the output head runs only where it is scored. It is 1 if a label follows
            its logits, as in a causal model, and else 0.
        given: The loader's own piece, if this is that unchanged.
    """

    table: "RowTable"
    rows: Sequence[int]
    widths: Sequence[int]
    shift: int | None = None
    given: Piece | None = None

    @property
    def size(self) -> int:
        """Its positions, or its samples if it has no rows of tokens."""
        return len(self.rows) * (sum(self.widths) or 1)


@dataclasses.dataclass(frozen=True)
class RowTable:
    """Some batches as one table, whose rows are all padded to the same widths.

    Attributes:
        skeleton: The containers of a batch, with None for each column.
        columns: By path, what `batches.splitting.columns` finds in a batch.
    """

    skeleton: Any
    columns: Mapping[Path, Any]
    size: int
    axes: Sequence[Axis]

    @classmethod
    def of(
        cls, batches: Sequence[Any], sizes: Sequence[int], has_decoder: bool, for_loss: bool
    ) -> "RowTable":
        """Join batches of these sizes. The options are those of `find_axes`.

        Raises:
            CannotSplitError: They have no rows of tokens, or differ in more than their padding.
        """
        parts = splitting.columns(batches, sizes)
        sequences = {p: own for p, own in parts.items() if all(map(_is_sequences, own, sizes))}
        target = (len(batches[0]) - 1,) if is_sequence(batches[0]) and len(parts) > 1 else None
        if not (axes := find_axes(sequences, target, has_decoder, for_loss)):
            raise CannotSplitError("it has no tokens")
        for axis in (axis for axis in axes if axis.side != "none"):
            width = max(axis.widths)
            if axis.side == "left" and axis.labels is not None:
                # A causal model skips a row's first label only if no padding precedes it.
                narrow = (part for part in parts[axis.labels] if part.shape[1] < width)
                if any((part[:, 0] != axis.fills[axis.labels]).any() for part in narrow):
                    raise CannotSplitError("more padding would change which labels are scored")
            for path in axis.fills:
                parts[path] = [axis.resized(path, part, width) for part in parts[path]]
        joined = {path: _joined(own, sizes) for path, own in parts.items()}
        return cls(splitting.map_columns(batches, sizes, lambda *_: None), joined, sum(sizes), axes)

    @classmethod
    def without_axes(cls, batch: Any, size: int) -> "RowTable":
        """Return the table of any one batch. It is `take` that raises if that has no rows."""
        columns = {path: part for path, (part,) in splitting.columns([batch], [size]).items()}
        return cls(splitting.map_columns([batch], [size], lambda *_: None), columns, size, [])

    @property
    def batch(self) -> Any:
        """The rows as a batch like the loader's."""
        return walk(self.skeleton, lambda _, path: self.columns[path])

    @property
    def whole(self) -> Cut:
        """All rows with their padding."""
        return Cut(self, range(self.size), self.widths)

    @property
    def widths(self) -> list[int]:
        """The width of each axis, with its padding."""
        return [self.columns[next(iter(axis.fills))].shape[1] for axis in self.axes]

    @property
    def lengths(self) -> Integers:
        """Each row's length on each axis."""
        return np.stack([axis.lengths for axis in self.axes], 1)

    @property
    def labels(self) -> Path | None:
        """The path of the labels that the output head is scored on, if it is clear."""
        found = [axis.labels for axis in self.axes if axis.labels is not None]
        return found[0] if len(found) == 1 else None

    @property
    def has_other_inputs(self) -> bool:
        """Whether rows hold more than tokens, such as images, whose cost is unknown."""
        on_axes = {path for axis in self.axes for path in axis.fills}
        others = {path: own for path, own in self.columns.items() if path not in on_axes}
        return any(isinstance(leaf, Tensor) and leaf.ndim > 2 for leaf in leaves(others))

    def take(self, rows: Sequence[int], widths: Sequence[int] | None = None) -> "RowTable":
        """Return some rows, cut to a width for each axis. By default they keep their padding."""
        taken = {at: splitting.rows_of(own, rows, self.size) for at, own in self.columns.items()}
        axes = [dataclasses.replace(axis, lengths=axis.lengths[list(rows)]) for axis in self.axes]
        for axis, width in zip(axes, widths or (), strict=False):
            taken |= {path: axis.resized(path, taken[path], width) for path in axis.fills}
        return RowTable(self.skeleton, taken, len(rows), axes)

    def needed(self, rows: Sequence[int]) -> list[int]:
        """Return the least width on each axis that holds these rows."""
        return [int(axis.lengths[list(rows)].max()) for axis in self.axes]

    def paddings_of(self, ids: Tensor) -> list[Tensor]:
        """Return a mask of the padding for each axis that has a tensor equal to `ids`."""
        masks = []
        for axis, width in zip(self.axes, self.widths, strict=True):
            if any(torch.equal(self.columns[path].cpu(), ids.cpu()) for path in axis.fills):
                mask = torch.arange(width) >= torch.from_numpy(axis.lengths)[:, None]
                masks.append(mask.flip(1) if axis.side == "left" else mask)
        return masks

    def sample(self, count: int, most: int) -> "RowTable":
        """Return `count` short rows with their padding, shortest first, to try the model on.

        Tokens are left out only to stay within `most` positions.
        """
        order = np.argsort(self.lengths.sum(1), kind="stable")
        if self.labels is not None:
            is_scored = (self.columns[self.labels] != IGNORED).any(1).cpu().numpy()[order]
            order = order[is_scored] if is_scored.any() else order
        # Rows of one length would hide a loss that is a mean for each row.
        step = max(1, len(order) // (2 * count))
        places = np.sort(np.resize(np.arange(0, len(order), step), count))
        sample, share = self.take(order[places].tolist()), count * len(self.axes)
        for number, whole in enumerate(self.widths):
            longest = int(sample.axes[number].lengths.max())
            wanted = max(_SAMPLE_POSITIONS // share, longest * 5 // 4)
            width = min(whole, wanted, max(most // share, 4))
            sample = sample._narrowed(number, width)
        return sample

    def _narrowed(self, number: int, width: int) -> "RowTable":
        """Narrow one axis, so that the first row has some padding on it if any row can.

        A row that is too long keeps its end, where an answer's labels are.
        """
        axis = self.axes[number]
        room = np.linspace(-(-width // 2), width, self.size).astype(np.int64)
        is_too_long = axis.lengths + (np.arange(self.size) == 0) > width
        kept = np.where(is_too_long, width if axis.side == "none" else room, axis.lengths)
        narrow = dict(self.columns)
        for path in axis.fills:
            rows = zip(self.columns[path].split(1), axis.lengths, kept, strict=True)
            ends = [axis.resized(path, row, length)[:, -keep:] for row, length, keep in rows]
            narrow[path] = torch.cat([axis.resized(path, end, width) for end in ends])
        if axis.side == "left":  # The position before a row's new start may predict a label.
            kept = np.minimum(kept + is_too_long, width)
        narrowed = dataclasses.replace(axis, widths=[width], lengths=kept)
        axes = [narrowed if other is axis else other for other in self.axes]
        return RowTable(self.skeleton, narrow, self.size, axes)


def _is_sequences(column: Any, size: int) -> bool:
    if not isinstance(column, Tensor) or column.is_nested or column.layout != torch.strided:
        return False
    return column.ndim > 1 and len(column) == size and column.shape[1] > 0


def _joined(parts: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Concatenate a column. One that has no rows must be the same in all batches."""
    splitting.rows_of(parts[0], range(1), sizes[0])  # It raises if rows cannot be taken.
    if len(parts) == 1:
        return parts[0]
    whole = splitting.concatenate_column(parts, sizes)
    if whole is parts[0] and not splitting.are_equal([whole] * len(parts), parts):
        raise CannotSplitError("its batches differ in a value that all their rows share")
    return whole
