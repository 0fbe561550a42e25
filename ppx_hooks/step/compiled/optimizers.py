"""Optimizers as inputs of a graph: their state, and their hyperparameters in one vector."""

import collections
import contextlib
import functools
import itertools
import numbers
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ppx_hooks._support.internals import steps
from ppx_hooks._support.models import modules
from ppx_hooks.step.compiled.scalars import ScalarsAsTensors
from ppx_hooks.step.stepper import needs_closure

# These choose among implementations. The compiler is given the one that loops over the tensors.
_IMPLEMENTATION = {"foreach": False, "fused": False, "capturable": False}
_INPUT = "an input"
_flattened = itertools.chain.from_iterable


class MissingStateError(Exception):
    """An optimizer's step would create state, which only an eager step can keep."""


def why_not_traceable(optimizers: Sequence[Optimizer]) -> str | None:
    """Say why the step of one of the optimizers cannot be part of a graph, if that is so."""
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if needs_closure(optimizer):
            return f"{name} computes the loss itself"
        if steps.bare_step(optimizer) is None:
            return f"the step of {name} is not torch's own, and may keep state in Python"
        if any(map(modules.is_sharded, modules.parameters_of(optimizer))):
            return "the parameters are sharded"
    if len({p.device for each in optimizers for p in modules.parameters_of(each)}) > 1:
        return "the parameters are on several devices"
    return None


class OptimizerInputs:
    """Keeps the inputs of a graph in line with some optimizers, at a few microseconds a step.

    Attributes:
        parameters: Those of all groups, in order.
        tensors: The state, any hyperparameters that are tensors, and the vector of the others.
        layout: Everything else about the optimizers. A graph serves only one layout.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = optimizers
        self._bind()

    def refresh(self) -> None:
        """Follow whatever has changed in the optimizers since the last call."""
        found: list[Any] = []
        for optimizer in self.optimizers:
            found += _flattened(map(dict.values, optimizer.state.values()))
            for group in optimizer.param_groups:
                found += group["params"]
                found.append(group)
        if len(found) != len(self._found) or not all(map(operator.is_, found, self._found)):
            return self._bind()
        for counters in self._equal_counters:
            if len(set(map(Tensor.item, counters))) > 1:
                return self._bind()
        for group, seen, rate in self._seen:
            if rate is not None and type(group["lr"]) is float:
                self._numbers[rate] = seen["lr"] = group["lr"]
            if len(group) != len(seen) or not all(map(operator.is_, group.values(), seen.values())):
                return self._read_groups()
        return None

    def _bind(self) -> None:
        self.parameters = [parameter for parameter, _ in self._with_states()]
        self._found: list[Any] = []
        for optimizer in self.optimizers:
            self._found += _flattened(map(dict.values, optimizer.state.values()))
            self._found += _flattened([*group["params"], group] for group in optimizer.param_groups)
        # By position and by name, since a resumed optimizer lists its state in another order.
        self._slots = [
            (number, key, value)
            for number, (parameter, state) in enumerate(self._with_states())
            for key, value in sorted(state.get(parameter, {}).items())
        ]
        by_value: dict[float, dict[int, Tensor]] = {}
        for number, key, value in self._slots:
            if key == "step" and isinstance(value, Tensor) and value.is_cpu:
                by_value.setdefault(value.item(), {})[number] = value
        self._equal_counters = [list(equal.values()) for equal in by_value.values()]
        self._first_equal = {number: min(equal) for equal in by_value.values() for number in equal}
        forms = [(number, key, described(value)) for number, key, value in self._slots]
        self._state_layout = forms, self._first_equal
        self._group_layout: Any = None
        self._read_groups()

    def _with_states(self) -> Iterator[tuple[Tensor, Any]]:
        return ((p, o.state) for o in self.optimizers for p in modules.parameters_of(o))

    def _read_groups(self) -> None:
        """Put the numbers that are above 0 into the vector. A step may branch on the others."""
        values: list[float] = []
        tensors: list[Tensor] = []

        def read(value: Any, is_rate: bool = False) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(read, value))
            if isinstance(value, Tensor):
                tensors.append(value)
                return described(value)
            if not isinstance(value, bool) and isinstance(value, numbers.Real):
                if is_rate or float(value) > 0:
                    values.append(float(value))
                    return _INPUT
            return value

        layout, self._seen = [], []
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                rate = None if isinstance(group["lr"], Tensor) else len(values)
                names = sorted(optimizer.defaults.keys() & group.keys() - _IMPLEMENTATION.keys())
                own = {"lr": read(group["lr"], True)}
                own |= {name: read(group[name]) for name in names if name != "lr"}
                layout.append((type(optimizer).__name__, len(group["params"]), own))
                self._seen.append((group, dict(group), rate))
        if layout != self._group_layout:
            self._group_layout = layout
            self._vector = torch.zeros(len(values), dtype=torch.float64, device="cpu")
            self._numbers = self._vector.numpy()
            self.layout = sys.intern(repr((layout, self._state_layout)))
        self._numbers[:] = values
        state = [value for _, _, value in self._slots if isinstance(value, Tensor)]
        self.tensors = [*state, *tensors, self._vector]

    @property
    def lack_state(self) -> bool:
        """Whether no optimizer has stepped yet, and the first step will create state."""
        return not self._slots and any(map(_keeps_state, self.optimizers))

    def after_step(self) -> None:
        """Do what follows an optimizer's own step."""
        for optimizer in self.optimizers:
            steps.after_step(optimizer)

    @contextlib.contextmanager
    def twins(self, parameters: Mapping[int, Tensor], tensors: Sequence[Tensor]) -> Iterator[Any]:
        """Yield optimizers of the same classes that work on a graph's inputs.

        Args:
            parameters: By position in `parameters`, the inputs that stand for those in the graph.
            tensors: The inputs that stand for `tensors`.
        """
        given, scalars = iter(tensors), list(tensors[-1].unbind())
        state: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
        counters: dict[int, Any] = {}
        for number, key, value in self._slots:
            value = next(given) if isinstance(value, Tensor) else value
            if number in parameters:
                state[parameters[number]][key] = value
                if key == "step" and number in self._first_equal:
                    counters[id(value)] = "step", self._first_equal[number]
        unused, positions, layouts = iter(scalars), itertools.count(), iter(self._group_layout)

        def filled(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(filled, value))
            if isinstance(value, _Described):
                return next(given)
            return next(unused) if value is _INPUT else value

        twins = []
        for optimizer in self.optimizers:
            groups = []
            for group, (_, size, layout) in zip(optimizer.param_groups, layouts, strict=False):
                own = [parameters[n] for n in itertools.islice(positions, size) if n in parameters]
                settings = {name: filled(value) for name, value in layout.items()}
                groups.append(group | settings | _IMPLEMENTATION | {"params": own})
            twins.append(_twin(optimizer, groups, state, ScalarsAsTensors(scalars, counters)))
        before = [value for own in state.values() for value in own.values()]
        yield twins
        if not _are_same(before, [value for own in state.values() for value in own.values()]):
            raise MissingStateError


