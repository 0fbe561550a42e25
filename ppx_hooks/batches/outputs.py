"""The outputs of batches: copied to the host, and joined into those of a whole dataset.

Unlike `concatenate`, this takes outputs whose shape or type changes from batch to batch. Where a
list or a tuple could hold either samples or fields, a list holds samples and a tuple fields.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppx_hooks._support.models import modules
from ppx_hooks.batches.splitting import all_hold_samples, is_tensordict, map_together
from ppx_hooks.batches.structure import (
    ARRAYS,
    SCALARS,
    children,
    fields_of,
    flatten,
    is_sequence,
    map_batch,
    with_children,
)


def host_copy(output: Any) -> Any:
    """Copy the tensors of an output to the host.

    A view would keep all of its base alive, and a tensor from a worker a file descriptor.
    """
    return map_batch(output, _copied)


def _copied(part: Any) -> Any:
    if isinstance(part, Tensor):
        return modules.laid_out_like(None, part).to("cpu", copy=True)
    return part.to("cpu")


def _are_samples(lists: Sequence[Any], sizes: Sequence[int]) -> bool:
    verdict = all_hold_samples(lists, sizes)
    return isinstance(lists[0], list) if verdict is None else verdict


def _columns(output: Any, size: int) -> tuple[list[Any], Any]:
    return flatten(output, lambda part: is_sequence(part) and _are_samples([part], [size]))


def has_rows(output: Any, size: int) -> bool:
    """Return whether an output has an item for each sample, and no array of another length."""
    found = _columns(output, size)[0]
    lengths = {len(part) for part in found if is_sequence(part) or _has_dimensions(part)}
    if not lengths:  # In a batch of one sample, a scalar is that sample's.
        return size == 1 and any(isinstance(part, ARRAYS + SCALARS) for part in found)
    return lengths == {size}


def _has_dimensions(part: Any) -> bool:
    return isinstance(part, ARRAYS) and part.ndim > 0


def by_sample(output: Any, size: int, drop_others: bool) -> Any:
    """Return a `host_copy` of an output that holds `size` samples, and refuse any other.

    With `drop_others`, an object that cannot be cut into samples, such as a cache of keys and
    values, becomes None.
    """
    kept = _checked(output, size, drop_others, "The output")
    if not has_rows(kept, size):
        raise _misfit("The output", f"is a {type(output).__name__} with nothing in it", size)
    return kept


def _checked(part: Any, size: int, drop_others: bool, path: str) -> Any:
    if isinstance(part, ARRAYS):
        if part.ndim and part.shape[0] != size:
            raise _misfit(path, f"has shape {tuple(part.shape)}", size)
        return part.copy() if isinstance(part, np.ndarray) else _copied(part)
    if is_sequence(part) and _are_samples([part], [size]):
        return host_copy(part)
    if (items := children(part)) is not None:
        checked = {k: _checked(v, size, drop_others, f"{path}[{k!r}]") for k, v in items.items()}
        if isinstance(part, list) and not has_rows(checked, size):
            raise _misfit(path, f"is a list of {len(part)}", size)
        return with_children(part, checked)
    if part is None or isinstance(part, SCALARS):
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


def joined(outputs: Sequence[Any], sizes: Sequence[int], order: Sequence[int] | None = None) -> Any:
    """Join the outputs of batches of these sizes, as if they had been one batch.

    Tensors that differ beyond their first dimension give a list with one tensor for each sample.
    A value of a whole batch, such as a mean loss, gives None.

    Args:
        order: For each sample of the result, its place among those of the batches.
    """

    def join(parts: Sequence[Any]) -> Any:
        whole = _joined_leaves(parts, sizes)
        if order is None or whole is None:
            return whole
        if isinstance(whole, list):
            return [whole[place] for place in order]
        return whole[np.asarray(order)]

    return map_together(outputs, join, lambda lists: _are_samples(lists, sizes))


def _joined_leaves(parts: Sequence[Any], sizes: Sequence[int]) -> Any:
    pairs = list(zip(parts, sizes, strict=True))
    if all(map(is_sequence, parts)):
        return list(itertools.chain.from_iterable(parts))
    if all(isinstance(part, Tensor) or is_tensordict(part) for part in parts):
        return _joined_arrays(pairs, torch.cat)
    if all(isinstance(part, np.ndarray) for part in parts):
        return _joined_arrays(pairs, np.concatenate)
    if all(fields_of(part) is not None for part in parts):
        keys = dict.fromkeys(tuple(fields_of(part) or ()) for part in parts)
        raise ValueError(
            f"The batches' outputs have the keys {' and '.join(str(list(k)) for k in keys)}, so "
            "they cannot be joined. Return the same keys for every batch."
        )
    # The part has another form in some batches, or is None there.
    telling = [pair for pair in pairs if pair[1] > 1] or pairs
    if not any(has_rows(part, size) for part, size in telling):
        return None
    return [sample for part, size in pairs for sample in _samples(part, size)]


def _joined_arrays(pairs: Sequence[tuple[Any, int]], concatenate: Any) -> Any:
    if any(not part.ndim and size != 1 for part, size in pairs):
        return None
    # In a batch of one sample, a scalar is that sample's. squeeze() makes such ones.
    parts = [part if part.ndim else part[None] for part, _ in pairs]
    if len({part.shape[1:] for part in parts}) > 1:
        return [row for part in parts for row in part]
    return concatenate(parts)


def _samples(output: Any, size: int) -> list[Any]:
    found, rebuild = _columns(output, size)
    cut = [
        part if is_sequence(part) or _has_dimensions(part) else [part if size == 1 else None] * size
        for part in found
    ]
    return [rebuild(part[row] for part in cut) for row in range(size)]
