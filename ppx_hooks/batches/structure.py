"""Batches of any nesting: their parts, their size and their device."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor
from torch.nn.utils.rnn import PackedSequence

from ppx_hooks._support.models import devices

# Below this many bytes a copy is over about as soon as the calls that put it on another stream.
_WORTH_A_STREAM = 2**20
_VALUES = frozenset({int, float, bool, str, bytes})


def fields_of(batch: Any) -> Mapping[Any, Any] | None:
    """Return the named parts of a mapping, a namedtuple or a dataclass."""
    if type(batch) is dict or isinstance(batch, Mapping):
        return batch
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return dict(zip(batch._fields, batch, strict=True))
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return None


def leaves(batch: Any) -> Iterator[Any]:
    """Yield everything in a batch that is no container."""
    if isinstance(batch, list | tuple):
        if _VALUES.issuperset(map(type, batch)):
            yield from batch
        else:
            for item in batch:
                yield from leaves(item)
    elif not isinstance(batch, Tensor) and (fields := fields_of(batch)) is not None:
        yield from leaves(list(fields.values()))
    else:
        yield batch


def known_size(batch: Any) -> int | None:
    """Return the number of samples that all parts of a batch agree on, or None if there is none."""
    if isinstance(batch, Tensor):
        return batch.shape[0] if batch.ndim else None
    if type(batch) in (list, tuple) and len(batch) == 2:  # The usual batch takes a short cut.
        inputs, target = batch
        if type(inputs) is type(target) is Tensor and (shape := target.shape):
            if inputs.ndim and inputs.shape[0] == shape[0]:
                return shape[0]
    if type(batch) in _VALUES:
        return None
    if type(batch) in (list, tuple) and len(batch) == 2:  # The usual batch takes a short cut.
        inputs, target = batch
        if type(inputs) is type(target) is Tensor and target.ndim and not inputs.is_nested:
            if inputs.ndim and (size := target.shape[0]) == inputs.shape[0]:
                return size
    return next(iter(_candidates(batch, outermost=True) or ()), None)


def batch_size(batch: Any) -> int:
    """Return `known_size`; failing that the length of the first tensor or array; else 1."""
    if type(batch) in _VALUES:
        return 1
    size = known_size(batch)
    if size is not None:
        return size
    arrays = (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor | np.ndarray))
    return next((len(array) for array in arrays if array.ndim), 1)


def _candidates(part: Any, outermost: bool = False) -> list[int] | None:
    """List the sizes that a part allows, the likeliest first. None means that it allows any."""
    if _is_row(part):
        return [len(part)]
    if isinstance(part, Tensor | np.ndarray):
        return [len(part)] if part.ndim else None
    if isinstance(part, PackedSequence):
        return [int(part.batch_sizes[0])]
    if type(part) not in (list, tuple, dict) and (declared := _declared_size(part)) is not None:
        return [declared]
    if (fields := fields_of(part)) is not None:
        return _common(list(fields.values()))
    if not isinstance(part, list | tuple) or not part:
        return None
    # A list holds either the fields of a batch, such as inputs and targets, or its samples.
    as_fields = _common(part)
    if as_fields is None:
        return [len(part)]
    if outermost:
        # Up to three parts that agree on a size are taken for fields, such as a query and two
        # documents. More than that, alike in all but their shapes, are samples.
        is_samples = (not as_fields or len(part) > 3) and _is_ragged(part)
        return [len(part)] if is_samples else as_fields
    if not as_fields or isinstance(part[0], Mapping) or _is_ragged(part):
        return [len(part), *as_fields]
    return [*as_fields, len(part)]


def _is_row(part: Any) -> bool:
    """Return whether a part is a list of numbers or texts, by as many as a batch has fields."""
    return type(part) is list and bool(part) and _VALUES.issuperset(map(type, part[:16]))


def _declared_size(part: Any) -> int | None:
    """Return the size that a graph batch or a TensorDict states."""
    for name in ("num_graphs", "batch_size"):
        size = getattr(part, name, None)
        if isinstance(size, Size) and size:
            return size[0]
        if isinstance(size, int):
            return size
    return None


def _common(parts: Sequence[Any]) -> list[int] | None:
    common = None
    for part in parts:
        if (sizes := _candidates(part)) is not None:
            # Where several sizes fit, the later part decides, since targets tell more than inputs.
            common = sizes if common is None else [size for size in sizes if size in common]
            if not common:
                break
    return common


def _is_ragged(items: Sequence[Any]) -> bool:
    """Return whether the items are built alike, and differ in the shapes of their arrays."""
    shapes = set(map(_shapes, items))
    return len(shapes) > 1 and len({tuple(map(len, shape)) for shape in shapes}) == 1


def _shapes(part: Any) -> tuple[Any, ...]:
    """List the shapes of a part's arrays. A list of tokens is one."""
    if _is_row(part):
        return ((len(part),),)
    if not isinstance(part, list | tuple):
        if isinstance(part, Tensor) or (fields := fields_of(part)) is None:
            return (getattr(part, "shape", ()),)
        part = fields.values()
    return tuple(shape for item in part for shape in _shapes(item))


def map_batch(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Copy a batch's containers, with `change` applied to whatever has a ``to`` method."""
    if isinstance(batch, Tensor | PackedSequence):
        return change(batch)
    if isinstance(batch, list | tuple):
        is_flat = _VALUES.issuperset(map(type, batch))
        items = batch if is_flat else [map_batch(item, change) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    fields = fields_of(batch)
    if fields is None:
        return change(batch) if callable(getattr(batch, "to", None)) else batch
    return with_fields(batch, {key: map_batch(item, change) for key, item in fields.items()})


def with_fields(record: Any, fields: dict[Any, Any]) -> Any:
    """Return a copy of a record with other values. A mapping that is read-only becomes a dict."""
    if isinstance(record, tuple):
        return type(record)(*fields.values())
    is_read_only = isinstance(record, Mapping) and not isinstance(record, MutableMapping)
    if type(record) is dict or is_read_only:
        return fields
    result = copy.copy(record)
    for key, item in fields.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def mover(device: torch.device) -> Callable[[Any], Any] | None:
    """Return a function that puts a batch on `device`, or None if batches are always there."""
    if device.type == "cpu" and not torch.accelerator.is_available():
        return None
    if devices.copies_in_background(device):
        return _BackgroundMover(device)
    return lambda batch: map_batch(batch, lambda part: part.to(device))


class _BackgroundMover:
    """Copies through pinned memory, so that the host never waits for the device.

    The host runs ahead, so a large tensor on a stream of its own travels while the step before it
    computes.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._stream = self._module.Stream(device)

    def __call__(self, batch: Any) -> Any:
        return map_batch(batch, self._move)

    def _move(self, part: Any) -> Any:
        if not (isinstance(part, Tensor) and part.is_cpu and part.layout == torch.strided):
            return part.to(self._device)
        if type(part) is not Tensor or part.is_nested:
            return part.to(self._device, non_blocking=True)
        if not part.is_pinned():
            # Unlike pin_memory(), this takes an expanded tensor, and it keeps channels_last.
            part = torch.empty_like(part, pin_memory=True).copy_(part)
        if part.nbytes < _WORTH_A_STREAM:
            return part.to(self._device, non_blocking=True)
        with self._module.stream(self._stream):
            moved = part.to(self._device, non_blocking=True)
        computing = torch.accelerator.current_stream(self._device)
        computing.wait_stream(self._stream)
        moved.record_stream(computing)
        return moved
