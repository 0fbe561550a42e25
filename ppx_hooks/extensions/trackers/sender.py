"""Hands a file's rows to a service in the background, and waits out its outages."""

import json
import threading
import time
from typing import Any

from ppx_hooks._support.background import Outage, OutageError, Task, Worker
from ppx_hooks._support.config import Config
from ppx_hooks._support.console.messages import say
from ppx_hooks._support.console.secrets import masked
from ppx_hooks.extensions.logs.row_file import RowFile
from ppx_hooks.extensions.trackers.process import ServiceProcess
from ppx_hooks.extensions.trackers.services import Service
from ppx_hooks.storage import Location

_BYTES_AT_ONCE = 1 << 18
_SECONDS_BETWEEN_BATCHES = 2.0


class Sender(Worker):
    """Sends the rows of `file`. Any failure counts as an outage, so none can end the run.

    After a failure it opens the service's run again, and offers all rows from the top. The service
    takes only the steps that it lacks, so each arrives once, even if the run there was deleted.

    Attributes:
        link: The ``key`` of the run, and the ``id`` and the ``steps`` that the service last gave.
            It is kept in `link_file`.
        lock: Is held by whoever changes `file`.
    """

    def __init__(
        self,
        name: str,
        service: Service | ServiceProcess,
        file: RowFile,
        link_file: Location,
        link: dict[str, Any],
        config: Config,
    ) -> None:
        super().__init__(name, longest_pause=30 * _SECONDS_BETWEEN_BATCHES)
        self._service, self._file, self._config = service, file, config
        self.link, self._link_file = link, link_file
        self.lock = threading.Lock()
        self._offered = 0  # The bytes of the file that have gone to the service.
        self._notes: list[tuple[str, str]] = []
        self._outcome: str | None = None
        self._answered_at = 0.0
        self._is_open = self._is_complete = self._is_over = False
        self.add(Task(self._send))

    def send_soon(self) -> None:
        """Send the new rows, together with those that the next seconds bring."""
        self.add(Task(self._send, due=time.monotonic() + _SECONDS_BETWEEN_BATCHES))

    def note_rollback(self, notes: list[tuple[str, str]]) -> None:
        """Go on from the file's new end. Call it with the `lock`, once the file is cut back."""
        self._offered = min(self._offered, self._file.size)
        self._notes += notes
        self.send_soon()

    def _send(self) -> None:
        # At the end of the run it gives up once a new connection has failed too.
        is_last_try = self._outcome is not None and not self._is_open
        try:
            self._send_all(self._outcome)
        except Exception as error:
            self._is_open, text = False, masked(str(error))[:500]
            if not (is_last_try or self._is_over):
                raise OutageError(text) from None
            if self.outage is None and not self._is_over:
                say(f"{self._name} fails: {text}")
            self._is_over = True

    def _send_all(self, outcome: str | None) -> None:
        if not (self._is_open or self._is_over):
            run_id, steps, where = self._service.call("open", self.link, self._config)
            if not self._answered_at or run_id != self.link["id"]:
                say(f"{self._name}: {where}")
            self._record(id=run_id, steps=steps)
            self._is_open, self._offered = True, 0
        while not self._is_over:
            with self.lock:
                lines, notes = self._file.read(self._offered, _BYTES_AT_ONCE), self._notes[:]
                self._offered += len(lines)
            if not (lines or notes):
                break
            self._record(steps=self._service.call("send", lines, self.link["steps"], notes))
            del self._notes[: len(notes)]
        if outcome is not None and not self._is_over:
            self._service.call("close", outcome)
            self._is_complete = self._is_over = True

    def _record(self, **answer: Any) -> None:
        self._answered_at = time.monotonic()
        if not self._is_over and self.link | answer != self.link:  # Later, the folder is not ours.
            self.link.update(answer)
            self._link_file.write_text(json.dumps(self.link))

    def on_outage(self, outage: Outage) -> None:
        if outage.failures == 1:
            waiting = f"Its rows wait in {self._file.path}."
            say(f"{self._name} fails, and training goes on. {waiting} {outage.error}")

    def on_recovery(self, outage: Outage) -> None:
        if self._is_complete or not self._is_over:
            say(f"{self._name} works again.")

    def finish(self, outcome: str, patience: float) -> None:
        """Send the rest. Give up at a failure, or after `patience` seconds without an answer."""
        self._outcome, asked_at = outcome, time.monotonic()
        try:
            self.add(Task(self._send))
            self.wait_for(
                gives_up=lambda: time.monotonic() - max(asked_at, self._answered_at) > patience
            )
        finally:
            self._is_over = True
            if isinstance(self._service, ServiceProcess):
                self._service.stop()
        if not self._is_complete:
            say(f"{self._name} may lack its last rows. The next start of this run sends them.")
