"""Batches of any nesting: their leaves, their size and their device.

A batch nests tuples, lists, mappings and dataclasses, and `walk` is the one recursion over it. A
tensor or an array holds its samples along the first dimension. A list holds either fields, such as
inputs and targets, or one item for each sample, and `holds_samples` decides which.
"""

import copy
import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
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


def is_sequence(part: Any) -> bool:
    """Return whether a part is a list or a tuple whose items have no names."""
    return isinstance(part, list | tuple) and not hasattr(part, "_fields")


def children(part: Any) -> Mapping[Any, Any] | None:
    """Return what a container holds, by name or by index. Anything else gives None."""
    if isinstance(part, Tensor):
        return None
    return dict(enumerate(part)) if is_sequence(part) else fields_of(part)


def with_children(part: Any, items: dict[Any, Any]) -> Any:
    """Return a copy of a container with other `children`. A read-only mapping becomes a dict."""
    if isinstance(part, list | tuple):
        values = list(items.values())
        return type(part)(values) if is_sequence(part) else type(part)(*values)
    if type(part) is dict or (isinstance(part, Mapping) and not isinstance(part, MutableMapping)):
        return items
    result = copy.copy(part)
    for key, item in items.items():
        if isinstance(result, MutableMapping):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


def walk(
    part: Any,
    at_leaf: Callable[[Any, Path], Any],
    at_container: Callable[[Any, dict[Any, Any]], Any] = with_children,
    inside: Callable[[Any], Mapping[Any, Any] | None] = children,
    path: Path = (),
) -> Any:
    """Return the containers of a batch around ``at_leaf(leaf, path)`` for each of its leaves.

    Args:
        at_container: Makes the result for a container from those for its children.
        inside: Gives the children of a part, or None for a leaf.
    """
    if (items := inside(part)) is None:
        return at_leaf(part, path)
    done = {k: walk(item, at_leaf, at_container, inside, (*path, k)) for k, item in items.items()}
    return at_container(part, done)


def by_path(batch: Any, inside: Callable[[Any], Any] = children) -> dict[Path, Any]:
    """Return the leaves of a batch, each under the keys that lead to it."""
    found: dict[Path, Any] = {}
    walk(batch, lambda leaf, path: found.setdefault(path, leaf), lambda *_: None, inside)
    return found


def indexing(path: Path) -> str:
    """Return a path as Python indexes by it, such as ``['logits'][0]``."""
    return "".join(f"[{key!r}]" for key in path)


def leaves(batch: Any) -> Iterator[Any]:
    """Yield everything in a batch that is no container."""
    for leaf in by_path(batch, _unless_row).values():
        yield from leaf if type(leaf) is list else (leaf,)


def shallow_copy(batch: Any) -> Any:
    """Copy a batch's containers, so that code which takes out or replaces a part leaves it be."""
    return map_batch(batch, lambda part: part)


def cloned(batch: Any) -> Any:
    """Copy a batch's tensors too, for a pass that may write to them."""
    return map_batch(batch, lambda part: part.clone() if isinstance(part, Tensor) else part)


def map_batch(batch: Any, change: Callable[[Any], Any]) -> Any:
    """Copy a batch's containers, with `change` applied to whatever has a ``to`` method."""

    def changed(leaf: Any, path: Path) -> Any:
        if callable(getattr(leaf, "to", None)):
            return change(leaf)
        return list(leaf) if type(leaf) is list else leaf

    def inside(part: Any) -> Mapping[Any, Any] | None:
        return None if isinstance(part, PackedSequence) else _unless_row(part)

    return walk(batch, changed, inside=inside)


def _unless_row(part: Any) -> Mapping[Any, Any] | None:
    """Like `children`, but a list of numbers or texts is a leaf, since it may be long."""
    is_row = type(part) is list and part and _VALUES.issuperset(map(type, part))
    return None if is_row else children(part)


def known_size(batch: Any) -> int | None:
    """Return the number of samples that all parts of a batch agree on, or None if there is none."""
    return next(iter(_sizes(batch) or ()), None)


def batch_size(batch: Any) -> int:
    """Return `known_size`; failing that the length of the first tensor or array; else 1."""
    size = known_size(batch)
    if size is not None:
        return size
    return next((len(leaf) for leaf in leaves(batch) if isinstance(leaf, ARRAYS) and leaf.ndim), 1)


def holds_samples(lists: Sequence[Any], sizes: Sequence[int]) -> bool | None:
    """Return whether the lists at one place in batches of these sizes hold samples, not fields.

    None means that the shapes do not settle it, as with two tensors of two rows each.
    """
    lengths = list(map(len, lists))
    if len(set(lengths)) > 1 or lengths != list(sizes):
        return len(set(lengths)) > 1
    for items in lists:
        if _are_alike(items) and len(items) not in (_sizes(dict(enumerate(items))) or ()):
            return True
    return None


def look_like_samples(items: Sequence[Any], outermost: bool) -> bool:
    """Return the likelier reading of a list that could hold either samples or fields."""
    if outermost:  # Up to three parts are taken for fields, such as a query and two documents.
        return len(items) > 3 and _is_ragged(items)
    return _are_alike(items) and (isinstance(items[0], Mapping) or _is_ragged(items))


def declared_size(part: Any) -> int | None:
    """Return the size that a graph batch, a TensorDict or a packed sequence states."""
    if isinstance(part, PackedSequence):
        return int(part.batch_sizes[0])
    for name in ("num_graphs", "batch_size"):
        size = getattr(part, name, None)
        if isinstance(size, Size) and size:
            return size[0]
        if isinstance(size, int):
            return size
    return None


def _sizes(batch: Any) -> list[int] | None:
    """List the sizes that a batch allows, the likeliest first. None means that it allows any."""

    def inside(part: Any) -> Mapping[Any, Any] | None:
        return _unless_row(part) if isinstance(part, Tensor) or not declared_size(part) else None

    def of_leaf(leaf: Any, path: Path) -> list[int] | None:
        if type(leaf) is list or (isinstance(leaf, ARRAYS) and leaf.ndim):
            return [leaf.size(0) if isinstance(leaf, Tensor) else len(leaf)]
        return None if (size := declared_size(leaf)) is None else [size]

    def of_container(part: Any, sizes: dict[Any, list[int] | None]) -> list[int] | None:
        stated = [own for own in sizes.values() if own is not None]
        # Where several sizes fit, the last part decides, since targets tell more than inputs.
        as_fields = [n for n in stated[-1] if all(n in own for own in stated)] if stated else None
        if not (is_sequence(part) and part):
            return as_fields
        if not as_fields:
            return [len(part)] if as_fields is None or part is not batch or _is_ragged(part) else []
        is_samples = look_like_samples(part, part is batch)
        return [len(part), *as_fields] if is_samples else [*as_fields, len(part)]

    return walk(batch, of_leaf, of_container, inside)  # type: ignore[no-any-return]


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
    shapes = {tuple(map(_shape, by_path(item, _unless_row).values())) for item in items}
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
