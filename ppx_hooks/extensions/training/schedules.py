"""What it takes to resume any scheduler: torch's, timm's or the script's own."""

import copy
from typing import Any

from torch.optim import lr_scheduler

from ppx_hooks._support.internals.optimizers import SCHEDULER_PROGRESS, inner_schedulers
from ppx_hooks._support.models import optimizers
from ppx_hooks._support.serialization import members
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.snapshot.settings import object_to

# These are counters, and the rates, which the manager compares.
_NO_SETTING = (*SCHEDULER_PROGRESS, "last_epoch", "base_lrs", "verbose")
_BASE_RATES = ("base_lrs", "base_values")  # torch's name for a list of each group's, and timm's.


def with_inner_schedulers(scheduler: Any) -> list[Any]:
    """List a scheduler and all the schedulers that it holds, depth first."""
    found, waiting = {}, [scheduler]
    while waiting:
        if id(part := waiting.pop(0)) not in found:
            found[id(part)] = part
            held = filter(members.is_scheduler, vars(part).values())
            waiting[:0] = *inner_schedulers(part), *held
    return list(found.values())


class ResumableScheduler:
    """Remembers how the script has built a scheduler, so it must be made before the first step.

    Attributes:
        settings: The scheduler's arguments as texts, by names such as "T_max of CosineAnnealingLR".
        first_rates: For each group, the rates and momenta that the schedule starts from.
    """

    def __init__(self, scheduler: Any) -> None:
        if not all(hasattr(scheduler, name) for name in ("step", "optimizer", "state_dict")):
            raise TypeError(
                "LRScheduler needs a torch scheduler or one like it, or a function that returns "
                f"one, not a {type(scheduler).__name__}."
            )
        self.scheduler, self.parts = scheduler, with_inner_schedulers(scheduler)
        self._known_groups = 0
        self._first_state = copy.deepcopy(members.state_of(scheduler))
        self.first_rates = [
            {key: value for key, value in group.items() if key.endswith(("lr", "_momentum"))}
            for group in optimizers.copy_hyperparameters(self.groups)
        ]
        self._arguments: dict[str, tuple[Any, str, Any]] = {}
        for number, part in enumerate(self.parts):
            for key, value in members.state_of(part).items():
                if key not in _NO_SETTING and not members.holds_objects(value):
                    name = f"{key} of {type(part).__name__}{f' {number}' if number else ''}"
                    self._arguments[name] = part, key, copy.deepcopy(value)
        self.settings = {name: repr(value) for name, (_, _, value) in self._arguments.items()}

    @property
    def groups(self) -> list[dict[str, Any]]:
        """The parameter groups of the scheduler's optimizer."""
        return getattr(self.scheduler.optimizer, "param_groups", [])

    def describe(self) -> dict[str, Any]:
        """Return what a checkpoint needs beside the scheduler's state."""
        initial_lrs = [group.get("initial_lr") for group in self.groups]
        return {"settings": self.settings, "initial_lrs": initial_lrs}

    def load(self, state: Any, initial_lrs: list[Any]) -> None:
        """Load a state. It is scaled if ``changed="adopt"`` has given the optimizer other rates."""
        self._load(state)
        for number, (group, before) in enumerate(zip(self.groups, initial_lrs, strict=False)):
            if before and (now := group.get("initial_lr")) != before:
                for part in (part for part in self.parts if hasattr(part, "base_lrs")):
                    part.base_lrs[number] = part.base_lrs[number] / before * now

    def _load(self, state: Any) -> None:
        self._follow_with_functions()  # A LambdaLR loads a state for each of them.
        members.load(self.scheduler, state)
        self._known_groups = 0

    def adopt_settings(self, saved: dict[str, str], manager: ExtensionsManager) -> bool:
        """Treat arguments that differ from the saved ones as ``changed=`` says.

        Returns whether the scheduler has been given the script's values again.
        """
        changed = {k: now for k, now in self.settings.items() if saved.get(k, now) != now}
        if changed:
            line = "\n  {}: {} in the checkpoint, {} in the script"
            lines = (line.format(name, saved[name], now) for name, now in changed.items())
            object_to("".join(lines), manager.changed, manager.say)
        adopted = [self._arguments[name] for name in changed if manager.changed == "adopt"]
        for part, key, value in adopted:
            setattr(part, key, copy.deepcopy(value))
        return bool(adopted)

    def rewind(self) -> None:
        """Put the scheduler and the optimizer's rates where the script's schedule begins."""
        self._load(copy.deepcopy(self._first_state))
        added = self.groups[len(self.first_rates) :]
        rates = self.first_rates + [{"lr": group.get("initial_lr", group["lr"])} for group in added]
        optimizers.set_hyperparameters(self.groups, rates)
        self.follow_groups()

    def follow_groups(self) -> None:
        """Put the groups that the run has added on the schedule of the last one that it knows.

        After a roll-back to fewer groups, the schedule forgets the others.
        """
        if len(self.groups) == self._known_groups:
            return
        self._follow_with_functions()
        for part in self.parts:
            groups, own = part.optimizer.param_groups, vars(part)
            for name in _BASE_RATES:
                values = own.get(name)
                if type(values) is not list or len(values) == len(groups):
                    continue
                if isinstance(part, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR):
                    raise ValueError(
                        f"A {type(part).__name__} cannot take a group that was added during the "
                        "run. Give the optimizer all groups at the start, and thaw with "
                        "requires_grad_()."
                    )
                joined = [_join(group, groups[len(values) - 1]) for group in groups[len(values) :]]
                own[name] = values[: len(groups)] + joined
        self._known_groups = len(self.groups)

    def _follow_with_functions(self) -> None:
        for part in self.parts:
            if type(functions := vars(part).get("lr_lambdas")) is list:
                count = len(part.optimizer.param_groups)
                part.lr_lambdas = (functions + functions[-1:] * count)[:count]


def _join(group: dict[str, Any], last: dict[str, Any]) -> Any:
    """Make a group's rate its base, and lower it as far as the schedule has lowered `last`'s."""
    if "initial_lr" not in group:
        group["initial_lr"] = copy.deepcopy(group["lr"])
        if base := last.get("initial_lr"):
            optimizers.set_hyperparameter(group, "lr", group["lr"] * float(last["lr"] / base))
    return group["initial_lr"]
