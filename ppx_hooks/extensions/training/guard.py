"""End a run that has met NaN, on all ranks, without ever waiting for the device.

`NonFiniteGuard` looks at every loss. `DivergenceCheck`, which comes with any log or checkpoint,
looks at a weight now and then. Both give their readings to an alarm.
"""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support.events import GLANCE_PERIOD
from ppx_hooks._support.internals.ppe_core import PRIORITY_WRITER
from ppx_hooks._support.models import devices, modules
from ppx_hooks.checkpoints.finite import Reading, floats_in
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.reporting.summaries import as_number, weigh
from ppx_hooks.step.forward import Outputs
from ppx_hooks.triggers import ManualTrigger
from ppx_hooks.triggers.values import check_key

_PROBES = 16
#: From its usual start, a gradient scaler gets here after 32 overflows in a row.
LOWEST_SCALE = 2.0**-16


class _Alarm:
    """The first iteration at which each of some things was bad.

    A device keeps that number itself, and a copy trails it on the host.

    Attributes:
        trigger: The ranks vote on it, and so all raise together.
    """

    def __init__(self) -> None:
        self.trigger = ManualTrigger()
        self.reset({})

    def reset(self, found: dict[str, int]) -> None:
        self._on_host = found
        self._on_devices: dict[tuple[str, torch.device], tuple[Tensor, Tensor]] = {}

    def note(self, what: str, reading: Reading, iteration: int) -> None:
        if not isinstance(is_sound := reading.is_sound, Tensor) or is_sound.is_cpu:
            if not is_sound:
                self._on_host.setdefault(what, iteration)
            return
        is_bad = ~is_sound
        if (key := (what, is_bad.device)) not in self._on_devices:
            first = torch.zeros_like(is_bad, dtype=torch.int64)
            self._on_devices[key] = first, devices.host_scalar(is_bad, torch.int64)
        first, copy = self._on_devices[key]
        first.masked_fill_(is_bad & (first == 0), iteration)
        copy.copy_(first, non_blocking=True)

    def fire_if_bad(self) -> None:
        # A number changes once, so a copy that is still under way needs no waiting for.
        if self._on_host or any(copy for _, copy in self._on_devices.values()):
            self.trigger.fire()

    def found(self) -> dict[str, int]:
        """Return the first bad iterations of this rank. This waits for the device."""
        read = ((what, int(first)) for (what, _), (first, _) in self._on_devices.items())
        return {what: iteration for what, iteration in read if iteration} | self._on_host

    def earliest(self, manager: ExtensionsManager) -> tuple[int, int, str] | None:
        """Return the iteration, the rank and the name of the first bad thing on any rank."""
        everyone = enumerate(manager.ranks.exchange("the first NaN", self.found()))
        found = ((at, rank, what) for rank, own in everyone for what, at in own.items())
        return min(found, default=None)


