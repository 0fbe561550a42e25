"""Save the schedulers that a script steps itself, and has not given to the run."""

import numbers
import sys
from typing import Any

from ppx_hooks._support import members, reach
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.training.schedules import parts_of
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.triggers import ManualScheduleTrigger


class ScriptSchedulers(StockExtension):
    """Finds the objects that hold one of the run's optimizers and can be stepped.

    An optimizer does not know its schedulers, so they are looked for among the script's variables.
    One with a ``state_dict`` is saved and restored. One without is refused once it is seen to count
    its steps and to change the optimizer, since a resumed run would start it again.

    Attributes:
        refuses: Whether to refuse. A program that was written for ppe must keep running.
    """

    same_on_all_ranks = True
    reports = False

    def __init__(self) -> None:
        self.trigger = ManualScheduleTrigger([2, 20, 200], "iteration")
        self.refuses = False
        self._manager: Any = None
        self._found: dict[str, Any] = {}
        self._elsewhere: set[str] = set()
        self._references: list[int] = []
        self._unsavable: list[tuple[Any, Any, Any, Any]] = []
        self._loaded: dict[str, Any] = {}

    def initialize(self, manager: ExtensionsManager) -> None:
        self._manager, self._references = manager, []
        self._search()

    def _search(self) -> None:
        """Look for them, unless the optimizers have as many references as last time."""
        optimizers = self._manager.optimizers
        if self._references == (references := list(map(sys.getrefcount, optimizers.values()))):
            return
        manager = self._manager
        roots = [getattr(manager.trainer, "handler", None), *(e.given for e in manager.entries)]
        near = reach.reachable(roots, skipping=[manager, self])
        holders = [thing for thing in near if callable(getattr(type(thing), "step", None))]
        saved = self._saved_by_the_run()
        for name, optimizer in optimizers.items():
            own = [
                h for h in holders if any(v is optimizer for v in reach.attributes_of(h).values())
            ]
            schedulers = list(filter(members.is_scheduler, own))
            inner = {id(part) for scheduler in schedulers for part in parts_of(scheduler)[1:]}
            for scheduler in sorted(schedulers, key=_description):
                if id(scheduler) not in inner and all(
                    scheduler is not s for s in self._found.values()
                ):
                    key = _unused(f"{name}/{type(scheduler).__name__}", self._found)
                    self._found[key] = scheduler
                    if id(scheduler) in saved:
                        self._elsewhere.add(key)
            if not schedulers and not self._references:
                self._unsavable += [
                    (holder, _numbers(vars(holder)), optimizer, _hyperparameters(optimizer))
                    for holder in own
                    if id(holder) not in saved and not hasattr(holder, "state_dict")
                ]
        self._references = references

    def _saved_by_the_run(self) -> set[int]:
        """Return the ids of the objects whose state the run has by other means."""
        manager = self._manager
        saved = [*manager.state_objects.values(), *manager.optimizers.values()]
        for entry in manager.entries:
            # This is the shape of our LRScheduler's state, and of ppe's.
            extension = getattr(entry.extension, "inner", entry.extension)
            if members.is_scheduler(held := getattr(extension, "scheduler", None)):
                if "scheduler" in (entry.optional("state_dict") or ()):
                    saved.append(held)
        return set(map(id, saved))

    def __call__(self, manager: ExtensionsManager) -> None:
        for holder, counters, optimizer, hyperparameters in self._unsavable if self.refuses else ():
            now = _numbers(vars(holder))
            counted = [k for k, v in counters.items() if type(v) is int and now.get(k, v) > v]
            if counted and hyperparameters != _hyperparameters(optimizer):
                kind = type(holder).__name__
                raise ValueError(
                    f"A {kind} changes the optimizer's hyperparameters and counts in "
                    f"{counted[0]!r}, which no checkpoint holds, so a resumed run would start its "
                    f"schedule again. Give {kind} a state_dict and a load_state_dict and pass it "
                    "in state_objects=, or compute the rate from manager.iteration."
                )

    def after_train_epoch(self, manager: ExtensionsManager) -> None:
        self(manager)

    def state_dict(self) -> dict[str, Any]:
        if self._manager is not None:
            self._search()  # The script may have built one since the start.
        own = {k: s for k, s in self._found.items() if k not in self._elsewhere}
        return {key: members.state_of(s) for key, s in own.items()} | self._loaded

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._loaded = to_load

    def before_train(self, manager: ExtensionsManager) -> None:
        loaded, self._loaded = self._loaded, {}
        missing = [key for key in loaded if key not in self._found]
        if missing and manager.changed == "raise":
            raise ValueError(
                f"The saved run stepped a {missing[0].rpartition('/')[2]} of its own, and the "
                "script has built none by the start of this run. Build it before the run, or pass "
                "changed='adopt' to Checkpoint to go on without its state."
            )
        for key in loaded.keys() & self._found.keys():
            members.load(self._found[key], loaded[key])

    after_rollback = before_train


def _description(scheduler: Any) -> str:
    """Return text by which schedulers have the same order in every process."""
    simple = (numbers.Number, str)
    return repr([(k, v) for k, v in sorted(vars(scheduler).items()) if isinstance(v, simple)])


def _unused(key: str, taken: dict[str, Any]) -> str:
    while key in taken:
        key += "'"
    return key


def _numbers(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if type(value) in (int, float)}


def _hyperparameters(optimizer: Any) -> list[dict[str, Any]]:
    groups = getattr(optimizer, "param_groups", ())
    return [{"lr": group.get("lr"), "weight_decay": group.get("weight_decay")} for group in groups]
