"""Triggers that follow a reported value."""

import math
from collections.abc import Iterator
from typing import Any

from ppx_hooks.triggers.base import RunView, Trigger, Wait
from ppx_hooks.triggers.combined import TriggerLike, get_trigger


def check_key(key: Any) -> str:
    """Return `key` if it can name a reported value."""
    if not isinstance(key, str) or not key:
        raise TypeError(f"The key must name a reported value, such as 'val/loss', not {key!r}.")
    return key


def is_better(value: float, best: float | None, mode: str, by: float = 0) -> bool:
    """Return whether `value` beats `best` by more than `by`. A NaN never does."""
    if math.isnan(value):
        return False
    return best is None or (value < best - by if mode == "min" else value > best + by)


def same_basis(before: str | None, now: str | None) -> bool:
    """Return whether two values may be compared: they are not known to be from different data."""
    return before is None or now is None or before == now


class Reported(Trigger):
    """Fires in each iteration in which `key` is reported. A key that never is, is an error."""

    pure = agreed = True
    reads_update = False

    def __init__(self, key: str) -> None:
        self.key = check_key(key)

    def __call__(self, manager: Any) -> bool:
        return self.fires(manager)  # The answer can change within a tick, so it is not kept.

    def fires(self, manager: RunView) -> bool:
        return self.key in manager.observation

    def wait(self, manager: RunView) -> Wait:
        return Wait(keys=(self.key,))

    def bind(self, manager: RunView, name: str) -> None:
        manager.require(self.key, name.partition("/")[0])

    def __repr__(self) -> str:
        return f"Reported({self.key!r})"


class _BestValue(Trigger):
    agreed = True
    reads_update = False
    mode: str

    def __init__(self, key: str, trigger: TriggerLike | None = None) -> None:
        self.key = check_key(key)
        self._when = Reported(key) if trigger is None else get_trigger(trigger)
        self.events = self._when.events
        self._best: float | None = None
        self._basis: str | None = None
        self._window_name = repr(self)

    def bind(self, manager: RunView, name: str) -> None:
        self._window_name = name
        manager.window(name, [self.key])
        manager.require(self.key, repr(self))

    def leaves(self) -> Iterator[Trigger]:
        yield self
        yield from self._when.leaves()

    def fires(self, manager: RunView) -> bool:
        window = manager.window(self._window_name, [self.key])
        value = window.take().get(self.key) if self._when(manager) else None
        if not same_basis(self._basis, basis := manager.basis_of(self.key)):
            self._best = None
        self._basis = basis
        if value is None or not is_better(value, self._best, self.mode):
            return False
        self._best = value
        return True

    def wait(self, manager: RunView) -> Wait:
        return self._when.wait(manager)

    def state_dict(self) -> dict[str, Any]:
        return {"key": self.key, "best": self._best, "basis": self._basis}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best = state["best"] if state["key"] == self.key else None
        self._basis = state["basis"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.key!r})"


class MinValueTrigger(_BestValue):
    """Fires when `key` reaches a new low. With a `trigger`, it compares that window's mean."""

    mode = "min"


class MaxValueTrigger(_BestValue):
    """Fires when `key` reaches a new high. With a `trigger`, it compares that window's mean."""

    mode = "max"
