"""The gradients that a script's own step carries from one iteration into the next."""

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ppx_hooks._support.internals.tensors import versions


class CarriedGradients:
    """Finds out which optimizers have gradients that a later step may use.

    Most loops make new gradients for each step, so those that a step has used need no saving. A
    loop that steps only every few batches has unused ones at a cut.

    Attributes:
        reusing: By optimizer, whether a gradient has lasted from one step to another. An optimizer
            is missing until it has stepped twice.
    """

    def __init__(self) -> None:
        self.reusing: dict[str, bool] = {}
        self._last_step: dict[str, tuple[weakref.ref[Tensor] | None, list[int]]] = {}
        self._hooks = contextlib.ExitStack()

    def watch(self, optimizers: Mapping[str, Optimizer]) -> None:
        """Observe the optimizers' steps until `close`."""
        for name, optimizer in optimizers.items():
            # A wrapper of another optimizer may take no hook. Its gradients are then always saved.
            with contextlib.suppress(AttributeError):
                hook = optimizer.register_step_post_hook(_StepHook(self, name))
                self._hooks.callback(hook.remove)

    def note_step(self, name: str, optimizer: Optimizer) -> None:
        """Note the gradients that an optimizer has just used."""
        gradients = _gradients(optimizer)
        first = gradients[0] if gradients else None
        if name in self._last_step:
            earlier = self._last_step[name][0]
            lasted = earlier is not None and first is not None and earlier() is first
            self.reusing[name] = self.reusing.get(name, False) or lasted
        self._last_step[name] = None if first is None else weakref.ref(first), versions(gradients)

    def are_needed(self, name: str, optimizer: Optimizer) -> bool:
        """Return whether a resumed run may need the optimizer's gradients."""
        if self.reusing.get(name, True) or name not in self._last_step:
            return True
        (first, marks), gradients = self._last_step[name], _gradients(optimizer)
        is_same = bool(gradients) and first is not None and first() is gradients[0]
        return not is_same or marks != versions(gradients)

    def close(self) -> None:
        """Stop observing."""
        self._hooks.close()
        self._last_step.clear()


class _StepHook:
    def __init__(self, owner: CarriedGradients, name: str) -> None:
        self._owner, self._name = owner, name

    def __call__(self, optimizer: Optimizer, *_: Any) -> None:
        self._owner.note_step(self._name, optimizer)


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    return [
        gradient
        for group in getattr(optimizer, "param_groups", ())
        for parameter in group["params"]
        if (gradient := parameter.grad) is not None
    ]
