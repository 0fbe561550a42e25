"""The changes that are on their way to a bucket, and the thread that makes them in order."""

import dataclasses
import threading
import time
from collections.abc import Callable

from ppx_hooks._support.console.messages import say
from ppx_hooks.storage.lease import seconds_from
from ppx_hooks.storage.remote.errors import OutageError

_REMINDER_SECONDS = 300
_LONGEST_PAUSE = 5.0


@dataclasses.dataclass(eq=False)
class Change:
    """One change to the object or folder `key`. After an outage `make` is called again.

    Attributes:
        kind: "write" replaces the object, and "remove" deletes. "update" brings the store up to
            date with whatever its owner holds by then, so one waiting update is as good as many.
    """

    kind: str
    key: str
    make: Callable[[], None]

    def is_under(self, key: str) -> bool:
        """Return whether this changes `key` itself, or something in that folder."""
        return f"{self.key}/".startswith(f"{key}/".lstrip("/"))


def pause_after(failures: int) -> float:
    """Return the seconds to wait before trying again."""
    return float(min(0.1 * 2 ** min(failures, 10), _LONGEST_PAUSE))


class Outbox:
    """Makes changes in order, and retries through an outage while the caller goes on.

    A write that a later change makes pointless is dropped, so a long outage piles up no more than
    the store would hold in the end. Any other failure drops all that waits, which may depend on it.

    Attributes:
        runs: How many runs write through this. While there are any, a failure bars all changes:
            no run may delete an old checkpoint after the upload of the new one has failed.
    """

    def __init__(self, url: str) -> None:
        self._url = url
        self._changed = threading.Condition()
        self._queue: list[Change] = []
        self._delayed: dict[str, tuple[float, Change]] = {}
        self._active: Change | None = None
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._failures = 0
        self._down_since = self._reported_at = self._retry_at = 0.0
        self._cause = ""
        self.runs = 0

    def is_busy(self, key: str) -> bool:
        """Return whether a change at or under `key` is being made, or waits for its turn."""
        return any(change.is_under(key) for change in self._queue)

    @property
    def is_stalled(self) -> bool:
        """Whether the last attempt met an outage."""
        return self._failures > 0

    def add(self, change: Change, delay: float = 0) -> None:
        """Queue a change. With a `delay`, it joins the queue that many seconds later."""
        with self._changed:
            self.raise_failure()
            if not delay:
                self._enqueue(change)
            elif change.key in self._delayed:
                return
            else:
                self._delayed[change.key] = time.monotonic() + delay, change
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="ppx_hooks upload")
                self._thread.daemon = True
                self._thread.start()
            self._changed.notify_all()

    def _enqueue(self, change: Change) -> None:
        self._delayed.pop(change.key, None)
        waiting = (c for c in self._queue if c is not self._active)
        if change.kind == "write" or not any(
            (c.kind, c.key) == (change.kind, change.key) == ("update", change.key) for c in waiting
        ):
            self._queue.append(change)
        if change.kind == "remove":
            self.drop_replaced_by(change)

    def drop_replaced_by(self, change: Change) -> None:
        """Drop the earlier writes and removals of the same key, since `change` undoes them."""
        with self._changed:
            if change not in self._queue:
                return
            earlier = self._queue[: self._queue.index(change)]
            earlier = [c for c in earlier if c is not self._active]
            dropped = [c for c in earlier if c.key == change.key and c.kind != "update"]
            self._queue = [c for c in self._queue if c not in dropped]
            if any(c.kind == "write" for c in dropped):
                # A removal may have counted on the dropped write, so it waits for what came since.
                self._delay_removals(self._queue.index(change))

    def _delay_removals(self, end: int) -> None:
        """Move the removals before `end` behind the change there, unless a write follows on one."""
        kept: list[Change] = []
        delayed: list[Change] = []
        for change in self._queue[: end + 1]:
            if change.kind == "remove" and change is not self._active:
                delayed.append(change)
                continue
            kept += [removal for removal in delayed if change.is_under(removal.key)]
            delayed = [removal for removal in delayed if not change.is_under(removal.key)]
            kept.append(change)
        self._queue[: end + 1] = kept + delayed

    def raise_failure(self) -> None:
        """Raise the error of a change that has failed."""
        error = self._error
        if error is not None:
            self._error = error if self.runs else None
            raise error

    def confirm_wanted(self) -> None:
        """Raise if the change that is being made has been given up since it began."""
        if self._active not in self._queue:
            raise InterruptedError("The change was given up.")

    def leave(self) -> None:
        """Note that a run has ended. The next one starts without its failure."""
        with self._changed:
            self.runs -= 1
            self._error = self._error if self.runs else None

    def settle(self, key: str, patience: float) -> None:
        """Wait for the changes at or under `key`, so that a read sees them."""
        if threading.current_thread() is not self._thread:
            self._wait_for(lambda change: change.is_under(key), patience)

    def wait(self) -> None:
        """Wait for all changes. Give them up after a long outage, or on Ctrl-C."""
        try:
            self._wait_for(lambda change: True, seconds_from("PPX_OUTAGE_SECONDS", 1800))
        except OutageError as error:
            lost = ", ".join(change.key for change in self._queue if change.kind != "remove")
            self._fail(OutageError(f"{error} These were not uploaded: {lost}."))
        except KeyboardInterrupt:
            self.abandon()
            raise
        self.raise_failure()

    def abandon(self) -> None:
        """Drop the changes that have not been made."""
        self._fail(InterruptedError(f"The uploads to {self._url} were cancelled."))

    def _wait_for(self, matters: Callable[[Change], bool], patience: float) -> None:
        started = time.monotonic()
        with self._changed:
            for _, change in list(self._delayed.values()):
                if matters(change):
                    self._enqueue(change)
            self._changed.notify_all()
            while any(map(matters, self._queue)):
                if self._failures and time.monotonic() - max(started, self._down_since) > patience:
                    raise OutageError(f"{self._cause} Gave up after {patience:g} s.")
                self._changed.wait(0.2)

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            self._queue, self._delayed, self._failures, self._retry_at = [], {}, 0, 0.0
            self._changed.notify_all()

    def _work(self) -> None:
        while change := self._next():
            try:
                change.make()
            except BaseException as error:
                if change in self._queue:  # Otherwise it was abandoned meanwhile.
                    (self._note_outage if isinstance(error, OutageError) else self._fail)(error)
            else:
                self._note_success(change)

    def _next(self) -> Change | None:
        with self._changed:
            self._active = None
            while self._queue or self._delayed:
                now = time.monotonic()
                for due, change in list(self._delayed.values()):
                    if due <= now:
                        self._enqueue(change)
                if self._queue and now >= self._retry_at:
                    self._active = self._queue[0]
                    return self._active
                times = [due for due, _ in self._delayed.values()]
                self._changed.wait((self._retry_at if self._queue else min(times)) - now)
            self._thread = None
            return None

    def _note_outage(self, error: BaseException) -> None:
        now, is_new = time.monotonic(), not self._failures
        with self._changed:
            self._down_since = now if is_new else self._down_since
            self._cause, self._retry_at = str(error), now + pause_after(self._failures)
            self._failures += 1
            self._active = None
            # While it was being tried, this write was safe from the changes that replace it.
            for later in [c for c in self._queue[1:] if c.kind == "remove"]:
                self.drop_replaced_by(later)
            self._delay_removals(len(self._queue) - 1)  # A failing one must not hold up writes.
        if is_new or now - self._reported_at > _REMINDER_SECONDS:
            self._reported_at = now
            since = "" if is_new else f" for {now - self._down_since:.0f} s"
            say(f"Uploads have been failing{since}. {error} They wait on the local disk.")

    def _note_success(self, change: Change) -> None:
        if self._failures:
            seconds = time.monotonic() - self._down_since
            say(f"Uploads to {self._url} work again, after {seconds:.0f} s.")
        with self._changed:
            self._queue = [c for c in self._queue if c is not change]
            self._failures = 0
            self._changed.notify_all()
