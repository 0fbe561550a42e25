"""The actions that wait for the cut."""

import collections
from collections.abc import Callable
from typing import Any

from ppx_hooks.manager.entries import PHASES, Call


class Cuts:
    """Queues of actions, one for each phase. Any thread may add to them.

    Attributes:
        held: Whether the actions wait for a hand-written loop to ask for its next batch.
        running: Whether an action is being called.
        wrappers: Functions that each action passes through, to time it, say.
    """

    def __init__(self) -> None:
        self.held = self.running = False
        self.wrappers: list[Callable[[Call], Call]] = []
        self._queues = {phase: collections.deque[Call]() for phase in PHASES}
        self._at_last: list[tuple[Call, str]] = []

    def __bool__(self) -> bool:
        return any(self._queues.values())

    def add(self, action: Call, phase: str) -> None:
        """Have the next cut call `action`."""
        for wrapper in self.wrappers:
            action = wrapper(action)
        self._queues[phase].append(action)

    def add_to_last(self, action: Call, phase: str) -> None:
        """Have the cut of the run's last iteration call `action`."""
        self._at_last.append((action, phase))

    def begin_last(self) -> None:
        """Queue the actions of the last cut."""
        for action, phase in self._at_last:
            self._queues[phase].append(action)

    def run(self, manager: Any) -> None:
        """Call the actions by phase, those that they add included."""
        while queue := next(filter(None, self._queues.values()), None):
            outer, self.running = self.running, True
            try:
                queue.popleft()(manager)
            finally:
                self.running = outer

    def clear(self) -> None:
        """Drop the actions that wait, and stop holding the cut."""
        self.held = False
        for queue in self._queues.values():
            queue.clear()
