"""The file in which a run keeps its troubles and what was done about them."""

import contextlib
import json
import math
import threading
import time
from typing import Any

from ppx_hooks import storage
from ppx_hooks._support.console.messages import printable
from ppx_hooks._support.console.secrets import masked
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import Journal


class Events(StockExtension):
    """Appends to ``<out_dir>/events.jsonl`` on rank 0.

    Unlike a log, the file does not go back with the run: the bad data of an abandoned stretch is
    still worth finding. An event that a replay meets again is written once.
    """

    phase = "first"
    same_on_all_ranks = True

    def __init__(self) -> None:
        self._journal: Journal | None = None
        self._written: set[tuple[Any, ...]] = set()
        self._said: set[tuple[Any, ...]] = set()
        self._lock = threading.Lock()  # The watchdog writes from its own thread.
        self._manager: ExtensionsManager | None = None

    def before_train(self, manager: ExtensionsManager) -> None:
        goes_on, self._manager = self._manager is manager or manager.resumed_in_place, manager
        self.path, self._written = storage.location("events.jsonl", manager.out_dir), set()
        if not manager.ranks.is_main:
            return
        journal = self.path.journal()
        if not journal.size:
            return
        manager.claim_out_dir()
        if not goes_on:
            journal.close()
            aside = self.path.set_aside()
            manager.say(f"{self.path} is from an earlier run: renamed {aside.name}.")
            return
        with journal.open() as file:
            *lines, torn = file.read().split(b"\n")
        journal.rewind(journal.size - len(torn))
        self._journal = journal
        for line in lines:
            with contextlib.suppress(ValueError, KeyError, TypeError):  # Somebody has edited it.
                self._written.add(_identity(json.loads(line)))

    def add(
        self, kind: str, iteration: int, rank: int | None, message: str, **details: Any
    ) -> None:
        """Print an event, and write it."""
        assert self._manager is not None
        identity = _identity({"kind": kind, "iteration": iteration, "rank": rank, **details})
        if identity not in self._said:
            self._said.add(identity)
            self._manager.say(message)
        try:
            self.write(kind, iteration, rank, message, **details)
        except OSError as error:  # Training is unharmed, so the run is saved before it ends.
            self._manager.interrupt(error)

    def write(
        self, kind: str, iteration: int, rank: int | None, message: str, **details: Any
    ) -> None:
        """Write an event without printing it."""
        assert self._manager is not None
        event = {"kind": kind, "iteration": iteration, "rank": rank, "time": time.time()}
        event |= {"message": printable(message), **details}
        if not self._manager.ranks.is_main or _identity(event) in self._written:
            return
        with self._lock:
            if self._journal is None:
                self._manager.claim_out_dir()
                self._journal = self.path.journal()
                self._journal.rewind(self._journal.size)
            self._journal.append(json.dumps(masked(as_json(event))).encode() + b"\n")
            self._written.add(_identity(event))

    def sync_files(self) -> None:
        """Store the events. A checkpoint's writer calls this first."""
        with self._lock:
            if self._journal is not None:
                self._journal.sync()

    def finalize(self, manager: ExtensionsManager) -> None:
        with self._lock:
            journal, self._journal = self._journal, None
            if journal is not None:
                journal.close()


def _identity(event: dict[str, Any]) -> tuple[Any, ...]:
    return event["kind"], event["iteration"], event["rank"], event.get("number")


def as_json(value: Any) -> Any:
    """Return a value, such as a sampler's indices, as data that strict JSON can hold."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(as_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if isinstance(value, str | int | float | None) else repr(value)
