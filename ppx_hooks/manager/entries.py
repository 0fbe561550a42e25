"""Entries: a callable, a trigger and a priority."""

import functools
import inspect
import itertools
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from ppx_hooks._support import arguments
from ppx_hooks._support.console.messages import printable
from ppx_hooks._support.events import EVENTS, TICK
from ppx_hooks._support.internals.ppe_core import PRIORITY_READER, Extension, ExtensionEntry
from ppx_hooks._support.plugins import Adaptable
from ppx_hooks.triggers import Trigger, get_trigger

Call = Callable[[Any], Any]
PHASES = ("first", "main", "last")


def _declared(name: str, default: bool) -> property:
    """Return a property for one of an extension's declarations. A method has its object's."""

    def read(entry: "Entry") -> bool:
        value = getattr(getattr(entry.extension, "__self__", entry.extension), name, default)
        return value if isinstance(value, bool) else default

    return property(read)


class Entry:
    """One registered extension.

    Attributes:
        name, trigger, priority, phase: As registered, with the extension's defaults.
        given, extension: What was registered, and the extension that stands for it.
        number: Its place in the order of registration.
        call: What the trigger runs. None if the extension only has event methods.
        methods: By event, the extension's method of that name.
        called: Whether the trigger has run it in this process.
    """

    def __init__(
        self,
        extension: Any,
        number: int,
        name: str | None,
        trigger: Any,
        priority: int | None,
        phase: str | None,
        call_before_training: bool | None,
    ) -> None:
        if isinstance(extension, ExtensionEntry):
            given = extension
            extension = getattr(given.extension, "_ext", given.extension)
            name, trigger = name or given.name, given.trigger if trigger is None else trigger
            priority = given.priority if priority is None else priority
            if call_before_training is None:
                call_before_training = given.call_before_training
        if isinstance(extension, type):
            raise TypeError(f"extend() needs an object. Write {extension.__name__}(...).")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"The name must be text, not {name!r}. A trigger goes in trigger=.")
        self.given, self.number = extension, number
        self.extension = extension = extension_of(extension)
        self.name = name or _default_name(extension)
        # An object of the script may have an attribute of this name for reasons of its own.
        own_phase = getattr(extension, "phase", None)
        phase = phase or (own_phase if isinstance(own_phase, str) and own_phase in PHASES else None)
        self.phase = arguments.one_of("phase", phase or "main", PHASES)
        self.call: Call | None = _call_of(extension, self.name)
        self.methods: dict[str, Call] = {
            event: _checked(method, f"{self.name}.{event}")
            for event in EVENTS
            if callable(method := getattr(extension, event, None))
        }
        if self.call is None and not self.methods and not isinstance(extension, Extension):
            raise TypeError(
                f"{extension!r} is no extension: it is not callable, and has no method named "
                "after an event."
            )
        if self.call is None and trigger is not None:
            raise TypeError(f"{self.name} has no __call__ for a trigger to run. Leave trigger out.")
        default = getattr(extension, "trigger", Extension.trigger)
        self.trigger: Trigger = get_trigger(default if trigger is None else trigger)
        self.priority = (
            getattr(extension, "priority", PRIORITY_READER) if priority is None else priority
        )
        if not isinstance(self.priority, numbers.Real):
            raise TypeError(f"The priority must be a number, not {self.priority!r}.")
        self.call_before_training = bool(call_before_training)
        self.owns_extension = True
        self.called = False
        self._defaults = _own_defaults(self.given)

    def check_defaults(self) -> None:
        """Refuse a trigger or a priority that was assigned too late to be read."""
        for name, value in _own_defaults(self.given).items():
            if value is not self._defaults[name]:
                raise ValueError(
                    f"The {name} of {self.name} was assigned after it was registered, which has no "
                    f"effect. Assign it first, or give extend() the {name}."
                )

    # What an extension may declare. The manual's page on writing extensions explains each.

    same_on_all_ranks = _declared("same_on_all_ranks", False)
    replicated = _declared("replicated", False)
    repeatable = _declared("repeatable", False)
    reports = _declared("reports", True)
    _reads_update = _declared("reads_update", True)
    _reads_outputs = _declared("reads_outputs", True)

    @property
    def needs_all_ranks(self) -> bool:
        """Whether the extension must be registered, and must run, on every rank together."""
        return bool(getattr(self.extension, "needs_all_ranks", False))

    @property
    def reads_update(self) -> bool:
        """Whether it may read the batch, the outputs or the gradients at the tick."""
        at_tick = self.call is not None and TICK in self.trigger.events
        return (at_tick or "after_train_epoch" in self.methods) and bool(self._reads_update)

    @property
    def may_read_outputs(self) -> bool:
        """Whether anything of it may look at ``manager.outputs``, at the tick or at an event."""
        events = {*self.methods, *(self.trigger.events if self.call else ())}
        if not self._reads_outputs or events <= {*EVENTS[: EVENTS.index("before_train") + 1]}:
            return False
        return bool(self._reads_update) or any(leaf.reads_update for leaf in self.trigger.leaves())

    def optional(self, method: str, *args: Any) -> Any:
        """Call a method that the extension need not have."""
        found = getattr(self.extension, method, None) if self.owns_extension else None
        return found(*args) if callable(found) else None

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the extension and of its trigger."""
        triggers = [[_kind(leaf), leaf.state_dict()] for leaf in self.trigger.leaves()]
        return {"extension": self.optional("state_dict"), "triggers": triggers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load what `state_dict` gave. A trigger that has changed its kind starts anew."""
        if state["extension"] is not None:
            self.optional("load_state_dict", state["extension"])
        for leaf, (kind, saved) in zip(self.trigger.leaves(), state["triggers"], strict=False):
            if kind == _kind(leaf):
                leaf.load_state_dict(saved)


