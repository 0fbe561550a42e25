"""Cut a batch of any nesting into smaller batches."""

import itertools
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ppx_hooks.batches.structure import fields_of, known_size, leaves, with_fields


class CannotSplitError(Exception):
    """A part of a batch does not hold its samples along its first dimension."""


def split(batch: Any, size: int, parts: int) -> list[tuple[Any, int]]:
    """Return a batch of `size` samples as `parts` batches with their sizes, as even as can be."""
    even, extra = divmod(size, parts)
    bounds = [number * even + min(number, extra) for number in range(parts + 1)]
    return [
        (_cut(batch, size, slice(start, stop), outermost=True), stop - start)
        for start, stop in itertools.pairwise(bounds)
    ]


def _cut(part: Any, size: int, rows: slice, outermost: bool = False) -> Any:
    if isinstance(part, Tensor | np.ndarray):
        if part.ndim and len(part) == size:
            return part[rows]
        if not part.ndim or len(part) == 1:  # It is the same for all samples.
            return part
        raise CannotSplitError(
            f"it holds an array of shape {tuple(part.shape)}, whose first dimension is not its "
            f"{size} samples"
        )
    if isinstance(part, str | bytes | int | float | None):
        return part
    if isinstance(part, PackedSequence):
        raise CannotSplitError("it holds a PackedSequence")
    if isinstance(part, list | tuple):
        if hasattr(part, "_fields"):
            return type(part)(*(_cut(item, size, rows) for item in part))
        if len(part) == size and not _are_fields(part, size, outermost):
            return part[rows]
        return type(part)(_cut(item, size, rows) for item in part)
    if (fields := fields_of(part)) is None:
        raise CannotSplitError(f"it holds a {type(part).__name__}")
    return with_fields(part, {key: _cut(item, size, rows) for key, item in fields.items()})


def lists_samples(part: Any, size: int, outermost: bool = True) -> bool:
    """Return whether a batch has a list with tensors for each sample, as one of images may."""
    if (fields := fields_of(part)) is not None:
        part = list(fields.values())
    elif not isinstance(part, list | tuple):
        return False
    elif len(part) == size and not outermost and not _are_fields(part, size, outermost):
        return any(isinstance(leaf, Tensor) for leaf in leaves(part))
    return any(lists_samples(item, size, outermost=False) for item in part)


def _are_fields(items: Any, size: int, outermost: bool) -> bool:
    """Return whether a list with as many items as samples holds fields, such as two views."""
    if (
        len({(type(item), getattr(item, "ndim", 0), getattr(item, "dtype", 0)) for item in items})
        > 1
    ):
        return True  # Samples are built alike.
    if any(known_size(item) != size for item in items):
        return False
    return outermost or len({getattr(item, "shape", id(item)) for item in items}) == 1
