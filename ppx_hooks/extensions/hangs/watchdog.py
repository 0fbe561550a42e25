"""Watchdog: end a run that hangs, and name a rank that is steadily slower."""

import contextlib
import statistics
from collections.abc import Mapping, Sequence

from ppx_hooks._support import arguments
from ppx_hooks.distributed.watcher import WATCHERS, Watcher
from ppx_hooks.evaluation.evaluator import Evaluator
from ppx_hooks.extensions.base import StockExtension, extensions_of
from ppx_hooks.extensions.hangs.sentry import Sentry
from ppx_hooks.extensions.hangs.stalls import Phase, StallTimer
from ppx_hooks.extensions.recovery.events import Events
from ppx_hooks.extensions.safeguards import add_once
from ppx_hooks.extensions.saving.checkpoint import Checkpoint
from ppx_hooks.extensions.saving.keep_best import KeepBest
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.entries import Call, Entry
from ppx_hooks.triggers import TimeTrigger

_DATA, _STEP = Phase("data"), Phase("step")
_NEW_EPOCH = Phase("data", "of a new epoch")  # Workers start, and a shuffle buffer fills.
_FEWEST_SAMPLES = 20
#: A rank is slow if it is behind for this much more of the time than is usual, twice running.
_SHARE_OF_LAG = 0.2


class Watchdog(StockExtension):
    """Ends a run that hangs, so that ``torchrun`` or the scheduler can start it again::

        trainer.extend(extensions.Watchdog())

    It learns how long each phase takes: the wait for data, the step, an evaluation's batches, a
    save. When nothing moves for far longer, it prints each rank's stack, names the rank and the
    phase, and exits with code 124. A compile is no hang.

    Each time its trigger fires, it also compares the ranks, and names one that is steadily slower.

    Args:
        factor: How many times its longest so far a phase may stand still.
        at_least: The seconds that any phase may.
        at_first: The seconds for a phase that has not yet been seen twice, and for a compile.
    """

    phase = "last"  # It watches until the other extensions have finished their files.
    needs_all_ranks = same_on_all_ranks = True
    reports = False

    def __init__(self, *, factor: float = 10, at_least: float = 60, at_first: float = 1800) -> None:
        self.trigger = TimeTrigger(60)
        limits = {"factor": factor, "at_least": at_least, "at_first": at_first}
        self._timer = StallTimer(*(float(arguments.exact(*limit)) for limit in limits.items()))
        if factor <= 1:
            raise ValueError(f"factor must be above 1, such as 10, not {factor!r}.")
        self._lagging: set[int] = set()
        self._named: set[int] = set()
        self._watching = contextlib.ExitStack()

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        if len(extensions_of(manager, Watchdog)) > 1:
            raise ValueError("A run takes one Watchdog. Remove the others.")
        self._events = add_once(manager, Events)
        manager.wrap_calls(self._as_phase)

    def _as_phase(self, entry: Entry | None, call: Call) -> Call:
        timer = self._timer
        if entry is None:  # An action of the cut, such as a save, is named after whoever asked.
            phase = Phase(timer.phase.name, getattr(call, "__qualname__", ""))
        elif entry.extension is self:
            return call
        else:
            phase = Phase(_name_of(entry), (entry.name, getattr(call, "__name__", "")))

        def in_phase(manager: ExtensionsManager) -> None:
            outer = timer.phase
            timer.enter(phase)
            try:
                call(manager)
            finally:
                timer.phase = outer
                timer.beats += 1

        return in_phase

    def before_train(self, manager: ExtensionsManager) -> None:
        self._timer.visits.clear()
        self._timer.enter(_NEW_EPOCH)
        # Several ranks have their watcher already.
        watcher = WATCHERS.get(manager.ranks) or self._watching.push(Watcher(manager.ranks, ()))
        sentry = Sentry(manager, watcher, self._timer, self._events)
        watcher.period = min(watcher.period, self._timer.at_least / 10)
        self._watcher, watcher.on_look = watcher, sentry.look
        self._watching.callback(sentry.lifeline.close)
        self._watching.callback(setattr, watcher, "on_look", None)
        self._restart_samples(manager)

    def before_train_iter(self, manager: ExtensionsManager) -> None:
        self._timer.enter(_STEP)

    def after_train_iter(self, manager: ExtensionsManager) -> None:
        self._timer.enter(_DATA)

    def after_train_epoch(self, manager: ExtensionsManager) -> None:
        self._timer.enter(_NEW_EPOCH)

    def after_test_iter(self, manager: ExtensionsManager) -> None:
        self._timer.beats += 1

    def after_rollback(self, manager: ExtensionsManager) -> None:
        self._timer.enter(Phase("data", object()))  # Finding the place again may take long.

    def _restart_samples(self, manager: ExtensionsManager) -> None:
        # All ranks leave a message at nearly the same moment, whatever their clocks show.
        manager.ranks.any("the pace of the ranks", False)
        self._watcher.restart_samples()

    def __call__(self, manager: ExtensionsManager) -> None:
        shares = lag_shares(
            manager.ranks.exchange("the pace of the ranks", self._watcher.samples())
        )
        if shares is None:
            return
        self._restart_samples(manager)
        limit, earlier = statistics.median_low(shares) + _SHARE_OF_LAG, self._lagging
        self._lagging = {rank for rank, share in enumerate(shares) if share >= limit}
        for rank in sorted((earlier & self._lagging) - self._named):
            self._named.add(rank)
            text = (
                f"Rank {rank} is steadily slower: the others wait for it {shares[rank]:.0%} of the "
                "time. Look at its device, its disk and its share of the data."
            )
            self._events.add("slow_rank", manager.iteration, rank, text, share=shares[rank])

    def finalize(self, manager: ExtensionsManager) -> None:
        self._watching.close()


def lag_shares(everyone: Sequence[Mapping[int, int]]) -> list[float] | None:
    """Return by rank how often it had started fewer messages than most. None if too few samples.

    Step times would tell nothing, since ranks that wait for each other all take equally long.
    """
    moments = set(everyone[0]).intersection(*everyone)
    if len(moments) < _FEWEST_SAMPLES:
        return None
    middle = {at: statistics.median_high(own[at] for own in everyone) for at in moments}
    return [sum(own[at] < middle[at] for at in moments) / len(moments) for own in everyone]


def _name_of(entry: Entry) -> str:
    if isinstance(entry.extension, Evaluator):
        return "evaluation"
    return "save" if isinstance(entry.extension, Checkpoint | KeepBest) else entry.name
