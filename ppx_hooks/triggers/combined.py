"""``a & b``, ``a | b``, and the spellings that stand for a trigger."""

from collections.abc import Callable, Iterator
from typing import Any

from ppx_hooks._support import arguments
from ppx_hooks._support.events import EVENTS, TICK
from ppx_hooks.triggers.base import ALWAYS, Predicate, RunView, Trigger, Wait
from ppx_hooks.triggers.counted import IntervalTrigger, singular
from ppx_hooks.triggers.latches import Latch, TimeTrigger

TriggerLike = Trigger | tuple[float, str] | Callable[[Any], bool]

_SECONDS = {"second": 1, "sec": 1, "minute": 60, "min": 60, "hour": 3600, "day": 86400}


def get_trigger(trigger: Any) -> Trigger:
    """Return the trigger that a tuple, a predicate or a trigger of ppe stands for."""
    if isinstance(trigger, Trigger):
        return trigger
    if isinstance(trigger, type):
        raise TypeError(f"The trigger is a class. Write {trigger.__name__}(...).")
    if callable(trigger):
        return Predicate(trigger)
    if isinstance(trigger, tuple | list) and len(trigger) == 2:
        period, unit = trigger
        if singular(unit) in _SECONDS:
            return TimeTrigger(
                float(arguments.exact("The period", period)) * _SECONDS[singular(unit)]
            )
        return IntervalTrigger(period, unit)
    cure = (
        f"On({trigger!r})" if trigger in EVENTS else "(100, 'iteration'), a Trigger or a function"
    )
    raise TypeError(f"{trigger!r} is no trigger. Give {cure}.")


class _Joined(Trigger):
    sign: str

    def __init__(self, *sides: Any) -> None:
        self.parts: list[Trigger] = []
        for side in map(get_trigger, sides):
            self.parts += side.parts if type(side) is type(self) else [side]
        self.pure = all(part.pure for part in self.parts)

    def leaves(self) -> Iterator[Trigger]:
        for part in self.parts:
            yield from part.leaves()

    def wait(self, manager: RunView) -> Wait:
        waits = [part.wait(manager) for part in self.parts]
        if any(wait is ALWAYS for wait in waits):
            return ALWAYS
        iterations, epochs, seconds, keys, samples, tokens = zip(*waits, strict=True)
        first = min(iterations), min(epochs), min(seconds)
        return Wait(*first, sum(keys, ()), min(samples), min(tokens))

    def __repr__(self) -> str:
        return "(" + f" {self.sign} ".join(map(repr, self.parts)) + ")"


class Either(_Joined):
    """``a | b``. Both sides are asked."""

    sign = "|"

    def __init__(self, *sides: Any) -> None:
        super().__init__(*sides)
        self.events = frozenset().union(*(part.events for part in self.parts))

    def fires(self, manager: RunView) -> bool:
        # Sides without an event of their own are conditions, which hold at any event.
        conditions = self.events == {TICK}
        return any([p(manager) for p in self.parts if conditions or manager.event in p.events])


class Both(_Joined):
    """``a & b``.

    Counting sides are asked first, so a predicate beside an interval costs nothing in between.
    A clock or a manual trigger stays ready until the other side holds too.
    """

    sign = "&"

    def __init__(self, *sides: Any) -> None:
        super().__init__(*sides)
        at_events = [part.events for part in self.parts if part.events != {TICK}]
        self.events = frozenset.intersection(*at_events) if at_events else frozenset({TICK})
        if not self.events:
            raise ValueError(f"{self} can never fire: its events differ. Join them with |.")
        if self.events == {"after_train_iter"} and any(
            getattr(p, "unit", "") == "epoch" for p in self.parts
        ):
            raise ValueError(
                f"In {self}, the epoch has not ended yet. Use On('after_train_epoch')."
            )
        # These sides count events or calls, so they are asked even when another says no.
        self._always = [
            part
            for part in self.parts
            if part.events != {TICK} or any(getattr(p, "stateful", False) for p in part.leaves())
        ]
        self._latches = [part for part in self.parts if isinstance(part, Latch)]
        rest = [part for part in self.parts if part not in self._always + self._latches]
        self._rest = sorted(rest, key=_asking_order)

    def fires(self, manager: RunView) -> bool:
        return (
            all([part(manager) for part in self._always])
            and all(_has_fired(latch, manager) or latch.ready(manager) for latch in self._latches)
            and all(part(manager) for part in self._rest)
            and all(latch(manager) for latch in self._latches)
        )

    def wait(self, manager: RunView) -> Wait:
        if self._always:
            return super().wait(manager)
        for part in self._rest[:1] + self._latches:
            if (part.pure or part in self._latches) and part.wait(manager) is not ALWAYS:
                return part.wait(manager)
        return super().wait(manager)


def _asking_order(part: Trigger) -> tuple[bool, bool]:
    """Ask what has no side effect first, and last what a firing would use up."""
    return not part.pure, any(isinstance(leaf, Latch) for leaf in part.leaves())


def _has_fired(latch: Latch, manager: RunView) -> bool:
    """Return whether another entry that shares the latch has used it in this iteration."""
    return manager.answers.get(latch.identity) == (manager.iteration, True)


Trigger._join.update({"&": Both, "|": Either})
