"""The extensions and triggers of ppe that need more than a call at the tick."""

from collections.abc import Mapping
from typing import Any

from pytorch_pfn_extras import reporting
from pytorch_pfn_extras.training.extension import PRIORITY_READER
from pytorch_pfn_extras.training.triggers import EarlyStoppingTrigger

from ppx_hooks._support.internals import ppe
from ppx_hooks._support.rng import GlobalGenerators
from ppx_hooks._support.serialization import members
from ppx_hooks.extensions.safeguards import add_once
from ppx_hooks.extensions.training.script_schedulers import ScriptSchedulers
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.entries import Call, Entry
from ppx_hooks.reporting.summaries import Last, as_number

_LONG_EPOCH = 1000


class _Standin:
    """Has every attribute of the object that it holds, but for those that a subclass defines."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)


class SnapshotAdapter(_Standin):
    """Takes ppe's snapshot at the cut, where the state is whole, like any other checkpoint."""

    def __init__(self, snapshot: Any) -> None:
        super().__init__(snapshot)
        self._is_initialized = self._script_has_loaded = self._is_pending = False

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        self._script_has_loaded = manager.resumed
        self._entry = manager.entry_of(self)
        manager.wrap_calls(self._after_the_file)
        if ppe.saves_the_manager(self.wrapped):
            add_once(manager, ScriptSchedulers)

    def _after_the_file(self, entry: Entry | None, call: Call) -> Call:
        """Make an entry that is ordered after the snapshot, to upload it, say, wait for it.

        Those at the priority of logs or above do not wait: the snapshot must hold what they do.
        """
        if entry is None or call is not entry.call or entry.phase != "main":
            return call
        own = self._entry
        is_later = (-entry.priority, entry.number) > (-own.priority, own.number)
        # Our own savers, which declare this, and other snapshots go to the cut by themselves.
        goes_to_cut = entry.same_on_all_ranks or isinstance(entry.extension, SnapshotAdapter)
        if not is_later or entry.priority >= PRIORITY_READER or goes_to_cut:
            return call
        return lambda manager: manager.at_cut(call) if self._is_pending else call(manager)

    def preload(self, manager: ExtensionsManager) -> None:
        if self.wrapped.autoload:
            self.initialize(manager)

    def initialize(self, manager: ExtensionsManager) -> None:
        self._is_pending = False
        if self._is_initialized:  # It has loaded already, and the run is further now.
            return
        self._is_initialized, autoload = True, self.wrapped.autoload
        # In ppe, what the script loads comes after the autoload, and so replaces it.
        replaced = self._script_has_loaded and ppe.saves_the_manager(self.wrapped)
        self.wrapped.autoload = autoload and not replaced
        try:
            self.wrapped.initialize(_Autoloading(manager))
        finally:
            self.wrapped.autoload = autoload

    def __call__(self, manager: ExtensionsManager) -> None:
        self._is_pending = True
        manager.at_cut(self._save)

    def _save(self, manager: ExtensionsManager) -> None:
        self._is_pending = False
        self.wrapped(manager)

    def after_rollback(self, manager: ExtensionsManager) -> None:
        self._is_pending = False


class _Autoloading(_Standin):
    """The manager as an autoload sees it, which has no way to say what to do about changes."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.wrapped.load_state_dict(state, changed="report", in_place=True)


class EvaluatorAdapter(_Standin):
    """Runs ppe's Evaluator extension on the weights that evaluations see, such as EMA's."""

    def __call__(self, manager: ExtensionsManager) -> None:
        values: dict[str, Any] = {}
        # Under ppe an evaluation draws from the generators of training, and so it does here.
        generators = GlobalGenerators(device=manager.device)
        state = generators.capture()
        with manager.evaluating(), reporting.report_scope(values):
            generators.restore(state)
            self.wrapped(manager)
            state = generators.capture()
        generators.restore(state)
        # The scores of different weights must not be averaged in a row of our logs.
        latest: Any = {k: v if as_number(v) is None else Last(v) for k, v in values.items()}
        reporting.report(latest)


class SchedulerAdapter(_Standin):
    """Saves the scheduler of ppe's LRScheduler without the objects that it holds."""

    def __call__(self, manager: ExtensionsManager) -> None:
        self.wrapped(manager)

    def state_dict(self) -> dict[str, Any]:
        return members.without_objects(self.wrapped.state_dict(), [], of_scheduler=True)  # type: ignore[no-any-return]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        members.load(self.wrapped, state)


class BarAdapter(_Standin):
    """Shows ppe's ProgressBar, or its notebook form, a run that advances in every iteration."""

    def initialize(self, manager: ExtensionsManager) -> None:
        self.wrapped.initialize(_Advancing(manager))

    def __call__(self, manager: ExtensionsManager) -> None:
        self.wrapped(_Advancing(manager))


class _Advancing(_Standin):
    """A bar divides by the growth of `epoch_detail`, which stands still within a stream."""

    @property
    def epoch_detail(self) -> float:
        manager: ExtensionsManager = self.wrapped
        done, last = manager.iteration - manager.epoch_start, manager.last_epoch_start
        # Without a length, the last epoch is the best guess, and the first is taken to be long.
        length = manager.iters_per_epoch or manager.epoch_start - last or _LONG_EPOCH
        return manager.epoch + done / max(length, done + 1)


class EarlyStoppingState:
    """The state of ppe's EarlyStoppingTrigger, which saves none itself."""

    def __init__(self, trigger: EarlyStoppingTrigger) -> None:
        self._trigger = trigger

    def state_dict(self) -> dict[str, Any]:
        trigger, sums = self._trigger, ppe.summary_of(self._trigger).state_dict()
        return {"best": trigger.best, "count": trigger.count, "sums": sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trigger.best, self._trigger.count = state["best"], state["count"]
        ppe.summary_of(self._trigger).load_state_dict(state["sums"])
