"""Take rows out of a batch of any nesting, and put batches together."""

import itertools
from collections.abc import Callable, Mapping, Sequence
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
    holds_samples,
    is_sequence,
    look_like_samples,
    walk,
    with_children,
)


class CannotSplitError(Exception):
    """A part of a batch does not hold its samples along its first dimension."""


#: Gets the lists at one place in batches of some sizes, and whether they are the whole batches.
#: It says whether they hold samples.
ListRule = Callable[[Sequence[Any], Sequence[int], bool], bool]


def _are_samples(lists: Sequence[Any], sizes: Sequence[int], outermost: bool) -> bool:
    verdict = holds_samples(lists, sizes)
    return look_like_samples(lists[0], outermost) if verdict is None else verdict


def map_columns(
    batches: Sequence[Any],
    sizes: Sequence[int],
    change: Callable[[Sequence[Any], Path], Any],
    are_samples: ListRule = _are_samples,
) -> Any:
    """Return the containers that batches share, around ``change(parts, path)`` for each column.

    A column is a place where they hold an array, a list of samples, or anything else but containers
    with the same keys. `parts` has what each batch holds there.
    """

    def inside(parts: Sequence[Any]) -> Mapping[Any, Any] | None:
        if is_array(parts[0]) or isinstance(parts[0], PackedSequence):
            return None
        if all(map(is_sequence, parts)) and are_samples(parts, sizes, parts is batches):
            return None
        tables: list[Any] = list(map(children, parts))
        if any(table is None or table.keys() != tables[0].keys() for table in tables):
            return None
        return {key: [table[key] for table in tables] for key in tables[0]}

    return walk(batches, change, lambda parts, items: with_children(parts[0], items), inside)


def columns(
    batches: Sequence[Any], sizes: Sequence[int], are_samples: ListRule = _are_samples
) -> dict[Path, Sequence[Any]]:
    """Return the `parts` of each column, as `map_columns` finds them."""
    found: dict[Path, Sequence[Any]] = {}
    map_columns(batches, sizes, lambda parts, path: found.setdefault(path, parts)[0], are_samples)
    return found


def is_array(part: Any) -> bool:
    """Return whether a part is indexed and concatenated as a tensor is, as a TensorDict is too."""
    if isinstance(part, Mapping):
        return declared_size(part) is not None and hasattr(part, "ndim")
    return isinstance(part, ARRAYS)


def take_rows(batch: Any, rows: Sequence[int], size: int) -> Any:
    """Return the batch of these rows, which may come in any order and may repeat.

    Numbers, texts and arrays of one row are the same for all samples, and stay as they are.
    A range gives views.

    Raises:
        CannotSplitError: A part of the batch does not have `size` rows.
    """
    return map_columns([batch], [size], lambda parts, _: rows_of(parts[0], rows, size))


def rows_of(column: Any, rows: Sequence[int] | np.ndarray, size: int) -> Any:
    """Return some rows of one column of a batch."""
    if is_sequence(column):
        return type(column)([column[row] for row in rows])
    if hasattr(column, "from_data_list") and declared_size(column) == size:  # A batch of graphs.
        return type(column).from_data_list([column.get_example(row) for row in rows])
    if _is_shared(column, size):
        return column
    if not is_array(column):
        raise CannotSplitError(f"it holds a {type(column).__name__}")
    if isinstance(column, Tensor) and (column.is_nested or column.layout != torch.strided):
        raise CannotSplitError("it holds a sparse or nested tensor")
    if len(column) != size:
        raise CannotSplitError(
            f"it holds an array of shape {tuple(column.shape)}, whose first dimension is not its "
            f"{size} samples"
        )
    if isinstance(rows, range) and rows.step == 1:
        return column[rows.start : rows.stop]
    return column[rows if isinstance(rows, np.ndarray) else list(rows)]


def _is_shared(part: Any, size: int) -> bool:
    """Return whether a part stands for all `size` samples of its batch, as a temperature does."""
    if is_array(part):
        return not part.ndim or (not getattr(part, "is_nested", False) and len(part) == 1 != size)
    return part is None or isinstance(part, SCALARS)


def shared_values(batch: Any, size: int) -> list[Any]:
    """List the numbers, texts and small arrays of a batch that stand for all of its samples."""
    found = (part for (part,) in columns([batch], [size]).values())
    return [part for part in found if part is not None and _is_shared(part, size)]


def are_equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Return whether two batches have the same `shared_values`."""

    def is_equal(one: Any, other: Any) -> bool:
        return torch.equal(one, other) if isinstance(one, Tensor) else np.array_equal(one, other)

    return len(left) == len(right) and all(map(is_equal, left, right))


def even_ranges(rows: Sequence[int], parts: int) -> list[Sequence[int]]:
    """Cut a range into parts that are as even as can be, with the longer ones first."""
    even, extra = divmod(len(rows), parts)
    bounds = [number * even + min(number, extra) for number in range(parts + 1)]
    return [rows[start:stop] for start, stop in itertools.pairwise(bounds)]


def split(batch: Any, size: int, parts: int) -> list[tuple[Any, int]]:
    """Return a batch of `size` samples as `parts` batches with their sizes."""
    return [(take_rows(batch, rows, size), len(rows)) for rows in even_ranges(range(size), parts)]


def concatenate(batches: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Join batches of these sizes, or a model's outputs for them. Gradients flow through.

    What has no rows, such as a temperature, is taken from the first.

    Raises:
        CannotSplitError: They are not built alike, or an array's rows are not the samples.
    """

    def are_samples(lists: Sequence[Any], sizes: Sequence[int], outermost: bool) -> bool:
        if isinstance(lists[0], list):
            return _are_samples(lists, sizes, outermost)
        return bool(holds_samples(lists, sizes))  # A model returns its fields in a tuple.

    return map_columns(batches, sizes, lambda own, _: concatenate_column(own, sizes), are_samples)


def concatenate_column(parts: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Join what several batches of these sizes hold in one column."""
    first = parts[0]
    if all(map(is_sequence, parts)):
        return type(first)(itertools.chain.from_iterable(parts))
    if all(part is None or isinstance(part, SCALARS) for part in parts):
        return first
    if not all(map(is_array, parts)):
        kinds = " and a ".join(sorted({type(part).__name__ for part in parts}))
        raise CannotSplitError(f"its pieces hold a {kinds}, which cannot be joined")
    shapes = [tuple(part.shape) for part in parts]
    if [shape[:1] for shape in shapes] == [(size,) for size in sizes]:
        if len({shape[1:] for shape in shapes}) == 1:
            return np.concatenate(parts) if isinstance(first, np.ndarray) else torch.cat([*parts])
    elif len(set(shapes)) == 1 and shapes[0][:1] in ((), (1,)):
        return first
    raise CannotSplitError(
        f"its pieces of {list(sizes)} samples hold arrays of the shapes {shapes}, which cannot be "
        "joined along their first dimension"
    )
