"""Values by name, as short texts that are equal in two processes exactly if the values are."""

import collections
import contextlib
import functools
import inspect
import numbers
import random
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ppx_hooks._support import modules
from ppx_hooks._support.reach import attributes_of
from ppx_hooks.data.batches import fields_of
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.reporting.summaries import weigh

Values = dict[str, str]
_MOST_OBJECTS = 200_000
_MOST_LEVELS = 6
_LONGEST_LIST = 64  # Of a longer container, only the length is noted.
_LARGEST_VARIABLE = 1 << 22  # A larger array is data, and too slow to read.
_MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}
_LIBRARIES = frozenset(
    {"ppx_hooks", "pytorch_pfn_extras", "torch", "tqdm", *sys.stdlib_module_names}
)


# What the two lives must agree on.


def inputs_of_update(manager: ExtensionsManager) -> dict[str, Values]:
    """Return what the coming update is given."""
    generators = {"torch": torch.default_generator, "random": random, "numpy": np.random}
    groups = {
        f"{name}.param_groups[{number}]": {k: v for k, v in group.items() if k != "params"}
        for name, optimizer in manager.optimizers.items()
        for number, group in enumerate(getattr(optimizer, "param_groups", ()))
    }
    return {
        "batch": dict(_leaves("batch", manager.batch)),
        "random": {name: _hash(_generator_state(g)) for name, g in generators.items()},
        "hyperparameters": _flat(groups),
    }


def reports_of_update(manager: ExtensionsManager) -> dict[str, Values]:
    """Return the losses. Other reports may be times, which always differ."""
    own = {key: value for key, value in manager.observation.items() if key in manager.counts}
    return {"reports": _numbers(own)}


def results_of_update(manager: ExtensionsManager, prefixes: tuple[str, ...]) -> dict[str, Values]:
    """Return the state at the cut, and the scores of any evaluation before it."""
    names = {
        parameter: f"{model_name}.{key}"
        for model_name, model in manager.models.items()
        for key, parameter in model.named_parameters()
    }
    states = {
        f"{name}.state[{names.get(parameter, number)}]": state
        for name, optimizer in manager.optimizers.items()
        for number, (parameter, state) in enumerate(getattr(optimizer, "state", {}).items())
    }
    scores = {k: v for k, v in manager.observation.items() if str(k).startswith(prefixes)}
    return {
        "weights": _flat({name: model.state_dict() for name, model in manager.models.items()}),
        "optimizers": _flat(states),
        "scores": _numbers(scores),
    }


def _numbers(reports: Mapping[str, Any]) -> Values:
    return {key: repr(float(value)) for key, value, _ in weigh(reports, {})}


def _flat(named: Mapping[str, Any]) -> Values:
    return dict(leaf for name, value in named.items() for leaf in _leaves(name, value))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if (text := _text_of(value)) is not None:
        yield name, text
    elif (fields := fields_of(value)) is not None:
        for key, item in fields.items():
            yield from _leaves(f"{name}.{key}", item)
    elif isinstance(value, list | tuple):
        items = [leaf for n, item in enumerate(value) for leaf in _leaves(f"{name}[{n}]", item)]
        yield from items if len(items) <= _LONGEST_LIST else [(name, _hash(items))]


def _text_of(value: Any) -> str | None:
    """Return the text of a value that has no parts. Only a digest starts with ``#``."""
    if value is None or isinstance(value, numbers.Number | np.generic):
        return str(value)
    if isinstance(value, str | bytes):
        return repr(value) if len(value) <= 40 else _hash(value)
    if isinstance(value, np.ndarray):
        return _hash(value.tolist()) if value.dtype.hasobject else _hash(value.tobytes())
    if isinstance(value, Tensor):
        with contextlib.suppress(RuntimeError, TypeError, ValueError):  # It may have no plain data.
            flat = modules.local_part(value.detach()).to_dense().cpu().contiguous().reshape(-1)
            if flat.numel() == 1:
                return str(flat.item())
            return f"#{xxhash.xxh3_64_hexdigest(flat.view(torch.uint8).numpy())}"  # type: ignore[arg-type]
        return type(value).__name__
    state = _generator_state(value) if not isinstance(value, types.ModuleType) else None
    return None if state is None else _hash(state)


