"""Keys that an extension watches, and the error for one that is never reported."""

from collections.abc import Iterable
from typing import Any

from ppx_hooks._support import arguments
from ppx_hooks._support.console.messages import say
from ppx_hooks._support.internals.ppe_core import PRIORITY_EDITOR
from ppx_hooks.manager.entries import Entry
from ppx_hooks.triggers.base import ALWAYS


class WatchedKeys:
    """The watched keys that have not been reported yet, each with the name of its watcher."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.missing: dict[str, str] = {}
        self._hinted: set[str] = set()

    def check(self, entries: Iterable[Entry], run_done: bool) -> None:
        """Raise for a missing key once everything that could report it has had a turn."""
        manager = self._manager
        for key in manager.reported.intersection(self.missing):
            del self.missing[key]
        if not self.missing:
            return
        writers = [e for e in entries if e.call and e.priority > PRIORITY_EDITOR and e.reports]
        waiting = [entry for entry in writers if entry.trigger.wait(manager) is not ALWAYS]
        idle = [entry for entry in waiting if not entry.called]
        if not run_done and (idle or not (waiting or manager.epoch)):
            return
        # The script's own code, in a step or in an extension that runs in every iteration, may
        # keep a schedule of its own. Only the end of the run shows that it never reports a key.
        own_code = any(e not in waiting and not e.same_on_all_ranks for e in writers)
        for key, watcher in self.missing.items():
            hint = arguments.hint(key, manager.reported)
            if idle:
                names = ", ".join(f"{entry.name} at {entry.trigger!r}" for entry in idle)
                say(f"{watcher} never saw {key!r}: the run ended before the turn of {names}.")
            elif run_done or not (own_code or key.startswith("train/")):
                raise ValueError(
                    f"{watcher} watches {key!r}, which was never reported. The keys are "
                    f"{sorted(manager.reported)}.{hint} "
                    "An extension that reports it later needs priority=PRIORITY_WRITER."
                )
            elif hint and key not in self._hinted:
                self._hinted.add(key)
                manager.say(f"{watcher} watches {key!r}, which has not been reported yet.{hint}")
