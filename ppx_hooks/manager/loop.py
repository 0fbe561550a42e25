"""The steps of an iteration: its events, its tick and its cut."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ppx_hooks._support.events import TICK
from ppx_hooks.data.batches import batch_size
from ppx_hooks.manager.ballot import Ballot
from ppx_hooks.manager.entries import Call
from ppx_hooks.manager.run import RunState
from ppx_hooks.manager.schedule import Schedule
from ppx_hooks.reporting.summaries import NO_COUNTS


class Loop(RunState):
    """What the Trainer and `run_iteration` call around each update.

    An iteration in which nothing is due costs a few comparisons: `_wake` is the first iteration
    with work, and `_deadline` the first time. Whatever wants a tick sooner sets `_wake` to 0.
    """

    def __init__(self, *run: Any) -> None:
        super().__init__(*run)
        self.stopped = False
        self.cut_wrappers: list[Callable[[Call], Call]] = []
        self._cuts: list[Call] = []
        self._last_cuts: list[Call] = []
        self._ballot: Ballot | None = None
        self._wake: float = 0
        self._deadline = 0.0
        self._limit_check: float = 0
        self._epoch_begun = self._cuts_held = False
        self._opening: dict[str, Any] | None = None
        self._before_iter = self.listeners["before_train_iter"]
        self._after_iter = self.listeners["after_train_iter"]

    def stop(
        self,
        reason: str = "manager.stop() was called",
        *,
        by: str | None = None,
        agreed: bool = False,
    ) -> None:
        """End the run after this iteration.

        It stays ended until a limit is raised, or the extension that is named `by` is removed.
        `agreed` promises that every rank makes this call now, which spares the vote.
        """
        if self.stop_reason is None and self._stop_wish is None:
            self._stopped_by = by
        if self.ranks.size == 1 or agreed:
            self.stop_reason = self.stop_reason or reason
        else:
            self._stop_wish = self._stop_wish or reason
        self._limit_check = self._wake = 0

    def at_cut(self, action: Callable[[Any], None]) -> None:
        """Call ``action(manager)`` at the next cut, where the state is whole. Any thread may."""
        for wrapper in self.cut_wrappers:
            action = wrapper(action)
        self._cuts.append(action)
        self._wake = 0

    def at_last_cut(self, action: Callable[[Any], None]) -> None:
        """Call ``action(manager)`` at the cut of the run's last iteration."""
        self._last_cuts.append(action)

    def begin_epoch(self) -> None:
        """Emit `before_train_epoch`, unless this epoch has had it."""
        if not self._epoch_begun:
            self._epoch_begun = True
            if self.listeners["before_train_epoch"]:
                # What it reports goes into the epoch's first iteration.
                self.observation = self.reporter.observation = {}
                self.emit("before_train_epoch")
                self._opening = self.observation or None

    def begin_iteration(self, batch: Any) -> None:
        """Open a new observation, and emit `before_train_iter`."""
        self.batch = batch
        if self.observation is not self._opening:
            self.observation = self.reporter.observation = {}
        if self._before_iter:
            self.emit("before_train_iter")

    def end_iteration(self) -> bool:
        """Count the update, and run the tick and the cut if anything is due.

        Returns whether the epoch or the run has ended.
        """
        self.iteration = iteration = self.iteration + 1
        observation = self.observation
        if observation:
            count, self.count = self.count, None
            if count is None:
                count = 1 if self.batch is None else batch_size(self.batch)
            self.items = count
            self.counts = counts = dict.fromkeys(observation, count)
            if self.loss_count is not None:
                counts["train/loss"] = self.loss_count
        if self._after_iter:
            self.emit("after_train_iter")
        due = iteration >= self._wake or (self._deadline and perf_counter() >= self._deadline)
        if self._watched and not due:
            due = not self._watched.keys().isdisjoint(observation)
        epoch_over = iteration >= self._epoch_end
        feed = self.feed
        if feed is not None and feed.position >= feed.certain:
            data_over = feed.claim_end(savable=bool(due or epoch_over or self._polling))
            epoch_over = epoch_over or (data_over and self._epoch_length is None)
        if due or epoch_over:
            self._tick(epoch_over)
            return epoch_over or self.stopped
        eventful = self._polling and self._schedule.poll()
        if observation:
            self._record()
        if eventful or (self._polling and not self._wake):
            self._cut()
        return self.stopped

    def _record(self) -> None:
        if not self.reported.issuperset(self.observation):
            self.note_reported()
        self.windows.record()
        self.counts, self._opening = NO_COUNTS, None

    def _tick(self, epoch_over: bool, poll: bool = True) -> None:
        if epoch_over:
            self.epoch += 1
            self.last_epoch_start, self.epoch_start = self.epoch_start, self.iteration
            self._epoch_end = self.iteration + (self._epoch_length or math.inf)
            self._epoch_begun = False
            self._limit_check = 0
            self.emit("after_train_epoch")
        stop_granted = self._ballot is not None and self._ballot.count()
        eventful = self._schedule.tick(poll)
        self._record()
        if self._ballot is not None:
            self._vote(stop_granted)
        self._cut()
        if self._required and (eventful or epoch_over):
            self._check_required(epoch_done=self.epoch > 0, run_done=False)

    def _vote(self, stop_granted: bool) -> None:
        if self._ballot and (stop_granted or self._ballot.cast(self._stop_wish is not None)):
            self.stop_reason = next(filter(None, self.ranks.exchange("a stop", self._stop_wish)))
            self._stop_wish, self._limit_check = None, 0

    def _cut(self, last: bool = False) -> None:
        if self.iteration >= self._limit_check or last:
            self._limit_check = self.limits.next_iteration(self)
            if last or self.stop_reason or self.limits.reached(self):
                self.stopped = True
                self._elapsed, self._clock_zero = self.elapsed_time, None
                self._cuts += self._last_cuts
                self._last_cuts = []
        while self._cuts and (self.stopped or not self._cuts_held):
            self._cuts.pop(0)(self)
        schedule = self._schedule
        seconds = schedule.next_seconds
        self._deadline = 0 if seconds == math.inf else (self._clock_zero or 0) + seconds
        self._wake = self._limit_check
        # Read after the write above, so that a call from another thread is never lost.
        if self._ballot or self._cuts or not self._limit_check:
            self._wake = 0
        elif (first := schedule.next_iteration) < self._wake:
            self._wake = first

    def _plan(self) -> None:
        """Make the schedule from where the run stands."""
        self._epoch_end = self.epoch_start + (self._epoch_length or math.inf)
        self._epoch_begun = self.iteration > self.epoch_start
        slots = [
            (e, self._ballot.asker(e) if self._ballot else e.trigger, self._wrapped(e, e.call))
            for e in self.entries
            if e.call is not None and TICK in e.trigger.events
        ]
        self._schedule = Schedule(self, slots, self._wake_up)
        self._polling, self._watched = self._schedule.is_polling, self._schedule.watched

    def _wake_up(self) -> None:
        self._wake = 0
