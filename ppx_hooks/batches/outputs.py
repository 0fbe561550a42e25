"""The outputs of batches: copied to the host, and joined into those of a whole dataset.

An output may nest tuples, lists, mappings and dataclasses. A tensor or an array holds its samples
along the first dimension. A list or a tuple holds either samples or further parts, which shows
from its length and from theirs.
"""

import contextlib
import itertools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppx_hooks._support.models import modules
from ppx_hooks.batches.structure import fields_of, map_batch, with_fields

_ARRAYS = (Tensor, np.ndarray)
_SCALARS = (numbers.Number, np.generic, str, bytes)


def host_copy(output: Any) -> Any:
    """Copy the tensors of an output to the host.

    A view would keep all of its base alive, and a tensor from a worker a file descriptor.
    """
    return _copied(output) if type(output) is Tensor else map_batch(output, _copied)


def _copied(part: Any) -> Any:
    if type(part) is Tensor:
        return part.clone() if part.is_cpu else part.cpu()
    if isinstance(part, Tensor):
        return modules.laid_out_like(None, part).to("cpu", copy=True)
    return part.to("cpu")


def by_sample(output: Any, size: int, drop_others: bool) -> Any:
    """Return a `host_copy` of an output that holds `size` samples, and refuse any other.

    With `drop_others`, an object that cannot be cut into samples, such as a cache of keys and
    values, becomes None.
    """
    kept = _checked(output, size, drop_others, "The output")
    if not holds_samples(kept, size):
        raise _misfit("The output", f"is a {type(output).__name__} with nothing in it", size)
    return kept


def _checked(part: Any, size: int, drop_others: bool, path: str) -> Any:
    if isinstance(part, _ARRAYS):
        if part.ndim and part.shape[0] != size:
            raise _misfit(path, f"has shape {tuple(part.shape)}", size)
        return part.copy() if isinstance(part, np.ndarray) else _copied(part)
    if (fields := fields_of(part)) is not None:
        checked = {k: _checked(v, size, drop_others, f"{path}[{k!r}]") for k, v in fields.items()}
        return _with_fields(part, checked)
    if isinstance(part, list | tuple):
        if len(part) == size and not _holds_parts([part], [size]):
            return host_copy(part)
        items = [_checked(v, size, drop_others, f"{path}[{n}]") for n, v in enumerate(part)]
        if isinstance(part, list) and not holds_samples(items, size):
            raise _misfit(path, f"is a list of {len(part)}", size)
        return type(part)(items)
    if part is None or isinstance(part, _SCALARS):
        return part
    if drop_others:
        return None
    raise _misfit(path, f"is a {type(part).__name__}", size)


def _misfit(path: str, found: str, size: int) -> ValueError:
    return ValueError(
        f"{path} {found}, where one item for each of the batch's {size} samples is needed. Give "
        "predict() a function fn(model, batch) that returns tensors with the samples along their "
        "first dimension, or lists with one item for each sample."
    )


def holds_samples(part: Any, size: int) -> bool | None:
    """Return whether `part` has an item for each sample. None means a value of the whole batch."""
    if isinstance(part, _ARRAYS) and part.ndim:
        return part.shape[0] == size
    if isinstance(part, _ARRAYS + _SCALARS):
        return True if size == 1 else None
    fields = fields_of(part)
    if fields is None and not isinstance(part, list | tuple):
        return None
    if fields is None and len(part) == size:
        return True
    found = {holds_samples(item, size) for item in (part if fields is None else fields.values())}
    return False if False in found else True if True in found else None


def _holds_parts(outputs: Sequence[Any], sizes: Sequence[int]) -> bool:
    """Return whether some batches' lists or tuples hold parts, as opposed to samples.

    Where both readings fit, a tuple holds parts and a list holds samples.
    """
    if len({len(output) for output in outputs}) > 1:
        return False
    pairs, is_tuple = list(zip(outputs, sizes, strict=True)), isinstance(outputs[0], tuple)
    has_one_each = all(len(output) == size for output, size in pairs)
    if has_one_each != is_tuple:
        return is_tuple
    if all(isinstance(item, _SCALARS) for item in outputs[0]):
        return False
    return all(holds_samples(dict(enumerate(output)), size) for output, size in pairs)


