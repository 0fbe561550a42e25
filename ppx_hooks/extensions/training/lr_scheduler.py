"""LRScheduler: step any scheduler at the right moments."""

import copy
import inspect
import math
import warnings
from typing import Any

import torch
from torch.optim import lr_scheduler

from ppx_hooks._support.internals.ppe_core import PRIORITY_EDITOR
from ppx_hooks._support.models.optimizers import set_hyperparameter
from ppx_hooks._support.serialization import codec, members
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.training import schedules
from ppx_hooks.extensions.training.schedule_length import objection_to_epochs
from ppx_hooks.extensions.training.scheduler_factory import SchedulerFactory
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.update import RunStep
from ppx_hooks.triggers import IntervalTrigger, Reported
from ppx_hooks.triggers.counted import AMOUNTS
from ppx_hooks.triggers.values import check_key, same_basis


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
        self._given_key, self._log = key, log
        self._basis: str | None = None
        self._latest: float | None = None
        self._used: list[float] = []
        self._stepped_at, self._steps, self._time, self._stem = -1, 0, 0, ""
        self._saved_settings: dict[str, str] | None = None
        self._factory: SchedulerFactory | None = None
        self._loaded: dict[str, Any] = {}
        self.scheduler: Any = None
        if callable(scheduler) and not hasattr(scheduler, "optimizer"):
            self._factory = SchedulerFactory(scheduler, optimizer)
            self.trigger = IntervalTrigger(1, "iteration") if key is None else Reported(key)
            return
        if optimizer is not None:
            raise ValueError("The scheduler has its optimizer already. Leave optimizer out.")
        self._take(scheduler)
        if self._key is not None and not self._is_timed:
            self.trigger = Reported(self._key)
        else:
            cyclic = lr_scheduler.CyclicLR | lr_scheduler.OneCycleLR
            per_step = self._in_updates or any(isinstance(part, cyclic) for part in self._parts)
            self.trigger = IntervalTrigger(1, "iteration" if per_step else "epoch")

    def _take(self, scheduler: Any) -> None:
        """Begin with a scheduler that has just been built."""
        if not all(hasattr(scheduler, name) for name in ("step", "optimizer", "state_dict")):
            raise TypeError(
                "LRScheduler needs a torch scheduler or one like it, or a function that returns "
                f"one, not a {type(scheduler).__name__}."
            )
        self.scheduler = scheduler
        self._parts = schedules.parts_of(scheduler)
        self._is_timed = schedules.is_told_the_time(scheduler)
        self._in_updates = self._is_timed and not getattr(scheduler, "t_in_epochs", True)
        self._key = self._followed_key(self._given_key)
        self._pristine = copy.deepcopy(members.state_of(scheduler))
        groups = self._factory.first_groups if self._factory else scheduler.optimizer.param_groups
        self._first_rates = [
            {key: copy.deepcopy(v) for key, v in group.items() if key.endswith(("lr", "_momentum"))}
            for group in groups
        ]
        self._settings = schedules.Settings(scheduler)

    def _followed_key(self, key: str | None) -> str | None:
        """Return the key whose values ``step`` is given, if it takes any."""
        name = type(self.scheduler).__name__
        plateaus = [p for p in self._parts if isinstance(p, lr_scheduler.ReduceLROnPlateau)]
        parameters = inspect.signature(self.scheduler.step).parameters.values()
        takers = [parameter for parameter in parameters if parameter.name != "epoch"]
        if key is not None and not takers:
            raise ValueError(f"{name} follows no value. Leave key out.")
        if key is None and plateaus and takers:
            if plateaus[0].mode == "max":
                raise ValueError(
                    "The scheduler wants a value to rise. Name it, as in key='val/accuracy'."
                )
            key = "val/loss"
        named = [p for p in takers if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        if key is None and (needed := [p.name for p in named if p.default is p.empty]):
            raise ValueError(
                f"{name}.step needs {needed[0]!r}. Name the reported value, as in key='val/loss'."
            )
        self._keyword = named[0].name if named else None
        return None if key is None else check_key(key)

    def initialize(self, manager: ExtensionsManager) -> None:
        trigger = manager.entry_of(self).trigger
        if self._factory is not None and self.scheduler is None:
            self._take(self._factory.first_build(manager, trigger))
        optimizer = self.scheduler.optimizer
        names = [name for name, known in manager.optimizers.items() if _drives(known, optimizer)]
        if not names:
            raise ValueError(
                f"The optimizer of {self.name} is not one of this run's. Give it to the Trainer, "
                "or build the scheduler on one that is."
            )
        if not self._stem:  # Otherwise an interrupted run goes on, which has the wrapper.
            manager.wrap_step(self._following_groups)
        self._optimizer = manager.optimizers[names[0]]
        self._stem = "lr" if len(manager.optimizers) == 1 else f"lr/{names[0]}"
        interval = trigger if isinstance(trigger, IntervalTrigger) else None
        self._per_step = interval is not None and interval.each_iteration
        self._by_amount = interval if interval and interval.unit in AMOUNTS else None
        if trigger is self.trigger and not (self._per_step or self._is_timed or self._factory):
            self._check_default_trigger(manager)
        if self._key is not None:
            self._window = manager.window(self.name, [self._key])
            manager.require(self._key, self.name)
        if self._log:
            manager.windows.gauges.append(lambda: self._rates(manager))

    def _following_groups(self, run: RunStep) -> RunStep:
        """Return `run`, before which a group that has just been added joins the schedule."""

        def run_on_schedule(*batches_and_sizes: Any) -> Any:
            schedules.follow_groups(self._parts)
            return run(*batches_and_sizes)

        return run_on_schedule

    def _check_default_trigger(self, manager: ExtensionsManager) -> None:
        """Refuse to guess for a schedule that may have been written in iterations."""
        objection = None
        if not any(first["lr"] for first in self._first_rates):
            objection = "starts at a rate of 0, which would last the whole first epoch"
        elif self._key is None and not manager.iteration:
            iterations, length = manager.total_iterations, manager.iters_per_epoch
            epochs = iterations / length if iterations and length else manager.max_epochs
            objection = objection_to_epochs(self.scheduler, epochs, iterations)
        if objection:
            raise ValueError(
                f"With a step each epoch, the {type(self.scheduler).__name__} of {self.name} "
                f"{objection}. Give extend() trigger=(1, 'iteration'), or trigger=(1, 'epoch') if "
                "that is what you mean."
            )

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
        if self._factory is not None and self._per_step:
            self._factory.watch_length(manager)
        value = None
        if self._key is not None:
            value = self._window.take().get(self._key)
            # While updates are being left out, the same score again is no plateau.
            is_repeated = manager.skipped and value == self._latest
            if (value is None or is_repeated) and not self._is_timed:
                return
            self._latest = value
            self._follow_basis(manager.basis_of(self._key))
        # A rate may be a tensor, which the scheduler changes in place.
        self._used = [copy.deepcopy(group["lr"]) for group in self._optimizer.param_groups]
        schedules.follow_groups(self._parts)
        self._stepped_at = manager.iteration
        steps = 1 if self._by_amount is None or value is not None else self._passed(manager)
        self._steps += steps
        if self._is_timed:
            clock = manager.iteration if self._in_updates else manager.epoch
            counts_steps = self._per_step or self._by_amount or self._factory
            self._time = self._steps if counts_steps else clock
        elif value is None:
            for _ in range(steps):
                self.scheduler.step()
            return
        self._step(value)

    def _passed(self, manager: ExtensionsManager) -> int:
        """Return how many multiples of the trigger's period the latest update has passed."""
        assert self._by_amount is not None
        totals, period, unit = manager.totals, self._by_amount.period, self._by_amount.unit
        # The last update overshoots the limit, where a schedule for the whole run has ended.
        now = min(totals.now(unit), totals.limits.get(unit, math.inf))
        return int(now // period - totals.before(unit) // period)

    def _follow_basis(self, basis: str | None) -> None:
        """Have a plateau scheduler forget a best value that was measured on other data."""
        if not same_basis(self._basis, basis):
            for part in self._parts:
                if isinstance(part, lr_scheduler.ReduceLROnPlateau):
                    part.best, part.num_bad_epochs = part.mode_worse, 0
        self._basis = basis

    def _step(self, value: float | None) -> None:
        step = self.scheduler.step_update if self._in_updates else self.scheduler.step
        time = [self._time] if self._is_timed else []
        if value is None:
            step(*time)
        elif self._keyword is None:
            step(*time, value)
        else:
            step(*time, **{self._keyword: value})

    def state_dict(self) -> dict[str, Any]:
        if self.scheduler is None:
            return self._loaded
        state = members.state_of(self.scheduler)
        # timm's plateau scheduler leaves its counters out of its state.
        attributes = vars(self.scheduler).items() if self._is_timed else ()
        return {
            "kind": type(self.scheduler).__name__,
            "key": self._stem,
            "settings": self._settings.texts,
            "scheduler": state,
            "rest": {k: v for k, v in attributes if k not in state and _is_savable(v)},
            "initial_lrs": schedules.initial_rates(self.scheduler),
            "steps": self._steps,
            "time": self._time,
            "basis": self._basis,
            "latest": self._latest,
            "used": self._used,
            "stepped_at": self._stepped_at,
            **({"factory": self._factory.state_dict()} if self._factory else {}),
        }

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._loaded = to_load if self._factory else {}
        if self.scheduler is None or not to_load:  # The run loads it again once it has started.
            return
        if self._factory is not None:
            self._factory.load_state_dict(to_load.get("factory"))
        self._load(to_load)

    def _load(self, to_load: dict[str, Any]) -> None:
        kind, stem = type(self.scheduler).__name__, self._stem or to_load["key"]
        if to_load["kind"] != kind or (to_load["key"] or stem) != stem:
            raise ValueError(
                f"The checkpoint's {self.name} is a {to_load['kind']} for {to_load['key']}, and "
                f"the script's a {kind} for {stem}. Register each under the name= that it had, or "
                "a new one under a new name to start it anew."
            )
        schedules.follow_groups(self._parts)
        members.load(self.scheduler, to_load["scheduler"])
        vars(self.scheduler).update(to_load["rest"])
        schedules.follow_initial_rates(self.scheduler, to_load["initial_lrs"])
        self._steps, self._saved_settings = to_load["steps"], to_load["settings"]
        self._used, self._stepped_at = to_load["used"], to_load["stepped_at"]
        self._time, self._basis = to_load["time"], to_load["basis"]
        self._latest = to_load["latest"]

    def before_train(self, manager: ExtensionsManager) -> None:
        """Settle the differences between the checkpoint's schedule and the script's."""
        rebuilt, adopts = self._factory.after_resume(manager) if self._factory else (None, False)
        if rebuilt is not None:
            self._take(rebuilt)
            self._load(self._loaded)
        if self._saved_settings is None:
            # torch's schedulers go on from the optimizer's rate, which is now the checkpoint's.
            is_new = manager.resumed and not self._steps
            if is_new and all(o._saved_settings is None for o in self._siblings(manager)):
                self._rewind()
        elif (changed := self._settings.compare(self._saved_settings, manager)) or adopts:
            self._adopt(changed)

    def _adopt(self, changed: list[str]) -> None:
        """Go to the place in the script's schedule that the checkpoint had reached in its own."""
        if self._key is not None:  # Its steps depend on values that are gone.
            self._settings.put_back(changed)
            return
        self._rewind()
        schedules.follow_groups(self._parts)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch misses the optimizer's steps.
            for _ in range(min(self._steps, 1) if self._is_timed else self._steps):
                self._step(None)

    def _rewind(self) -> None:
        """Put the scheduler and the optimizer's rates where the script's schedule begins."""
        members.load(self.scheduler, copy.deepcopy(self._pristine))
        for group in self._optimizer.param_groups[len(self._first_rates) :]:  # The run added it.
            set_hyperparameter(group, "lr", copy.deepcopy(group.get("initial_lr", group["lr"])))
        for group, first in zip(self._optimizer.param_groups, self._first_rates, strict=False):
            for key, value in first.items():
                set_hyperparameter(group, key, copy.deepcopy(value))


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
