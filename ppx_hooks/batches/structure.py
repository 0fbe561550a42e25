"""Batches of any nesting: their leaves, their size and their device.

A batch nests tuples, lists, mappings and dataclasses. `flatten` is the one walk over it. A tensor
or an array holds its samples along the first dimension. A list holds either fields, such as inputs
and targets, or one item for each sample, and `holds_samples` decides which.
"""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Size, Tensor
from torch.nn.utils.rnn import PackedSequence

from ppx_hooks._support.models import devices

#: The keys and indices that lead to a leaf.
Path = tuple[Any, ...]

ARRAYS = (Tensor, np.ndarray)
SCALARS = (numbers.Number, np.generic, str, bytes)

# Below this many bytes a copy is over about as soon as the calls that put it on another stream.
_WORTH_A_STREAM = 2**20
_VALUES = frozenset({int, float, bool, str, bytes})


def fields_of(batch: Any) -> Mapping[Any, Any] | None:
    """Return the named parts of a mapping, a namedtuple or a dataclass."""
    if isinstance(batch, Mapping):
        return batch
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return dict(zip(batch._fields, batch, strict=True))
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    return None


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


def is_sequence(part: Any) -> bool:
    """Return whether a part is a list or a tuple whose items have no names."""
    return isinstance(part, list | tuple) and not hasattr(part, "_fields")


def children(part: Any) -> Mapping[Any, Any] | None:
    """Return what a container holds, by name or by index. Anything else gives None."""
    if isinstance(part, Tensor):
        return None
    return dict(enumerate(part)) if is_sequence(part) else fields_of(part)


def with_children(part: Any, items: dict[Any, Any]) -> Any:
    """Return a container like `part` that holds other `children`."""
    return type(part)(list(items.values())) if is_sequence(part) else with_fields(part, items)


