"""The registry of entries, and the calls that an event makes."""

import difflib
import functools
from collections.abc import Callable
from typing import Any

from pytorch_pfn_extras.training.extension import PRIORITY_EDITOR, Extension

from ppx_hooks._support import arguments
from ppx_hooks._support.console import say
from ppx_hooks._support.events import EVENTS, TICK
from ppx_hooks.manager.entries import Call, Entry, describe
from ppx_hooks.triggers import TriggerLike
from ppx_hooks.triggers.base import ALWAYS


class Dispatcher:
    """Holds the entries, and calls those that listen to an event.

    Attributes:
        event: The event that is being dispatched, or ``"tick"``.
        reported: Every key that the run has reported.
        listeners: By event, what it calls. A hot loop can skip an event with none.
    """

    def __init__(self) -> None:
        self.event = TICK
        self.answers: dict[int, tuple[int, bool]] = {}
        self.listeners: dict[str, list[Call]] = {event: [] for event in EVENTS}
        self._entries: dict[str, Entry] = {}
        self._by_object: dict[int, Entry] = {}
        self._wrappers: list[Callable[[Entry, Call], Call]] = []
        self.reported: set[str] = set()
        self._required: dict[str, str] = {}
        self._sealed = False

    def extend(
        self,
        extension: Any,
        name: str | None = None,
        trigger: TriggerLike | None = None,
        priority: int | None = None,
        *,
        call_before_training: bool | None = None,
    ) -> None:
        """Register a function of the manager, an extension, or an object with event methods.

        Args:
            name: Finds the extension's state in a checkpoint. One that is taken gets a number.
            trigger: When to call it. The default is its ``trigger``, else every iteration.
            priority: High runs first. The default is its ``priority``, else 100.
            call_before_training: Also call it before the first iteration of a new run.
        """
        if self._sealed:
            raise RuntimeError("The run has started. Call extend() before its first iteration.")
        entry = Entry(extension, name, trigger, priority, call_before_training, self._entries)
        if id(entry.given) in self._by_object:  # A second trigger for the same object.
            entry.methods, entry.owns_extension = {}, False
        elif isinstance(entry.extension, Extension):
            entry.extension.name = entry.name
        self._by_object.setdefault(id(entry.given), entry)
        self._by_object.setdefault(id(entry.extension), entry)
        self._entries[entry.name] = entry

    @property
    def entries(self) -> list[Entry]:
        """The entries in the order that they run: high priority first, then as registered."""
        return sorted(self._entries.values(), key=lambda entry: -entry.priority)

    def entry_of(self, extension: Any) -> Entry:
        """Return the entry under which an extension is registered."""
        return self._by_object[id(extension)]

    def get_extension(self, name: str) -> Any:
        """Return the extension of that name."""
        if name not in self._entries:
            raise ValueError(f"No extension is named {name!r}. There are: {list(self._entries)}.")
        return self._entries[name].given

    def describe(self) -> str:
        """Return a table of what runs at each event, in order."""
        return describe(self.entries)

    def wrap_calls(self, wrapper: Callable[[Entry, Call], Call]) -> None:
        """Pass each call of each entry through ``wrapper(entry, call)``, to time it, say.

        Use it from `after_hook_is_attached`.
        """
        self._wrappers.append(wrapper)

    def emit(self, event: str) -> None:
        """Call what listens to `event`."""
        if listeners := self.listeners[event]:
            outer = self.event, self.answers
            self.event, self.answers = event, {}
            try:
                for listener in listeners:
                    listener(self)
            finally:
                self.event, self.answers = outer

    def require(self, key: str, user: str) -> None:
        """Make it an error, as early as is safe to tell, that `key` is never reported."""
        self._required.setdefault(key, user)

    def _attach(self) -> None:
        """Tell each extension that it is attached. It may register more in turn."""
        attached: set[Entry] = set()
        while new := [entry for entry in self.entries if entry not in attached]:
            attached.update(new)
            self._listen(new)
            self.emit("after_hook_is_attached")
        self._sealed = True
        self._listen(self.entries)

    def _listen(self, entries: list[Entry], asker: Callable[[Entry], Call] | None = None) -> None:
        for listeners in self.listeners.values():
            listeners.clear()
        for entry in entries:
            for event, method in entry.methods.items():
                self.listeners[event].append(self._wrapped(entry, method))
            if entry.call is not None:
                ask = entry.trigger if asker is None else asker(entry)
                call = functools.partial(_call_if, entry, ask, self._wrapped(entry, entry.call))
                for event in entry.trigger.events - {TICK}:
                    self.listeners[event].append(call)

    def _wrapped(self, entry: Entry, call: Call) -> Call:
        for wrapper in self._wrappers:
            call = wrapper(entry, call)
        return call

    def _check_required(self, epoch_done: bool, run_done: bool) -> None:
        """Raise for a missing key once everything that could report it has had a turn."""
        for key in self.reported.intersection(self._required):
            del self._required[key]
        if not self._required:
            return
        writers = [
            entry
            for entry in self._entries.values()
            if entry.call
            and entry.priority > PRIORITY_EDITOR
            and getattr(entry.extension, "reports", True)
        ]
        # A user's function that runs every iteration may be keeping a schedule of its own.
        unsure = any(entry.trigger.wait(self) is ALWAYS and not entry.is_stock for entry in writers)
        waiting = [entry for entry in writers if entry.trigger.wait(self) is not ALWAYS]
        # So may the step. Only what looks like a misspelling is taken for one before the end.
        key, user = next(iter(self._required.items()))
        close = difflib.get_close_matches(key, self.reported, cutoff=0.85)
        unsure = unsure or (key.startswith("train/") and not close)
        if run_done or (not unsure and all(e.called for e in waiting) and (waiting or epoch_done)):
            if idle := [entry for entry in waiting if not entry.called]:
                names = ", ".join(f"{entry.name} at {entry.trigger!r}" for entry in idle)
                say(f"{user} never saw {key!r}: the run ended before the turn of {names}.")
                return
            raise ValueError(
                f"{user} watches {key!r}, which was never reported. The keys are "
                f"{sorted(self.reported)}.{arguments.hint(key, self.reported)} "
                "An extension that reports it later needs priority=PRIORITY_WRITER."
            )


def _call_if(entry: Entry, ask: Call, call: Call, manager: Any) -> None:
    if ask(manager):
        entry.called = True
        call(manager)
