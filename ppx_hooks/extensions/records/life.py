"""One life of a run, as rank 0 writes it into the run's folder."""

import contextlib
import math
import signal
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ppx_hooks import storage
from ppx_hooks._support.console.messages import say
from ppx_hooks._support.console.secrets import masked
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.records import files, setup
from ppx_hooks.records.files import Document, Request
from ppx_hooks.storage import lease

_MOST_CHANGES_SAID = 12
_LOOKS_PER_PERIOD = 4  # A look for requests is cheaper than a write.


class Life:
    """Writes ``run.json`` at both ends of a life. In between, its thread writes ``status.json``.

    A failure to read or write either is said once, and never ends the run.

    Args:
        measure: Gives the life's current numbers, and the rest of the status. Any thread calls it.
        on_request: Is called from the thread while a request waits.

    Attributes:
        run_id: Stays the same over all lives of the run.
    """

    def __init__(
        self,
        manager: ExtensionsManager,
        measure: Callable[[], tuple[Document, Document]],
        on_request: Callable[[], None],
        can_resume: bool,
    ) -> None:
        # It is resolved, since a script may change its working directory.
        self._folder = storage.location(manager.out_dir).resolve()
        self._measure, self._on_request = measure, on_request
        self._period = lease.seconds_from("PPX_STATUS_SECONDS", 15 if self._folder.is_remote else 2)
        self._process = lease.describe_self(self._folder)
        self._id = uuid.uuid4().hex[:12]
        self._requests: list[Request] = []
        self._answers: dict[str, str] = {}
        self._has_failed = False
        self._writing, self._ended = threading.Lock(), threading.Event()
        self._setup = setup.describe(manager.config, manager.ranks.size)
        self._earlier, self._earlier_status = self._find_earlier(manager, can_resume)
        self.run_id: str = self._earlier["id"] if self._earlier else uuid.uuid4().hex
        self._changes = setup.changes(self._earlier, self._setup) if self._earlier else {}
        if phrases := setup.in_words(self._changes):
            more = len(phrases) - _MOST_CHANGES_SAID
            rest = [f"and {more} more, which {files.RUN} lists"] if more > 0 else []
            said = "; ".join(phrases[:_MOST_CHANGES_SAID] + rest)
            manager.say(f"Changed since the run last started: {said}.")

    def _find_earlier(
        self, manager: ExtensionsManager, can_resume: bool
    ) -> tuple[Document | None, Document | None]:
        """Return the record and the status of this run's earlier lives. Set any others aside."""
        run, status = self._read(files.RUN), self._read(files.STATUS)
        if run is None:
            return None, None
        run = files.with_latest_life(files.without_secrets(run), status)
        run["lives"][-1]["outcome"] = run["lives"][-1]["outcome"] or "killed"
        if manager.resumed or (can_resume and self._is_second_try(run)):
            return run, status
        with self._tolerating_failure():
            files.write(self._folder, self._folder.free_name(".old", files.RUN).name, run)
        return None, None

    def _read(self, name: str) -> Document | None:
        """Read one of the files. If it is not ours, it may be the script's, and is kept."""
        with self._tolerating_failure():
            try:
                return files.read(self._folder, name)
            except files.UnreadableError as error:
                say(f"{error} It is kept as {(self._folder / name).set_aside().name}.")
        return None

    def _store(self, name: str, document: Document) -> None:
        with self._tolerating_failure():
            if not self._folder.is_remote:  # A read from a store would wait out an outage.
                self._read(name)  # This sets aside a file that the script has written there.
            files.write(self._folder, name, document)

    def _is_second_try(self, run: Document) -> bool:
        """Return whether this start repeats `run`, which ended before its first checkpoint."""
        is_alike = all(run[key] == self._setup[key] for key in ("config", "command"))
        return is_alike and run["lives"][-1]["outcome"] in ("killed", "interrupted")

    def begin(self) -> None:
        """Record the life, and start the thread."""
        self._write_run(outcome=None, reason=None)
        self._due = time.monotonic() + self._period
        arguments = weakref.ref(self), self._ended, self._period / _LOOKS_PER_PERIOD
        thread = threading.Thread(target=_watch, args=arguments, name="ppx_hooks status")
        thread.daemon = True
        thread.start()

    def _write_run(self, outcome: str | None, reason: str | None) -> None:
        with self._tolerating_failure():
            own = self._write_status() | {"host": self._process["host"], "changes": self._changes}
            own |= {"outcome": outcome, "reason": reason and masked(reason)[:1000]}
            lives = [*(self._earlier["lives"] if self._earlier else ()), own]
            self._store(files.RUN, {"id": self.run_id, **self._setup, "lives": lives})

    def _write_status(self) -> Document:
        life, status = self._measure()
        life = {"id": self._id} | life
        # Until its first row, a resumed run has no values of its own.
        latest = (self._earlier_status or {}).get("latest", {}) | status["latest"]
        status |= {"latest": {key: _as_json(value) for key, value in latest.items()}}
        status |= {"process": self._process, "period": self._period, "answers": dict(self._answers)}
        self._store(files.STATUS, {"life": life} | status)
        return life

    @contextlib.contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # For a bucket this is the error of an earlier upload, which the run raises itself.
            if not self._has_failed and not self._folder.is_remote:
                say(f"The record of the run is not up to date: {error}")
            self._has_failed = True

    # The thread.

    def poll(self) -> None:
        """Look for requests, and write the status if that is due."""
        if not self._folder.is_stalled:
            with contextlib.suppress(OSError):
                self._look_for_requests()
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + self._period
            self.update_status()

    def update_status(self) -> None:
        """Write ``status.json`` now. Any thread may call it."""
        with self._writing, self._tolerating_failure():
            # A folder that the user has deleted is not brought back.
            if not self._ended.is_set() and (self._folder.is_remote or self._folder.is_dir()):
                self._write_status()

    def _look_for_requests(self) -> None:
        found = files.requests_in(self._folder)
        self._requests = [request for request in found if request.life == self._id]
        with self._writing:
            if self._ended.is_set():
                return
            with self._tolerating_failure():
                for request in set(found) - set(self.waiting()):
                    request.path(self._folder).remove()
            if self.waiting():
                self._on_request()

    def waiting(self) -> list[Request]:
        """Return the requests that have not been answered."""
        return [request for request in self._requests if request.id not in self._answers]

    def answer(self, requests: list[Request], checkpoint: str) -> None:
        """Tell those who asked which checkpoint has been saved."""
        with self._writing:
            self._answers |= {request.id: checkpoint for request in requests}
            with self._tolerating_failure():
                self._write_status()
                for request in requests:
                    request.path(self._folder).remove()

    # The end.

    def end(self, outcome: str, reason: str | None, is_idle: bool) -> None:
        """Record how the life has ended. One that only found the run finished leaves no trace."""
        with self._writing:
            self._ended.set()
        earlier, status = self._earlier, self._earlier_status
        if is_idle and earlier and status and outcome == earlier["lives"][-1]["outcome"]:
            self._store(files.STATUS, status)
            self._store(files.RUN, earlier)
        else:
            self._write_run(outcome, reason)


def _watch(reference: "weakref.ref[Life]", ended: threading.Event, pause: float) -> None:
    """Poll a life. The weak reference lets a run that is dropped free its models and its lock."""
    while not ended.wait(pause) and (life := reference()) is not None:
        life.poll()
        del life


def outcome_of(manager: ExtensionsManager) -> tuple[str, str | None]:
    """Return "finished", "interrupted" or "failed" for a run that has ended, and the reason."""
    error = manager.error
    if error is None:
        return "finished", manager.stop_reason
    if isinstance(error, Exception):
        return "failed", f"{type(error).__name__}: {error}"
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", "Ctrl-C"
    code = getattr(error, "code", None)
    names: dict[Any, str] = {128 + number: number.name for number in signal.Signals}
    return "interrupted", names[code] if isinstance(code, int) and code in names else repr(error)


def _as_json(value: Any) -> Any:
    """Turn NaN and infinity, which JSON lacks, into text that ``float`` reads."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
