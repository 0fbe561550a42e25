"""Values by name, as short texts that are equal in two processes exactly if the values are."""

import collections
import contextlib
import inspect
import numbers
import random
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.parameter import is_lazy

from ppx_hooks._support.models import modules
from ppx_hooks._support.script_state import declares_state
from ppx_hooks._support.variables import Walk, is_framework
from ppx_hooks.batches.structure import fields_of
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.reporting.summaries import weigh

Values = dict[str, str]
_LONGEST_LIST = 64  # Of a longer container, only so many items are noted one by one.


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


def of_script(manager: ExtensionsManager) -> tuple[Values, list[str]]:
    """Return the variables that the script's code can reach, those nearest to the update first.

    Also name those that have the shape of a trained matrix, as an average or a teacher does.
    """
    roots: list[tuple[str, Any]] = [
        ("model" if name == "main" else name, model) for name, model in manager.models.items()
    ]
    handler = getattr(manager.trainer, "handler", None)
    roots += [("loss_fn", getattr(handler, "loss_fn", None)), ("handler", handler)]
    roots += [(entry.name, entry.given) for entry in manager.entries]
    roots += [*manager.state_objects.items(), ("loader", manager.loader), *_callers_variables()]
    own = [parameter for model in manager.models.values() for parameter in model.parameters()]
    shapes = {p.shape for p in own if p.requires_grad and not is_lazy(p) and p.ndim > 1}
    walk = Walk(is_framework, _LONGEST_LIST, [*own, *manager.optimizers.values()])
    found: Values = {}
    weights = []
    for name, value in walk.below(roots):
        if isinstance(value, Tensor) and is_lazy(value):
            continue
        if (text := _text_of(value)) is not None:
            found.setdefault(name, text)
            if isinstance(value, Tensor) and value.is_floating_point() and value.shape in shapes:
                weights.append(name)
        elif isinstance(value, list | dict | set | collections.deque):
            found.setdefault(f"len({name})", str(len(value)))
        elif declares_state(value) and not walk.enters(value):  # Such as a second optimizer.
            found.setdefault(f"{name}.state_dict()", _hash(_flat({"": value.state_dict()})))
    return found, weights


def _callers_variables() -> Iterator[tuple[str, Any]]:
    frame = inspect.currentframe()
    while frame is not None:
        if not is_framework(frame.f_globals.get("__name__")):
            yield from ((n, v) for n, v in list(frame.f_locals.items()) if not n.startswith("__"))
        frame = frame.f_back
