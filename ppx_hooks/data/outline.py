"""Tell from an object's attributes whether it has changed, without reading its data.

A checksum covers the numbers and texts below the object, and a few items of each list or array.
"""

import collections
import inspect
import os
import queue
import sys
import sysconfig
import types
import zlib
from collections.abc import Collection, Iterable, Iterator
from multiprocessing import connection, queues
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, Sampler

from ppx_hooks._support.internals import hugging_face
from ppx_hooks._support.objects.walk import (
    SCALARS,
    SHORT,
    attributes_of,
    is_foreign,
    members,
    names_in,
    reachable,
    variables_of,
)
from ppx_hooks._support.rng import Generator
from ppx_hooks.data.loaders import has_state

#: How much of a pass must be made again to leave the same attributes behind.
Reread = Literal["set_epoch", "first", "whole"]

_CONTAINERS = (list, tuple, range, dict, set, collections.deque)
_QUEUES = (queue.Queue, queue.SimpleQueue, queues.Queue, queues.SimpleQueue, connection.Connection)
_READING = ("__iter__", "__next__", "__getitem__", "__call__")
_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def longest(first: Reread | None, second: Reread | None) -> Reread | None:
    """Return the one that reads more of a pass again."""
    return max(first, second, key=(None, *get_args(Reread)).index)


def parts_of(root: Any, skip: Collection[Any] = ()) -> list[tuple[str, Any]]:
    """List `root` and the objects below it that may hold its place in the data."""
    skipped = set(map(id, skip))

    def enter(part: Any) -> bool:
        return id(part) not in skipped and not isinstance(part, nn.Module | Generator)

    return [] if id(root) in skipped else list(reachable(root, enter=enter))


def hugging_face_streams(root: Any, skip: Collection[Any]) -> list[Any]:
    """List the streams of Hugging Face, which note their place but keep none for the next pass."""
    return [part for _, part in parts_of(root, skip) if hugging_face.is_stream(part)]


def with_steps(root: Any, skip: Collection[Any] = ()) -> list[tuple[str, Any]]:
    """As `parts_of`, with the steps of each stream of Hugging Face in place of its caches."""
    streams = hugging_face_streams(root, skip)
    steps = [*map(hugging_face.steps_of, streams)]
    return parts_of(root, [*skip, *streams]) + (parts_of(steps) if steps else [])


def checksum(root: Any, skip: Collection[Any] = ()) -> int:
    """Return a checksum of the attributes. Equal objects give the same one in every process."""
    return sum(
        zlib.crc32(ascii((path, key, summary)).encode())
        for path, part in with_steps(root, skip)
        for key, value in [*members(part), (None, part)]
        if type(key) in SCALARS and (summary := _summary(value)) is not None
    )


def checksum_of_lists(root: Any, skip: Collection[Any] = ()) -> int:
    """Return a checksum of the lists that a stream or a sampler is made of, such as its files.

    It leaves out all else, which may hold a time, a cache or the name of a machine.
    """

    def is_data(part: Any) -> bool:
        is_skipped = any(part is other for other in skip)
        return isinstance(part, Iterable) and not (is_skipped or isinstance(part, dict | nn.Module))

    values: list[Any] = []
    for _, part in reachable(root, enter=is_data):
        if hugging_face.is_stream(part):
            values += hugging_face.sources_of(part)
        elif not has_state(part):  # The lists of such a part are its buffers.
            values += attributes_of(part).values()
    lists = [v for v in values if isinstance(v, list | tuple | range) or _is_array(v)]
    return zlib.crc32(ascii([_summary(items) for items in lists if len(items)]).encode())


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0