def _own_defaults(extension: Any) -> dict[str, Any]:
    own = getattr(extension, "__dict__", {})
    return {name: own.get(name) for name in ("trigger", "priority")}


def _kind(trigger: Trigger) -> str:
    return type(getattr(trigger, "function", trigger)).__name__


def _default_name(extension: Any) -> str:
    while isinstance(extension, functools.partial):
        extension = extension.func
    for attribute in ("name", "default_name", "__name__"):
        if isinstance(name := getattr(extension, attribute, None), str) and name:
            return name.strip("<>")
    return type(extension).__name__


@Adaptable
def extension_of(given: Any) -> Any:
    """Return the extension that stands for what was registered. Adapters register their types."""
    return given.as_extension() if hasattr(given, "as_extension") else given


def _call_of(extension: Any, name: str) -> Call | None:
    """Return what an extension's trigger runs."""
    if not callable(extension) or type(extension).__call__ is Extension.__call__:
        return None
    return _checked(extension, name)


def _checked(function: Call, name: str) -> Call:
    try:
        inspect.signature(function).bind("manager")
    except TypeError:
        raise TypeError(f"{name} must take one argument, the manager.") from None
    except ValueError:  # Some built-in functions have no signature.
        pass
    return function


def describe(entries: Iterable[Entry]) -> str:
    """Tabulate what runs at each event, in the order that it runs."""
    split = EVENTS.index("before_test")
    rows = [("event", "priority", "name", "trigger")]
    for event, entry in itertools.product([*EVENTS[:split], TICK, *EVENTS[split:]], entries):
        triggered = entry.call is not None and event in entry.trigger.events
        if triggered or event in entry.methods:
            trigger = printable(repr(entry.trigger)) if triggered else "(method)"
            priority = str(entry.priority) if entry.phase == "main" else entry.phase
            rows.append((event, priority, printable(entry.name), trigger))
    widths = [max(len(row[n]) for row in rows) for n in range(3)]
    return "\n".join(
        f"{a:{widths[0]}}  {b:>{widths[1]}}  {c:{widths[2]}}  {d}" for a, b, c, d in rows
    )
