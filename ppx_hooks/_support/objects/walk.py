"""Walk what an object holds, such as the samplers, datasets and transforms of a loader."""

import collections
import contextlib
import functools
import logging
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ppx_hooks._support.internals.data_loader import LIVE_ITERATOR

Named = tuple[str, Any]

#: A container with more items than this holds samples, unless they are datasets or samplers.
SHORT = 64
SCALARS = (type(None), bool, int, float, complex, str, bytes)
_DEPTH, _WIDTH = 12, 2000
_PARTS = (Dataset, Sampler, DataLoader)  # These are followed however many there are.
_LEAVES = (*SCALARS, np.generic, np.ndarray, torch.Tensor, range)
#: What a loader may refer to, but what is no part of the data.
_FOREIGN = (type, types.ModuleType, logging.Logger, threading.Thread, torch.optim.Optimizer)


def walk(
    roots: Iterable[Named],
    parts_of: Callable[[str, Any], Iterable[Named]],
    depth: int = _DEPTH,
    width: int = _WIDTH,
) -> Iterator[Named]:
    """Yield the roots and what `parts_of` finds below them, the nearest first.

    Each object comes once. Numbers and texts come every time, since equal ones may be one object.
    """
    level = list(roots)
    seen = {id(value): value for _, value in level}
    for _ in range(depth):
        yield from level
        below = []
        for path, part in (named for holder in level for named in parts_of(*holder)):
            if isinstance(part, SCALARS) or id(part) not in seen:
                seen[id(part)] = part
                below.append((path, part))
        level = below[:width] + [named for named in below[width:] if isinstance(named[1], _PARTS)]
        if not level:
            return


def reachable(
    root: object, name: str = "", enter: Callable[[Any], bool] = lambda _: True, depth: int = _DEPTH
) -> Iterator[Named]:
    """Yield `root` and the objects below it, each with a path that names it.

    Numbers, text and arrays are left out. An object for which `enter` is false is left out too,
    with all that only it holds.
    """

    def parts_of(path: str, holder: Any) -> Iterator[Named]:
        for key, part in members(holder):
            if not (isinstance(part, _LEAVES) or is_foreign(part)) and enter(part):
                yield f"{path}.{key}", part

    return walk([(name, root)], parts_of, depth)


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
    found += _slots_of(holder).items()
    found += (item for item in attributes_of(holder).items() if item[0] != LIVE_ITERATOR)
    return found


def variables_of(function: types.FunctionType) -> list[Named]:
    """List the globals that a function names, the variables of its closure, and its defaults."""
    code, known = function.__code__, function.__globals__
    found = [(name, known[name]) for name in names_in(code) if name in known]
    for name, cell in members(function):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found.append((name, cell.cell_contents))
    defaults = enumerate(function.__defaults__ or ())
    return found + [(f"{code.co_name}.__defaults__[{n}]", value) for n, value in defaults]


def names_in(code: types.CodeType) -> list[str]:
    """List the globals and attributes that some code names, also in its inner functions."""
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for nested in inner for name in names_in(nested))]


def attributes_of(holder: Any) -> dict[str, Any]:
    """Return an object's ``__dict__``, without going through its ``__getattr__``."""
    try:
        attributes = object.__getattribute__(holder, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _slots_of(holder: Any) -> dict[str, Any]:
    """Return the attributes that an object keeps outside a ``__dict__``, and a closure's value."""
    values = {}
    kind: Any = type(holder)
    for name in _slot_names(kind):
        with contextlib.suppress(AttributeError, ValueError):  # The slot or the cell is empty.
            values[name] = object.__getattribute__(holder, name)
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
