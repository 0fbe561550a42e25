"""LRScheduler: step any torch scheduler at the right moments."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

from pytorch_pfn_extras.training.extension import PRIORITY_EDITOR
from torch.optim import lr_scheduler

from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.snapshot.settings import refusal
from ppx_hooks.triggers import IntervalTrigger, Reported
from ppx_hooks.triggers.values import check_key

# Counters, and the rates, which the manager compares.
_NO_SETTING = ("_schedulers", "last_epoch", "_step_count", "_last_lr", "base_lrs", "verbose")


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
    same_on_all_ranks = True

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
            if key is None and scheduler.mode == "max":
                raise ValueError(
                    "The scheduler wants a value to rise. Name it, as in key='val/accuracy'."
                )
            self._key = check_key("val/loss" if key is None else key)
            self.trigger = Reported(self._key)
        else:
            per_step = any(isinstance(part, cyclic) for part in _parts(scheduler))
            self.trigger = IntervalTrigger(1, "iteration" if per_step else "epoch")
        self._used: list[float] = []
        self._stepped_at, self._steps, self._stem = -1, 0, ""
        self._pristine = copy.deepcopy(scheduler.state_dict())
        self._first_rates = [
            {key: copy.deepcopy(v) for key, v in group.items() if key.endswith(("lr", "_momentum"))}
            for group in scheduler.optimizer.param_groups
        ]
        self._settings = {
            f"{key} of {type(part).__name__}{f' {number}' if number else ''}": repr(value)
            for number, part in enumerate(_parts(scheduler))
            for key, value in part.state_dict().items()
            if key not in _NO_SETTING
        }
        self._saved_settings: dict[str, str] | None = None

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
        warms_up = not any(first["lr"] for first in self._first_rates)
        if warms_up and trigger is self.trigger and not self._per_step:
            raise ValueError(
                f"{self.name} starts at a rate of 0, which would last the whole first epoch. Give "
                "extend() trigger=(1, 'iteration'), or (1, 'epoch') if that is what you mean."
            )
        if self._key is not None:
            self._window = manager.window(self.name, [self._key])
            manager.require(self._key, self.name)
        if self._log:
            manager.windows.gauges.append(lambda: self._rates(manager))

    def _siblings(self, manager: ExtensionsManager) -> list["LRScheduler"]:
        """List the schedulers of this one's optimizer, itself included."""
        others = [e.extension for e in manager.entries if isinstance(e.extension, LRScheduler)]
        return [other for other in others if other._optimizer is self._optimizer]

    def _rates(self, manager: ExtensionsManager) -> dict[str, float]:
        """Return the rates that the latest update used."""
        stepped = [o._used for o in self._siblings(manager) if o._stepped_at == manager.iteration]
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
        self._steps += 1
        self.scheduler.step(*values)

    def state_dict(self) -> dict[str, Any]:
        groups = self.scheduler.optimizer.param_groups
        return {
            "kind": type(self.scheduler).__name__,
            "key": self._stem,
            "settings": self._settings,
            "scheduler": self.scheduler.state_dict(),
            "initial_lrs": [group.get("initial_lr") for group in groups],
            "steps": self._steps,
            "used": self._used,
            "stepped_at": self._stepped_at,
        }

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        kind, stem = type(self.scheduler).__name__, self._stem or to_load["key"]
        if to_load["kind"] != kind or (to_load["key"] or stem) != stem:
            raise ValueError(
                f"The checkpoint's {self.name} is a {to_load['kind']} for {to_load['key']}, and "
                f"the script's a {kind} for {stem}. Register each under the name= that it had, or "
                "a new one under a new name to start it anew."
            )
        self.scheduler.load_state_dict(to_load["scheduler"])
        # With changed="adopt" the optimizer has the script's rates, and the scheduler must follow.
        groups, saved = self.scheduler.optimizer.param_groups, to_load["initial_lrs"]
        for number, (group, before) in enumerate(zip(groups, saved, strict=False)):
            if before and group["initial_lr"] != before:
                for part in _parts(self.scheduler):
                    if hasattr(part, "base_lrs"):
                        part.base_lrs[number] = part.base_lrs[number] / before * group["initial_lr"]
        self._steps, self._saved_settings = to_load["steps"], to_load["settings"]
        self._used, self._stepped_at = to_load["used"], to_load["stepped_at"]

    def before_train(self, manager: ExtensionsManager) -> None:
        """Settle the differences between the checkpoint's schedule and the script's."""
        saved, own = self._saved_settings, self._settings
        if saved is None:
            # torch's schedulers go on from the optimizer's rate, which is now the checkpoint's.
            if manager.resumed and all(o._saved_settings is None for o in self._siblings(manager)):
                self._rewind()
            return
        keys = [key for key in own if saved.get(key, own[key]) != own[key]]
        if keys and manager.changed == "raise":
            lines = (
                f"\n  {key}: {saved[key]} in the checkpoint, {own[key]} in the script"
                for key in keys
            )
            raise refusal("".join(lines))
        if keys and manager.changed == "adopt":
            if self._key is not None:  # Its steps depend on values that are gone.
                names = [key.partition(" of ")[0] for key in keys]
                vars(self.scheduler).update({name: self._pristine[name] for name in names})
                return
            self._rewind()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch misses the optimizer's steps.
                for _ in range(self._steps):
                    self.scheduler.step()

    def _rewind(self) -> None:
        """Put the scheduler and the optimizer's rates where the script's schedule begins."""
        self.scheduler.load_state_dict(copy.deepcopy(self._pristine))
        for group, first in zip(self._optimizer.param_groups, self._first_rates, strict=False):
            group.update(copy.deepcopy(first))
