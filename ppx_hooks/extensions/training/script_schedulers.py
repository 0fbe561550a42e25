"""Save the schedulers that a script steps itself, and has not given to the run."""

import copy
import gc
import inspect
import sys
from collections.abc import Callable, Collection
from typing import Any

from ppx_hooks._support.models.optimizers import set_hyperparameter
from ppx_hooks._support.serialization import members
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.training import schedules
from ppx_hooks.extensions.training.scheduler_search import holders_of, schedulers_among
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.triggers import ManualScheduleTrigger


class ScriptSchedulers(StockExtension):
    """Finds the objects that hold one of the run's optimizers and can be stepped.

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
        self._found: dict[str, tuple[Any, schedules.Settings]] = {}
        self._late: list[str] = []
        self._counters: list[_Counter] = []
        self._references: list[int] = []
        self._loaded: dict[str, Any] = {}

    def initialize(self, manager: ExtensionsManager) -> None:
        if self._manager is not None:  # The run goes on after an interruption.
            return
        self._manager = manager
        self._search()
        if self._twin() is not None:
            self._found.clear()
            gc.collect()  # The script may have dropped one of them.
            self._search()
        if self.refuses and (kind := self._twin()):
            raise ValueError(
                f"An optimizer has two of {kind} with the same arguments, which a resume could not "
                "tell apart. Pass them by name in state_objects=, or delete one that is unused."
            )
        self._references = self._count_references()

    def _search(self) -> None:
        self._counters = []
        for name, holders in holders_of(self._manager.optimizers).items():
            schedulers = [(s, schedules.Settings(s)) for s in schedulers_among(holders)]
            for scheduler, settings in sorted(schedulers, key=lambda pair: _order(*pair)):
                key = f"{name}/{type(scheduler).__name__}"
                while key in self._found:
                    key += "'"
                self._found[key] = scheduler, settings
            if not schedulers:
                unsavable = filter(_keeps_its_own_time, holders)
                self._counters += [_Counter(h, self._manager.optimizers[name]) for h in unsavable]

    def _own(self) -> dict[str, tuple[Any, schedules.Settings]]:
        """Return the schedulers that nothing else saves."""
        saved = self._saved_by_the_run()
        return {key: pair for key, pair in self._found.items() if id(pair[0]) not in saved}

    def _twin(self) -> str | None:
        """Return the class of two schedulers that might change places in another process."""
        marks = [(key.rstrip("'"), _order(*pair)) for key, pair in self._own().items()]
        return next((mark[0].rpartition("/")[2] for mark in marks if marks.count(mark) > 1), None)

    def _saved_by_the_run(self) -> set[int]:
        """Return the ids of the schedulers whose state the run has by other means."""
        saved = list(self._manager.state_objects.values())
        for entry in self._manager.entries:
            # Our LRScheduler and ppe's both have the scheduler and its state under this name.
            if members.is_scheduler(held := getattr(entry.extension, "scheduler", None)):
                if "scheduler" in (entry.optional("state_dict") or ()):
                    saved.append(held)
        return set(map(id, saved))

    def __call__(self, manager: ExtensionsManager) -> None:
        for counter in self._counters if self.refuses else ():
            counter.check()

    after_train_epoch = __call__

    def held_still(self, optimizers: Collection[Any], updates: int) -> Callable[[], None]:
        """Return what takes back the coming step of these optimizers' schedulers.

        One with far fewer steps than the run has made `updates` counts epochs, and loses no step.
        """
        schedulers = [
            (scheduler, copy.deepcopy(members.state_of(scheduler)))
            for scheduler, _ in self._found.values()
            if scheduler.optimizer in optimizers
            and 2 * getattr(scheduler, "last_epoch", 0) >= updates
        ]
        groups = [
            (group, {key: copy.deepcopy(v) for key, v in group.items() if key != "params"})
            for scheduler, _ in schedulers
            for group in scheduler.optimizer.param_groups
        ]

        def undo() -> None:
            for scheduler, state in schedulers:
                members.load(scheduler, state)
            for group, settings in groups:
                for key, value in settings.items():
                    set_hyperparameter(group, key, value)

        return undo

    def _count_references(self) -> list[int]:
        return list(map(sys.getrefcount, self._manager.optimizers.values()))

    def _built_since_the_start(self) -> list[str]:
        """Name the schedulers that a resumed run would not find at its start."""
        # A search takes longer than many a save, and a new scheduler adds a reference.
        if self._count_references() != self._references:
            if self._unknown():
                gc.collect()  # The script may have dropped it again.
                earlier, self._late = self._late, self._unknown()
                if self._late and not earlier:
                    self._manager.say(
                        f"A {self._late[0]} was built after the run had started, so no checkpoint "
                        "holds its state, and a resume will be refused. Build it before the run."
                    )
            self._references = self._count_references()
        return self._late

    def _unknown(self) -> list[str]:
        known = self._saved_by_the_run() | {id(scheduler) for scheduler, _ in self._found.values()}
        holders = holders_of(self._manager.optimizers).values()
        return [
            type(s).__name__ for h in holders for s in schedulers_among(h) if id(s) not in known
        ]

    def state_dict(self) -> dict[str, Any]:
        if self._manager is None or self._loaded:
            return self._loaded
        own = {
            key: {
                "state": members.state_of(scheduler),
                "settings": settings.texts,
                "initial_lrs": schedules.initial_rates(scheduler),
            }
            for key, (scheduler, settings) in self._own().items()
        }
        return {"schedulers": own, "late": self._built_since_the_start()}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._loaded = to_load

    def before_train(self, manager: ExtensionsManager) -> None:
        # Only a new process has lost what was built after the start.
        late = [] if self._late else self._loaded.get("late", [])
        if late and manager.changed == "raise":
            raise ValueError(
                f"The saved run built a {late[0]} after its start, so no checkpoint holds its "
                "state. Build it before the run. To go on with a schedule that starts again, pass "
                "changed='adopt' to Checkpoint."
            )
        self.after_rollback(manager)

    def after_rollback(self, manager: ExtensionsManager) -> None:
        loaded, self._loaded = self._loaded.get("schedulers", {}), {}
        for saved, (scheduler, settings) in _pairs(loaded, dict(self._found)):
            changed = settings.compare(saved["settings"], manager)
            schedules.follow_groups(schedules.parts_of(scheduler))
            members.load(scheduler, saved["state"])
            schedules.follow_initial_rates(scheduler, saved["initial_lrs"])
            settings.put_back(changed)


def _order(scheduler: Any, settings: schedules.Settings) -> tuple[str, list[tuple[str, int]], str]:
    """Return what puts the schedulers of an optimizer in the same order in every process."""
    held = [v for part in schedules.parts_of(scheduler) for v in vars(part).values()]
    held += [item for value in held if type(value) is list for item in value]
    codes = [value.__code__ for value in held if inspect.isfunction(value)]
    functions = [(code.co_name, code.co_firstlineno) for code in codes]
    return repr(settings.texts), functions, repr(getattr(scheduler, "last_epoch", None))


def _pairs(
    loaded: dict[str, Any], found: dict[str, tuple[Any, schedules.Settings]]
) -> list[tuple[Any, tuple[Any, schedules.Settings]]]:
    """Give each saved state a scheduler of its class, and one with its arguments if there is one.

    Keys alone would not do, since another process may keep other unused schedulers alive.
    """
    pairs, waiting = [], dict(loaded)
    for needs_same_arguments in (True, False):
        for key, saved in list(waiting.items()):
            fitting = [
                own
                for own, (_, settings) in found.items()
                if own.rstrip("'") == key.rstrip("'")
                and (settings.texts == saved["settings"] or not needs_same_arguments)
            ]
            if fitting:
                pairs.append((waiting.pop(key), found.pop(key if key in fitting else fitting[0])))
    return pairs


def _keeps_its_own_time(holder: Any) -> bool:
    """Return whether an object cannot be saved, and its ``step`` is not told where the run is."""
    parameters = inspect.signature(holder.step).parameters.values()
    is_told = any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
    return not is_told and not hasattr(holder, "state_dict")


class _Counter:
    """An object that may keep a schedule, and has no ``state_dict``."""

    def __init__(self, holder: Any, optimizer: Any) -> None:
        self._holder, self._optimizer = holder, optimizer
        self._first_counts, self._first_rates = self._counts(), self._rates()

    def _counts(self) -> dict[str, int]:
        return {key: value for key, value in vars(self._holder).items() if type(value) is int}

    def _rates(self) -> list[Any]:
        groups = getattr(self._optimizer, "param_groups", ())
        return [(group.get("lr"), group.get("weight_decay")) for group in groups]

    def check(self) -> None:
        """Raise if it has counted, and the optimizer's rates have changed meanwhile."""
        counted = [k for k, now in self._counts().items() if now > self._first_counts.get(k, now)]
        if counted and self._rates() != self._first_rates:
            kind = type(self._holder).__name__
            raise ValueError(
                f"A {kind} changes the optimizer's rate and counts in {counted[0]!r}, which no "
                "checkpoint holds, so a resumed run would start its schedule again. Give "
                f"{kind} a state_dict and a load_state_dict and pass it in state_objects=, or "
                "compute the rate from manager.iteration."
            )
