"""Take back what a trial has done to the variables of the script, which no checkpoint holds."""

import collections
import contextlib
import copy
import functools
import numbers
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from ppx_hooks._support.models import buffers, modules
from ppx_hooks._support.reachable import attributes_of
from ppx_hooks._support.rng import Generator, Generators
from ppx_hooks._support.serialization import members
from ppx_hooks._support.variables import MODULE_TABLES, Walk, is_framework

_MOST_ITEMS = 10_000
_CONTAINERS = (list, dict, set, collections.deque)
_DATA = (numbers.Number, np.generic, str, type(None), Tensor, np.ndarray, tuple, *_CONTAINERS)


@contextlib.contextmanager
def variables_kept(roots: Iterable[Any], skipping: Iterable[Any]) -> Iterator[None]:
    """Put back after a block the variables that `roots` can reach, other than through `skipping`.

    An installed library's object may be a client or a logger, whose attributes must not go back.
    It is restored only if it is a layer or a generator, or declares a ``state_dict``.
    """
    walk = Walk(_is_installed, _MOST_ITEMS, skipping)
    with contextlib.ExitStack() as stack:
        for _, value in walk.below(("", root) for root in roots):
            _keep(value, walk, stack)
        yield


@functools.cache
def _is_installed(module: Any) -> bool:
    file = attributes_of(sys.modules.get(str(module).partition(".")[0])).get("__file__") or ""
    return is_framework(module) or "site-packages" in file or "dist-packages" in file


def _keep(value: Any, walk: Walk, stack: contextlib.ExitStack) -> None:
    if isinstance(value, Tensor):
        if not (nn.parameter.is_lazy(value) or value.is_meta or value.layout != torch.strided):
            stack.callback(_restore_tensor, value, aside(value.detach()))
    elif isinstance(value, np.ndarray):
        if value.flags.writeable and not isinstance(value, np.memmap):
            stack.callback(np.copyto, value, value.copy())
    elif isinstance(value, Generator):
        with contextlib.suppress(NotImplementedError):  # The system's generator has no state.
            stack.enter_context(Generators({"": value}).preserved())
    elif type(value) in (*_CONTAINERS, collections.defaultdict, collections.OrderedDict):
        stack.callback(_restore_items, value, copy.copy(value))
    elif type(value) is types.FunctionType:
        if not _is_installed(value.__module__):
            _keep_variables(value, stack)
    elif isinstance(value, type | types.ModuleType | DataLoader | Dataset | Sampler):
        return
    elif walk.enters(value):
        own = attributes_of(value)
        stack.callback(_restore_names, own, dict(own), None)
        for name in MODULE_TABLES if isinstance(value, nn.Module) else ():
            if isinstance(table := own.get(name), dict):  # A first pass may register a hook.
                stack.callback(_drop_additions, table, set(table))
    elif declares_state(value):
        stack.callback(members.load, value, copy.deepcopy(members.state_of(value)))


def declares_state(value: Any) -> bool:
    """Return whether an object can be saved and loaded, and is no part of the run itself."""
    kind = type(value)
    is_saved = all(callable(getattr(kind, n, None)) for n in ("state_dict", "load_state_dict"))
    return is_saved and not kind.__module__.startswith(("ppx_hooks.", "pytorch_pfn_extras."))


def aside(tensor: Tensor) -> Tensor:
    """Return a copy that waits on the host, where there is more room, or else as a shard."""
    return tensor.clone() if modules.is_sharded(tensor) else tensor.to("cpu", copy=True)


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    saved = saved.to(tensor.device)
    # A tensor that has not changed may be mapped from a file, and cannot be written to.
    if not torch.equal(modules.local_part(tensor.detach()), modules.local_part(saved)):
        buffers.overwrite(tensor, saved)


def _restore_items(container: Any, saved: Any) -> None:
    def identities(items: Any) -> list[int]:
        return list(map(id, [*items, *items.values()] if isinstance(items, dict) else items))

    if identities(container) == identities(saved):  # Another thread may be reading it.
        return
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(saved)


def _keep_variables(function: types.FunctionType, stack: contextlib.ExitStack) -> None:
    known, names = function.__globals__, function.__code__.co_names
    stack.callback(_restore_names, known, {n: known[n] for n in names if n in known}, names)
    stack.callback(_restore_names, vars(function), dict(vars(function)), None)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            if isinstance(cell.cell_contents, _DATA):
                stack.callback(setattr, cell, "cell_contents", cell.cell_contents)


def _restore_names(now: dict[str, Any], saved: dict[str, Any], names: Iterable[str] | None) -> None:
    """Restore what held data. Other names may hold wrappers, which their owners put on and off."""
    for name in list(saved | now if names is None else names):
        if name in saved and isinstance(saved[name], _DATA):
            now[name] = saved[name]
        elif name not in saved and name in now and isinstance(now[name], _DATA):
            del now[name]


def _drop_additions(table: dict[Any, Any], keys: set[Any]) -> None:
    for key in table.keys() - keys:
        del table[key]
