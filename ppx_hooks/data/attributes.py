"""Notice and undo what iterating does to the attributes of a sampler or a stream.

No attribute goes into a checkpoint. A checksum tells whether a replay has brought them back, and
an undo in memory lets a look at the data, or a replay that failed, leave no trace.
"""

import collections
import contextlib
import copy
import io
import itertools
import os
import queue
import sys
import zlib
from collections.abc import Collection, Iterator
from multiprocessing import connection, queues
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset

from ppx_hooks._support.internals.data_loader import has_waiting_iterator
from ppx_hooks._support.reachable import (
    SCALARS,
    SHORT,
    attributes_of,
    is_foreign,
    members,
    reachable,
    slots_of,
)
from ppx_hooks._support.rng import Generator, GlobalGenerators, owned_generators

#: Copies of lists, by the id of each list.
Copies = dict[int, list[Any]]

_CONTAINERS = (list, dict, set, collections.deque)
_CHANNELS = (queue.Queue, queue.SimpleQueue, queues.Queue, connection.Connection)
_COMPARED = 1024  # A long container counts as unchanged if this many of its items are.
_LARGEST_ARRAY = 2**26  # In bytes. A larger one is the data itself, and too costly to copy.


def parts_of(root: Any, skip: Collection[Any] = ()) -> list[tuple[str, Any]]:
    """List the objects whose attributes may hold the place of `root` in its data."""
    skipped = set(map(id, skip))

    def enter(part: Any) -> bool:
        return id(part) not in skipped and not isinstance(part, nn.Module | Generator)

    return list(reachable(root, enter=enter))


def one_shots(root: Any, skip: Collection[Any] = ()) -> list[Any]:
    """List the Python generators, files and queues below `root`, whose reading has no undo."""
    parts = (part for _, part in parts_of(root, skip))
    return [part for part in parts if is_one_shot(part) or has_waiting_iterator(part)]


def is_one_shot(thing: Any) -> bool:
    """Return whether `thing` keeps its place where no attribute shows it."""
    if isinstance(thing, io.IOBase):
        return not thing.closed and not thing.writable()
    is_native = isinstance(thing, Iterator) and not attributes_of(thing) and not slots_of(thing)
    return is_native or isinstance(thing, _CHANNELS)


def checksum(root: Any, skip: Collection[Any] = ()) -> int:
    """Return a checksum of the numbers below `root`, and of a few items of each list or array."""
    total = 0
    for path, part in parts_of(root, skip):
        numbers = [(key, _summary(value)) for key, value in members(part) if type(key) in SCALARS]
        summary = [number for number in numbers if number[1] is not None], _summary(part)
        total += zlib.crc32(ascii((path, summary)).encode())
    return total