def _summary(value: Any, depth: int = 2) -> Any:
    """Describe a value in a time that does not depend on its size."""
    if isinstance(value, bool | int | float | np.number | range):
        return value
    if isinstance(value, str | bytes | os.PathLike):
        text: Any = os.fspath(value)
        # A folder's name may differ from one machine to the next.
        return text.split(text[:1])[-1] if text[:1] in ("/", b"/") else _without_query(text)
    if isinstance(value, Generator):  # Its state is saved elsewhere, but it must exist.
        return "generator"
    if isinstance(value, np.ndarray | torch.Tensor):
        return _of_array(value, depth)
    # A data frame keeps its rows where no attribute shows them.
    if (pd := sys.modules.get("pandas")) and isinstance(value, (pd.DataFrame, pd.Series)):
        return len(value), _summary(value.iloc[:: len(value) // 16 + 1].to_numpy().tolist(), depth)
    if isinstance(value, list | tuple) and depth:
        return len(value), [_of_item(item, depth - 1) for item in value[:: len(value) // 16 + 1]]
    if isinstance(value, dict) and depth and len(value) <= SHORT:
        return [_summary(item, depth - 1) for item in value.values()]
    return len(value) if isinstance(value, _CONTAINERS) else None


def _without_query(text: str | bytes) -> str | bytes:
    """Return the end of a text. A URL loses its query, which may be a signature that expires."""
    is_url = isinstance(text, str) and "://" in text[:16]
    return (text.partition("?")[0] if is_url else text)[-256:]  # type: ignore[arg-type]


def _of_array(array: Any, depth: int) -> Any:
    if isinstance(array, torch.Tensor):
        if not array.is_cpu or array.layout != torch.strided or array.is_nested:
            return None
    elif array.dtype.hasobject:
        some = array[:: len(array) // 16 + 1].tolist() if array.ndim else None
        return array.shape, _summary(some, depth)
    if not all(array.shape) or not array.ndim:
        return array.tolist()
    middle = tuple(size // 2 for size in array.shape[1:])
    return array[(slice(None, None, len(array) // 16 + 1), *middle)].tolist()


def _of_item(item: Any, depth: int) -> Any:
    """Describe a list's item well enough to show that the list has been shuffled."""
    summary = _summary(item, depth)
    is_record = not (is_foreign(item) or isinstance(item, nn.Module | Dataset | Sampler))
    if summary is None and depth and is_record:
        return [_of_item(field, depth - 1) for _, field in members(item)[:16]]
    return summary


class MemoryWatch:
    """Finds out how much of one pass changes the attributes of a sampler or a stream."""

    def __init__(self, root: Any, skip: Collection[Any] = ()) -> None:
        self._root, self._skip = root, [*skip, *hugging_face_streams(root, skip)]
        self._iterators = self._held_iterators()
        self._at_start = self._latest = checksum(root, self._skip)
        self._after: dict[Reread, int] = {}

    def _held_iterators(self) -> list[Any]:
        parts = (part for _, part in parts_of(self._root, self._skip))
        return [part for part in parts if isinstance(part, Iterator) and not members(part)]

    def look(self, after: Reread) -> Reread | None:
        """Return the least part of the pass that leaves the attributes as they are now."""
        self._after[after] = self._latest = checksum(self._root, self._skip)
        # An iterator that outlasts the pass keeps its place where no attribute shows it.
        if after == "whole" and {*map(id, self._iterators)} & {*map(id, self._held_iterators())}:
            return "whole"
        if self._latest == self._at_start:
            return None
        return next(moment for moment, value in self._after.items() if value == self._latest)

    def has_changed_since(self) -> bool:
        """Return whether other code has changed the attributes since the pass ended."""
        return "whole" in self._after and checksum(self._root, self._skip) != self._latest


def named_values(root: Any) -> list[tuple[str, Any]]:
    """List the names that the code of `root` and its parts uses, each with what it stands for.

    The script's own code is followed into the functions that it calls. A name that is no
    variable, such as a function's own or an attribute's, stands for None.
    """
    found, seen = [], set()
    functions = [(code, part) for _, part in with_steps(root) for code in _code_of(part)]
    for function, owner in functions:
        if function in seen:
            continue
        seen.add(function)
        names = names_in(function.__code__)
        values = [(name, None) for name in (function.__name__, *names)] + variables_of(function)
        if not function.__code__.co_filename.startswith(_INSTALLED):
            holders = [owner, *(value for _, value in values if value is not None)]
            values += [pair for holder in holders for pair in _taken_from(holder, names)]
            functions += [(code, value) for _, value in values for code in _code_of(value)]
        found += values
    return found


def _code_of(thing: Any) -> list[types.FunctionType]:
    """List the functions that run when `thing` is called or read."""
    candidates = [thing, attributes_of(thing).get("__wrapped__")]
    candidates += (getattr(type(thing), name, None) for name in _READING)
    if isinstance(thing, types.MethodType | property | staticmethod | classmethod):
        candidates.append(thing.fget if isinstance(thing, property) else thing.__func__)
    return [code for code in candidates if isinstance(code, types.FunctionType)]


def _taken_from(holder: Any, names: list[str]) -> list[tuple[str, Any]]:
    """List what code with these names may take from a module, an object or a short dict."""
    if isinstance(holder, dict):
        return [(str(key), value) for key, value in members(holder)]
    return [(name, inspect.getattr_static(holder, name, None)) for name in names]


def holds_queue(root: Any) -> bool:
    """Return whether a stream may wait for what other code puts into a queue."""
    return any(isinstance(value, _QUEUES) for _, value in parts_of(root) + named_values(root))


def holds_iterator(root: Any) -> bool:
    """Return whether reading `root` may use up something that cannot be read again."""
    kinds = Iterator, *_QUEUES
    return any(isinstance(value, kinds) for _, value in parts_of(root) + named_values(root))
