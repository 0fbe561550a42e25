"""A scheduler that is built once the length of its run is known."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.models.optimizers import IMPLEMENTATION, set_hyperparameter
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.snapshot.settings import object_to
from ppx_hooks.triggers import IntervalTrigger, Trigger


class SchedulerFactory:
    """Calls ``make(optimizer, total)``, and notices when a resumed script would plan otherwise.

    Attributes:
        total: The steps that the scheduler was built for.
        first_groups: The hyperparameters that it began with.
    """

    def __init__(self, make: Callable[[Any, int], Any], optimizer: Optimizer | str | None) -> None:
        try:
            inspect.signature(make).bind(None, None)
        except TypeError:
            raise TypeError(
                "A function for LRScheduler takes the optimizer and the number of steps, as in "
                "lambda optimizer, total: CosineAnnealingLR(optimizer, total)."
            ) from None
        self._make, self._choice = make, optimizer
        self.total = 0
        self.first_groups: list[dict[str, Any]] = []
        # The steps of a run from its start, and its rates. `total` differs from those steps after
        # a resume that changed the length of an epoch, or that kept the checkpoint's schedule.
        self._plan: dict[str, Any] = {}
        self._saved: dict[str, Any] | None = None
        self._epoch_length: int | None = None
        self._run_length: int | None = None
        self._has_told_of_length = False

    def first_build(self, manager: ExtensionsManager, trigger: Trigger) -> Any:
        """Return the scheduler, before any checkpoint of the run's own is restored."""
        self._trigger, name = trigger, self._name(manager)
        self._optimizer, self._script = manager.optimizers[name], manager.hyperparameters[name]
        steps = steps_of_run(manager, trigger)
        self._plan = {"steps": steps, "rates": [group["lr"] for group in self._script]}
        return self._build(steps, keeps_rates=manager.resumed)

    def _name(self, manager: ExtensionsManager) -> str:
        known, choice = manager.optimizers, self._choice
        if choice is None and (len(known) == 1 or "main" in known):
            return "main" if "main" in known else next(iter(known))
        name = next((name for name, optimizer in known.items() if optimizer is choice), choice)
        return arguments.one_of("LRScheduler's optimizer", name, known)

    def _build(self, total: int, keeps_rates: bool) -> Any:
        """Return a scheduler. With `keeps_rates` the optimizer has a checkpoint's, which stay."""
        groups, self.total = self._optimizer.param_groups, total
        current = list(map(_hyperparameters, groups))
        if keeps_rates:
            for group, script in zip(groups, self._script, strict=False):
                for key in _hyperparameters(group).keys() - script.keys():
                    del group[key]  # An earlier scheduler has noted it, as it does initial_lr.
                _set_all(group, script)
        scheduler = self._make(self._optimizer, total)
        self.first_groups = list(map(_hyperparameters, groups))
        if keeps_rates:
            for group, values in zip(groups, current, strict=True):
                _set_all(group, values)
        return scheduler

    def after_resume(self, manager: ExtensionsManager) -> tuple[Any, bool]:
        """Return a new scheduler if the run needs another, and whether that is for a new plan."""
        saved, self._saved = self._saved, None
        if saved is None:
            return None, False
        before, now = saved["plan"]["steps"], self._plan["steps"]
        if before != now:
            line = f"\n  the schedule's steps: {before} in the checkpoint, {now} in the script"
            object_to(line, manager.changed, manager.say)
        adopts = manager.changed == "adopt" and saved["plan"] != self._plan
        total = steps_of_run(manager, self._trigger) if adopts else saved["total"]
        return None if total == self.total else self._build(total, keeps_rates=True), adopts

    def watch_length(self, manager: ExtensionsManager) -> None:
        """Say once that a schedule in updates no longer ends with the run."""
        if manager.iters_per_epoch == self._epoch_length or self._has_told_of_length:
            return
        self._epoch_length = manager.iters_per_epoch
        earlier, self._run_length = self._run_length, manager.total_iterations
        if earlier not in (None, self._run_length):
            self._has_told_of_length = True
            manager.say(
                f"The schedule was built for {self.total} updates, and with another accumulate the "
                f"run will make about {self._run_length}. Count its limit and its schedule in "
                "samples: stop_trigger=(n, 'sample'), and a trigger in samples for LRScheduler."
            )

    def state_dict(self) -> dict[str, Any]:
        """Return what the schedule was built for."""
        return self._saved or {"plan": self._plan, "total": self.total}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """Note what the checkpoint's schedule was built for, if a factory built it."""
        self._saved = state


def steps_of_run(manager: ExtensionsManager, trigger: Trigger) -> int:
    """Return how often an interval fires in the whole run. Any other trigger counts as updates."""
    is_interval = isinstance(trigger, IntervalTrigger)
    period, unit = (trigger.period, trigger.unit) if is_interval else (1, "iteration")  # type: ignore[attr-defined]
    length: Any = manager.totals.limits.get(unit)
    if unit in ("iteration", "epoch"):
        length = manager.total_iterations
        if unit == "epoch":
            per_epoch = manager.iters_per_epoch
            length = length / per_epoch if length and per_epoch else manager.max_epochs
        elif manager.totals.limits:  # The budget may end the run long before.
            length = None
    if length is not None:
        return max(math.ceil(length / period), 1)
    if manager.totals.limits:
        other, limit = next(iter(manager.totals.limits.items()))
        step = 10 ** max(int(math.log10(limit)) - 4, 0)
        cure = f"Give extend() a trigger in the unit of its limit, such as ({step}, {other!r})"
    elif unit in ("iteration", "epoch"):
        cure = "Give the Trainer max_iterations, or max_epochs and run() a train_len"
    else:
        cure = f"Give the Trainer a stop_trigger in {unit}s"
    raise ValueError(f"The schedule needs the run's number of {unit}s, which is not known. {cure}.")


def _hyperparameters(group: dict[str, Any]) -> dict[str, Any]:
    left_out = ("params", "param_names", *IMPLEMENTATION)
    return {key: copy.deepcopy(value) for key, value in group.items() if key not in left_out}


def _set_all(group: dict[str, Any], values: dict[str, Any]) -> None:
    for key, value in values.items():
        set_hyperparameter(group, key, copy.deepcopy(value))
