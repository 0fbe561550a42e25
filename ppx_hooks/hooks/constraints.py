"""Clamp and Normalize: StateHooks that keep an attribute of a module within bounds."""

import abc
import math
import numbers
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from ppx_hooks._support import arguments
from ppx_hooks._support.models import modules
from ppx_hooks.hooks.state_hook import StateHook


class _Constraint(StateHook):
    """Replaces a tensor of a module with a function of it.

    A trainable parameter changes after the step of any optimizer that holds it: a change during
    the forward pass would break the backward pass.
    """

    def __init__(self, module: nn.Module, attr: str, **options: bool) -> None:
        super().__init__(module, **options)
        if not isinstance(attr, str):
            raise TypeError(f"attr must be a dotted name, such as 'fc.weight', not {attr!r}.")
        self.attr = attr.removesuffix(".data")
        owner, name = self._place()
        value = getattr(owner, name)
        if not isinstance(value, Tensor | None):
            raise TypeError(f"{attr!r} is a {type(value).__name__}. Name a tensor.")
        if parametrize.is_parametrized(owner, name):
            raise ValueError(
                f"{attr!r} is computed by a parametrization. Name one of the tensors in "
                f"parametrizations.{name}, such as 'original'."
            )
        # A frozen parameter changes in place, which must not come between forward and backward.
        self._as_prehook = options.get("as_prehook", isinstance(value, nn.Parameter))

    @abc.abstractmethod
    def constrained(self, value: Tensor) -> Tensor:
        """Return what `value` should be."""

    def _place(self) -> tuple[Any, str]:
        holder, owner = self.module, self.module
        for name in self.attr.split("."):
            owner = modules.unwrap(holder) if isinstance(holder, nn.Module) else holder
            if not hasattr(owner, name):
                raise AttributeError(
                    f"{type(self.module).__name__} has no {self.attr!r}: its "
                    f"{type(owner).__name__} lacks {name!r}.{arguments.hint(name, dir(owner))}"
                )
            holder = getattr(owner, name)
        return owner, name

    def hook(self, module: nn.Module) -> None:
        owner, name = self._place()
        value = getattr(owner, name)
        if isinstance(value, nn.Parameter):
            value.data.copy_(self.constrained(value.detach()))
        elif value is not None:
            # A new tensor, as the backward pass may need the old one.
            setattr(owner, name, self.constrained(value))

    def _trainable(self) -> Tensor | None:
        value = getattr(*self._place())
        return value if isinstance(value, nn.Parameter) and value.requires_grad else None

    def _at_forward(self) -> None:
        if self._is_allowed and self._trainable() is None:
            self.forward()

    def _at_firing(self) -> bool:
        if self._trainable() is None:
            return True
        self.forward()  # The tick comes after the optimizer's step.
        return False

    def register(self) -> None:
        super().register()
        _STEPS.add(self)

    def deregister(self) -> None:
        super().deregister()
        _STEPS.remove(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self.registered:
            _STEPS.add(self)


class _StepListener:
    """Runs the registered constraints after the steps of optimizers. It keeps no model alive.

    A constraint is given no optimizer, so this hears them all, until the last one is deregistered.
    """

    def __init__(self) -> None:
        self._constraints: weakref.WeakKeyDictionary[_Constraint, None]
        self._constraints = weakref.WeakKeyDictionary()
        self._handle: RemovableHandle | None = None

    def add(self, constraint: _Constraint) -> None:
        self._constraints[constraint] = None
        if self._handle is None:
            self._handle = register_optimizer_step_post_hook(self._after_step)

    def remove(self, constraint: _Constraint) -> None:
        self._constraints.pop(constraint, None)
        if self._handle is not None and not self._constraints:
            self._handle.remove()
            self._handle = None

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        held = set(modules.parameters_of(optimizer))
        for constraint in list(self._constraints):
            if constraint._is_allowed and constraint._trainable() in held:
                constraint.forward()


_STEPS = _StepListener()


class Clamp(_Constraint):
    """Keeps a tensor of a module between `min` and `max`.

    A trainable parameter is clamped after each step of its optimizer, and any other tensor at each
    forward pass. With a trigger, a trainable parameter is clamped when that fires.

    Args:
        attr: The tensor's dotted name within `module`, such as "fc.weight".
        options: Those of `StateHook`.
    """

    def __init__(
        self,
        module: nn.Module,
        attr: str,
        min: float | None = None,
        max: float | None = None,
        **options: bool,
    ) -> None:
        super().__init__(module, attr, **options)
        bounds = [bound for bound in (min, max) if bound is not None]
        if not bounds or not all(isinstance(b, numbers.Real) and b == b for b in bounds):
            raise ValueError(f"Clamp needs a number for min, max or both, not {min!r} and {max!r}.")
        if bounds[0] > bounds[-1]:
            raise ValueError(f"min must not be above max, but they are {min} and {max}.")
        self.min, self.max = min, max

    def constrained(self, value: Tensor) -> Tensor:
        return value.clamp(self.min, self.max)


class Normalize(_Constraint):
    """Scales a tensor of a module to a given norm, at the moments that `Clamp` would act.

    Args:
        attr: The tensor's dotted name within `module`, such as "fc.weight".
        order: Which norm: 1, 2, ``math.inf``, ...
        scale: The norm to give it.
        dim: The dimensions of one vector: -1 scales each row. None takes the whole tensor.
        epsilon: The least norm to divide by, so that zeros stay zeros.
        options: Those of `StateHook`.
    """

    def __init__(
        self,
        module: nn.Module,
        attr: str,
        order: float = 2,
        scale: float = 1.0,
        dim: int | Sequence[int] | None = -1,
        *,
        epsilon: float = 1e-12,
        **options: bool,
    ) -> None:
        super().__init__(module, attr, **options)
        self.order = order if order == math.inf else float(arguments.exact("order", order))
        self.scale = float(arguments.exact("scale", scale))
        self.dim, self.epsilon = dim, float(arguments.exact("epsilon", epsilon))
        if (value := getattr(*self._place())) is not None and not nn.parameter.is_lazy(value):
            try:
                torch.linalg.vector_norm(torch.ones([1] * value.ndim), dim=dim)
            except (IndexError, RuntimeError, TypeError):
                raise ValueError(
                    f"dim={dim!r} does not fit {attr!r}, of shape {tuple(value.shape)}."
                ) from None

    def constrained(self, value: Tensor) -> Tensor:
        # In half precision the norm may overflow, and epsilon would be 0.
        exact = value.to(torch.promote_types(value.dtype, torch.float32))
        norm = torch.linalg.vector_norm(exact, self.order, self.dim, keepdim=True)
        scaled: Tensor = exact / norm.clamp(min=self.epsilon) * self.scale
        return scaled.to(value.dtype)
