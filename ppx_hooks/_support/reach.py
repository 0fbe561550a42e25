"""The objects that a script's code can reach from its variables.

Asking the garbage collector would be complete, but takes a tenth of a second once torch is loaded.
"""

import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

_DEPTH = 5
_MOST = 2000
_LARGE = 200  # A container with more items than this holds data.
_OPAQUE = (type, types.ModuleType, Tensor, Optimizer, str, bytes, int, float, type(None))


def reachable(roots: Iterable[Any], skipping: Iterable[Any]) -> Iterator[Any]:
    """Yield the objects near `roots`, and then those near the variables of each calling function.

    The search does not go through the objects in `skipping`.
    """
    seen = {id(thing): thing for thing in skipping}
    for start in (list(roots), *_callers_variables()):
        pending = collections.deque((thing, 0) for thing in start)
        while pending:
            thing, depth = pending.popleft()
            if id(thing) in seen or issubclass(type(thing), _OPAQUE):
                continue
            seen[id(thing)] = thing
            yield thing
            if depth < _DEPTH and len(seen) < _MOST:
                pending.extend((held, depth + 1) for held in _held_by(thing))


def _callers_variables() -> Iterator[list[Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith("ppx_hooks."):
            yield [*frame.f_locals.values(), *_globals_used(frame.f_code, frame.f_globals)]
        frame = frame.f_back


def _globals_used(code: types.CodeType, known: dict[str, Any]) -> list[Any]:
    return [known[name] for name in code.co_names if name in known]


def _held_by(thing: Any) -> list[Any]:
    kind = type(thing)
    if kind is types.FunctionType:
        held = [*(thing.__defaults__ or ()), *_globals_used(thing.__code__, thing.__globals__)]
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                held.append(cell.cell_contents)
        return held
    if kind is types.MethodType:
        return [thing.__self__, thing.__func__]
    if kind is functools.partial:
        return [thing.func, *thing.args, *thing.keywords.values()]
    for container, items in ((dict, dict.values), (list, list.__iter__), (tuple, tuple.__iter__)):
        if issubclass(kind, container):
            return list(items(thing)) if len(thing) <= _LARGE else []
    attributes = list(attributes_of(thing).values())
    if issubclass(kind, nn.Module):  # Its ordered tables hold its layers, which may be thousands.
        return [value for value in attributes if not isinstance(value, dict)]
    return attributes


def attributes_of(thing: Any) -> dict[str, Any]:
    """Return an object's own attributes, without running any code of its class."""
    try:
        return dict(object.__getattribute__(thing, "__dict__"))
    except AttributeError:
        return {}