def _summary(value: Any, depth: int = 2) -> Any:
    """Describe a value in a time that does not depend on its size, alike in every process."""
    if isinstance(value, bool | int | float | np.number):
        return value
    if isinstance(value, Generator):  # Its state is saved elsewhere, but it must exist.
        return "generator"
    if isinstance(value, np.ndarray | torch.Tensor):
        if isinstance(value, torch.Tensor):
            if not value.is_cpu or value.layout != torch.strided or value.is_nested:
                return None
        elif value.dtype.hasobject:
            some = value[:: len(value) // 16 + 1].tolist() if value.ndim else None
            return value.shape, _summary(some, depth)
        if not all(value.shape) or not value.ndim:
            return value.tolist()
        middle = tuple(size // 2 for size in value.shape[1:])
        return value[(slice(None, None, len(value) // 16 + 1), *middle)].tolist()
    # A data frame keeps its rows where no attribute shows them.
    if (pd := sys.modules.get("pandas")) and isinstance(value, (pd.DataFrame, pd.Series)):
        return len(value), _summary(value.iloc[:: len(value) // 16 + 1].to_numpy().tolist(), depth)
    if isinstance(value, list | tuple) and depth:
        return len(value), [_of_item(item, depth - 1) for item in value[:: len(value) // 16 + 1]]
    if isinstance(value, dict) and depth and len(value) <= SHORT:
        return [_summary(item, depth - 1) for item in value.values()]
    return len(value) if isinstance(value, _CONTAINERS) else None


def _of_item(item: Any, depth: int) -> Any:
    """Describe a list's item well enough to show that the list has been shuffled."""
    if isinstance(item, os.PathLike):
        item = os.fspath(item)
    if isinstance(item, str | bytes):
        # A folder's name may differ from one machine to the next, so only a text's end counts.
        return item[-8:] if item[:1] in ("/", b"/") else item[-256:]
    summary = None if isinstance(item, dict) else _summary(item, depth)
    if summary is None and depth and not (is_foreign(item) or isinstance(item, nn.Module)):
        return [_of_item(field, depth - 1) for _, field in members(item)[:16]]
    return summary


class Undo:
    """Puts attributes, containers and arrays back as they are now, in place.

    Args:
        long: Whether to copy long lists and arrays too, which a stream may shuffle in place.
        shared: Whether to copy arrays that another process may write to.
        copies: Those of long lists. One that an earlier undo has left there is used if it holds.
    """

    def __init__(
        self,
        root: Any,
        skip: Collection[Any] = (),
        long: bool = True,
        shared: bool = True,
        copies: Copies | None = None,
    ) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._slots: list[tuple[Any, dict[str, Any]]] = []
        self._arrays: dict[int, tuple[Any, Any, str]] = {}
        for _, part in parts_of(root, skip):
            attributes = attributes_of(part)  # There may be none yet, if the class has defaults.
            self._containers.append((attributes, dict(attributes)))
            if isinstance(part, _CONTAINERS) and (long or len(part) <= SHORT):
                self._containers.append((part, _items_of(part, copies)))
            self._slots.append((part, slots_of(part)))
            for _, value in members(part):
                is_copied = _may_be_shuffled(value, _LARGEST_ARRAY if long else 8 * SHORT)
                if is_copied and (shared or not _may_be_shared(value)):
                    saved = value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)
                    self._arrays[id(value)] = value, saved, ascii(_summary(value))

    def __call__(self) -> None:
        for container, items in self._containers:
            if not _looks_the_same(container, items):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(items)
        for part, slots in self._slots:
            now = slots_of(part)
            for name, value in slots.items():
                if now.get(name) is not value:
                    object.__setattr__(part, name, value)
        for array, saved, summary in self._arrays.values():
            if array.shape == saved.shape and ascii(_summary(array)) != summary:
                array[...] = saved


class NewGenerators:
    """Takes back the attributes of objects that have made themselves a generator since now.

    An evaluation puts generators back, and one that it has made has no state to go back to.
    """

    def __init__(self, *roots: Any) -> None:
        self._roots, self._known = roots, owned_generators(roots).keys()
        self._undo = Undo(roots, long=False, shared=False)

    def __call__(self) -> bool:
        """Return whether there was anything to take back."""
        if has_new := not owned_generators(self._roots).keys() <= self._known:
            self._undo()
        return has_new


def make_generators(dataset: Any, collate: Any, is_batched: bool) -> None:
    """Collate a batch and drop it, so that generators which the first batch makes can be restored.

    Hugging Face's masking collator makes its own in that way, if it has a seed.
    """
    count, is_stream = 2 if is_batched else 1, isinstance(dataset, IterableDataset)
    if is_stream and one_shots(dataset):
        return
    generators = GlobalGenerators(owned_generators([dataset, collate]))
    # A corrupt sample is raised by the fetch that needs it.
    with generators.preserved(), contextlib.suppress(Exception):
        with contextlib.ExitStack() as stack:
            if is_stream:
                stack.callback(Undo(dataset))
                samples = list(itertools.islice(stack.enter_context(reading(dataset)), count))
            else:
                samples = [dataset[index] for index in range(count)]
        collate(samples if is_batched else samples[0])


@contextlib.contextmanager
def reading(iterable: Any) -> Iterator[Iterator[Any]]:
    """Give an iterator, and let it run its ``finally`` blocks before anything is undone."""
    iterator = (item for item in iterable)
    with contextlib.closing(iterator):
        yield iterator


def _items_of(container: Any, copies: Copies | None) -> Any:
    if isinstance(container, dict):
        return dict(container)
    if copies is None or type(container) is not list or len(container) <= _COMPARED:
        return tuple(container)
    # Comparing takes a twentieth of the time of copying, as long as the items are the same objects.
    with contextlib.suppress(Exception):  # Other items may not compare, as arrays do not.
        if copies[id(container)] == container:
            return copies[id(container)]
    copies[id(container)] = items = container.copy()
    return items


def _may_be_shared(array: Any) -> bool:
    return array.is_shared() if isinstance(array, torch.Tensor) else array.base is not None


def _may_be_shuffled(value: Any, largest: int) -> bool:
    if type(value) is torch.Tensor:
        is_dense = value.layout == torch.strided and not value.is_nested
        return value.is_cpu and is_dense and not value.requires_grad and value.nbytes <= largest
    return type(value) is np.ndarray and value.flags.writeable and value.nbytes <= largest


def _looks_the_same(container: Any, items: Any) -> bool:
    if len(container) != len(items):
        return False
    if isinstance(container, dict):
        some = itertools.islice(items.items(), _COMPARED)
        return all(key in container and container[key] is value for key, value in some)
    if isinstance(container, list):
        step = len(items) // _COMPARED + 1
        container, items = container[::step], items[::step]
    return all(a is b for a, b in zip(container, items[:_COMPARED], strict=False))
