"""LRScheduler: step any torch scheduler at the right moments."""

import copy
from collections.abc import Iterator
from typing import Any

from pytorch_pfn_extras.training.extension import PRIORITY_EDITOR
from torch.optim import lr_scheduler

from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.triggers import IntervalTrigger, Reported
from ppx_hooks.triggers.values import check_key


def _parts(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for part in getattr(scheduler, "_schedulers", ()):
        yield from _parts(part)


class LRScheduler(StockExtension):
    """Steps a scheduler, and puts the rate that the update used into every log as ``lr``.

    The default trigger is each epoch; each iteration for `CyclicLR` and `OneCycleLR`; and each
    fresh value of `key` for `ReduceLROnPlateau`. A scheduler that steps every iteration waits
    when the gradient scaler skips an update.

    With several optimizers the key is ``lr/<optimizer>``, and with several groups ``lr/<group>``.
    `log=False` leaves it out.
    """

    priority = PRIORITY_EDITOR
    needs_all_ranks = True

    def __init__(self, scheduler: Any, *, key: str | None = None, log: bool = True) -> None:
        needs = ("step", "optimizer", "state_dict")
        if not all(hasattr(scheduler, name) for name in needs):
            raise TypeError(
                f"LRScheduler needs a torch scheduler, not a {type(scheduler).__name__}."
            )
        self.scheduler, self._log = scheduler, log
        self._key: str | None = None
        cyclic = (lr_scheduler.CyclicLR, lr_scheduler.OneCycleLR)
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) or key is not None:
            if isinstance(scheduler, lr_scheduler.LRScheduler) and not hasattr(
                scheduler, "patience"
            ):
                raise ValueError(f"{type(scheduler).__name__} follows no value. Leave key out.")
            self._key = check_key("val/loss" if key is None else key)
            self.trigger = Reported(self._key)
        else:
            per_step = any(isinstance(part, cyclic) for part in _parts(scheduler))
            self.trigger = (1, "iteration" if per_step else "epoch")
        self._used: list[float] = []
        self._stepped_at = -1

    def initialize(self, manager: ExtensionsManager) -> None:
        optimizer = self._optimizer = self.scheduler.optimizer
        names = [name for name, known in manager.optimizers.items() if known is optimizer]
        if not names:
            raise ValueError(
                f"The optimizer of {self.name} is not one of this run's. Give it to the Trainer, "
                "or build the scheduler on one that is."
            )
        self._stem = "lr" if len(manager.optimizers) == 1 else f"lr/{names[0]}"
        trigger = manager.entry_of(self).trigger
        self._per_step = isinstance(trigger, IntervalTrigger) and trigger.each_iteration
        if self._key is not None:
            self._window = manager.window(self.name, [self._key])
            manager.require(self._key, self.name)
        if self._log:
            manager.windows.gauges.append(lambda: self._rates(manager))

    def _rates(self, manager: ExtensionsManager) -> dict[str, float]:
        """Return the rates that the latest update used."""
        others = [e.extension for e in manager.entries if isinstance(e.extension, LRScheduler)]
        stepped = [
            other._used
            for other in others
            if other._optimizer is self._optimizer and other._stepped_at == manager.iteration
        ]
        rates = stepped[0] if stepped else [group["lr"] for group in self._optimizer.param_groups]
        if len(rates) == 1:
            return {self._stem: float(rates[0])}
        return {f"{self._stem}/{number}": float(rate) for number, rate in enumerate(rates)}

    def __call__(self, manager: ExtensionsManager) -> None:
        if manager.skipped and self._per_step and self._optimizer in manager.skipped:
            return
        values: tuple[float, ...] = ()
        if self._key is not None:
            values = tuple(self._window.take().values())
            if not values:
                return
        # A rate may be a tensor, which the scheduler changes in place.
        self._used = used = []
        for group in self._optimizer.param_groups:
            rate = group["lr"]
            used.append(rate if type(rate) is float else copy.deepcopy(rate))
        self._stepped_at = manager.iteration
        self.scheduler.step(*values)

    def state_dict(self) -> dict[str, Any]:
        return {
            "kind": type(self.scheduler).__name__,
            "scheduler": self.scheduler.state_dict(),
            "initial_lrs": [g.get("initial_lr") for g in self.scheduler.optimizer.param_groups],
            "used": self._used,
            "stepped_at": self._stepped_at,
        }

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        if to_load["kind"] != type(self.scheduler).__name__:
            raise ValueError(
                f"The checkpoint's {self.name} is a {to_load['kind']}, and the script's a "
                f"{type(self.scheduler).__name__}. Give the new one another name= to start it anew."
            )
        self.scheduler.load_state_dict(to_load["scheduler"])
        # With changed="adopt" the optimizer has the script's rates, and the scheduler must follow.
        groups, saved = self.scheduler.optimizer.param_groups, to_load["initial_lrs"]
        for number, (group, before) in enumerate(zip(groups, saved, strict=False)):
            if before and group["initial_lr"] != before:
                for part in _parts(self.scheduler):
                    if hasattr(part, "base_lrs"):
                        part.base_lrs[number] = part.base_lrs[number] / before * group["initial_lr"]
        self._used, self._stepped_at = to_load["used"], to_load["stepped_at"]