def flatten(
    batch: Any, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """Return a batch's leaves, and a function that builds the same containers around other leaves.

    Args:
        is_leaf: Picks containers that are to stay whole.
    """
    found, rebuild = flatten_by_path(batch, is_leaf)
    return list(found.values()), rebuild


def flatten_by_path(
    batch: Any, is_leaf: Callable[[Any], bool] | None = None
) -> tuple[dict[Path, Any], Callable[[Iterable[Any]], Any]]:
    """Like `flatten`, with each leaf under the keys that lead to it."""
    found: dict[Path, Any] = {}
    build = _flatten(batch, (), is_leaf, found)
    return found, lambda others: build(iter(others))


def _flatten(
    part: Any, path: Path, is_leaf: Callable[[Any], bool] | None, found: dict[Path, Any]
) -> Callable[[Iterator[Any]], Any]:
    items = None if is_leaf is not None and is_leaf(part) else children(part)
    if items is None:
        found[path] = part
        return next
    builders = {key: _flatten(item, (*path, key), is_leaf, found) for key, item in items.items()}
    return lambda rest: with_children(part, {key: build(rest) for key, build in builders.items()})


def leaves(batch: Any) -> Iterator[Any]:
    """Yield everything in a batch that is no container."""
    for leaf in flatten(batch, _is_row)[0]:
        yield from leaf if _is_row(leaf) else (leaf,)


def shallow_copy(batch: Any) -> Any:
    """Copy a batch's containers, so that code which takes out or replaces a part leaves it be."""
    return map_batch(batch, lambda part: part)


def cloned(batch: Any) -> Any:
    """Copy a batch's tensors too, for a pass that may write to them."""
    return map_batch(batch, lambda part: part.clone() if isinstance(part, Tensor) else part)


def map_batch(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Copy a batch's containers, with `change` applied to whatever has a ``to`` method."""

    def changed(leaf: Any) -> Any:
        if callable(getattr(leaf, "to", None)):
            return change(leaf)
        return list(leaf) if type(leaf) is list else leaf

    found, rebuild = flatten(batch, lambda part: isinstance(part, PackedSequence) or _is_row(part))
    return rebuild(map(changed, found))


def _is_row(part: Any) -> bool:
    """Return whether a part is a list of numbers or texts. It may be long, so no walk enters it."""
    return type(part) is list and bool(part) and _VALUES.issuperset(map(type, part))


def known_size(batch: Any) -> int | None:
    """Return the number of samples that all parts of a batch agree on, or None if there is none."""
    return next(iter(_sizes(batch, outermost=True) or ()), None)


def batch_size(batch: Any) -> int:
    """Return `known_size`; failing that the length of the first tensor or array; else 1."""
    size = known_size(batch)
    if size is not None:
        return size
    return next((len(leaf) for leaf in leaves(batch) if isinstance(leaf, ARRAYS) and leaf.ndim), 1)


def holds_samples(items: Sequence[Any], size: int) -> bool | None:
    """Return whether a list in a batch of `size` samples holds the samples, as opposed to fields.

    None means that the shapes do not settle it, as with two tensors of two rows each.
    """
    if len(items) != size:
        return False
    return True if _are_alike(items) and size not in (_common_sizes(items) or ()) else None


def look_like_samples(items: Sequence[Any], outermost: bool) -> bool:
    """Return the likelier reading of a list that could hold either samples or fields."""
    if outermost:  # Up to three parts are taken for fields, such as a query and two documents.
        return len(items) > 3 and _is_ragged(items)
    return _are_alike(items) and (isinstance(items[0], Mapping) or _is_ragged(items))


def declared_size(part: Any) -> int | None:
    """Return the size that a graph batch or a TensorDict states."""
    for name in ("num_graphs", "batch_size"):
        size = getattr(part, name, None)
        if isinstance(size, Size) and size:
            return size[0]
        if isinstance(size, int):
            return size
    return None


def _sizes(part: Any, outermost: bool = False) -> list[int] | None:
    """List the sizes that a part allows, the likeliest first. None means that it allows any."""
    if isinstance(part, ARRAYS):
        return [part.size(0) if isinstance(part, Tensor) else len(part)] if part.ndim else None
    if isinstance(part, PackedSequence):
        return [int(part.batch_sizes[0])]
    if not is_sequence(part):
        if (declared := declared_size(part)) is not None:
            return [declared]
        return _common_sizes((fields_of(part) or {}).values())
    if (as_fields := None if _is_row(part) else _common_sizes(part)) is None:
        return [len(part)] if part else None
    if not as_fields:
        return [len(part)] if not outermost or _is_ragged(part) else []
    is_samples = look_like_samples(part, outermost)
    return [len(part), *as_fields] if is_samples else [*as_fields, len(part)]


def _common_sizes(parts: Iterable[Any]) -> list[int] | None:
    common = None
    for part in parts:
        if (sizes := _sizes(part)) is not None:
            # Where several sizes fit, the later part decides, since targets tell more than inputs.
            common = sizes if common is None else [size for size in sizes if size in common]
            if not common:
                break
    return common


def _are_alike(items: Sequence[Any]) -> bool:
    """Return whether the items are of one kind, as samples are. Any of them may be None."""
    kinds = {
        (type(item), getattr(item, "ndim", 0), getattr(item, "dtype", None))
        if not isinstance(item, SCALARS)
        else SCALARS
        for item in items
        if item is not None
    }
    return len(kinds) <= 1


def _is_ragged(items: Sequence[Any]) -> bool:
    """Return whether the items are built alike, and differ in the shapes of their arrays."""
    shapes = {tuple(map(_shape, flatten(item, _is_row)[0])) for item in items}
    return len(shapes) > 1 and len({tuple(map(len, shape)) for shape in shapes}) == 1


def _shape(leaf: Any) -> tuple[int, ...]:
    return (len(leaf),) if type(leaf) is list else getattr(leaf, "shape", ())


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
