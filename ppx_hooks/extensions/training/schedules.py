"""What a scheduler is made of, and what it was built with."""

import copy
import inspect
from typing import Any

from torch.optim import lr_scheduler

from ppx_hooks._support.internals.optimizers import SCHEDULER_PROGRESS, inner_schedulers
from ppx_hooks._support.models.optimizers import set_hyperparameter
from ppx_hooks._support.serialization import members
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.snapshot.settings import object_to

# These are counters, and the rates, which the manager compares.
_NO_SETTING = (*SCHEDULER_PROGRESS, "last_epoch", "base_lrs", "verbose")
# The lists with an item for each group, in the schedulers of torch and of timm.
_BY_GROUP = ("base_lrs", "base_values", "lr_lambdas")


def parts_of(scheduler: Any, found: list[Any] | None = None) -> list[Any]:
    """List a scheduler and all the schedulers that it holds."""
    found = [] if found is None else found
    if not any(scheduler is part for part in found):
        found.append(scheduler)
        held = filter(members.is_scheduler, vars(scheduler).values())
        for part in (*inner_schedulers(scheduler), *held):
            parts_of(part, found)
    return found


class Settings:
    """The arguments that the script built a scheduler with, as its first state shows them.

    Attributes:
        texts: By a name such as "T_max of CosineAnnealingLR", each value as text.
    """

    def __init__(self, scheduler: Any) -> None:
        self._places: dict[str, tuple[Any, str, Any]] = {}
        for number, part in enumerate(parts_of(scheduler)):
            for key, value in members.state_of(part).items():
                if key not in _NO_SETTING and not members.holds_objects(value):
                    name = f"{key} of {type(part).__name__}{f' {number}' if number else ''}"
                    self._places[name] = part, key, copy.deepcopy(value)
        self.texts = {name: repr(value) for name, (_, _, value) in self._places.items()}

    def compare(self, saved: dict[str, str], manager: ExtensionsManager) -> list[str]:
        """Raise or tell what differs from a saved run's, or return the names to adopt."""
        names = [name for name, own in self.texts.items() if saved.get(name, own) != own]
        lines = (
            f"\n  {n}: {saved[n]} in the checkpoint, {self.texts[n]} in the script" for n in names
        )
        if names:
            object_to("".join(lines), manager.changed, manager.say)
        return names if manager.changed == "adopt" else []

    def put_back(self, names: list[str]) -> None:
        """Give the scheduler the script's values again, after a saved state has replaced them."""
        for part, key, value in map(self._places.__getitem__, names):
            setattr(part, key, copy.deepcopy(value))


def initial_rates(scheduler: Any) -> list[Any]:
    """List the rates that the schedule of each group starts from."""
    return [group.get("initial_lr") for group in scheduler.optimizer.param_groups]


def follow_initial_rates(scheduler: Any, saved: list[Any]) -> None:
    """Scale a loaded schedule, if ``changed="adopt"`` has given the optimizer other rates."""
    for number, (now, before) in enumerate(zip(initial_rates(scheduler), saved, strict=False)):
        if before and now != before:
            for part in parts_of(scheduler):
                if hasattr(part, "base_lrs"):
                    part.base_lrs[number] = part.base_lrs[number] / before * now


def follow_groups(parts: list[Any]) -> None:
    """Put the groups that the run has added to the optimizer on the schedule of its last group.

    After a roll-back to fewer groups, the schedule forgets the others.
    """
    for part in parts:
        groups, own = part.optimizer.param_groups, vars(part)
        for name in _BY_GROUP:
            values = own.get(name)
            if type(values) is not list or len(values) == len(groups):
                continue
            if isinstance(part, lr_scheduler.OneCycleLR | lr_scheduler.CyclicLR):
                raise ValueError(
                    f"A {type(part).__name__} cannot take a group that was added during the run. "
                    "Give the optimizer all groups at the start, and thaw with requires_grad_()."
                )
            added = groups[len(values) :]
            if name == "lr_lambdas":
                more = values[-1:] * len(added)
            else:
                more = [_join(group, groups[len(values) - 1]) for group in added]
            own[name] = values[: len(groups)] + more


def _join(group: dict[str, Any], last: dict[str, Any]) -> Any:
    """Make a group's rate its base, and lower it as far as the schedule has lowered `last`'s."""
    if "initial_lr" not in group:
        group["initial_lr"] = copy.deepcopy(group["lr"])
        if base := last.get("initial_lr"):
            set_hyperparameter(group, "lr", group["lr"] * float(last["lr"] / base))
    return group["initial_lr"]


def is_told_the_time(scheduler: Any) -> bool:
    """Return whether ``step`` must be given the number of epochs made, as timm's must."""
    first = next(iter(inspect.signature(scheduler.step).parameters.values()), None)
    return first is not None and first.name == "epoch" and first.default is first.empty
