"""LRScheduler: step any scheduler at the right moments."""

import dataclasses
import inspect
import math
import warnings
from typing import Any

import torch
from torch.optim import lr_scheduler

from ppx_hooks._support.internals.ppe_core import PRIORITY_EDITOR
from ppx_hooks._support.serialization import codec, members
from ppx_hooks.extensions.base import StockExtension, extensions_of
from ppx_hooks.extensions.training.schedule_length import objection_to_epochs
from ppx_hooks.extensions.training.scheduler_factory import SchedulerFactory
from ppx_hooks.extensions.training.schedules import ResumableScheduler
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.triggers import IntervalTrigger, On, Reported
from ppx_hooks.triggers.counted import AMOUNTS
from ppx_hooks.triggers.values import check_key, same_basis


@dataclasses.dataclass
class _Steps:
    """What an LRScheduler saves beside its scheduler."""

    steps: int = 0
    time: int = 0  # The epoch or the update that a scheduler of timm's kind was last told.
    latest: float | None = None  # The last value of the key that it follows,
    basis: str | None = None  # and the data that this was measured on.
    stepped_at: int = -1  # The iteration of the last step,
    used: list[Any] = dataclasses.field(default_factory=list)  # and the rates before it.


class LRScheduler(StockExtension):
    """Steps a scheduler, and puts the rate that the update used into every log as ``lr``.

    The default trigger is each epoch; each iteration for `CyclicLR`, `OneCycleLR` and timm's
    ``t_in_epochs=False``; and each fresh value of `key` for `ReduceLROnPlateau`. If the schedule
    looks too long for the run's epochs, it is an error to leave the trigger out. A scheduler that
    steps every iteration waits when the gradient scaler skips an update.

    In place of a scheduler it takes a function, which it calls once the run's length is known::

        LRScheduler(lambda optimizer, total: CosineAnnealingLR(optimizer, total))

    That steps each iteration by default, and `total` is the number of times that its trigger will
    fire. `optimizer` says which of several the function gets. With a trigger in samples or tokens,
    any scheduler makes one step for each multiple that an update has passed.

    With several optimizers the key is ``lr/<optimizer>``, and with several groups ``lr/<group>``.
    `log=False` leaves it out.
    """

    priority = PRIORITY_EDITOR
    needs_all_ranks = True
    same_on_all_ranks = True

    def __init__(
        self,
        scheduler: Any,
        *,
        key: str | None = None,
        log: bool = True,
        optimizer: torch.optim.Optimizer | str | None = None,
    ) -> None:
        self._key, self._log, self._lr_key = None if key is None else check_key(key), log, ""
        self._progress = _Steps()
        self._loaded: dict[str, Any] = {}
        self._factory: SchedulerFactory | None = None
        self.scheduler: Any = None
        if callable(scheduler) and not hasattr(scheduler, "optimizer"):
            self._factory = SchedulerFactory(scheduler, optimizer)
            self.trigger = IntervalTrigger(1, "iteration") if key is None else Reported(key)
            return
        if optimizer is not None:
            raise ValueError("The scheduler has its optimizer already. Leave optimizer out.")
        self._take(ResumableScheduler(scheduler))
        if self._key is not None and not self._takes_time:
            self.trigger = Reported(self._key)
        else:
            is_cyclic = self._parts_like(lr_scheduler.CyclicLR | lr_scheduler.OneCycleLR)
            unit = "iteration" if is_cyclic or self._counts_updates else "epoch"
            self.trigger = IntervalTrigger(1, unit)

    def _take(self, resumable: ResumableScheduler) -> None:
        """Begin with a scheduler that has just been built, and see what its ``step`` takes."""
        self._resumable, self.scheduler = resumable, resumable.scheduler
        kind = type(self.scheduler).__name__
        parameters = list(inspect.signature(self.scheduler.step).parameters.values())
        # timm's schedulers count nothing themselves. Each step is told the epoch or the update.
        self._takes_time = any(p.name == "epoch" and p.default is p.empty for p in parameters[:1])
        self._counts_updates = self._takes_time and not getattr(self.scheduler, "t_in_epochs", True)
        values = [parameter for parameter in parameters if parameter.name != "epoch"]
        named = [p for p in values if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._value_keyword = named[0].name if named else None
        if self._key is not None:
            if not values:
                raise ValueError(f"{kind} follows no value. Leave key out.")
        elif values and (plateaus := self._parts_like(lr_scheduler.ReduceLROnPlateau)):
            if plateaus[0].mode == "max":
                raise ValueError(
                    "The scheduler wants a value to rise. Name it, as in key='val/accuracy'."
                )
            self._key = "val/loss"
        elif needed := [p.name for p in named if p.default is p.empty]:
            raise ValueError(
                f"{kind}.step needs {needed[0]!r}. Name the reported value, as in key='val/loss'."
            )

    def _parts_like(self, kind: Any) -> list[Any]:
        return [part for part in self._resumable.parts if isinstance(part, kind)]

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        # Last, so that a group joins the schedule before its first update, whoever has added it.
        before_update = On("before_train_iter")
        manager.extend(self._follow_groups, f"{self.name}/groups", before_update, phase="last")

    def _follow_groups(self, manager: ExtensionsManager) -> None:
        self._resumable.follow_groups()

    def initialize(self, manager: ExtensionsManager) -> None:
        trigger = manager.entry_of(self).trigger
        if self._factory is not None and self.scheduler is None:
            self._take(self._factory.start(manager, trigger))
        names = [n for n, o in manager.optimizers.items() if _drives(o, self.scheduler.optimizer)]
        if not names:
            raise ValueError(
                f"The optimizer of {self.name} is not one of this run's. Give it to the Trainer, "
                "or build the scheduler on one that is."
            )
        self._optimizer = manager.optimizers[names[0]]
        self._lr_key = "lr" if len(manager.optimizers) == 1 else f"lr/{names[0]}"
        interval = trigger if isinstance(trigger, IntervalTrigger) else None
        self._per_update = interval is not None and interval.each_iteration
        self._by_amount = interval if interval and interval.unit in AMOUNTS else None
        if trigger is self.trigger and not (self._per_update or self._takes_time or self._factory):
            self._check_default_trigger(manager)
        if self._key is not None:
            self._window = manager.window(self.name, [self._key])
            manager.require(self._key, self.name)
        if self._log:
            manager.windows.gauges.append(lambda: self._rates(manager))

    def _check_default_trigger(self, manager: ExtensionsManager) -> None:
        """Refuse to guess for a schedule that may have been written in iterations."""
        objection = None
        if not any(first["lr"] for first in self._resumable.first_rates):
            objection = "starts at a rate of 0, which would last the whole first epoch"
        elif self._key is None and not manager.iteration:
            objection = objection_to_epochs(self.scheduler, manager)
        if objection:
            raise ValueError(
                f"With a step each epoch, the {type(self.scheduler).__name__} of {self.name} "
                f"{objection}. Give extend() trigger=(1, 'iteration'), or trigger=(1, 'epoch') if "
                "that is what you mean."
            )

    def _siblings(self, manager: ExtensionsManager) -> list["LRScheduler"]:
        """List the schedulers of this one's optimizer in running order, itself included."""
        return [o for o in extensions_of(manager, LRScheduler) if o._optimizer is self._optimizer]

    def _rates(self, manager: ExtensionsManager) -> dict[str, float]:
        """Return the rates that the latest update used, even if a scheduler has stepped since."""
        records = (other._progress for other in self._siblings(manager))
        before = [record.used for record in records if record.stepped_at == manager.iteration]
        rates = before[0] if before else [group["lr"] for group in self._optimizer.param_groups]
        if len(rates) == 1:
            return {self._lr_key: float(rates[0])}
        return {f"{self._lr_key}/{number}": float(rate) for number, rate in enumerate(rates)}

    def __call__(self, manager: ExtensionsManager) -> None:
        if self._per_update and self._optimizer in manager.skipped:
            return
        if self._per_update and self._factory is not None:
            self._factory.watch_length(manager)
        progress, value = self._progress, None
        if self._key is not None:
            value = self._window.take().get(self._key)
            # While updates are being left out, the same score again is no plateau.
            is_repeated = manager.skipped and value == progress.latest
            if (value is None or is_repeated) and not self._takes_time:
                return
            basis = manager.basis_of(self._key)
            if not same_basis(progress.basis, basis):  # The best value was measured on other data.
                for plateau in self._parts_like(lr_scheduler.ReduceLROnPlateau):
                    plateau.best, plateau.num_bad_epochs = plateau.mode_worse, 0
            progress.latest, progress.basis = value, basis
        rates = [group["lr"] for group in self._optimizer.param_groups]
        # A scheduler changes a rate that is a tensor in place.
        progress.used = [rate.clone() if torch.is_tensor(rate) else rate for rate in rates]
        progress.stepped_at = manager.iteration
        self._resumable.follow_groups()
        steps = self._steps_due(manager) if value is None else 1
        progress.steps += steps
        if self._per_update or self._by_amount or self._factory:
            progress.time = progress.steps
        else:
            progress.time = manager.iteration if self._counts_updates else manager.epoch
        self._step(steps, value)

    def _steps_due(self, manager: ExtensionsManager) -> int:
        """Return 1, or how many multiples of the trigger's samples or tokens the update passed."""
        if self._by_amount is None:
            return 1
        totals, period, unit = manager.totals, self._by_amount.period, self._by_amount.unit
        # The last update overshoots the limit, where a schedule for the whole run has ended.
        now = min(totals.now(unit), totals.limits.get(unit, math.inf))
        return int(now // period - totals.before(unit) // period)

    def _step(self, steps: int, value: float | None = None) -> None:
        step = self.scheduler.step_update if self._counts_updates else self.scheduler.step
        time = [self._progress.time] if self._takes_time else []
        for _ in range(1 if self._takes_time else steps):
            if value is None:
                step(*time)
            elif self._value_keyword is None:
                step(*time, value)
            else:
                step(*time, **{self._value_keyword: value})

    def state_dict(self) -> dict[str, Any]:
        if self.scheduler is None:
            return self._loaded
        state, factory = members.state_of(self.scheduler), self._factory
        # timm's plateau scheduler leaves its counters out of its state.
        attributes = vars(self.scheduler).items() if self._takes_time else ()
        return {
            "kind": type(self.scheduler).__name__,
            "key": self._lr_key,
            "scheduler": state,
            "rest": {k: v for k, v in attributes if k not in state and _is_savable(v)},
            **self._resumable.describe(),
            **vars(self._progress),
            **({"factory": {"plan": factory.plan, "total": factory.total}} if factory else {}),
        }

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._loaded = to_load
        if self.scheduler is None or not to_load:  # The run loads it again once it has started.
            return
        kind, key = type(self.scheduler).__name__, self._lr_key or to_load["key"]
        if to_load["kind"] != kind or (to_load["key"] or key) != key:
            raise ValueError(
                f"The checkpoint's {self.name} is a {to_load['kind']} for {to_load['key']}, and "
                f"the script's a {kind} for {key}. Register each under the name= that it had, or "
                "a new one under a new name to start it anew."
            )
        self._resumable.load(to_load["scheduler"], to_load["initial_lrs"])
        vars(self.scheduler).update(to_load["rest"])
        self._progress = _Steps(**{name: to_load[name] for name in vars(self._progress)})

    def before_train(self, manager: ExtensionsManager) -> None:
        """Settle the differences between the checkpoint's schedule and the script's."""
        saved, adopts = self._loaded, False
        if not saved:
            # torch's schedulers go on from the optimizer's rate, which is now the checkpoint's.
            is_new = manager.resumed and not self._progress.steps
            if is_new and not any(other._loaded for other in self._siblings(manager)):
                self._resumable.rewind()
            return
        if self._factory is not None and "factory" in saved:
            total, adopts = self._factory.total_after(saved["factory"], manager)
            if total != self._factory.total:
                self._take(self._factory.build(total, is_resumed=True))
                self.load_state_dict(saved)
        adopts |= self._resumable.adopt_settings(saved["settings"], manager)
        # The script's schedule is stepped to the same place, unless that takes values now gone.
        if adopts and self._key is None:
            self._resumable.rewind()
            if self._progress.steps:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # torch misses the optimizer's steps.
                    self._step(self._progress.steps)

    after_rollback = before_train  # It may lead to a checkpoint from before the script changed.


def _drives(known: Any, optimizer: torch.optim.Optimizer) -> bool:
    """Return whether `known` is the optimizer, or a wrapper that has its groups."""
    groups = getattr(known, "param_groups", None)
    return known is optimizer or bool(groups and groups[0] is optimizer.param_groups[0])


def _is_savable(value: Any) -> bool:
    try:
        codec.encode(value)
    except TypeError:
        return members.is_scheduler(value)
    return True