def joined(outputs: Sequence[Any], sizes: Sequence[int], order: Sequence[int] | None = None) -> Any:
    """Join the outputs of batches of these sizes, as if they had been one batch.

    Tensors that differ beyond their first dimension give a list with one tensor for each sample.
    A value of a whole batch, such as a mean loss, gives None.

    Args:
        order: For each sample of the result, its place among those of the batches.
    """
    first = outputs[0]
    if len({_kind_of(kind) for kind in set(map(type, outputs))}) > 1:
        pairs = zip(outputs, sizes, strict=True)
        if any(holds_samples(output, size) for output, size in pairs if size > 1):
            return _in_order([s for p in zip(outputs, sizes, strict=True) for s in _cut(*p)], order)
    if isinstance(first, _ARRAYS + _SCALARS) or first is None:
        return _joined_leaves(outputs, sizes, order)
    if (fields := fields_of(first)) is not None:
        tables: list[Any] = [fields_of(output) or {} for output in outputs]
        if odd := next((table for table in tables if table.keys() != fields.keys()), None):
            raise ValueError(
                f"One batch's output has the keys {list(fields)} and another's {list(odd)}, so "
                "they cannot be joined. Return the same keys for every batch."
            )
        columns = {key: joined([table[key] for table in tables], sizes, order) for key in fields}
        return _with_fields(first, columns)
    if not isinstance(first, list | tuple):
        return None
    if _holds_parts(outputs, sizes):
        return type(first)([joined(column, sizes, order) for column in zip(*outputs, strict=True)])
    return _in_order(list(itertools.chain.from_iterable(outputs)), order)


def _kind_of(kind: type) -> Any:
    return next((k for k in (*_ARRAYS, _SCALARS, (list, tuple)) if issubclass(kind, k)), kind)


def _cut(part: Any, size: int) -> list[Any]:
    """Return the samples of a part that has another form in other batches, or is None in some."""
    if (fields := fields_of(part)) is not None:
        columns = zip(*(_cut(value, size) for value in fields.values()), strict=True)
        return [_with_fields(part, dict(zip(fields, row, strict=True))) for row in columns]
    if isinstance(part, list | tuple) and _holds_parts([part], [size]):
        return [type(part)(row) for row in zip(*(_cut(p, size) for p in part), strict=True)]
    if isinstance(part, list | tuple) or (isinstance(part, _ARRAYS) and part.ndim):
        return list(part)
    return [part if size == 1 else None] * size


def _joined_leaves(parts: Sequence[Any], sizes: Sequence[int], order: Sequence[int] | None) -> Any:
    if type(parts[0]) is Tensor and order is None:
        with contextlib.suppress(RuntimeError, TypeError):  # Then they are scalars, or ragged.
            return torch.cat(parts)  # type: ignore[arg-type]
    shapes = [getattr(part, "shape", ()) for part in parts]
    if not all(shapes):
        # In a batch of one sample, a scalar is that sample's. squeeze() makes such ones.
        if any(not shape and size != 1 for shape, size in zip(shapes, sizes, strict=True)):
            return None
        if not all(isinstance(part, _ARRAYS) for part in parts):
            return None if all(part is None for part in parts) else _in_order(list(parts), order)
        parts = [part if part.ndim else part[None] for part in parts]
        shapes = [part.shape for part in parts]
    if len({shape[1:] for shape in set(shapes)}) > 1:
        return _in_order([row for part in parts for row in part], order)
    whole = torch.cat(list(parts)) if isinstance(parts[0], Tensor) else np.concatenate(parts)
    return whole if order is None else whole[list(order)]


def _in_order(samples: list[Any], order: Sequence[int] | None) -> list[Any]:
    return samples if order is None else [samples[place] for place in order]


def _with_fields(like: Any, fields: dict[Any, Any]) -> Any:
    """A mapping that is no dict becomes one, since it may insist on its own batch size."""
    is_foreign = isinstance(like, Mapping) and not isinstance(like, dict)
    return fields if is_foreign else with_fields(like, fields)
