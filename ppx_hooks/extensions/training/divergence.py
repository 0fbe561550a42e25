"""Notice within a few iterations that a run has diverged, in any run that logs or saves."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks._support.events import GLANCE_PERIOD
from ppx_hooks._support.internals.ppe_core import PRIORITY_WRITER
from ppx_hooks._support.models import devices, modules
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.triggers import ManualTrigger

_PROBES = 16
LOWEST_SCALE = 2.0**-16  # From its usual start, a scaler gets here after 32 overflows in a row.


class DivergenceCheck(StockExtension):
    """Raises FloatingPointError, on every rank, soon after the weights have become NaN.

    A NaN loss spreads to nearly every weight with the next update, so one weight every few
    iterations tells enough. The loss itself would tell less: a mean over nothing is NaN too, and a
    gradient scaler or the step may leave a bad update out.
    """

    priority = PRIORITY_WRITER + 190  # After NonFiniteGuard, whose error says more.
    needs_all_ranks = same_on_all_ranks = glances = True
    reports = False

    def __init__(self) -> None:
        self.trigger = ManualTrigger()  # The ranks vote on it, and so all raise together.
        self._probes: list[tuple[Tensor, tuple[int, ...]]] = []
        self._arrived: Tensor | None = None
        self._finding: str | None = None

    def before_train(self, manager: ExtensionsManager) -> None:
        self._probes, self._arrived, self._finding = [], None, None
        self._choose(manager)

    after_rollback = before_train

    def _choose(self, manager: ExtensionsManager) -> None:
        """Pick some trained weights, from all over the models, that are numbers now."""
        held = [p for o in manager.optimizers.values() for p in modules.parameters_of(o)]
        weights = held or [p for model in manager.raw_models.values() for p in model.parameters()]
        weights = [p for p in reversed(weights) if p.requires_grad and _is_readable(p)]
        chosen = [(p, (0,) * p.ndim) for p in weights[:: math.ceil(len(weights) / _PROBES) or 1]]
        self._probes = [probe for probe in chosen if not _element(*probe).isnan()]

    def glance(self, manager: ExtensionsManager) -> None:
        """Look at the next weight in turn."""
        if manager.skipped and any(s.get_scale() < LOWEST_SCALE for s in manager.scalers.values()):
            self._found("Dozens of updates in a row have been skipped", manager.iteration)
        if not self._probes:
            self._choose(manager)  # Lazy layers had no weights at the start.
            return
        element = _element(*self._probes[manager.iteration // GLANCE_PERIOD % len(self._probes)])
        value = element.item() if element.is_cpu else self._trailing(element)
        if value != value:
            self._found("The weights have become NaN", manager.iteration)

    def _trailing(self, element: Tensor) -> Any:
        """Start a copy to the host, and return the last one that has arrived. It never waits."""
        if self._arrived is None:
            self._arrived = devices.host_scalar(element, torch.float32)
        value = self._arrived.item()
        if value == value:
            self._arrived.copy_(element.abs().float(), non_blocking=True)
        return value

    def _found(self, what: str, iteration: int) -> None:
        if self._finding is None:
            self._finding = f"{what} by iteration {iteration}"
            self.trigger.fire()

    def __call__(self, manager: ExtensionsManager) -> None:
        if found := next(filter(None, manager.ranks.exchange(self.name, self._finding)), None):
            raise FloatingPointError(
                f"{found}: the loss or its gradient was NaN or infinite. Lower the learning rate, "
                "clip the gradients, or add NonFiniteGuard() to learn the first bad iteration. "
                "Recover() skips such updates."
            )


def _is_readable(weight: Tensor) -> bool:
    if nn.parameter.is_lazy(weight) or weight.is_meta or weight.layout != torch.strided:
        return False
    local = modules.local_part(weight)
    return local.numel() > 0 and not hasattr(local, "__tensor_flatten__")


def _element(weight: Tensor, index: tuple[int, ...]) -> Tensor:
    local = weight if type(weight) is nn.Parameter else modules.local_part(weight.detach())
    return local.data[index]
