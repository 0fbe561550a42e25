"""The steps of an iteration: its fetch, its events, its tick and its cut."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from ppx_hooks._support.events import GLANCE_PERIOD, TICK
from ppx_hooks.batches.structure import batch_size
from ppx_hooks.data.feed import Feed
from ppx_hooks.manager.consensus import Agreed, Consensus
from ppx_hooks.manager.interruption import Moment, Unfinished
from ppx_hooks.manager.parts import Parts
from ppx_hooks.manager.schedule import Schedule
from ppx_hooks.manager.update import RunStep, StepResult, UnderWay
from ppx_hooks.manager.watched import WatchedKeys

_NOTHING_AGREED = Agreed()
_NO_TOKENS = (
    "The run counts in tokens, which are what its loss is a mean over, but that is not known. Have "
    "the step return {'loss': loss, 'count': tokens}, or give run_iteration(count=tokens). With "
    "one label a sample, count in 'sample'."
)
_NO_SAMPLES = (
    "The run counts in samples, but does not see its batches. Wrap the loader: "
    "loader = manager.resumable(loader)."
)


class Loop:
    """What the Trainer and a hand-written loop call around each update.

    An iteration in which nothing is due costs a few comparisons: `next_work` is the first
    iteration with work, and `_deadline` the first time. `wake` asks for a tick sooner.

    Attributes:
        next_work: It is 0 whenever a cut has anything to do.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._progress, self._reports, self._update = parts.progress, parts.reports, parts.update
        self._emit = parts.registry.emit
        self._before_iter = parts.registry.listeners["before_train_iter"]
        self._after_iter = parts.registry.listeners["after_train_iter"]
        self.watched = WatchedKeys(parts.manager)
        self._consensus: Consensus | None = None
        self.next_work: float = 0
        self._next_limit_check: float = 0
        self._deadline = 0.0
        self._totals = parts.totals
        self._earlier: list[tuple[Any, int | None]] = []  # The micro-batches before the last.
        self._given_count: float | None = None
        self._drops_outputs = False

    # An iteration.

    def begin_epoch(self) -> None:
        """Emit `before_train_epoch`, unless this epoch has had it."""
        if not self._progress.epoch_begun:
            self._progress.epoch_begun = True
            if self._parts.registry.listeners["before_train_epoch"]:
                self._reports.open()
                self._emit("before_train_epoch")
                self._reports.is_kept_open = True  # Its reports go into the first iteration.

    def fetch(self) -> tuple[list[Any], list[int | None]]:
        """Return the batches of the next update, and the samples in each."""
        feed, data = self._feed, self._parts.data
        if self._is_single_fetch or (feed.ahead is not None and data.accumulate == 1):
            return [feed.take()], [feed.size]
        if self._marks:
            feed.mark()
        try:
            batches, sizes = [feed.take()], [feed.size]
            while len(batches) < data.accumulate and (data.epoch_length or not feed.has_ended()):
                batches.append(feed.take())
                sizes.append(feed.size)
        except BaseException as error:
            self._note_failed_fetch(error, Unfinished("fetch"))
            raise
        if data.accumulate > 1:
            self._earlier = list(zip(batches[:-1], sizes, strict=False))
        return batches, sizes

    def begin_iteration(self, batch: Any, size: int | None, count: float | None = None) -> None:
        """Open a new observation, and emit `before_train_iter`."""
        update = self._update
        update.batch, update.size, update.count = batch, size, size if count is None else count
        self._given_count = count
        self._reports.open()
        if self._before_iter:
            self._emit("before_train_iter")
        if self._drops_outputs:  # They may be as large as all that the next update computes.
            update.outputs = None

    def showing(self, run: RunStep, under_way: Callable[[], UnderWay]) -> RunStep:
        """Return `run`, during which the manager shows what the step has made so far."""

        def shown(batches: Sequence[Any], sizes: Sequence[Any]) -> StepResult | None:
            self._update.under_way = under_way()
            try:
                return run(batches, sizes)
            finally:
                self._update.under_way = None

        return shown

    def end_iteration(self, result: StepResult | None) -> bool:
        """Count the update, and run the tick and the cut if anything is due.

        Returns whether the epoch or the run has ended.
        """
        progress, reports = self._progress, self._reports
        progress.iteration = iteration = progress.iteration + 1
        update, totals = self._update, self._totals
        if result is None and update.count is None and not totals.units:
            if update.batch is not None:  # There is nothing to count but its samples.
                update.count = size = batch_size(update.batch)
                totals.add(self._with_earlier(size) if self._earlier else size, None)
        else:
            self._count(result)
        if result is not None or reports.observation:
            self._take(result)
        if self._after_iter:
            self._emit("after_train_iter")
        if self._glances and not iteration % GLANCE_PERIOD:
            for glance in self._glances:
                glance(self._parts.manager)
        due = iteration >= self.next_work or (self._deadline and perf_counter() >= self._deadline)
        if self._watched and not due:
            due = not self._watched.keys().isdisjoint(reports.observation)
        epoch_over = iteration >= self._epoch_end
        feed = self._feed
        if feed is not None and feed.position >= feed.guaranteed:
            will_save = bool(due or epoch_over or self._may_always_save)
            epoch_over = self.pass_ends_epoch(will_save) or epoch_over
        if due or epoch_over:
            self.tick(epoch_over)
        elif self._polling:
            self._poll()
        else:
            if reports.observation:
                reports.close()
            return False
        return progress.stopped or not progress.epoch_begun

    def _count(self, result: StepResult | None) -> None:
        """Add the update's samples and tokens to the totals."""
        totals, update = self._totals, self._update
        samples, tokens = None, self._given_count
        if result is not None:
            _, counts, items, _, _, samples, joined, _ = result
            if not counts and type(items) is int and not items:  # The update was given up.
                samples = tokens = 0
            elif joined is not None:
                totals.is_shared, (samples, tokens) = True, joined
            else:
                tokens = counts.get("train/loss", tokens)
        if samples is None and (update.size is not None or update.batch is not None):
            size = batch_size(update.batch) if update.size is None else update.size
            samples = self._with_earlier(size) if self._earlier else size
            if update.count is None:  # This spares a second look at the batch.
                update.count = size
        totals.add(samples, tokens)
        if totals.units:
            self._follow_units(samples, 0 if samples == 0 else tokens)

    def _with_earlier(self, size: int) -> int:
        return size + sum(batch_size(batch) if n is None else n for batch, n in self._earlier)

    def _follow_units(self, samples: Any, tokens: Any) -> None:
        totals = self._totals
        if tokens is None and "token" in totals.units:
            raise ValueError(_NO_TOKENS)
        if samples is None and "sample" in totals.units:
            raise ValueError(_NO_SAMPLES)
        totals.sum_units()
        for unit in totals.units:
            self._schedule.note_total(unit, total := totals.now(unit))
            if total >= totals.limits.get(unit, math.inf):
                self.wake(check_limits=True)

    def _take(self, result: StepResult | None) -> None:
        update, reports = self._update, self._reports
        counts = addends = None
        if result is not None:
            values, counts, items, outputs, update.skipped, _, _, addends = result
            reports.add(values)
            if items is not None:
                update.count = items
            if outputs is not None:
                update.outputs, self._drops_outputs = outputs, True
        if update.count is None:
            update.count = 1 if update.batch is None else batch_size(update.batch)
        reports.weigh(update.count, counts, addends)

    def pass_ends_epoch(self, will_save: bool = True) -> bool:
        """Return, once for each pass, whether it is over and ends the epoch."""
        ended = self._look_ahead(self._feed.claim_end, will_save, "look-ahead")
        return ended and self._parts.data.epoch_length is None

    def pass_is_over(self) -> bool:
        """Return whether the pass is over, between two iterations."""
        feed = self._feed
        return feed.position >= feed.guaranteed and self._look_ahead(feed.has_ended, True, "fetch")

    def _look_ahead(self, ask: Callable[[bool], bool], will_save: bool, at: Moment) -> bool:
        """Ask the feed about the end of a pass, for which it may have to fetch the next batch."""
        if self._marks:
            self._feed.mark()
        try:
            return ask(will_save)
        except BaseException as error:
            self._note_failed_fetch(error, Unfinished(at))
            raise

    # The tick and the cut.

    def tick(self, epoch_over: bool, poll: bool = True, rest: Unfinished | None = None) -> None:
        """End the epoch if it is over, run the entries that fire, and make the cut.

        With `rest`, the schedule was made after this update, so every entry is asked.
        """
        if epoch_over:
            self._progress.end_epoch()
            self._epoch_end = self._progress.iteration + (self._parts.data.epoch_length or math.inf)
            self._next_limit_check = 0
            self._emit("after_train_epoch")
        agreed = _NOTHING_AGREED if self._consensus is None else self._consensus.receive()
        self._take_turns(epoch_over, poll, agreed, rest)

    def _take_turns(
        self, epoch_over: bool, poll: bool, agreed: Agreed, rest: Unfinished | None = None
    ) -> None:
        schedule = self._schedule
        try:
            eventful = (
                schedule.tick(poll)
                if rest is None
                else schedule.finish_tick(rest.entry, rest.done, poll)
            )
        except BaseException as error:
            tick = Unfinished("tick", epoch_over=epoch_over, poll=poll, stop_agreed=agreed.stop)
            self._note_failed_entry(error, tick)
            raise
        self._reports.close()
        self.vote(agreed.stop)
        self.cut(interrupt=agreed.interrupt)
        if self.watched.missing and (eventful or epoch_over):
            self.watched.check(self._parts.registry.entries, run_done=False)

    def _poll(self) -> None:
        """The tick when nothing is due but the entries that are asked in every iteration."""
        try:
            eventful = self._schedule.poll()
        except BaseException as error:
            self._note_failed_entry(error, Unfinished("tick"))
            raise
        if self._reports.observation:
            self._reports.close()
        if eventful or not self.next_work:
            self.cut()

    def vote(self, stop_agreed: bool = False) -> None:
        """Send this rank's requests to the others, and note a stop that all have heard of."""
        if self._consensus is None:
            return
        progress, parts = self._progress, self._parts
        requests = progress.stop_request is not None, parts.interruption.requested is not None
        if stop_agreed or self._consensus.send(*requests):
            reasons = parts.ranks.exchange("a stop", progress.stop_request)
            progress.stop_reason = next(filter(None, reasons), "another rank asked for it")
            progress.stop_request, self._next_limit_check = None, 0

    def cut(self, last: bool = False, interrupt: bool = False) -> None:
        """Check the limits, run the actions that wait for the cut, and plan the next tick."""
        parts, progress, cuts = self._parts, self._progress, self._parts.cuts
        if (progress.iteration >= self._next_limit_check or last) and not progress.stopped:
            self._next_limit_check = parts.limits.next_iteration(parts.manager)
            if last or progress.stop_reason or parts.limits.reached(parts.manager):
                progress.halt()
                cuts.begin_last()
        self._interrupt_agreed |= interrupt
        if progress.stopped or not cuts.held:
            cuts.run(parts.manager)
            if self._interrupt_agreed or (parts.interruption.requested and not self._consensus):
                self._interrupt()
        seconds = self._schedule.next_seconds
        self._deadline = 0 if seconds == math.inf else progress.moment_of(seconds)
        self.next_work = self._next_limit_check
        # These are read after the write above, so that a call from another thread is never lost.
        if self._consensus or cuts or parts.interruption.requested or not self._next_limit_check:
            self.next_work = 0
        elif (first := self._schedule.next_iteration) < self.next_work:
            self.next_work = first

    @property
    def has_cut_work(self) -> bool:
        """Whether a cut would do anything now."""
        parts = self._parts
        return bool(parts.cuts or parts.interruption.requested or self._interrupt_agreed)

    def wake(self, check_limits: bool = False) -> None:
        """Have the next iteration run the tick and the cut. Any thread may call it."""
        if check_limits:
            self._next_limit_check = 0
        self.next_work = 0

    # Interruptions.

    def _interrupt(self) -> None:
        interruption, self._interrupt_agreed = self._parts.interruption, False
        try:
            self._parts.ranks.on_each("an interruption", interruption.raise_requested)
        except BaseException as error:
            interruption.savable = error
            raise

    def _note_failed_fetch(self, error: BaseException, unfinished: Unfinished) -> None:
        interruption = self._parts.interruption
        interruption.unfinished = unfinished
        if self._marks:  # The feed has raised on every rank.
            self._feed.back_to_mark()
            interruption.savable = error

    def _note_failed_entry(self, error: BaseException, tick: Unfinished) -> None:
        parts, (entry, done) = self._parts, self._schedule.failure
        answers = parts.registry.tick_answers(self._progress.iteration)
        parts.interruption.unfinished = dataclasses.replace(
            tick, entry=entry.name if entry else None, done=[e.name for e in done], answers=answers
        )
        if entry is not None and entry.repeatable and parts.ranks.raised_on_all(error):
            parts.interruption.savable = error

    def finish_iteration(self) -> None:
        """Do what an interruption has left undone of the current iteration."""
        interruption, iteration = self._parts.interruption, self._progress.iteration
        rest, interruption.unfinished = interruption.unfinished, None
        if rest is None or rest.at == "fetch":
            self.vote()
            self.cut()
        elif rest.at == "look-ahead":
            self.tick(self.pass_ends_epoch() or iteration >= self._epoch_end, rest=rest)
        else:
            self._parts.registry.recall_answers(iteration, rest.answers)
            self._take_turns(rest.epoch_over, rest.poll, Agreed(rest.stop_agreed), rest)

    # Planning.

    def join_ranks(self) -> None:
        """Have the ranks, if there are several, take their decisions together from now on."""
        parts = self._parts
        if parts.ranks.size > 1:
            self._consensus = Consensus(parts.manager, parts.registry.entries, parts.own_step)
            parts.registry.connect(parts.registry.entries, self._consensus.asker)

    def leave_ranks(self) -> None:
        """Wait for the last vote, so that no message is under way when the run ends."""
        if self._consensus is not None:
            self._consensus.receive()
            self._totals.sum_all()

    def plan(self) -> None:
        """Make the schedule from where the run stands."""
        parts, consensus, data = self._parts, self._consensus, self._parts.data
        self._feed: Feed = data.feed  # type: ignore[assignment]
        self._marks = bool(parts.interruption.savers and data.feed and data.feed.can_fail)
        self._is_single_fetch = data.accumulate == 1 and not self._marks
        self._epoch_end = self._progress.epoch_start + (data.epoch_length or math.inf)
        self._interrupt_agreed = False
        if consensus is not None:
            consensus.restart()
        slots = [
            (e, consensus.asker(e) if consensus else e.trigger, parts.registry.wrapped(e, e.call))
            for e in parts.registry.entries
            if e.call is not None and TICK in e.trigger.events
        ]
        owners = (entry.extension for entry in parts.registry.entries if entry.owns_extension)
        self._glances = [
            owner.glance for owner in owners if getattr(owner, "glances", None) is True
        ]
        if self._totals.row not in (gauges := parts.reports.windows.gauges):
            gauges.append(self._totals.row)
        self._schedule = Schedule(parts.manager, slots, self.wake)
        self._polling, self._watched = self._schedule.is_polling, self._schedule.watched
        # A hand-written loop may ask for the state after any iteration.
        self._may_always_save = self._polling or parts.manager.trainer is None
        parts.registry.answers.clear()
        self.wake(check_limits=True)
