"""The changes that are on their way to a bucket, and the local files in which their bytes wait."""

import dataclasses
import os
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from ppx_hooks._support.background import Outage, OutageError, Task, Worker
from ppx_hooks._support.console.messages import say
from ppx_hooks.storage.lease import seconds_from

_REMINDER_SECONDS = 300


@dataclasses.dataclass(eq=False)
class Change(Task):
    """One change to the object or the folder `key`.

    Attributes:
        kind: "write" replaces the object, and "remove" deletes it. It is "growing" if the content
            is not complete yet, as that of a journal is not.
    """

    kind: str = "write"


def is_under(key: str, folder: str) -> bool:
    """Return whether `key` is `folder` itself, or lies in it."""
    return f"{key}/".startswith(f"{folder}/".lstrip("/"))


def outage_seconds() -> float:
    """Return how long the end of a run waits out an outage."""
    return seconds_from("PPX_OUTAGE_SECONDS", 1800)


class Outbox(Worker):
    """Makes the changes to one bucket, and waits out an outage while training goes on.

    Writes are made in order. A waiting one that a later change undoes is dropped, so that a long
    outage piles up no more than the bucket would hold in the end. A removal waits until no write
    does, so an old checkpoint stays until the newest has arrived.

    Attributes:
        runs: How many runs write through this. While there are any, a failure bars all changes:
            no run may delete an old checkpoint after the upload of the new one has failed.
    """

    def __init__(self, url: str) -> None:
        super().__init__("upload")
        self._url, self._reported_at = url, 0.0
        self.runs = 0

    def add(self, task: Task) -> None:
        super().add(task)
        self.drop_replaced()

    def drop_replaced(self) -> None:
        """Drop the waiting changes that a later write or removal of the same key undoes."""
        with self._changed:
            last = {change.key: change for change in self._tasks if change.kind != "growing"}
            self._tasks = [
                change
                for change in self._tasks
                if change.kind == "growing" or change in (self._running, last[change.key])
            ]

    def choose(self, due: list[Change]) -> Change:
        """Return the first write, unless it goes into a folder that is to be removed before."""
        write = next((change for change in due if change.kind != "remove"), due[0])
        return next(change for change in due if is_under(write.key, change.key))

    def on_outage(self, outage: Outage) -> None:
        self.drop_replaced()  # The write that has failed could not be dropped while it ran.
        if outage.failures == 1 or time.monotonic() - self._reported_at > _REMINDER_SECONDS:
            self._reported_at = time.monotonic()
            since = "" if outage.failures == 1 else f" for {outage.seconds:.0f} s"
            say(f"Uploads have been failing{since}. {outage.error} They wait on the local disk.")

    def on_recovery(self, outage: Outage) -> None:
        say(f"Uploads to {self._url} work again, after {outage.seconds:.0f} s.")

    def is_busy(self, key: str) -> bool:
        """Return whether a change at or under `key` is being made, or is due."""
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
        started = time.monotonic()

        def gives_up() -> bool:
            outage = self.outage
            if outage and min(outage.seconds, time.monotonic() - started) > patience:
                raise OutageError(f"{outage.error} Gave up after {patience:g} s.")
            return False

        self.wait_for(lambda change: is_under(change.key, key), gives_up)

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


class Spool:
    """A temporary file that one thread fills while another uploads it.

    It has no name, so a killed run leaves nothing behind. Its space is freed with the object.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False
        self._grown = threading.Condition()
        self._is_complete: bool | None = None  # None while more may come.
        self.size = 0

    def append(self, data: Any) -> None:
        """Add all of `data` or, if this raises, none of it."""
        view, end = memoryview(data).cast("B"), self.size
        try:
            while view:
                written = os.pwrite(self._file.fileno(), view, end)
                view, end = view[written:], end + written
        except OSError as error:
            error.filename = f"a file in {tempfile.gettempdir()} (TMPDIR) that awaits its upload"
            raise
        with self._grown:
            self.size = end
            self._grown.notify_all()

    def end(self, is_complete: bool) -> None:
        """Tell the uploader that nothing more will come."""
        with self._grown:
            self._is_complete = is_complete
            self._grown.notify_all()

    def read(self, start: int, end: int) -> bytes:
        """Return a range of the content, once that is there or nothing more will come."""
        with self._grown:
            self._grown.wait_for(lambda: self.size >= end or self._is_complete is not None)
        if self._is_complete is False:
            raise InterruptedError("The write was cancelled.")
        return os.pread(self._file.fileno(), min(end, self.size) - start, start)

    def parts(self, size: int, start: int = 0, end: int = 1 << 62) -> Iterator[bytes]:
        """Yield the content in parts of that size, as it arrives."""
        while part := self.read(start, min(start + size, end)):
            start += len(part)
            yield part
