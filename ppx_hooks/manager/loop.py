"""The steps of an iteration: its fetch, its events, its tick and its cut."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ppx_hooks._support.events import GLANCE_PERIOD, TICK
from ppx_hooks.batches.structure import batch_size
from ppx_hooks.data.feed import Feed
from ppx_hooks.manager.consensus import Agreed, Consensus
from ppx_hooks.manager.interruption import Moment, Unfinished
from ppx_hooks.manager.parts import Parts
from ppx_hooks.manager.schedule import Schedule, TickEntry
from ppx_hooks.manager.update import RunStep, StepResult, UnderWay
from ppx_hooks.manager.watched import WatchedKeys

T = TypeVar("T")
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

    An iteration is `fetch`, `begin_iteration`, the update and `end_iteration`. The last runs the
    tick and the cut only if something is due, so entries that wait cost nothing.
    """

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._progress, self._reports, self._update = parts.progress, parts.reports, parts.update
        self._totals, self._emit = parts.totals, parts.registry.emit
        self.watched = WatchedKeys(parts.manager)
        self._consensus: Consensus | None = None
        self._earlier: list[tuple[Any, int | None]] = []  # The micro-batches before the last.
        self._given_count: float | None = None
        self._step_gave_outputs = self._has_named_short_epoch = False

    # An iteration.

    def begin_epoch(self) -> None:
        """Emit `before_train_epoch`, unless this epoch has had it."""
        if not self._progress.epoch_begun:
            self._progress.epoch_begun = True
            if self._parts.registry.listeners["before_train_epoch"]:
                self._reports.open()
                self._emit("before_train_epoch")
                self._reports.is_kept_open = True  # Its reports go into the first iteration.

    def follow_accumulate(self, accumulate: int) -> None:
        """Have the next updates take that many batches."""
        data, progress = self._parts.data, self._progress
        if accumulate != data.accumulate:
            data.set_accumulate(accumulate, progress.iteration - progress.epoch_start)
            self._earlier = []
            self._plan_entries()  # A fraction of an epoch is now at another iteration.

    def fetch(self) -> tuple[list[Any], list[int | None]]:
        """Return the batches of the next update, and the samples in each."""
        accumulate, is_first = self._parts.data.accumulate, not self._feed.position
        batches, sizes = self._reading("fetch", self._feed.take_update, accumulate)
        if accumulate > 1:
            self._earlier = list(zip(batches[:-1], sizes, strict=False))
        if is_first and len(batches) < accumulate:
            self._name_short_epoch(len(batches))
        return batches, sizes

    def _name_short_epoch(self, batches: int) -> None:
        if not self._has_named_short_epoch:
            self._has_named_short_epoch = True
            self._parts.manager.say(
                f"accumulate is {self._parts.data.accumulate}, but an epoch has only {batches} "
                "batch(es), and an update ends with its epoch. With run(train_len=...), it takes "
                "more."
            )

    def begin_iteration(self, batch: Any, size: int | None, count: float | None = None) -> None:
        """Open a new observation, and emit `before_train_iter`."""
        update = self._update
        update.batch, update.size, update.count = batch, size, size if count is None else count
        self._given_count = count
        self._reports.open()
        self._emit("before_train_iter")
        if self._step_gave_outputs:  # They may be as large as all that the next update computes.
            update.outputs = None
        self._reports.admit_other_threads(True)
        update.is_running = True

    def showing_outputs(self, run: RunStep, under_way: Callable[[], UnderWay]) -> RunStep:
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

        Returns whether the run has ended, or stands before an epoch, as it may after a roll-back.
        """
        progress, feed = self._progress, self._feed
        self._reports.admit_other_threads(False)
        self._update.is_running = False
        progress.iteration += 1
        result = result or StepResult({})
        self._add_to_totals(result)
        self._publish(result)
        self._emit("after_train_iter")
        if not progress.iteration % GLANCE_PERIOD:
            for glance in self._glances:
                glance(self._parts.manager)
        epoch_over = progress.iteration >= self._epoch_end
        due = epoch_over or self._is_due()
        if feed is not None:
            # A hand-written loop may ask for the state after any iteration.
            will_save = due or self._parts.manager.trainer is None
            is_last = due and self.why_over() is not None
            self._reading("look-ahead", feed.look_ahead, will_save, is_last)
            epoch_over = feed.claim_end() or epoch_over
        if due or epoch_over:
            self.tick(epoch_over)
        else:
            self._reports.close()
        return progress.stopped or not progress.epoch_begun

    def ends_epoch_late(self) -> bool:
        """Before a fetch, end the epoch if its pass turns out to be over. Return whether it is."""
        if has_ended := self._reading("fetch", self._feed.claim_late_end):
            self.tick_for_epoch_alone()
        return has_ended

    def tick_for_epoch_alone(self) -> None:
        """End an epoch whose last iteration has had its tick, for the entries that wait for it."""
        self._reports.open()
        self._parts.registry.answers.clear()
        self.tick(epoch_over=True, poll=False)

    def _is_due(self) -> bool:
        """Return whether this iteration needs a tick and a cut."""
        has_request = self._consensus is not None or self.has_cut_work
        return has_request or self._schedule.is_due() or self.why_over() is not None

    def why_over(self) -> str | None:
        """Return the reason for a stop, or the limit that the run has reached. Otherwise None."""
        return self._progress.stop_reason or self._parts.limits.reached(self._parts.manager)

    def _add_to_totals(self, result: StepResult) -> None:
        """Add the update's samples and tokens to the totals."""
        totals, samples = self._totals, result.samples
        if not result.counts and type(result.items) is int and result.items == 0:
            samples = tokens = 0  # The update was given up.
        elif result.totals is not None:
            totals.is_shared, (samples, tokens) = True, result.totals
        else:
            tokens = result.counts.get("train/loss", self._given_count)
        if samples is None:
            samples = self._fetched_samples()
        if samples is None and "sample" in totals.units:
            raise ValueError(_NO_SAMPLES)
        if tokens is None and samples != 0 and "token" in totals.units:
            raise ValueError(_NO_TOKENS)
        totals.add(samples, tokens)

    def _fetched_samples(self) -> int | None:
        """Return the samples of all micro-batches. None if the script keeps them to itself."""
        update = self._update
        if update.size is None and update.batch is None:
            return None
        fetched = [*self._earlier, (update.batch, update.size)]
        return sum(batch_size(batch) if size is None else size for batch, size in fetched)

    def _publish(self, result: StepResult) -> None:
        """Show the update to extensions, and weight what it has reported by its count."""
        update = self._update
        update.skipped = result.skipped
        if result.outputs is not None:
            update.outputs, self._step_gave_outputs = result.outputs, True
        if result.items is not None:
            update.count = result.items
        elif update.count is None:
            update.count = 1 if update.batch is None else batch_size(update.batch)
        self._reports.add(result.values)
        self._reports.weigh(update.count, result.counts, result.addends)

    def pass_ends_epoch(self) -> bool:
        """Return, once for each pass, whether it is over and ends the epoch."""
        self._reading("look-ahead", self._feed.has_ended)
        return self._feed.claim_end()

    def pass_is_over(self) -> bool:
        """Return whether the pass is over, between two iterations."""
        return self._reading("fetch", self._feed.has_ended)

    def _reading(self, at: Moment, read: Callable[..., T], *arguments: Any) -> T:
        """Call a method of the feed that may run the loader, and note it if that fails."""
        try:
            return read(*arguments)
        except BaseException as error:
            self._parts.interruption.unfinished = Unfinished(at)
            if self._feed.is_before_failure:  # It has raised on every rank.
                self._parts.interruption.savable = error
            raise

    # The tick and the cut.

    def tick(self, epoch_over: bool, poll: bool = True, rest: Unfinished | None = None) -> None:
        """End the epoch if it is over, run the entries that fire, and make the cut.

        Without `poll`, the entries that are asked in every iteration are left out. `rest` is what
        an interruption has left undone, and every entry that has not had its turn is then asked.
        """
        if epoch_over:
            self._progress.end_epoch()
            self._parts.data.extra_iterations = 0
            self._epoch_end = self._progress.iteration + (self._parts.data.epoch_length or math.inf)
            self._emit("after_train_epoch")
        agreed = Agreed() if self._consensus is None else self._consensus.receive()
        self._take_turns(epoch_over, poll, agreed, rest)

    def _take_turns(
        self, epoch_over: bool, poll: bool, agreed: Agreed, rest: Unfinished | None = None
    ) -> None:
        schedule = self._schedule
        try:
            if rest is None:
                any_waited = schedule.tick(poll)
            else:
                any_waited = schedule.finish_tick(rest.entry, rest.done, poll)
        except BaseException as error:
            tick = Unfinished("tick", epoch_over=epoch_over, poll=poll, stop_agreed=agreed.stop)
            self._note_failed_entry(error, tick)
            raise
        self._reports.close()
        self.vote(agreed.stop)
        self.cut(interrupt=agreed.interrupt)
        if self.watched.missing and (any_waited or epoch_over):
            self.watched.check(self._parts.registry.entries, run_done=False)

    def vote(self, stop_agreed: bool = False) -> None:
        """Send this rank's requests to the others, and note a stop that all have heard of."""
        if self._consensus is None:
            return
        progress, parts = self._progress, self._parts
        requests = progress.stop_request is not None, parts.interruption.requested is not None
        if stop_agreed or self._consensus.send(*requests):
            reasons = parts.ranks.exchange("a stop", progress.stop_request)
            progress.stop_reason = next(filter(None, reasons), "another rank asked for it")
            progress.stop_request = None

    def cut(self, last: bool = False, interrupt: bool = False) -> None:
        """Check the limits, and run the actions that wait for the cut."""
        parts, progress, cuts = self._parts, self._progress, self._parts.cuts
        if not progress.stopped and (last or self.why_over()):
            progress.halt()
            cuts.begin_last()
        self._interrupt_agreed |= interrupt
        if progress.stopped or not cuts.held:
            cuts.run(parts.manager)
            if self._interrupt_agreed or (parts.interruption.requested and not self._consensus):
                self._interrupt()

    @property
    def has_cut_work(self) -> bool:
        """Whether a cut would do anything now."""
        parts = self._parts
        return bool(parts.cuts or parts.interruption.requested or self._interrupt_agreed)

    # Interruptions.

    def _interrupt(self) -> None:
        interruption, self._interrupt_agreed = self._parts.interruption, False
        try:
            self._parts.ranks.on_each("an interruption", interruption.raise_requested)
        except BaseException as error:
            interruption.savable = error
            raise

    def _note_failed_entry(self, error: BaseException, tick: Unfinished) -> None:
        parts, done = self._parts, self._schedule.asked()
        entry = done.pop() if done else None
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
        if data.feed is not None:
            has_savers = bool(parts.interruption.savers)
            data.feed.plan(ends_epochs=data.epoch_length is None, saves_failures=has_savers)
        self._earlier = []
        self._epoch_end = self._progress.epoch_start + (data.epoch_length or math.inf)
        self._interrupt_agreed = False
        if consensus is not None:
            consensus.restart()
        owners = (entry.extension for entry in parts.registry.entries if entry.owns_extension)
        self._glances = [
            owner.glance for owner in owners if getattr(owner, "glances", None) is True
        ]
        if self._totals.row not in (gauges := parts.reports.windows.gauges):
            gauges.append(self._totals.row)
        self._plan_entries()
        parts.registry.answers.clear()

    def _plan_entries(self) -> None:
        registry, consensus = self._parts.registry, self._consensus
        slots = [
            TickEntry(
                e, consensus.asker(e) if consensus else e.trigger, registry.wrapped(e, e.call)
            )
            for e in registry.entries
            if e.call is not None and TICK in e.trigger.events
        ]
        self._schedule = Schedule(self._parts, slots)
