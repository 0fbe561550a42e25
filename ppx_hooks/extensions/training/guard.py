"""NonFiniteGuard: end a run whose loss is no longer a number."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support.internals.ppe_core import PRIORITY_WRITER
from ppx_hooks._support.models import devices
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.reporting.summaries import weigh
from ppx_hooks.step.forward import Outputs
from ppx_hooks.triggers import ManualTrigger
from ppx_hooks.triggers.values import check_key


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
    needs_all_ranks = True
    reports = False
    same_on_all_ranks = True

    def __init__(self, keys: str | Iterable[str] | None = None) -> None:
        listed = keys if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
        self._keys = None if keys is None else [check_key(key) for key in listed]
        self._first_bad: dict[str, int] = {}
        self._flags: dict[str, _Flag] = {}
        self._has_seen = keys is not None  # The manager checks keys that are named.
        self._alarm = ManualTrigger()  # The ranks vote on it, and so all raise together.

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        priority = manager.entry_of(self).priority
        manager.extend(self._raise_if_bad, f"{self.name}/stop", self._alarm, priority)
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
            # A mean over no items is a NaN that does no harm.
            if isinstance(value, Tensor) or isinstance(count, Tensor):
                bad = not math.isfinite(value) if isinstance(value, float) else ~value.isfinite()
                self._note(key, bad & (count != 0), manager.iteration)
            elif count and not math.isfinite(value):
                self._first_bad.setdefault(key, manager.iteration)

    def _note(self, key: str, bad: Any, iteration: int) -> None:
        if key not in self._flags:
            self._flags[key] = _Flag(bad)
        self._flags[key].note(bad, iteration)

    def after_train_epoch(self, manager: ExtensionsManager) -> None:
        if not self._has_seen:
            self._has_seen = True
            warnings.warn(
                f"{self.name} has had nothing to watch for an epoch. Have the update report its "
                "loss, or name what it does report: NonFiniteGuard(keys=...).",
                stacklevel=2,
            )

    def __call__(self, manager: ExtensionsManager) -> None:
        if self._first_bad or any(flag.has_arrived() for flag in self._flags.values()):
            self._alarm.fire()

    def after_train(self, manager: ExtensionsManager) -> None:
        self._raise_if_bad(manager)

    def _raise_if_bad(self, manager: ExtensionsManager) -> None:
        everyone = manager.ranks.exchange(self.name, self._findings())
        found = [(at, rank, key) for rank, part in enumerate(everyone) for key, at in part.items()]
        if found:
            iteration, rank, key = min(found)
            where = f" on rank {rank}" if manager.ranks.size > 1 else ""
            raise FloatingPointError(
                f"{key} was NaN or infinite at iteration {iteration}{where}. Lower the learning "
                "rate, clip the gradients, or look at that iteration's batch."
            )

    def _findings(self) -> dict[str, int]:
        """Return each key's first bad iteration. This waits for the device."""
        on_device = {key: int(flag.first) for key, flag in self._flags.items()}
        return {key: at for key, at in on_device.items() if at} | self._first_bad

    def state_dict(self) -> dict[str, Any]:
        return {"first_bad": self._findings()}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._first_bad, self._flags = to_load["first_bad"], {}


def is_loss(key: object) -> bool:
    """Return whether a reported key is watched as a loss by default."""
    return "loss" in str(key).lower()


class _Flag:
    """The first bad iteration, or 0, on the device, with a copy that trails it on the host."""

    def __init__(self, like: Tensor) -> None:
        self.first = torch.zeros_like(like, dtype=torch.int64)
        self._copy = devices.host_scalar(like, torch.int64)

    def note(self, bad: Tensor, iteration: int) -> None:
        self.first.masked_fill_(bad & (self.first == 0), iteration)
        self._copy.copy_(self.first, non_blocking=True)

    def has_arrived(self) -> bool:
        # The value changes once, so a copy that is still under way needs no waiting for.
        return bool(self._copy)
