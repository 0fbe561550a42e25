"""Take rows out of a batch of any nesting, and put batches together."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ppx_hooks.batches.structure import (
    ARRAYS,
    SCALARS,
    Path,
    children,
    declared_size,
    flatten_by_path,
    holds_samples,
    is_sequence,
    look_like_samples,
    with_children,
)


class CannotSplitError(Exception):
    """A part of a batch does not hold its samples along its first dimension."""


def columns(batch: Any, size: int) -> tuple[dict[Path, Any], Callable[[Iterable[Any]], Any]]:
    """Like `flatten_by_path`, but a list with one item for each of `size` samples is a leaf."""

    def is_leaf(part: Any) -> bool:
        if not is_sequence(part):
            return _is_opaque(part)
        verdict = holds_samples(part, size)
        return look_like_samples(part, part is batch) if verdict is None else verdict

    return flatten_by_path(batch, is_leaf)


def _is_opaque(part: Any) -> bool:
    """Return whether a container keeps its own account of its samples."""
    return isinstance(part, PackedSequence) or is_tensordict(part)


def is_tensordict(part: Any) -> bool:
    """Return whether a part is a mapping that is indexed and concatenated as a tensor is."""
    return isinstance(part, Mapping) and declared_size(part) is not None and hasattr(part, "ndim")


def take_rows(batch: Any, rows: Sequence[int], size: int) -> Any:
    """Return the batch of these rows, which may come in any order and may repeat.

    Numbers, texts and arrays of one row are the same for all samples, and stay as they are.
    A range gives views.

    Raises:
        CannotSplitError: A part of the batch does not have `size` rows.
    """
    found, rebuild = columns(batch, size)
    return rebuild(rows_of(column, rows, size) for column in found.values())


def rows_of(column: Any, rows: Sequence[int], size: int) -> Any:
    """Return some rows of one of a batch's `columns`."""
    if is_sequence(column):
        return type(column)([column[row] for row in rows])
    if column is None or isinstance(column, SCALARS):
        return column
    if hasattr(column, "from_data_list") and declared_size(column) == size:  # A batch of graphs.
        return type(column).from_data_list([column.get_example(row) for row in rows])
    if not (isinstance(column, ARRAYS) or is_tensordict(column)):
        raise CannotSplitError(f"it holds a {type(column).__name__}")
    if isinstance(column, Tensor) and (column.is_nested or column.layout != torch.strided):
        raise CannotSplitError("it holds a sparse or nested tensor")
    if column.ndim and len(column) == size:
        is_slice = isinstance(rows, range) and rows.step == 1
        return column[slice(rows.start, rows.stop) if is_slice else list(rows)]  # type: ignore[attr-defined]
    if not column.ndim or len(column) == 1:
        return column
    raise CannotSplitError(
        f"it holds an array of shape {tuple(column.shape)}, whose first dimension is not its "
        f"{size} samples"
    )


def shared_values(batch: Any, size: int) -> list[Any]:
    """List the numbers, texts and small arrays of a batch that stand for all of its samples."""
    return [
        column
        for column in columns(batch, size)[0].values()
        if isinstance(column, SCALARS)
        or (isinstance(column, ARRAYS) and (not column.ndim or len(column) == 1 != size))
    ]


def are_equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Return whether two batches have the same `shared_values`."""

    def is_equal(one: Any, other: Any) -> bool:
        return torch.equal(one, other) if isinstance(one, Tensor) else np.array_equal(one, other)

    return len(left) == len(right) and all(map(is_equal, left, right))


def split(batch: Any, size: int, parts: int) -> list[tuple[Any, int]]:
    """Return a batch of `size` samples as `parts` batches with their sizes, as even as can be."""
    even, extra = divmod(size, parts)
    bounds = [number * even + min(number, extra) for number in range(parts + 1)]
    return [
        (take_rows(batch, range(start, stop), size), stop - start)
        for start, stop in itertools.pairwise(bounds)
    ]


def concatenate(
    parts: Sequence[Any], sizes: Sequence[int], order: Sequence[int] | None = None
) -> Any:
    """Join batches, or a model's outputs for them, into one. Gradients flow through the result.

    What has no rows, such as a temperature, is taken from the first part.

    Args:
        sizes: The samples of each part.
        order: For each row of the result, its place among the rows of the parts.

    Raises:
        CannotSplitError: The parts are not built alike, or an array's rows are not the samples.
    """

    def is_samples(lists: Sequence[Any]) -> bool:
        if (verdict := all_hold_samples(lists, sizes)) is not None:
            return verdict
        return isinstance(lists[0], list) and look_like_samples(lists[0], lists[0] is parts[0])

    def join(column: Sequence[Any]) -> Any:
        whole = concatenate_column(column, sizes)
        return whole if order is None else rows_of(whole, order, sum(sizes))

    return map_together(parts, join, is_samples)


def concatenate_column(column: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Join the leaves that several batches of these sizes have at one place."""
    first = column[0]
    if all(map(is_sequence, column)):
        return type(first)(itertools.chain.from_iterable(column))
    if all(part is None or isinstance(part, SCALARS) for part in column):
        return first
    if not all(isinstance(part, ARRAYS) or is_tensordict(part) for part in column):
        kinds = " and a ".join(sorted({type(part).__name__ for part in column}))
        raise CannotSplitError(f"its pieces hold a {kinds}, which cannot be joined")
    shapes = [tuple(part.shape) for part in column]
    if [shape[:1] for shape in shapes] == [(size,) for size in sizes]:
        if len({shape[1:] for shape in shapes}) == 1:
            return np.concatenate(column) if isinstance(first, np.ndarray) else torch.cat([*column])
    elif len(set(shapes)) == 1 and shapes[0][:1] in ((), (1,)):
        return first
    raise CannotSplitError(
        f"its pieces of {list(sizes)} samples hold arrays of the shapes {shapes}, which cannot be "
        "joined along their first dimension"
    )


def all_hold_samples(lists: Sequence[Any], sizes: Sequence[int]) -> bool | None:
    """Return `holds_samples` for the lists at one place in several batches."""
    if len(set(map(len, lists))) > 1:
        return True
    verdicts = set(map(holds_samples, lists, sizes))
    return False if False in verdicts else True if True in verdicts else None


def map_together(
    parts: Sequence[Any],
    join: Callable[[Sequence[Any]], Any],
    is_samples: Callable[[Sequence[Any]], bool],
) -> Any:
    """Return the containers that the parts share, around ``join(leaves)`` for each place in them.

    Args:
        is_samples: Gets the lists at one place, and says whether they are leaves.
    """
    if is_sequence(parts[0]) and all(map(is_sequence, parts)) and is_samples(parts):
        return join(parts)
    tables = [table for part in parts if (table := children(part)) is not None]
    if len(tables) < len(parts) or any(t.keys() != tables[0].keys() for t in tables):
        return join(parts)
    if _is_opaque(parts[0]):
        return join(parts)
    items = {
        key: map_together([table[key] for table in tables], join, is_samples) for key in tables[0]
    }
    return with_children(parts[0], items)
