"""Save the schedulers that a script steps itself, and has not given to the run.

An optimizer does not know its schedulers. The garbage collector knows every object that refers to
it, wherever the script keeps them. Asking it takes some tens of milliseconds.
"""

import copy
import gc
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch.optim import Optimizer

from ppx_hooks._support.models.optimizers import copy_hyperparameters, set_hyperparameters
from ppx_hooks._support.serialization import members
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.training.schedules import ResumableScheduler, with_inner_schedulers
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.triggers import ManualScheduleTrigger


class ScriptSchedulers(StockExtension):
    """Finds the objects that hold one of the run's optimizers and can be stepped.

    One with a ``state_dict`` is saved as ``<optimizer>/<class>``, with a ``'`` for each repeat. One
    without is refused once it is seen to count its steps while the rate changes, since a resumed
    run would start it again.

    Attributes:
        refuses: Whether to refuse. A program that was written for ppe must keep running.
    """

    same_on_all_ranks = True
    reports = False

    def __init__(self) -> None:
        self.trigger = ManualScheduleTrigger([2, 20, 200], "iteration")
        self.refuses = False
        self._manager: Any = None
        self._found: dict[str, ResumableScheduler] = {}
        self._late: list[str] = []  # The classes of those that were built after the start.
        self._loaded: dict[str, Any] = {}

    def initialize(self, manager: ExtensionsManager) -> None:
        if self._manager is not None:  # The run goes on after an interruption.
            return
        self._manager = manager
        if self._search():
            self._found = {}
            gc.collect()  # The script may have dropped one of the two.
            if (twins := self._search()) and self.refuses:
                raise ValueError(
                    f"An optimizer has two of {twins[0]} with the same arguments, which a resume "
                    "could not tell apart. Pass them by name in state_objects=, or delete one that "
                    "is unused."
                )
        self._references = self._count_references()

    def _search(self) -> list[str]:
        """Find the schedulers. Return the classes of any that another process might swap."""
        self._counters: list[_Counter] = []
        for name, holders in holders_of(self._manager.optimizers).items():
            schedulers = schedulers_among(holders)
            for found in sorted(map(ResumableScheduler, schedulers), key=_signature):
                key = f"{name}/{type(found.scheduler).__name__}"
                while key in self._found:
                    key += "'"
                self._found[key] = found
            unsavable = () if schedulers else filter(_keeps_its_own_time, holders)
            self._counters += [_Counter(h, self._manager.optimizers[name]) for h in unsavable]
        marks = [(key.rstrip("'"), _signature(found)) for key, found in self._own().items()]
        return [mark[0].rpartition("/")[2] for mark in marks if marks.count(mark) > 1]

    def _own(self) -> dict[str, ResumableScheduler]:
        """Return the schedulers that nothing else saves."""
        saved = self._saved_by_the_run()
        return {k: found for k, found in self._found.items() if id(found.scheduler) not in saved}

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
        held = [
            (found, copy.deepcopy(members.state_of(s)), copy_hyperparameters(found.groups))
            for found in self._found.values()
            if (s := found.scheduler).optimizer in optimizers
            and 2 * getattr(s, "last_epoch", 0) >= updates
        ]

        def undo() -> None:
            for found, state, hyperparameters in held:
                members.load(found.scheduler, state)
                set_hyperparameters(found.groups, hyperparameters)

        return undo

    def _count_references(self) -> list[int]:
        return list(map(sys.getrefcount, self._manager.optimizers.values()))

    def _look_for_late_ones(self) -> None:
        # A search takes longer than many a save. Without a new reference it would find nothing.
        if self._count_references() != self._references and not self._late and self._unknown():
            gc.collect()  # The script may have dropped it again.
            self._late = self._unknown()
            if self._late:
                self._manager.say(
                    f"A {self._late[0]} was built after the run had started, so no checkpoint "
                    "holds its state, and a resume will be refused. Build it before the run."
                )
        self._references = self._count_references()

    def _unknown(self) -> list[str]:
        known = self._saved_by_the_run() | {id(found.scheduler) for found in self._found.values()}
        schedulers = find_schedulers(self._manager.optimizers)
        return [type(scheduler).__name__ for scheduler in schedulers if id(scheduler) not in known]

    def state_dict(self) -> dict[str, Any]:
        if self._manager is None or self._loaded:
            return self._loaded
        self._look_for_late_ones()
        own = {
            key: {"state": members.state_of(found.scheduler), **found.describe()}
            for key, found in self._own().items()
        }
        return {"schedulers": own, "late": self._late}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._loaded = to_load

    def before_train(self, manager: ExtensionsManager) -> None:
        # Only a new process has lost what was built after the start.
        if (late := self._loaded.get("late")) and not self._late and manager.changed == "raise":
            raise ValueError(
                f"The saved run built a {late[0]} after its start, so no checkpoint holds its "
                "state. Build it before the run. To go on with a schedule that starts again, pass "
                "changed='adopt' to Checkpoint."
            )
        self.after_rollback(manager)

    def after_rollback(self, manager: ExtensionsManager) -> None:
        saved, self._loaded = dict(self._loaded.get("schedulers", {})), {}
        found = dict(self._found)
        # Keys alone would not do, since another process may keep other unused schedulers alive.
        # So equal arguments go first, and among those, equal keys.
        pairs = [(a, b) for a in saved for b in found if a.rstrip("'") == b.rstrip("'")]
        pairs.sort(key=lambda p: (saved[p[0]]["settings"] != found[p[1]].settings, p[0] != p[1]))
        for saved_key, found_key in pairs:
            if saved_key in saved and found_key in found:
                state, scheduler = saved.pop(saved_key), found.pop(found_key)
                scheduler.load(state["state"], state["initial_lrs"])
                scheduler.adopt_settings(state["settings"], manager)


