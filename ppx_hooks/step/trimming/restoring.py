"""Put the outputs of pieces back in the rows and the width of the batch that they came from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppx_hooks.batches.splitting import CannotSplitError, is_tensordict
from ppx_hooks.batches.structure import ARRAYS, SCALARS, flatten_by_path
from ppx_hooks.step.trimming.pieces import Piece
from ppx_hooks.step.trimming.rows import Rows

#: For each tensor of an output, by its path: the axis along each dimension after the first, or -1.
Layout = Mapping[str, Sequence[int]]


def layout_of(whole: Any, outputs: Sequence[Any], pieces: Sequence[Piece], table: Rows) -> Layout:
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


def restored(
    outputs: Sequence[Any],
    pieces: Sequence[Piece],
    table: Rows,
    layout: Layout,
    weights: Sequence[Any] | None = None,
) -> Any:
    """Return the output for a whole table. Where no piece has computed the padding, it is zero.

    Args:
        weights: What each piece counts for in a scalar, such as its loss. Without them a scalar
            becomes None, as does an object that has no rows, such as a cache.
    """
    parts = list(map(_by_path, outputs))
    joined: list[Any] = []
    for path, leaf in parts[0].items():
        column = [part[path] for part in parts]
        if path in layout:
            joined.append(_in_place(column, pieces, table, layout[path]))
        elif weights is not None and (isinstance(leaf, Tensor | float)):
            joined.append(_mean(column, weights))
        else:
            is_shared = isinstance(leaf, SCALARS) and all(other == leaf for other in column)
            joined.append(leaf if is_shared else None)
    return flatten_by_path(outputs[0], is_tensordict)[1](joined)


def side_by_side(left: Any, right: Any, table: Rows, layout: Layout) -> Iterator[tuple[Any, Any]]:
    """Yield what two outputs for a table should agree in: scalars, and rows without padding."""
    others, widths = _by_path(right), table.widths
    for path, leaf in _by_path(left).items():
        if path in layout:
            rows = [
                (row, *_windows(table, layout[path], lengths, widths))
                for row, lengths in enumerate(table.lengths.tolist())
            ]
            own, other = ([whole[row].flatten() for row in rows] for whole in (leaf, others[path]))
            yield torch.cat(own), torch.cat(other)
        elif isinstance(others[path], Tensor | float):
            yield leaf, others[path]


def _windows(
    table: Rows, axes: Sequence[int], widths: Sequence[int], whole: Sequence[int]
) -> list[slice]:
    return [slice(None) if a < 0 else table.axes[a].window(widths[a], whole[a]) for a in axes]


def _by_path(output: Any) -> dict[str, Any]:
    found = flatten_by_path(output, is_tensordict)[0]
    return {"".join(f"[{key!r}]" for key in path): leaf for path, leaf in found.items()}


def _in_place(
    column: Sequence[Tensor], pieces: Sequence[Piece], table: Rows, axes: Sequence[int]
) -> Tensor:
    widths = table.widths
    shape = [own if a < 0 else widths[a] for own, a in zip(column[0].shape[1:], axes, strict=True)]
    whole = column[0].new_zeros(table.size, *shape)
    for part, piece in zip(column, pieces, strict=True):
        windows = _windows(table, axes, piece.widths, widths)
        for row, values in zip(piece.rows, part, strict=True):  # An index would have to be moved.
            whole[row][tuple(windows)] = values
    return whole


def _mean(values: Sequence[Any], weights: Sequence[Any]) -> Any:
    # The mean of a piece that has nothing to count is NaN.
    shares = [
        torch.as_tensor(value * weight).masked_fill(torch.as_tensor(weight == 0), 0)
        for value, weight in zip(values, weights, strict=True)
    ]
    return sum(shares) / sum(weights)
