"""Hands a file's rows to a service in the background, and waits out its outages."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

from ppx_hooks._support.background import Outage, OutageError, Task, Worker
from ppx_hooks._support.console.messages import say
from ppx_hooks._support.console.secrets import masked
from ppx_hooks.extensions.logs.row_file import RowFile
from ppx_hooks.extensions.logs.rows import Row
from ppx_hooks.extensions.trackers.session import TIME, Message

_BYTES_AT_ONCE = 1 << 18
_SECONDS_BETWEEN_BATCHES = 2.0


class Channel(Protocol):
    """A `Session`, in this process or in another."""

    def deliver(self, message: Message) -> Message:
        """Return the session's answer."""

    def stop(self) -> None:
        """Make a `deliver` that is under way return, if that is possible."""


class Sender(Worker):
    """Sends the rows of `file`. The loop only ever appends to the file.

    Args:
        run: The ``key`` and the ``config`` of the run, with the ``id`` and the ``steps`` that its
            service last gave.
        on_progress: Is given each new ``id`` and ``steps``, in the background.
    """

    def __init__(
        self,
        name: str,
        file: RowFile,
        channel: Channel,
        run: Message,
        on_progress: Callable[[Message], None],
    ) -> None:
        super().__init__(name, longest_pause=30 * _SECONDS_BETWEEN_BATCHES)
        self._file, self._channel, self._run, self._on_progress = file, channel, run, on_progress
        self._turn = threading.Lock()  # Guards the file, and `_sent`.
        self._sent = self._rewinds = 0  # The bytes that the service has, and the file's roll-backs.
        self._notes: dict[str, str] = {}
        self._outcome: str | None = None
        self._answered_at: float | None = None
        self._is_done = self._is_given_up = False
        self.add(Task(self._send))

    def append(self, row: Row) -> None:
        """Add a row to the file."""
        with self._turn:
            self._file.append(row | {TIME: time.time()})
        self.add(Task(self._send, due=time.monotonic() + _SECONDS_BETWEEN_BATCHES))

    def go_back(self, rewind: Callable[[], None], notes: dict[str, str]) -> None:
        """Have `rewind` cut the file back. A row that it drops is not sent any more."""
        with self._turn:
            rewind()
            self._sent, self._rewinds = min(self._sent, self._file.size), self._rewinds + 1
            self._notes = self._notes | notes
        self.add(Task(self._send))

    def _send(self) -> None:
        """Any failure counts as an outage, since a tracker must never end the run."""
        is_last_try = self._outcome is not None
        try:
            while not (self._is_done or self._is_given_up) and self._send_batch():
                pass
        except Exception as error:
            if is_last_try and self.outage is None and not self._is_given_up:
                say(f"{self._name} fails: {masked(str(error))[:500]}")
            if not (is_last_try or self._is_given_up):
                raise OutageError(masked(str(error))[:500]) from None
            self._is_given_up = True

    def _send_batch(self) -> bool:
        """Return whether there is more to send."""
        with self._turn:
            rewinds, notes = self._rewinds, self._notes
            lines = self._file.read(self._sent, _BYTES_AT_ONCE)
            has_more = self._sent + len(lines) < self._file.size
            outcome = None if has_more else self._outcome
        message = {"rows": lines.decode(), "notes": notes, "outcome": outcome}
        answer = self._channel.deliver(self._run | message | {"is_start": not self._sent})
        if "error" in answer:
            raise OutageError(answer["error"])
        with self._turn:
            if answer["wants_all"]:
                self._sent, has_more, outcome = 0, True, None
            elif rewinds == self._rewinds:
                self._sent, self._notes = self._sent + len(lines), {}
        if self._answered_at is None or answer["id"] != self._run["id"]:
            say(f"{self._name}: {answer['where']}")
        known = {"id": answer["id"], "steps": answer["steps"]}
        if not self._is_given_up and known != {key: self._run[key] for key in known}:
            self._run = self._run | known
            self._on_progress(known)
        self._answered_at, self._is_done = time.monotonic(), outcome is not None
        return has_more

    def on_outage(self, outage: Outage) -> None:
        if outage.failures == 1:
            waiting = f"Its rows wait in {self._file.path}."
            say(f"{self._name} fails, and training goes on. {waiting} {outage.error}")

    def on_recovery(self, outage: Outage) -> None:
        if not self._is_given_up:
            say(f"{self._name} works again.")

    def finish(self, outcome: str, patience: float) -> None:
        """Send the rest. Give up at a failure, or after `patience` seconds without an answer."""
        self._outcome, asked_at = outcome, time.monotonic()

        def is_silent() -> bool:
            return time.monotonic() - max(asked_at, self._answered_at or 0) > patience

        try:
            self.add(Task(self._send))
            self.wait_for(gives_up=is_silent)
        finally:
            self._is_given_up = not self._is_done
            self._channel.stop()
        if not self._is_done:
            say(f"{self._name} may lack its last rows. The next start of this run sends them.")