def _signature(found: ResumableScheduler) -> tuple[str, list[tuple[str, int]], str]:
    """Return what puts the schedulers of an optimizer in the same order in every process."""
    held = [value for part in found.parts for value in vars(part).values()]
    held += [item for value in held if type(value) is list for item in value]
    codes = [value.__code__ for value in held if inspect.isfunction(value)]
    functions = [(code.co_name, code.co_firstlineno) for code in codes]
    return repr(found.settings), functions, repr(getattr(found.scheduler, "last_epoch", None))


def find_schedulers(optimizers: Mapping[str, Any]) -> list[Any]:
    """List the schedulers of some optimizers, wherever the script keeps them."""
    return [s for holders in holders_of(optimizers).values() for s in schedulers_among(holders)]


def schedulers_among(holders: list[Any]) -> list[Any]:
    """List the holders that can be saved, but not those that another of them holds and saves."""
    schedulers = list(filter(members.is_scheduler, holders))
    inner = {id(part) for scheduler in schedulers for part in with_inner_schedulers(scheduler)[1:]}
    return [scheduler for scheduler in schedulers if id(scheduler) not in inner]


def holders_of(optimizers: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return by name the script's objects that have a ``step`` and hold the optimizer.

    An optimizer that another one wraps counts as that one.
    """
    wrapped = {
        name: [outer, *(value for value in _attributes(outer) if isinstance(value, Optimizer))]
        for name, outer in optimizers.items()
    }
    targets = [optimizer for own in wrapped.values() for optimizer in own]
    holders = [
        holder
        for holder in _referrers(targets)
        if callable(getattr(type(holder), "step", None))
        and not type(holder).__module__.startswith("ppx_hooks.")
        and not (isinstance(holder, Optimizer) or id(holder) in map(id, targets))
    ]
    return {
        name: [h for h in holders if not set(map(id, own)).isdisjoint(map(id, _attributes(h)))]
        for name, own in wrapped.items()
    }


def _attributes(holder: Any) -> Collection[Any]:
    return list(getattr(holder, "__dict__", {}).values())


def _referrers(targets: list[Any]) -> list[Any]:
    # An instance refers to its class, so the search finds the optimizers too unless the script has
    # hidden them with gc.freeze().
    found = gc.get_referrers(*targets, *map(type, targets)) if targets else []
    is_frozen = not set(map(id, found)).issuperset(map(id, targets))
    if is_frozen:
        gc.unfreeze()
        found = gc.get_referrers(*targets)
    # Python may keep an object's attributes in a dict, which is then what refers to the optimizer.
    # Neither a module's globals nor a table of optimizers alone is worth a second search.
    tables = [t for t in found if type(t) is dict and "__builtins__" not in t]
    if tables := [t for t in tables if not all(isinstance(v, Optimizer) for v in t.values())]:
        # This finds `found` itself. Extending that would make a cycle which holds the optimizer.
        found = found + gc.get_referrers(*tables)
    if is_frozen:
        gc.freeze()
    return list({id(referrer): referrer for referrer in found}.values())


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
