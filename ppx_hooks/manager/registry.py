"""The entries of a run, and the calls that each event makes."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

from ppx_hooks._support.events import EVENTS, TICK
from ppx_hooks._support.internals.ppe_core import Extension
from ppx_hooks.manager.entries import PHASES, Call, Entry
from ppx_hooks.manager.update import RunStep


class Registry:
    """Holds the entries, and calls those that listen to an event.

    Attributes:
        by_name: The entries, as they were registered.
        listeners: By event, what it calls.
        event: The event that is being emitted, or ``"tick"``.
        answers: By identity, the iteration in which a trigger was last asked, and its answer.
        wrappers: Functions that each call of each entry passes through.
        step_wrappers: The same for a Trainer's step.
        sealed: Whether the run has started, so that no further entry can be registered.
    """

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self.by_name: dict[str, Entry] = {}
        self.listeners: dict[str, list[Call]] = {event: [] for event in EVENTS}
        self.event = TICK
        self.answers: dict[int, tuple[int, bool]] = {}
        self.wrappers: list[Callable[[Entry, Call], Call]] = []
        self.step_wrappers: list[Callable[[RunStep], RunStep]] = []
        self.sealed = False
        self._by_object: dict[int, Entry] = {}
        self._repeats: collections.Counter[str] = collections.Counter()
        self._ordered: list[Entry] | None = None

    def add(self, entry: Entry) -> None:
        """Register an entry. A name that is taken gets a number."""
        if self.sealed:
            raise RuntimeError("The run has started. Call extend() before its first iteration.")
        stem = entry.name
        while entry.name in self.by_name:
            self._repeats[stem] += 1
            entry.name = f"{stem}_{self._repeats[stem]}"
        if id(entry.given) in self._by_object:  # It is a second trigger for the same object.
            entry.methods, entry.owns_extension = {}, False
        else:
            for named in (entry.given, entry.extension):
                if isinstance(named, Extension):
                    named.name = entry.name
        self._by_object.setdefault(id(entry.given), entry)
        self._by_object.setdefault(id(entry.extension), entry)
        self.by_name[entry.name], self._ordered = entry, None

    @property
    def entries(self) -> list[Entry]:
        """The entries in the order that they run: by phase, by priority, and as registered."""
        if self._ordered is None:
            self._ordered = sorted(
                self.by_name.values(), key=lambda e: (PHASES.index(e.phase), -e.priority)
            )
        return self._ordered

    def entry_of(self, extension: Any) -> Entry:
        """Return the entry under which an extension is registered."""
        return self._by_object[id(extension)]

    def emit(self, event: str) -> None:
        """Call what listens to `event`."""
        if listeners := self.listeners[event]:
            outer = self.event, self.answers
            self.event, self.answers = event, {}
            try:
                for listener in listeners:
                    listener(self._manager)
            finally:
                self.event, self.answers = outer

    def seal(self) -> None:
        """Tell each extension that it is attached, which lets it register more, and then close."""
        for entry in self.entries:
            entry.check_defaults()
        attached: set[Entry] = set()
        while new := [entry for entry in self.entries if entry not in attached]:
            attached.update(new)
            self.connect(new)
            self.emit("after_hook_is_attached")
        self.sealed = True
        self.connect(self.entries)

    def connect(
        self, entries: Iterable[Entry], asker: Callable[[Entry], Call] | None = None
    ) -> None:
        """Make `entries` the listeners. `asker` gives the function that asks an entry's trigger."""
        for listeners in self.listeners.values():
            listeners.clear()
        for entry in entries:
            for event, method in entry.methods.items():
                self.listeners[event].append(self.wrapped(entry, method))
            if entry.call is not None:
                ask = entry.trigger if asker is None else asker(entry)
                call = functools.partial(_call_if, entry, ask, self.wrapped(entry, entry.call))
                for event in entry.trigger.events - {TICK}:
                    self.listeners[event].append(call)

    def wrapped(self, entry: Entry, call: Call) -> Call:
        """Return one of an entry's calls inside the `wrappers`."""
        for wrapper in self.wrappers:
            call = wrapper(entry, call)
        return call

    def tick_answers(self, iteration: int) -> dict[str, list[bool | None]]:
        """Return by entry what its triggers have answered at this iteration's tick."""
        now = {key: fired for key, (at, fired) in self.answers.items() if at == iteration}
        answers = {name: list(map(now.get, _identities(e))) for name, e in self.by_name.items()}
        return {name: own for name, own in answers.items() if own.count(None) < len(own)}

    def recall_answers(self, iteration: int, saved: dict[str, list[bool | None]]) -> None:
        """Put back what `tick_answers` gave, so that no trigger is asked twice in one tick."""
        for name in saved.keys() & self.by_name.keys():
            for identity, fired in zip(_identities(self.by_name[name]), saved[name], strict=False):
                if fired is not None:
                    self.answers[identity] = iteration, fired


def _identities(entry: Entry) -> list[int]:
    return [trigger.identity for trigger in (entry.trigger, *entry.trigger.leaves())]


def _call_if(entry: Entry, ask: Call, call: Call, manager: Any) -> None:
    if ask(manager):
        entry.called = True
        call(manager)
