"""The variables of a script's own code, by name: what a run changes without being told of it."""

import collections
import contextlib
import functools
import itertools
import numbers
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ppx_hooks._support.reach import attributes_of

Named = tuple[str, Any]

#: The attributes in which every module keeps its parameters, buffers, children and hooks.
MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}
_MOST_OBJECTS = 200_000
_MOST_LEVELS = 6
_LARGEST_VARIABLE = 1 << 22  # A larger array is data, and too slow to read.
_FRAMEWORK = frozenset(
    {"ppx_hooks", "pytorch_pfn_extras", "torch", "tqdm", *sys.stdlib_module_names}
)


def is_framework(module: Any) -> bool:
    """Return whether a module's name is one of Python's, torch's or the toolkit's."""
    return str(module).partition(".")[0] in _FRAMEWORK


class Walk:
    """Goes from object to object, and from a function to the variables that it uses.

    Args:
        is_foreign: Says by a module's name whether to stay out of its functions and objects. A
            model's layers are entered whoever wrote them.
        most_items: How many items of a container to look at.
        skipping: Objects to leave out, with all that only they hold.
    """

    def __init__(
        self, is_foreign: Callable[[Any], bool], most_items: int, skipping: Iterable[Any]
    ) -> None:
        self._is_foreign, self._most_items = is_foreign, most_items
        self._seen = {id(thing): thing for thing in skipping}

    def below(self, roots: Iterable[Named]) -> Iterator[Named]:
        """Yield each root and what it holds, the nearest first."""
        for root in (root for root in roots if not _is_data(root[1])):
            pending = collections.deque([(*root, 0)])
            while pending and len(self._seen) < _MOST_OBJECTS:
                name, value, level = pending.popleft()
                if id(value) in self._seen:
                    continue
                if not isinstance(value, numbers.Number | str | None):  # Equal ones may be one.
                    self._seen[id(value)] = value
                yield name, value
                level += not isinstance(value, nn.Module)  # A model's layers may lie at any depth.
                if level <= _MOST_LEVELS:
                    parts = self._parts_of(name, value)
                    is_layer = isinstance(value, nn.Module)
                    pending.extend((*p, level) for p in parts if is_layer or not _is_data(p[1]))

    def _parts_of(self, name: str, value: Any) -> list[Named]:
        kind = type(value)
        if kind is types.FunctionType:
            return [] if self._is_foreign(value.__module__) else _variables_of(value)
        if kind is types.MethodType:
            return [(name, value.__self__)]
        if kind is functools.partial:
            return [(name, value.func), (f"{name}.args", value.args), (name, value.keywords)]
        if isinstance(value, dict | list | tuple | collections.deque):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            first = itertools.islice(items, self._most_items)
            return [(f"{name}[{k!r}]", item) for k, item in first if isinstance(k, str | int)]
        if isinstance(value, type | types.ModuleType | Tensor):
            return []
        own = attributes_of(value)
        if isinstance(value, nn.Module):
            own = {k: v for k, v in own.items() if k not in MODULE_TABLES and not _is_data(v)}
            own |= dict(value.named_parameters(recurse=False))
            own |= dict(value.named_buffers(recurse=False)) | dict(value.named_children())
        elif isinstance(value, DataLoader):
            own = {k: own.get(k) for k in ("dataset", "sampler", "batch_sampler", "collate_fn")}
        elif not self.enters(value):
            return []
        parts = [(f"{name}.{key}", item) for key, item in own.items()]
        if kind.__module__ == "__main__":  # Its methods may count in a global variable.
            parts += [(name, m) for m in vars(kind).values() if type(m) is types.FunctionType]
        return parts

    def enters(self, value: Any) -> bool:
        """Return whether an object's attributes count as variables of the script."""
        kind = type(value)
        is_holder = kind.__name__ in ("Namespace", "SimpleNamespace")
        return is_holder or isinstance(value, nn.Module) or not self._is_foreign(kind.__module__)


def _is_data(value: Any) -> bool:
    if isinstance(value, Tensor):
        is_weight = isinstance(value, nn.Parameter) or nn.parameter.is_lazy(value)
        return not is_weight and value.numel() > _LARGEST_VARIABLE
    return isinstance(value, np.ndarray) and value.size > _LARGEST_VARIABLE


def _variables_of(function: types.FunctionType) -> list[Named]:
    code, known = function.__code__, function.__globals__
    parts = [(name, known[name]) for name in code.co_names if name in known]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            parts.append((name, cell.cell_contents))
    parts += [(f"{code.co_name}.{key}", item) for key, item in vars(function).items()]
    return [*parts, (f"{code.co_name}.__defaults__", function.__defaults__)]