class _Described(str):
    """A tensor's shape, strides, type and device."""


def described(value: Any) -> Any:
    """Return what a graph takes for granted of an input."""
    if not isinstance(value, Tensor):
        return value
    return _Described(f"{tuple(value.shape)} {value.stride()} {value.dtype} {value.device.type}")


def _are_same(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right))


def _twin(optimizer: Optimizer, groups: list[Any], state: Any, context: Any) -> Optimizer:
    twin = object.__new__(type(optimizer))
    step = functools.partial(_step, steps.bare_step(optimizer), twin, context)
    vars(twin).update(defaults=optimizer.defaults, param_groups=groups, state=state, step=step)
    return twin


def _step(step: Any, twin: Optimizer, context: Any) -> None:
    with torch.no_grad(), context:
        step(twin)


def _keeps_state(optimizer: Optimizer) -> bool:
    """Find out by a step of a copy, on a parameter of one element."""
    state: dict[Any, Any] = collections.defaultdict(dict)
    parameter = torch.zeros(1, 1, device="cpu")
    parameter.grad = torch.zeros_like(parameter)
    groups = [group | _IMPLEMENTATION | {"params": [parameter]} for group in optimizer.param_groups]
    with contextlib.suppress(RuntimeError):  # It may take only other kinds of gradient.
        _twin(optimizer, groups, state, contextlib.nullcontext()).step()
    return any(state.values())
