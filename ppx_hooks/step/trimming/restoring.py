"""Put the outputs of pieces back in the rows and the width of the batch that they came from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppx_hooks.batches.splitting import CannotSplitError, is_tensordict
from ppx_hooks.batches.structure import ARRAYS, SCALARS, flatten_by_path
from ppx_hooks.step.trimming.pieces import Planned
from ppx_hooks.step.trimming.rows import RowTable

#: For each tensor of an output, by its path: the axis along each dimension after the first, or -1.
Layout = Mapping[str, Sequence[int]]


def layout_of(
    whole: Any, outputs: Sequence[Any], pieces: Sequence[Planned], table: RowTable
) -> Layout:
    """Learn which dimensions run along an axis, from the outputs for a table and for its pieces.

    Shapes alone could not tell: a model may have as many classes as a piece has positions.
    """
    found, parts = _by_path(whole), list(map(_by_path, outputs))
    if any(part.keys() != found.keys() for part in parts):
        raise CannotSplitError("the form of its output depends on the batch")
    widths = list(zip(table.widths, *(piece.widths for piece in pieces), strict=True))
    layout = {}
    for path, leaf in found.items():
        if not (isinstance(leaf, ARRAYS) and leaf.ndim):
            continue
        rows, *others = zip(leaf.shape, *(part[path].shape for part in parts), strict=True)
        is_known = all(len(set(sizes)) == 1 or sizes in widths for sizes in others)
        has_rows = rows == (table.size, *(piece.samples for piece in pieces))
        if not (isinstance(leaf, Tensor) and has_rows and is_known):
            raise CannotSplitError(f"its output{path} is no tensor with a row for each sample")
        layout[path] = [-1 if len(set(sizes)) == 1 else widths.index(sizes) for sizes in others]
    return layout


class Restorer:
    """Builds the output for a table's last batch from those of the pieces.

    Padding that no piece has computed is zero. A scalar, such as the loss, becomes the weighted
    mean of the pieces'. An object that has no rows, such as a cache, becomes None.
    """

    def __init__(self, table: RowTable, layout: Layout, samples: int) -> None:
        self._table, self._layout, self._rows = table, layout, range(table.size)[-samples:]
        self._widths = [axis.widths[-1] for axis in table.axes]
        self._leaves: dict[str, Any] = {}
        self._sums: dict[str, Any] = {}
        self._weight: Any = 0.0
        self._rebuild: Any = None

    def add(self, piece: Planned, output: Any, weight: Any = None) -> None:
        """Take the output of a piece. Without a `weight`, its scalars are dropped."""
        if not any(row in self._rows for row in piece.rows):
            return
        found = _by_path(output)
        if self._rebuild is None:
            self._leaves = {path: self._blank(path, leaf) for path, leaf in found.items()}
            blank = flatten_by_path(output, is_tensordict)[1](self._leaves.values())
            self._rebuild = flatten_by_path(blank)[1]  # It must not keep this piece's output.
        for path, leaf in found.items():
            if path in self._layout:
                self._copy(path, leaf.detach(), piece)
            elif weight is not None and isinstance(leaf, Tensor | float):
                share = total_of(torch.as_tensor(leaf).detach(), weight)
                self._sums[path] = self._sums.get(path, 0) + share
        self._weight = self._weight + (0 if weight is None else weight)

    def result(self) -> Any:
        """Return the output."""
        means = {path: total / self._weight for path, total in self._sums.items()}
        return self._rebuild((self._leaves | means).values())

    def _blank(self, path: str, leaf: Any) -> Any:
        if path not in self._layout:
            return leaf if isinstance(leaf, SCALARS) and not isinstance(leaf, float) else None
        sizes = zip(leaf.shape[1:], self._layout[path], strict=True)
        return leaf.new_zeros(len(self._rows), *(n if a < 0 else self._widths[a] for n, a in sizes))

    def _copy(self, path: str, part: Tensor, piece: Planned) -> None:
        axes, common = self._layout[path], list(map(min, piece.widths, self._widths))
        source = _windows(self._table, axes, common, piece.widths)
        target = _windows(self._table, axes, common, self._widths)
        # Row by row, since a tensor of indices would have to be moved to the device.
        for row, values in zip(piece.rows, part, strict=True):
            if row in self._rows:
                self._leaves[path][row - self._rows.start][target] = values[source]


def total_of(mean: Tensor, count: Any) -> Tensor:
    """Return a mean times its count. A mean over nothing is NaN, and gives 0."""
    total: Tensor = mean.float() * count
    if isinstance(count, Tensor):
        return total.where(count != 0, 0)
    return total if count else torch.zeros_like(total)


def side_by_side(
    left: Any, right: Any, table: RowTable, layout: Layout
) -> Iterator[tuple[Any, Any]]:
    """Yield what two outputs for a table should agree in: scalars, and rows without padding.

    The last dimension counts with its padding, since an argmax may run over it, as for a span.
    """
    others, widths = _by_path(right), table.widths
    for path, leaf in _by_path(left).items():
        if path in layout:
            rows = [
                (row, *_windows(table, layout[path][:-1], lengths, widths))
                for row, lengths in enumerate(table.lengths.tolist())
            ]
            own, other = ([whole[row].flatten() for row in rows] for whole in (leaf, others[path]))
            yield torch.cat(own), torch.cat(other)
        elif isinstance(others[path], Tensor):
            yield leaf, others[path]


def _windows(
    table: RowTable, axes: Sequence[int], widths: Sequence[int], whole: Sequence[int]
) -> tuple[slice, ...]:
    return tuple(slice(None) if a < 0 else table.axes[a].window(widths[a], whole[a]) for a in axes)


def _by_path(output: Any) -> dict[str, Any]:
    found = flatten_by_path(output, is_tensordict)[0]
    return {"".join(f"[{key!r}]" for key in path): leaf for path, leaf in found.items()}
