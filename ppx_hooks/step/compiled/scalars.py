"""Lets torch's optimizers compute with tensors where they expect Python numbers.

A number would be a constant of the graph, and a scheduler would then cause a compile in each step.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppx_hooks._support.internals.compiler import computed_once

_COMPARISONS = {"eq": operator.eq, "ne": operator.ne, "gt": operator.gt, "le": operator.le}
_WITH_A_FACTOR = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


class ScalarsAsTensors(TorchFunctionMode):
    """While entered, operations take a scalar tensor in place of a number.

    What depends only on scalars is computed once, and not once for each parameter.

    Args:
        positive: Scalars that are known to be above 0, which is all that a branch may ask.
        counters: By its id, each step counter's set of counters that hold the same number.
    """

    def __init__(self, positive: Iterable[Tensor], counters: Mapping[int, Hashable]) -> None:
        self._positive, self._counters = set(map(id, positive)), counters
        self._scalars = set(self._positive)
        self._results: dict[Any, Any] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        base, in_place = name.strip("_"), name.endswith("_") and not name.endswith("__")
        if name == "item":
            if id(args[0]) not in self._counters:
                return args[0].double()
            return self._once(self._counters[id(args[0])], args[0].double)
        if args and id(args[0]) in self._positive:
            if name == "to":  # A Python number is not rounded to the parameter's type either.
                return args[0]
            if base in _COMPARISONS and not isinstance(args[1], Tensor) and args[1] == 0:
                return _COMPARISONS[base](1, 0)
        if args and not (in_place or kwargs or name == "__get__"):
            if all(id(value) in self._scalars or type(value) in (int, float) for value in args):
                key = func, *(("id", id(v)) if isinstance(v, Tensor) else v for v in args)
                return self._once(key, lambda: func(*args))
        if isinstance(kwargs.get(_WITH_A_FACTOR.get(base)), Tensor):
            term = args[1]
            if len(args) == 3:
                term = term * args[2] if base == "addcmul" else term / args[2]
            term = term * self._factor(kwargs[_WITH_A_FACTOR[base]], args[0])
            return _added(args[0], -term if base == "sub" else term, in_place)
        if base == "lerp" and len(args) == 3 and _is_scalar(args[2]):
            return _added(args[0], (args[1] - args[0]) * self._factor(args[2], args[0]), in_place)
        if base in ("mul", "div") and len(args) == 2 and not kwargs and _is_scalar(args[1]):
            if isinstance(args[0], Tensor) and args[0].ndim:
                factor = self._factor(args[1], args[0], inverted=base == "div")
                return args[0].mul_(factor) if in_place else args[0] * factor
        return func(*args, **kwargs)

    def _once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._results:
            self._results[key] = compute()
            self._scalars.add(id(self._results[key]))
        return self._results[key]

    def _factor(self, scalar: Tensor, used_with: Tensor, inverted: bool = False) -> Tensor:
        def compute() -> Tensor:
            return computed_once(1 / scalar if inverted else scalar)

        is_shared = id(scalar) in self._scalars
        factor: Tensor = self._once((id(scalar), inverted), compute) if is_shared else compute()
        return factor if used_with.ndim else factor.to(used_with.dtype)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.ndim


def _added(tensor: Tensor, term: Tensor, in_place: bool) -> Tensor:
    return tensor.add_(term) if in_place else tensor + term
