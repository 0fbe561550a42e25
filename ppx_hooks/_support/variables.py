"""Read the variables of a script's own code, to name those that change and that nobody saves.

This serves only to explain, in ``ppx check`` and after `find_lr`. It writes nothing, and looks at a
sample of large containers.
"""

import collections
import contextlib
import functools
import itertools
import numbers
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ppx_hooks._support.models import modules
from ppx_hooks._support.objects.walk import attributes_of
from ppx_hooks._support.serialization.digests import digest

Named = tuple[str, Any]
IsForeign = Callable[[Any], bool]

#: Of a longer container, only so many items are looked at one by one.
MOST_ITEMS = 64
_MOST_OBJECTS = 200_000
_MOST_LEVELS = 6
_LARGEST_VARIABLE = 1 << 22  # A larger array is data, and too slow to read.
#: The attributes in which every module keeps its parameters, buffers, children and hooks.
MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}
_FRAMEWORK = frozenset(
    {"ppx_hooks", "pytorch_pfn_extras", "torch", "tqdm", *sys.stdlib_module_names}
)


def is_framework(module: Any) -> bool:
    """Return whether a module's name is one of Python's, torch's or the toolkit's."""
    return str(module).partition(".")[0] in _FRAMEWORK


def is_installed(module: Any) -> bool:
    """Return whether a module's name is one of those, or of any installed library."""
    file = attributes_of(sys.modules.get(str(module).partition(".")[0])).get("__file__") or ""
    return is_framework(module) or "site-packages" in file or "dist-packages" in file


def variables_below(
    roots: Iterable[Named], skipping: Iterable[Any], is_foreign: IsForeign = is_framework
) -> Iterator[tuple[str, Any, str]]:
    """Yield the name, the value and the `text_of` each variable that `roots` can reach.

    `is_foreign` says by a module's name whether to stay out of its functions and objects. A model's
    layers are entered whoever wrote them.
    """
    for name, value in _walk(roots, skipping, is_foreign):
        if (text := text_of(value)) is not None:
            yield name, value, text
        elif isinstance(value, list | dict | set | collections.deque):
            yield f"len({name})", value, str(len(value))
        elif isinstance(value, DataLoader):  # Asked for its state, torchdata's would start a pass.
            continue
        elif declares_state(value) and not _is_the_scripts(value, is_foreign):
            with contextlib.suppress(TypeError):  # Its state may be none that can be saved.
                yield f"{name}.state_dict()", value, f"#{digest(value.state_dict())}"


def declares_state(value: Any) -> bool:
    """Return whether an object can be saved and loaded, and is no part of the run itself."""
    kind = type(value)
    is_saved = all(callable(getattr(kind, n, None)) for n in ("state_dict", "load_state_dict"))
    return is_saved and not kind.__module__.startswith(("ppx_hooks.", "pytorch_pfn_extras."))


def text_of(value: Any) -> str | None:
    """Return a short text that stands for a value without parts. A digest starts with ``#``."""
    if value is None or isinstance(value, numbers.Number | np.generic):
        return str(value)
    if isinstance(value, str | bytes):
        return repr(value) if len(value) <= 40 else hashed(value)
    if isinstance(value, np.ndarray):
        return hashed(value.tolist()) if value.dtype.hasobject else hashed(value.tobytes())
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # It may have no plain data.
            own = modules.local_part(value.detach())
            return str(own.item()) if own.numel() == 1 else f"#{digest(own)}"
        return type(value).__name__
    state = generator_state(value) if not isinstance(value, types.ModuleType) else None
    return None if state is None else hashed(state)


def generator_state(value: Any) -> Any:
    """Return the state of a random generator, or of the module `random` or ``np.random``."""
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if value is np.random or isinstance(value, np.random.RandomState):
        return [np.asarray(part).tolist() for part in value.get_state()]
    if value is random or type(value) is random.Random:
        return value.getstate()
    return None


def hashed(value: Any) -> str:
    """Return a digest of bytes, or of how a value prints."""
    data = value if isinstance(value, bytes) else ascii(value).encode()
    return f"#{xxhash.xxh3_64_hexdigest(data)}"


def _walk(
    roots: Iterable[Named], skipping: Iterable[Any], is_foreign: IsForeign
) -> Iterator[Named]:
    """Yield each root and what it holds, the nearest first, but not through `skipping`."""
    seen = {id(thing): thing for thing in skipping}
    for root in (root for root in roots if not _is_data(root[1])):
        pending = collections.deque([(*root, 0)])
        while pending and len(seen) < _MOST_OBJECTS:
            name, value, level = pending.popleft()
            if id(value) in seen:
                continue
            if not isinstance(value, numbers.Number | str | None):  # Equal ones may be one object.
                seen[id(value)] = value
            yield name, value
            is_layer = isinstance(value, nn.Module)
            level += not is_layer  # A model's layers may lie at any depth.
            if level <= _MOST_LEVELS:
                parts = _parts_of(name, value, is_foreign)
                pending.extend((*p, level) for p in parts if is_layer or not _is_data(p[1]))


def _parts_of(name: str, value: Any, is_foreign: IsForeign) -> list[Named]:
    kind = type(value)
    if kind is types.FunctionType:
        return [] if is_foreign(value.__module__) else _variables_of(value)
    if kind is types.MethodType:
        return [(name, value.__self__)]
    if kind is functools.partial:
        return [(name, value.func), (f"{name}.args", value.args), (name, value.keywords)]
    if isinstance(value, dict | list | tuple | collections.deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        first = itertools.islice(items, MOST_ITEMS)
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
    elif not _is_the_scripts(value, is_foreign):
        return []
    parts = [(f"{name}.{key}", item) for key, item in own.items()]
    if kind.__module__ == "__main__":  # Its methods may count in a global variable.
        parts += [(name, m) for m in vars(kind).values() if type(m) is types.FunctionType]
    return parts


def _is_the_scripts(value: Any, is_foreign: IsForeign) -> bool:
    """Return whether an object's attributes count as variables of the script."""
    kind = type(value)
    is_holder = kind.__name__ in ("Namespace", "SimpleNamespace")
    return is_holder or isinstance(value, nn.Module) or not is_foreign(kind.__module__)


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
