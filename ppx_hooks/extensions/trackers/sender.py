"""The thread that hands a file's rows to a service, and sits out its outages."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ppx_hooks._support.console.messages import say
from ppx_hooks._support.console.secrets import Masker
from ppx_hooks.extensions.logs.row_file import RowFile
from ppx_hooks.extensions.logs.rows import Row
from ppx_hooks.extensions.trackers import worker
from ppx_hooks.extensions.trackers.worker import Message

_BYTES_AT_ONCE = 1 << 18
_SECONDS_BETWEEN_BATCHES = 2.0
_LONGEST_PAUSE = 60.0


class Channel(Protocol):
    """Takes messages to a `worker.Session`."""

    def deliver(self, message: Message) -> Message:
        """Return the session's answer."""


class WorkerProcess:
    """A `Channel` to a session in a process of its own, which is started anew if it dies."""

    def __init__(self, kind: str, options: Mapping[str, Any]) -> None:
        self._kind, self._options = kind, options
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._process: subprocess.Popen[bytes] | None = None
        self._turn, self._is_closed = threading.Lock(), False

    def deliver(self, message: Message) -> Message:
        lines: list[Any] = [message]
        with self._turn:
            if self._is_closed:
                return {"error": "The run has ended."}
            if self._process is None or self._process.poll() is not None:
                self._process, lines = self._start(), [self._options, message]
            process = self._process
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(OSError, ValueError):
            process.stdin.write("".join(json.dumps(line) + "\n" for line in lines).encode())
            process.stdin.flush()
            # A client's native code may print too, so an answer is told by its start.
            for line in process.stdout:
                if line.startswith((b'{"id": ', b'{"error": ')):
                    return json.loads(line)  # type: ignore[no-any-return]
        _end(process)
        return {"error": f"The client's process has ended with status {process.returncode}."}

    def _start(self) -> "subprocess.Popen[bytes]":
        # In a session of its own it outlives a signal to the job, and so can send the last rows.
        return subprocess.Popen(
            [sys.executable, "-m", worker.__name__, str(os.getpid()), self._kind],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
            start_new_session=True,
        )

    def kill(self) -> None:
        """End the process, unless it is setting up a store. A `deliver` under way then returns."""
        with self._turn:
            self._is_closed = True
            if self._process is not None:
                self._process.terminate()

    def close(self) -> None:
        """Release the process and its pipes, once no `deliver` is under way."""
        if self._process is not None:
            _end(self._process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


class Sender:
    """Sends the rows of `file` in the background. The loop only ever appends to the file.

    Args:
        run: The ``key`` and the ``config`` of the run, with the ``id`` and the ``steps`` that its
            service last gave.
        on_progress: Is given each new ``id`` and ``steps``, in the thread.
    """

    def __init__(
        self,
        name: str,
        file: RowFile,
        channel: Channel,
        run: Message,
        on_progress: Callable[[Message], None],
    ) -> None:
        self._name, self._file, self._channel = name, file, channel
        self._run, self._on_progress = run, on_progress
        self._turn = threading.Lock()  # Guards the file, and `_sent`.
        self._sent = self._rewinds = 0
        self._notes: dict[str, str] = {}
        self._outcome: str | None = None
        self._has_news, self._is_ending = threading.Event(), threading.Event()
        self._answered_at = 0.0
        self._is_done = self._is_given_up = self._was_reached = False
        self._failures = 0
        self._thread = threading.Thread(target=self._work, name=f"ppx_hooks {name}", daemon=True)
        self._has_news.set()
        self._thread.start()

    def append(self, row: Row) -> None:
        """Add a row to the file."""
        with self._turn:
            self._file.append(row | {worker.TIME: time.time()})
        self._has_news.set()

    def go_back(self, rewind: Callable[[], None], notes: dict[str, str]) -> None:
        """Have `rewind` cut the file back. A row that it drops is not sent any more."""
        with self._turn:
            rewind()
            self._sent, self._rewinds = min(self._sent, self._file.size), self._rewinds + 1
            self._notes = self._notes | notes
        self._has_news.set()

    def _work(self) -> None:
        while not self._is_done and not self._is_given_up:
            self._has_news.wait()
            self._has_news.clear()
            is_last_try = self._is_ending.is_set()
            try:
                error, has_more = self._send_batch()
            except Exception as own:  # Such as a full disk, or a process that cannot be started.
                error, has_more = f"{type(own).__name__}: {own}", True
            if self._is_given_up:
                return
            self._note_result(error)
            if error and is_last_try:
                return
            if has_more:
                self._has_news.set()
            if error or not has_more:
                self._is_ending.wait(
                    min(_SECONDS_BETWEEN_BATCHES * 2**self._failures, _LONGEST_PAUSE)
                )

    def _send_batch(self) -> tuple[str | None, bool]:
        """Return the error, if there was one, and whether there is more to send."""
        with self._turn:
            rewinds, notes = self._rewinds, self._notes
            lines = self._file.read(self._sent, _BYTES_AT_ONCE)
            has_more = self._sent + len(lines) < self._file.size
            outcome = None if has_more else self._outcome
        message = {"rows": lines.decode(), "notes": notes, "outcome": outcome}
        answer = self._channel.deliver(self._run | message)
        if "error" in answer:
            return answer["error"], True
        with self._turn:
            if rewinds == self._rewinds:
                self._sent, self._notes = self._sent + len(lines), {}
        if not self._was_reached:
            self._was_reached = True
            say(f"{self._name}: {answer['where']}")
        known = {"id": answer["id"], "steps": answer["steps"]}
        if not self._is_given_up and known != {key: self._run[key] for key in known}:
            self._run = self._run | known
            self._on_progress(known)
        self._answered_at, self._is_done = time.monotonic(), outcome is not None
        return None, has_more

    def _note_result(self, error: str | None) -> None:
        if error and not self._failures:
            cause = Masker().text(error)[:500]
            say(
                f"{self._name} fails, and training goes on. Its rows wait in {self._file.path}. "
                f"{cause}"
            )
        elif not error and self._failures:
            say(f"{self._name} works again.")
        self._failures = min(self._failures + 1, 10) if error else 0

    def finish(self, outcome: str, patience: float) -> None:
        """Send the rest. Give up at a failure, or after `patience` seconds without an answer."""
        with self._turn:
            self._outcome, self._answered_at = outcome, time.monotonic()
        self._is_ending.set()
        self._has_news.set()
        try:
            while self._thread.is_alive() and time.monotonic() - self._answered_at < patience:
                self._thread.join(0.05)
        finally:
            self._is_given_up = not self._is_done
            if isinstance(self._channel, WorkerProcess):
                self._channel.kill()
                self._thread.join(1)
                if not self._thread.is_alive():
                    self._channel.close()
        if not self._is_done:
            say(f"{self._name} may lack its last rows. The next start of this run sends them.")
