"""Watchdog: end a run that hangs, and name a rank that is steadily slower."""

import contextlib

from ppx_hooks._support import arguments
from ppx_hooks.distributed.lookout import Board
from ppx_hooks.evaluation.evaluator import Evaluator
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.hangs.sentry import Sentry
from ppx_hooks.extensions.hangs.stalls import Heart, Phase, StallTimer
from ppx_hooks.extensions.hangs.stragglers import Stragglers
from ppx_hooks.extensions.recovery.events import Events
from ppx_hooks.extensions.safeguards import add_once
from ppx_hooks.extensions.saving.checkpoint import Checkpoint
from ppx_hooks.extensions.saving.keep_best import KeepBest
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.entries import Call, Entry
from ppx_hooks.triggers import TimeTrigger

_DATA, _STEP = Phase("data"), Phase("step")
_NEW_EPOCH = Phase("data", "of a new epoch")  # Workers start, and a shuffle buffer fills.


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
        self._factor = float(arguments.exact("factor", factor))
        self._at_least = float(arguments.exact("at_least", at_least))
        self._at_first = float(arguments.exact("at_first", at_first))
        if self._factor <= 1:
            raise ValueError(f"factor must be above 1, such as 10, not {factor!r}.")
        self._heart = Heart(_NEW_EPOCH)
        self._stragglers: Stragglers | None = None
        self._named: set[int] = set()
        self._watchers = contextlib.ExitStack()

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        if any(
            isinstance(e.extension, Watchdog) and e.extension is not self for e in manager.entries
        ):
            raise ValueError("A run takes one Watchdog. Remove the others.")
        self._events = add_once(manager, Events)
        manager.wrap_calls(self._as_phase)

    def _as_phase(self, entry: Entry | None, call: Call) -> Call:
        heart = self._heart
        if entry is None:  # An action of the cut, such as a save, is named after whoever asked.
            phase = Phase(heart.phase.name, getattr(call, "__qualname__", ""))
        elif entry.extension is self:
            return call
        else:
            phase = Phase(_name_of(entry), (entry.name, getattr(call, "__name__", "")))

        def in_phase(manager: ExtensionsManager) -> None:
            outer = heart.phase
            heart.enter(phase)
            try:
                call(manager)
            finally:
                heart.phase = outer
                heart.beats += 1

        return in_phase

    def before_train(self, manager: ExtensionsManager) -> None:
        ranks = manager.ranks
        board = Board("watchdog", ranks, manager.raw_models.values()) if ranks.size > 1 else None
        self._heart.visits.clear()
        self._heart.enter(_NEW_EPOCH)
        stopwatch = StallTimer(self._heart, self._factor, self._at_least, self._at_first)
        sentry = Sentry(manager, stopwatch, self._events, board, min(self._at_least / 10, 2))
        self._watchers.callback(sentry.close)
        if board is not None:
            self._stragglers = Stragglers(ranks, board, min(self._at_least / 200, 0.25))
            self._watchers.callback(self._stragglers.close)

    def before_train_iter(self, manager: ExtensionsManager) -> None:
        self._heart.enter(_STEP)

    def after_train_iter(self, manager: ExtensionsManager) -> None:
        self._heart.enter(_DATA)

    def after_train_epoch(self, manager: ExtensionsManager) -> None:
        self._heart.enter(_NEW_EPOCH)

    def after_test_iter(self, manager: ExtensionsManager) -> None:
        self._heart.beats += 1

    def after_rollback(self, manager: ExtensionsManager) -> None:
        self._heart.enter(Phase("data", object()))  # Finding the place again may take long.

    def __call__(self, manager: ExtensionsManager) -> None:
        for rank, share in (self._stragglers.compare() if self._stragglers else {}).items():
            if rank not in self._named:
                self._named.add(rank)
                text = (
                    f"Rank {rank} is steadily slower: the others wait for it {share:.0%} of the "
                    "time. Look at its device, its disk and its share of the data."
                )
                self._events.add("slow_rank", manager.iteration, rank, text, share=share)

    def finalize(self, manager: ExtensionsManager) -> None:
        self._watchers.close()


def _name_of(entry: Entry) -> str:
    if isinstance(entry.extension, Evaluator):
        return "evaluation"
    return "save" if isinstance(entry.extension, Checkpoint | KeepBest) else entry.name
