"""A scheduler that is built once the length of its run is known."""

import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.models.optimizers import copy_hyperparameters, set_hyperparameters
from ppx_hooks.extensions.training.schedule_length import steps_of_run
from ppx_hooks.extensions.training.schedules import ResumableScheduler
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.snapshot.settings import object_to
from ppx_hooks.triggers import Trigger


class SchedulerFactory:
    """Calls ``make(optimizer, total)``, and notices when a resumed script would plan otherwise.

    Attributes:
        plan: The steps and the rates that the script would give a new run.
        total: The steps that the scheduler was built for. They differ from the plan's after a
            resume that changed the length of an epoch, or that kept the checkpoint's schedule.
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
        self._lengths: tuple[int | None, int | None] = None, None  # Of an epoch, and of the run.
        self._has_told_of_length = False

    def start(self, manager: ExtensionsManager, trigger: Trigger) -> ResumableScheduler:
        """Build the scheduler of the script's plan."""
        known = manager.optimizers
        default = next(iter(known)) if len(known) == 1 else "main"
        name = next((n for n, o in known.items() if o is self._choice), self._choice or default)
        name = arguments.one_of("LRScheduler's optimizer", name, known)
        self._optimizer, self._script = known[name], manager.hyperparameters[name]
        self._trigger, steps = trigger, steps_of_run(manager, trigger)
        self.plan = {"steps": steps, "rates": [group["lr"] for group in self._script]}
        return self.build(steps, manager.resumed)

    def build(self, total: int, is_resumed: bool) -> ResumableScheduler:
        """Build a scheduler on the script's rates. A resumed optimizer gets its own back."""
        groups, self.total = self._optimizer.param_groups, total
        resumed = copy_hyperparameters(groups) if is_resumed else []
        for group, now, script in zip(groups, resumed, self._script, strict=False):
            for key in now.keys() - script.keys():
                del group[key]  # An earlier scheduler has noted it, as it does initial_lr.
            set_hyperparameters([group], [script])
        scheduler = ResumableScheduler(self._make(self._optimizer, total))
        set_hyperparameters(groups, resumed)
        return scheduler

    def total_after(self, saved: dict[str, Any], manager: ExtensionsManager) -> tuple[int, bool]:
        """Return the steps of a resumed run's schedule, and whether it adopts another plan."""
        before, now = saved["plan"]["steps"], self.plan["steps"]
        if before != now:
            line = f"\n  the schedule's steps: {before} in the checkpoint, {now} in the script"
            object_to(line, manager.changed, manager.say)
        adopts = manager.changed == "adopt" and saved["plan"] != self.plan
        return steps_of_run(manager, self._trigger) if adopts else saved["total"], adopts

    def watch_length(self, manager: ExtensionsManager) -> None:
        """Say once that a schedule in updates no longer ends with the run."""
        if manager.iters_per_epoch == self._lengths[0] or self._has_told_of_length:
            return
        earlier, now = self._lengths[1], manager.total_iterations
        self._lengths = manager.iters_per_epoch, now
        if earlier not in (None, now):
            self._has_told_of_length = True
            manager.say(
                f"The schedule was built for {self.total} updates, and with another accumulate the "
                f"run will make about {now}. Count its limit and its schedule in samples: "
                "stop_trigger=(n, 'sample'), and a trigger in samples for LRScheduler."
            )
