"""The changes that are on their way to a bucket."""

import dataclasses
import time

from ppx_hooks._support.background import Outage, OutageError, Task, Worker
from ppx_hooks._support.console.messages import say
from ppx_hooks.storage.lease import seconds_from

_REMINDER_SECONDS = 300


@dataclasses.dataclass(eq=False)
class Change(Task):
    """One change to the object or the folder `key`.

    Attributes:
        kind: "write" replaces the object, and "remove" deletes it. A write is "begun" while its
            content is still being produced. "append" uploads what a journal holds by then.
    """

    kind: str = "write"


def is_under(key: str, folder: str) -> bool:
    """Return whether `key` is `folder` itself, or lies in it."""
    return f"{key}/".startswith(f"{folder}/".lstrip("/"))


def outage_seconds() -> float:
    """Return how long the end of a run waits out an outage."""
    return seconds_from("PPX_OUTAGE_SECONDS", 1800)


class Outbox(Worker):
    """Makes the changes to one bucket in order, and waits out an outage while training goes on.

    A waiting write that a later change undoes is dropped, so that a long outage piles up no more
    than the bucket would hold in the end. Removals then go last, since the deletion of an old
    checkpoint may have counted on the dropped one. Nothing else changes the order.

    Attributes:
        runs: How many runs write through this. While there are any, a failure bars all changes:
            no run may delete an old checkpoint after the upload of the new one has failed.
    """

    _tasks: list[Change]  # type: ignore[assignment]

    def __init__(self, url: str) -> None:
        super().__init__("upload")
        self._url, self._reported_at = url, 0.0
        self.runs = 0

    def drop_replaced(self) -> None:
        """Drop the waiting changes that a later write or removal of the same key undoes."""
        with self._changed:
            last = {c.key: c for c in self._tasks if c.kind in ("write", "remove")}
            dropped = {
                change
                for change in self._tasks
                if change.kind in ("write", "remove") and change is not self._running
                if change is not last[change.key]
            }
            self._tasks = [change for change in self._tasks if change not in dropped]
            if any(change.kind == "write" for change in dropped):
                self._put_removals_last()

    def _put_removals_last(self) -> None:
        """A removal keeps its place if a later change writes into the folder that it removes."""
        written: set[str] = set()
        movable = set()
        for change in reversed(self._tasks):
            if change.kind != "remove":
                written.add(change.key)
            elif not any(is_under(key, change.key) for key in written):
                movable.add(change)
        self._tasks = sorted(self._tasks, key=lambda change: change in movable)

    def on_outage(self, outage: Outage) -> None:
        self.drop_replaced()  # The write that has failed could not be dropped while it ran.
        self._put_removals_last()  # One that keeps failing must not hold up the writes.
        if outage.failures == 1 or time.monotonic() - self._reported_at > _REMINDER_SECONDS:
            self._reported_at = time.monotonic()
            since = "" if outage.failures == 1 else f" for {outage.seconds:.0f} s"
            say(f"Uploads have been failing{since}. {outage.error} They wait on the local disk.")

    def on_recovery(self, outage: Outage) -> None:
        say(f"Uploads to {self._url} work again, after {outage.seconds:.0f} s.")

    def is_busy(self, key: str) -> bool:
        """Return whether a change at or under `key` is being made, or is next in line."""
        return any(is_under(change.key, key) and not change.due for change in self._tasks)

    def confirm_wanted(self) -> None:
        """Raise if the change that is being made has been given up since it began."""
        if self._running not in self._tasks:
            raise InterruptedError("The change was given up.")

    def raise_failure(self) -> None:
        if self.runs and (error := self._error) is not None:
            raise error
        super().raise_failure()

    def leave(self) -> None:
        """Note that a run has ended. The next one starts without its failure."""
        with self._changed:
            self.runs -= 1
            self._error = self._error if self.runs else None

    def settle(self, key: str, patience: float) -> None:
        """Wait for the changes at or under `key`. Raise after `patience` seconds of an outage."""
        started, last = time.monotonic(), self.outage

        def gives_up() -> bool:
            nonlocal last
            last = self.outage
            return last is not None and min(last.seconds, time.monotonic() - started) > patience

        if not self.wait_for(lambda change: is_under(change.key, key), gives_up):
            raise OutageError(f"{last and last.error} Gave up after {patience:g} s.")

    def wait(self) -> None:
        """Wait for all changes. Give them up after a long outage, or on Ctrl-C."""
        try:
            self.settle("", outage_seconds())
        except OutageError as error:
            lost = ", ".join(change.key for change in self._tasks if change.kind != "remove")
            self.fail(OutageError(f"{error} These were not uploaded: {lost}."))
        except KeyboardInterrupt:
            self.abandon()
            raise
        self.raise_failure()

    def abandon(self) -> None:
        """Drop the changes that have not been made."""
        self.fail(InterruptedError(f"The uploads to {self._url} were cancelled."))
