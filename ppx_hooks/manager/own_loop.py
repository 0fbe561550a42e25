"""A hand-written loop: `run_iteration`, `stop_trigger` and the loader of `resumable`."""

import atexit
from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from ppx_hooks._support.internals.optimizers import step_quickly
from ppx_hooks._support.internals.reporters import reporter_stack
from ppx_hooks.data.loaders import length_of
from ppx_hooks.manager.input_sizes import InputSizes
from ppx_hooks.manager.lifecycle import Lifecycle
from ppx_hooks.manager.update import StepResult

# The loops whose latest block raised. Nobody can tell yet whether the script catches that.
_IN_DOUBT: list["OwnLoop"] = []


class OwnLoop:
    """Drives the `Loop` for a script that has the ``while`` and the ``for`` itself.

    With `resumable`, a cut is held until the script asks for its next batch, or after a pass
    until it looks at `stop_trigger`. A checkpoint so includes what it does after each block.
    """

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle, self._loop, self._parts = lifecycle, lifecycle.loop, lifecycle.parts
        self._progress, self._cuts = lifecycle.parts.progress, lifecycle.parts.cuts
        self._between_passes = self._left_pass = self._has_notified = False
        self._block_error: Exception | None = None
        self._size: int | None = None
        self._optimizers: Sequence[Optimizer] = ()
        self._count: float | None = None
        self._reporters: list[Any] = []
        # Whether the latest block has ended well, within an epoch, and left nothing to settle.
        self._is_routine = self._has_new_batch = False
        self._inputs, self._has_asked_for_count = InputSizes(), False

    def start(self) -> None:
        """Start the run, or have one that was interrupted go on."""
        end_failed_loops(self._parts.folder.path)
        self._is_routine = self._has_new_batch = False
        parts, lifecycle, stage = self._parts, self._lifecycle, self._progress.stage
        lifecycle.start()
        if stage != self._progress.stage == "training" and parts.manager.trainer is None:
            lifecycle.closers.append(parts.reports.warn_outside())
            if parts.data.loader is None:
                self._inputs.attach(parts.components.models.values())
                lifecycle.closers.append(self._inputs.detach)
                if parts.interruption.savers and parts.data.epoch_length != 1:
                    parts.manager.say(
                        "Checkpoints will not hold this loop's place in its data, so a resume "
                        "within an epoch would repeat some samples and skip others. Wrap the "
                        "loader: loader = manager.resumable(loader)."
                    )

    def is_over(self) -> bool:
        """Return whether the run is over. The first call starts it."""
        lifecycle, parts, progress = self._lifecycle, self._parts, self._progress
        if lifecycle.busy:
            return bool(progress.stop_reason or parts.limits.reached(parts.manager))
        if parts.manager.trainer is not None:
            return progress.stopped
        if progress.stage == "new" or lifecycle.can_go_on:
            self.start()
        if progress.stage == "ended" and progress.error is not None:
            raise RuntimeError(FAILED) from progress.error
        self._forgive()
        if progress.stop_reason is not None and not progress.stopped:
            with lifecycle.guard():  # stop() was called between two iterations.
                self._loop.cut()
        self._settle_left_pass()
        if self._between_passes or progress.stopped:
            with lifecycle.guard():
                self._release_cut()
        return progress.stopped

    def iteration(self, optimizers: Sequence[Optimizer], count: float | None) -> "OwnLoop":
        """Return a context that makes its block one iteration."""
        self._optimizers, self._count = optimizers, count
        return self

    # The next two methods do what `Lifecycle.guard` does, and enter it only with an error. A
    # generator's context would cost more than all else that an iteration does.

    def __enter__(self) -> None:
        loop, progress = self._loop, self._progress
        # No cut may come between a fetch and its iteration: its checkpoint would skip the batch.
        is_ready = self._has_new_batch or (self._is_routine and loop.next_work)
        if not (is_ready and progress.epoch_begun) or progress.stopped:
            self._prepare_block()
        self._is_routine = self._has_new_batch = False
        self._lifecycle.busy = True
        self._reporters = reporter_stack()
        self._reporters.append(self._parts.reports.reporter)
        try:
            loop.begin_iteration(self._parts.update.batch, self._size, self._count)
            for optimizer in self._optimizers:
                optimizer.zero_grad()
            if self._parts.update.batch is None:
                self._inputs.reset()
        except BaseException:
            self._lifecycle.busy = False
            self._reporters.pop()
            with self._lifecycle.guard():
                raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        parts = self._parts
        try:
            try:
                if error is not None:
                    raise error
                for optimizer in self._optimizers:
                    step_quickly(optimizer)
            except Exception as raised:
                self._doubt(raised)
            else:
                self._cuts.held, update = parts.data.feed is not None, parts.update
                if self._loop.end_iteration(self._result() if update.batch is None else None):
                    self._finish_if_over()
                else:
                    self._is_routine = True
        except BaseException:
            with self._lifecycle.guard():
                raise
        finally:
            self._lifecycle.busy = False
            self._reporters.pop()
        if error is None and self._block_error is not None:
            raise self._block_error

    def _prepare_block(self) -> None:
        if self.is_over():
            raise RuntimeError("The run is over. Leave the loop when manager.stop_trigger is true.")
        with self._lifecycle.guard():
            self._release_cut()
            self._loop.begin_epoch()

    def _result(self) -> StepResult | None:
        """Count the samples of a block that has no loader, and weight its reports by them."""
        parts = self._parts
        size = self._inputs.size
        if self._count is not None:
            return StepResult({}, samples=size)
        if size is not None:
            return StepResult({}, items=size, samples=size)
        if (
            parts.reports.windows.weighs(parts.reports.observation)
            and not self._has_asked_for_count
        ):
            self._has_asked_for_count = True
            parts.manager.say(
                "The size of a batch is not known, so each counts the same in the logs. For true "
                "means, write run_iteration(count=len(target))."
            )
        return None

    def _doubt(self, error: Exception) -> None:
        """Drop the iteration, and keep the run open: the script may catch the error and go on."""
        self._block_error = error
        self._parts.reports.discard()
        if not self._has_notified:  # As in ppe, extensions hear of the first such error only.
            self._has_notified = True
            self._lifecycle.notify(error)
        self._progress.error = error
        _IN_DOUBT.append(self)

    def _forgive(self) -> None:
        if self._block_error is not None:
            self._block_error = self._progress.error = None
            _IN_DOUBT.remove(self)

    def fail(self, error: BaseException) -> None:
        """End the run, because `error` has left the loop."""
        is_known = error is self._block_error and self._has_notified
        self._forgive()
        self._progress.error = self._progress.error or error
        if self._progress.stage != "new":
            self._lifecycle.fail(error, notify=not is_known)

    def end_if_failed(self, folder: object) -> None:
        """End the run if its latest block raised, and its folder is `folder` or that is None."""
        if self._block_error is not None and folder in (None, self._parts.folder.path):
            self.fail(self._block_error)

    def finalize(self) -> None:
        """End the run now."""
        self._forgive()
        self._settle_left_pass()
        if self._progress.stage == "training":
            with self._lifecycle.guard():
                self._loop.cut(last=True)
                self._lifecycle.finish()

    def _finish_if_over(self) -> None:
        if self._progress.stopped:
            self._lifecycle.finish()

    def _release_cut(self) -> None:
        self._cuts.held = self._between_passes = False
        if self._loop.has_cut_work and not self._progress.stopped:
            self._loop.cut()
        self._finish_if_over()

    def _settle_left_pass(self) -> None:
        if self._left_pass and not self._progress.stopped:
            with self._lifecycle.guard():
                self._end_skipped_pass()

    def _end_skipped_pass(self) -> None:
        """End the epoch if its pass is over, and the loop made no iteration of the last batch."""
        self._left_pass = False
        if self._loop.pass_is_over() and self._loop.pass_ends_epoch():
            self._parts.reports.open()
            self._parts.registry.answers.clear()
            self._cuts.held = self._between_passes = True
            self._loop.tick(epoch_over=True, poll=False)
            self._finish_if_over()

    def __len__(self) -> int:
        data = self._parts.data
        length = length_of(data.loader) if data.feed is None else data.feed.length
        if length is None:
            raise TypeError("The loader has no length.")
        return length

    def __iter__(self) -> Iterator[Any]:
        """Yield the rest of one pass over the data."""
        guard, loop, progress = self._lifecycle.guard, self._loop, self._progress
        update, data = self._parts.update, self._parts.data
        while True:
            is_ready = self._is_routine and loop.next_work and progress.epoch_begun
            if (not is_ready or progress.stopped) and not self._prepare_fetch():
                return
            try:
                (update.batch,), (self._size,) = loop.fetch()
            except BaseException:
                with guard():
                    raise
            self._has_new_batch = True
            self._parts.ranks.stamp += 1  # A rank that passes over a batch alone is then noticed.
            try:
                yield update.batch
            except GeneratorExit:  # The script has left its ``for``, perhaps on the last batch.
                self._left_pass, self._is_routine = True, False
                raise
            finally:
                self._has_new_batch = False
            feed: Any = data.feed
            if self._is_routine and (feed.position < feed.guaranteed or feed.ahead is not None):
                continue
            self._forgive()
            with guard():
                if not progress.stopped and loop.pass_is_over():
                    self._end_skipped_pass()
                    self._between_passes, self._is_routine = True, False
                    return

    def _prepare_fetch(self) -> bool:
        """Do what comes between two iterations, and return whether another follows."""
        if self.is_over():
            return False
        with self._lifecycle.guard():
            self._release_cut()
            if self._progress.stopped:
                return False
            self._loop.begin_epoch()
        return True


FAILED = "This run has failed. Build it anew: a Checkpoint resumes it."


@atexit.register
def end_failed_loops(folder: object = None) -> None:
    """End the loops that an error has left, so that they finish their files and free `folder`."""
    for loop in list(_IN_DOUBT):
        loop.end_if_failed(folder)
