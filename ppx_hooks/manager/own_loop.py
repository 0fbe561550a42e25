"""A hand-written loop: `run_iteration`, `stop_trigger` and the loader of `resumable`."""

import atexit
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer

from ppx_hooks.data.loaders import length_of
from ppx_hooks.manager.input_sizes import InputSizes
from ppx_hooks.manager.lifecycle import Lifecycle
from ppx_hooks.manager.update import StepResult

# The loops whose latest block raised. Nobody can tell yet whether the script catches that.
_MAY_HAVE_FAILED: list["OwnLoop"] = []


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
        self._has_new_batch = False
        self._inputs, self._has_asked_for_count = InputSizes(), False

    def start(self) -> None:
        """Start the run, or have one that was interrupted go on."""
        end_failed_loops(self._parts.folder.path)
        self._has_new_batch = False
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
        self._forget_error()
        if progress.stop_reason is not None and not progress.stopped:
            with lifecycle.guard():  # stop() was called between two iterations.
                self._loop.cut()
        self._settle_left_pass()
        if self._between_passes or progress.stopped:
            with lifecycle.guard():
                self._release_cut()
        return progress.stopped

    @contextlib.contextmanager
    def iteration(self, optimizers: Sequence[Optimizer], count: float | None) -> Iterator[None]:
        """Make the block one iteration."""
        loop, progress, update = self._loop, self._progress, self._parts.update
        # No cut may come between a fetch and its iteration: its checkpoint would skip the batch.
        if not (self._has_new_batch and progress.epoch_begun) or progress.stopped:
            self._prepare_block()
        self._has_new_batch = False
        with self._lifecycle.guard():
            loop.begin_iteration(update.batch, self._size, count)
            for optimizer in optimizers:
                optimizer.zero_grad()
            self._inputs.reset()
            try:
                yield
                for optimizer in optimizers:
                    optimizer.step()
            except Exception as error:
                self._drop_iteration(error)
            else:
                self._cuts.held = self._parts.data.feed is not None
                loop.end_iteration(self._result(count) if update.batch is None else None)
                self._finish_if_over()
        if self._block_error is not None:  # Outside the guard, which would end the run.
            raise self._block_error

    def _prepare_block(self) -> None:
        if self.is_over():
            raise RuntimeError("The run is over. Leave the loop when manager.stop_trigger is true.")
        with self._lifecycle.guard():
            self._release_cut()
            self._loop.begin_epoch()

    def _result(self, count: float | None) -> StepResult | None:
        """Count the samples of a block that has no loader, and weight its reports by them."""
        parts = self._parts
        size = self._inputs.size
        if count is not None:
            return StepResult({}, samples=size)
        if size is not None:
            return StepResult({}, items=size, samples=size)
        needs_count = parts.reports.windows.weighs(parts.reports.observation)
        if needs_count and not self._has_asked_for_count:
            self._has_asked_for_count = True
            parts.manager.say(
                "The size of a batch is not known, so each counts the same in the logs. For true "
                "means, write run_iteration(count=len(target))."
            )
        return None

    def _drop_iteration(self, error: Exception) -> None:
        """Drop the iteration, and keep the run open: the script may catch the error and go on."""
        self._block_error = error
        self._parts.reports.discard()
        if not self._has_notified:  # As in ppe, extensions hear of the first such error only.
            self._has_notified = True
            self._lifecycle.notify(error)
        self._progress.error = error
        _MAY_HAVE_FAILED.append(self)

    def _forget_error(self) -> None:
        """Note that the script has caught the error of its latest block, if there was one."""
        if self._block_error is not None:
            self._block_error = self._progress.error = None
            _MAY_HAVE_FAILED.remove(self)

    def fail(self, error: BaseException) -> None:
        """End the run, because `error` has left the loop."""
        is_known = error is self._block_error and self._has_notified
        self._forget_error()
        self._progress.error = self._progress.error or error
        if self._progress.stage != "new":
            self._lifecycle.fail(error, notify=not is_known)

    def end_if_failed(self, folder: object) -> None:
        """End the run if its latest block raised, and its folder is `folder` or that is None."""
        if self._block_error is not None and folder in (None, self._parts.folder.path):
            self.fail(self._block_error)

    def finalize(self) -> None:
        """End the run now."""
        self._forget_error()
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
            self._cuts.held = self._between_passes = True
            self._loop.tick_for_epoch_alone()
            self._finish_if_over()

    def __len__(self) -> int:
        data = self._parts.data
        length = length_of(data.loader) if data.feed is None else data.feed.length
        if length is None:
            raise TypeError("The loader has no length.")
        return length

    def __iter__(self) -> Iterator[Any]:
        """Yield the rest of one pass over the data."""
        guard, loop, update = self._lifecycle.guard, self._loop, self._parts.update
        while self._prepare_fetch():
            with guard():
                if loop.ends_epoch_late():
                    continue
                (update.batch,), (self._size,) = loop.fetch()
            self._has_new_batch = True
            self._parts.ranks.stamp += 1  # The next message then shows a rank that skips a batch.
            try:
                yield update.batch
            except GeneratorExit:  # The script has left its ``for``, perhaps on the last batch.
                self._left_pass = True
                raise
            finally:
                self._has_new_batch = False
            self._forget_error()
            with guard():
                if not self._progress.stopped and loop.pass_is_over():
                    self._end_skipped_pass()
                    self._between_passes = True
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
    for loop in list(_MAY_HAVE_FAILED):
        loop.end_if_failed(folder)
