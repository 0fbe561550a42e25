"""The outputs of batches: copied to the host, and joined into those of a whole dataset.

Unlike `concatenate`, this takes outputs whose shape or type changes from batch to batch. Where a
list or a tuple could hold either samples or fields, a list holds samples and a tuple fields.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ppx_hooks._support.models import modules
from ppx_hooks.batches.splitting import (
    CannotSplitError,
    columns,
    concatenate_column,
    is_array,
    map_columns,
    rows_of,
)
from ppx_hooks.batches.structure import (
    ARRAYS,
    SCALARS,
    Path,
    fields_of,
    holds_samples,
    indexing,
    is_sequence,
    map_batch,
)


def host_copy(output: Any) -> Any:
    """Copy the tensors of an output to the host.

    A view would keep all of its base alive, and a tensor from a worker a file descriptor.
    """

    def copied(part: Any) -> Any:
        if isinstance(part, Tensor):
            return modules.laid_out_like(None, part).to("cpu", copy=True)
        return part.to("cpu")

    return map_batch(output, copied)


def _are_samples(lists: Sequence[Any], sizes: Sequence[int], outermost: bool = False) -> bool:
    verdict = holds_samples(lists, sizes)
    return isinstance(lists[0], list) if verdict is None else verdict


def _has_length(column: Any) -> bool:
    return is_sequence(column) or (is_array(column) and column.ndim > 0)


def has_rows(output: Any, size: int) -> bool:
    """Return whether an output has an item for each sample, and no array of another length."""
    found = [part for (part,) in columns([output], [size], _are_samples).values()]
    if lengths := {len(part) for part in found if _has_length(part)}:
        return lengths == {size}
    # In a batch of one sample, a scalar is that sample's.
    return size == 1 and any(isinstance(part, ARRAYS + SCALARS) for part in found)


def by_sample(output: Any, size: int, drop_others: bool) -> Any:
    """Return a `host_copy` of an output that holds `size` samples, and refuse any other.

    With `drop_others`, an object that cannot be cut into samples, such as a cache of keys and
    values, becomes None.
    """

    def is_column(lists: Sequence[Any], *_: Any) -> bool:
        is_misfit = isinstance(lists[0], list) and not has_rows(lists[0], size)
        return is_misfit or _are_samples(lists, [size])

    def kept(parts: Sequence[Any], path: Path) -> Any:
        (part,) = parts
        if _has_length(part) and not has_rows(part, size):
            shape = getattr(part, "shape", None)
            found = f"is a list of {len(part)}" if shape is None else f"has shape {tuple(shape)}"
            raise _misfit(path, found, size)
        if is_array(part) or is_sequence(part):
            return part.copy() if isinstance(part, np.ndarray) else host_copy(part)
        if part is None or isinstance(part, SCALARS):
            return part
        if not drop_others:
            raise _misfit(path, f"is a {type(part).__name__}", size)
        return None

    result = map_columns([output], [size], kept, is_column)
    if not has_rows(result, size):
        raise _misfit((), f"is a {type(output).__name__} with nothing in it", size)
    return result


def _misfit(path: Path, found: str, size: int) -> ValueError:
    return ValueError(
        f"The output{indexing(path)} {found}, where one item for each of the batch's {size} "
        "samples is needed. Give predict() a function fn(model, batch) that returns tensors with "
        "the samples along their first dimension, or lists with one item for each sample."
    )


def joined(outputs: Sequence[Any], sizes: Sequence[int], order: np.ndarray | None = None) -> Any:
    """Join the outputs of batches of these sizes, as if they had been one batch.

    Tensors that differ beyond their first dimension give a list with one tensor for each sample.
    A value of a whole batch, such as a mean loss, gives None.

    Args:
        order: For each sample of the result, its place among those of the batches.
    """

    def join(parts: Sequence[Any], path: Path) -> Any:
        whole = _joined_column(parts, sizes)
        return whole if order is None else rows_of(whole, order, len(order))

    return map_columns(outputs, sizes, join, _are_samples)


def _joined_column(parts: Sequence[Any], sizes: Sequence[int]) -> Any:
    if all(map(is_sequence, parts)):
        return [sample for part in parts for sample in part]
    if all(fields_of(part) is not None and not is_array(part) for part in parts):
        keys = dict.fromkeys(tuple(fields_of(part) or ()) for part in parts)
        raise ValueError(
            f"The batches' outputs have the keys {' and '.join(str(list(k)) for k in keys)}, so "
            "they cannot be joined. Return the same keys for every batch."
        )
    pairs = list(zip(parts, sizes, strict=True))
    telling = [pair for pair in pairs if pair[1] > 1] or pairs
    if not any(has_rows(part, size) for part, size in telling):
        return None
    if all(map(is_array, parts)):
        with contextlib.suppress(CannotSplitError):
            # In a batch of one sample, a scalar is that sample's. squeeze() makes such ones.
            return concatenate_column([part if part.ndim else part[None] for part in parts], sizes)
    return [_sample(part, row, size) for part, size in pairs for row in range(size)]


def _sample(output: Any, row: int, size: int) -> Any:
    def of_column(parts: Sequence[Any], path: Path) -> Any:
        return parts[0][row] if _has_length(parts[0]) else parts[0] if size == 1 else None

    return map_columns([output], [size], of_column, _are_samples)
