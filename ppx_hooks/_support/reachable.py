"""Walk the objects that a loader holds: its samplers, datasets, transforms and their parts."""

import collections
import functools
import logging
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ppx_hooks._support.internals.data_loader import LIVE_ITERATOR

#: A container with more items than this holds samples, unless they are datasets or samplers.
SHORT = 64
SCALARS = (type(None), bool, int, float, complex, str, bytes)
_DEPTH, _WIDTH = 12, 2000
_PARTS = (Dataset, Sampler, DataLoader)  # These are followed however many there are.
_LEAVES = (*SCALARS, np.generic, np.ndarray, torch.Tensor, range)
#: What a loader may refer to, but what is no part of the data.
_FOREIGN = (type, types.ModuleType, logging.Logger, threading.Thread, torch.optim.Optimizer)


def reachable(
    root: object, name: str = "", enter: Callable[[Any], bool] = lambda _: True, depth: int = _DEPTH
) -> Iterator[tuple[str, Any]]:
    """Yield `root` and the objects below it, the nearest first, each with a path that names it.

    Numbers, text and arrays are left out. An object for which `enter` is false is left out too,
    with all that only it holds.
    """
    level, seen = [(name, root)], {id(root)}
    for _ in range(depth):
        if not level:
            return
        yield from level
        below = []
        for path, holder in level:
            for key, part in members(holder):
                if not isinstance(part, _LEAVES) and id(part) not in seen:
                    seen.add(id(part))
                    if not is_foreign(part) and enter(part):
                        below.append((f"{path}.{key}", part))
        level = below[:_WIDTH] + [pair for pair in below[_WIDTH:] if isinstance(pair[1], _PARTS)]


def is_foreign(part: object) -> bool:
    """Return whether `part` is no part of the data, although a loader refers to it."""
    # A dataset may hold the trainer, through which everything else could be reached.
    is_ours = str(type(part).__module__).startswith("ppx_hooks.") and not isinstance(part, Dataset)
    file_system = getattr(sys.modules.get("fsspec"), "AbstractFileSystem", ())
    return is_ours or isinstance(part, (*_FOREIGN, file_system))


def members(holder: Any) -> list[tuple[Any, Any]]:
    """List what an object holds directly, by key or by attribute."""
    if isinstance(holder, types.FunctionType):
        return list(zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True))
    if isinstance(holder, types.MethodType | types.BuiltinMethodType):
        return [("__self__", holder.__self__)]
    found: list[tuple[Any, Any]] = []
    if isinstance(holder, list | tuple | collections.deque):
        if len(holder) <= SHORT or isinstance(holder[0], _PARTS):
            found += enumerate(holder)
    elif isinstance(holder, dict):
        if len(holder) <= SHORT or isinstance(next(iter(holder.values())), _PARTS):
            found += holder.items()
    elif isinstance(holder, functools.partial):
        found += [("func", holder.func), ("args", holder.args), ("keywords", holder.keywords)]
    found += slots_of(holder).items()
    found += (item for item in attributes_of(holder).items() if item[0] != LIVE_ITERATOR)
    return found


def attributes_of(holder: Any) -> dict[str, Any]:
    """Return an object's ``__dict__``, without going through its ``__getattr__``."""
    try:
        attributes = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def slots_of(holder: Any) -> dict[str, Any]:
    """Return the attributes that an object keeps outside a ``__dict__``, and a closure's value."""
    values = {}
    kind: Any = type(holder)
    for name in _slot_names(kind):
        try:
            values[name] = object.__getattribute__(holder, name)
        except (AttributeError, ValueError):  # The slot or the cell is empty.
            continue
    return values


@functools.lru_cache(maxsize=512)
def _slot_names(kind: type) -> tuple[str, ...]:
    if kind is types.CellType:
        return ("cell_contents",)
    return tuple(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    )