def _generator_state(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if value is np.random or isinstance(value, np.random.RandomState):
        return [np.asarray(part).tolist() for part in value.get_state()]
    if value is random or type(value) is random.Random:
        return value.getstate()
    return None


def _hash(value: Any) -> str:
    data = value if isinstance(value, bytes) else ascii(value).encode()
    return f"#{xxhash.xxh3_64_hexdigest(data)}"


# Where a cause may lie.


def of_script(manager: ExtensionsManager) -> Values:
    """Return the variables that the script's code can reach, those nearest to the update first."""
    roots: list[tuple[str, Any]] = [
        ("model" if name == "main" else name, model) for name, model in manager.models.items()
    ]
    handler = getattr(manager.trainer, "handler", None)
    roots += [("loss_fn", getattr(handler, "loss_fn", None)), ("handler", handler)]
    roots += [(entry.name, entry.given) for entry in manager.entries]
    roots += [*manager.state_objects.items(), ("loader", manager.loader), *_callers_variables()]
    found: Values = {}
    seen: dict[int, Any] = {}
    for root in roots:
        pending = collections.deque([(*root, 0)])
        while pending and len(seen) < _MOST_OBJECTS:
            name, value, level = pending.popleft()
            if isinstance(value, nn.Parameter) or _is_data(value) or id(value) in seen:
                continue
            if not isinstance(value, numbers.Number | str | None):  # Equal ones may be one object.
                seen[id(value)] = value
            if (text := _text_of(value)) is not None:
                found.setdefault(name, text)
                continue
            if isinstance(value, list | dict | set | collections.deque):
                found.setdefault(f"len({name})", str(len(value)))
            level += not isinstance(value, nn.Module)  # A model's layers may lie at any depth.
            if level <= _MOST_LEVELS:
                pending.extend((*part, level) for part in _parts_of(name, value))
    return found


def _is_data(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not nn.parameter.is_lazy(value) and value.numel() > _LARGEST_VARIABLE
    return isinstance(value, np.ndarray) and value.size > _LARGEST_VARIABLE


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _callers_variables() -> Iterator[tuple[str, Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        if not _is_library(frame.f_globals.get("__name__")):
            yield from ((n, v) for n, v in list(frame.f_locals.items()) if not n.startswith("__"))
        frame = frame.f_back


def _parts_of(name: str, value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if kind is types.FunctionType:
        return [] if _is_library(value.__module__) else _variables_of(value)
    if kind is types.MethodType:
        return [(name, value.__self__)]
    if kind is functools.partial:
        return [(name, value.func), (f"{name}.args", value.args), (name, value.keywords)]
    if isinstance(value, dict | list | tuple | collections.deque):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        if len(value) > _LONGEST_LIST:
            return []
        return [(f"{name}[{k!r}]", item) for k, item in items if isinstance(k, str | int)]
    if isinstance(value, type | types.ModuleType):
        return []
    own = attributes_of(value)
    if isinstance(value, nn.Module):
        own = {key: item for key, item in own.items() if key not in _MODULE_TABLES}
        own |= dict(value.named_buffers(recurse=False)) | dict(value.named_children())
    elif isinstance(value, DataLoader):
        own = {key: own.get(key) for key in ("dataset", "sampler", "batch_sampler", "collate_fn")}
    elif _is_library(kind.__module__) and kind.__name__ not in ("Namespace", "SimpleNamespace"):
        return []
    parts = [(f"{name}.{key}", item) for key, item in own.items()]
    if not _is_library(kind.__module__):  # Its methods may count in a global variable.
        methods = (m for m in vars(kind).values() if type(m) is types.FunctionType)
        parts += [(name, method) for method in methods if kind.__module__ == "__main__"]
    return parts


def _variables_of(function: types.FunctionType) -> list[tuple[str, Any]]:
    code, known = function.__code__, function.__globals__
    parts = [(name, known[name]) for name in code.co_names if name in known]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            parts.append((name, cell.cell_contents))
    parts += [(f"{code.co_name}.{key}", item) for key, item in vars(function).items()]
    return [*parts, (f"{code.co_name}.__defaults__", function.__defaults__)]