class NonFiniteGuard(StockExtension):
    """Raises FloatingPointError, on every rank, once an update's loss is NaN or infinite.

    It sees every iteration's loss, and its trigger says when to act. It never waits for the
    device, so there the error may come a few iterations late; it names the first bad one.

    Args:
        keys: What to watch. By default, each key of the update that has "loss" in it, or for
            want of one the loss of ``manager.outputs``.
    """

    trigger = (1, "iteration")
    priority = PRIORITY_WRITER + 200  # Before anything averages, evaluates or saves the weights.
    needs_all_ranks = same_on_all_ranks = True
    reports = reads_outputs = False

    def __init__(self, keys: str | Iterable[str] | None = None) -> None:
        listed = keys if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
        self._keys = None if keys is None else [check_key(key) for key in listed]
        self._has_seen = keys is not None  # The manager checks keys that are named.
        self._alarm = _Alarm()

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        priority = manager.entry_of(self).priority
        manager.extend(self._raise_if_bad, f"{self.name}/stop", self._alarm.trigger, priority)
        for key in self._keys or ():
            manager.require(key, self.name)

    def after_train_iter(self, manager: ExtensionsManager) -> None:
        keys = self._keys
        watched = {
            key: value
            for key, value in manager.observation.items()
            if (is_loss(key) if keys is None else key in keys)
        }
        if not watched and keys is None and isinstance(manager.outputs, Outputs):
            watched = {"The loss": manager.outputs.loss}
        for key, value, count in weigh(watched, manager.counts):
            self._has_seen = True
            self._alarm.note(key, Reading(value, count), manager.iteration)

    def after_train_epoch(self, manager: ExtensionsManager) -> None:
        if not self._has_seen:
            self._has_seen = True
            warnings.warn(
                f"{self.name} has had nothing to watch for an epoch. Have the update report its "
                "loss, or name what it does report: NonFiniteGuard(keys=...).",
                stacklevel=2,
            )

    def __call__(self, manager: ExtensionsManager) -> None:
        self._alarm.fire_if_bad()

    def after_train(self, manager: ExtensionsManager) -> None:
        self._raise_if_bad(manager)

    def _raise_if_bad(self, manager: ExtensionsManager) -> None:
        if found := self._alarm.earliest(manager):
            iteration, rank, key = found
            where = f" on rank {rank}" if manager.ranks.size > 1 else ""
            raise FloatingPointError(
                f"{key} was NaN or infinite at iteration {iteration}{where}. Lower the learning "
                "rate, clip the gradients, or look at that iteration's batch."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"first_bad": self._alarm.found()}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._alarm.reset(to_load["first_bad"])


def is_loss(key: object) -> bool:
    """Return whether a reported key is watched as a loss by default."""
    return "loss" in str(key).lower()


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
        self._alarm = _Alarm()
        self.trigger = self._alarm.trigger
        self._probes: list[Tensor] = []

    def before_train(self, manager: ExtensionsManager) -> None:
        self._alarm.reset({})
        self._choose(manager)

    after_rollback = before_train

    def _choose(self, manager: ExtensionsManager) -> None:
        """Pick some trained weights, from all over the models, that are numbers now."""
        held = [p for o in manager.optimizers.values() for p in modules.parameters_of(o)]
        weights = held or [p for model in manager.raw_models.values() for p in model.parameters()]
        weights = [p for p in reversed(weights) if p.requires_grad]
        chosen = weights[:: math.ceil(len(weights) / _PROBES) or 1]
        self._probes = [weight for weight in chosen if not math.isnan(_first_of(weight, math.nan))]

    def glance(self, manager: ExtensionsManager) -> None:
        """Look at the next weight in turn."""
        now = manager.iteration
        if manager.skipped and any(s.get_scale() < LOWEST_SCALE for s in manager.scalers.values()):
            self._alarm.note("Dozens of updates in a row have been skipped", Reading(math.nan), now)
        if self._probes:
            weight = self._probes[now // GLANCE_PERIOD % len(self._probes)]
            self._alarm.note("The weights have become NaN", Reading(_first_of(weight, 0.0)), now)
        else:
            self._choose(manager)  # Lazy layers had no weights at the start.
        self._alarm.fire_if_bad()

    def __call__(self, manager: ExtensionsManager) -> None:
        if found := self._alarm.earliest(manager):
            iteration, _, what = found
            raise FloatingPointError(
                f"{what} by iteration {iteration}: the loss or its gradient was NaN or infinite. "
                "Lower the learning rate, clip the gradients, or add NonFiniteGuard() to learn the "
                "first bad iteration. Recover() skips such updates."
            )


def _first_of(weight: Tensor, default: float) -> Any:
    """Return the first number that this rank stores of a weight, if there is any.

    It is clamped, since a run may set a weight to infinity on purpose, as a mask.
    """
    parts = (part for part in floats_in(weight) if part.numel())
    return next((as_number(part[(0,) * part.ndim].clamp(-1, 1)) for part in parts), default)
