"""How far a run has come: its counters, its clock, its stage, and why it has stopped."""

from time import perf_counter
from typing import Literal

Stage = Literal["new", "starting", "training", "ending", "ended"]


class Progress:
    """Only the loop advances the counters, and only the snapshot puts them back.

    Attributes:
        epoch_start, last_epoch_start: The iterations done when this epoch and the last began.
        epoch_begun: Whether `before_train_epoch` has been emitted for this epoch.
        stopped: Whether the run makes no further iteration.
        stop_reason: Why the run was told to stop. All ranks have agreed on it.
        stop_request: Why this rank wants to stop, until the others have heard of it.
        stopped_by: The extension that asked for the stop.
        changed: What the last restore was told to do about settings that have changed.
    """

    def __init__(self) -> None:
        self.iteration = self.epoch = self.epoch_start = self.last_epoch_start = 0
        self.epoch_begun = self.stopped = False
        self.stage: Stage = "new"
        self.resumed = self.resumed_in_place = False
        self.changed = "raise"
        self.stop_reason: str | None = None
        self.stop_request: str | None = None
        self.stopped_by: str | None = None
        self.error: BaseException | None = None
        self._elapsed = 0.0
        self._clock_zero: float | None = None

    def end_epoch(self) -> None:
        """Count the epoch that the latest iteration has ended."""
        self.epoch += 1
        self.last_epoch_start, self.epoch_start = self.epoch_start, self.iteration
        self.epoch_begun = False

    def go_to(self, iteration: int, epoch_length: int | None) -> None:
        """Set the counters as if `iteration` updates had been made in epochs of one length."""
        self.iteration = iteration
        if epoch_length:
            self.epoch = iteration // epoch_length
            self.epoch_start = self.epoch * epoch_length
            self.last_epoch_start = max(self.epoch_start - epoch_length, 0)
        self.epoch_begun = iteration > self.epoch_start

    def ask_to_stop(self, reason: str, by: str | None, agreed: bool) -> None:
        """Note a request to stop. The first one gives the reason."""
        if self.stop_reason is None and self.stop_request is None:
            self.stopped_by = by
        if agreed:
            self.stop_reason = self.stop_reason or reason
        else:
            self.stop_request = self.stop_request or reason

    @property
    def elapsed_time(self) -> float:
        """The seconds of training."""
        return self._elapsed if self._clock_zero is None else perf_counter() - self._clock_zero

    def set_clock(self, elapsed: float, running: bool) -> None:
        """Set the seconds of training, and start or stop the clock."""
        self._elapsed, self._clock_zero = elapsed, perf_counter() - elapsed if running else None

    def halt(self) -> None:
        """Note that no iteration follows, and stop the clock."""
        self.stopped = True
        self.set_clock(self.elapsed_time, running=False)
