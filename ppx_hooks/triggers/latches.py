"""Triggers that become ready at some moment, and stay ready until they have fired."""

from collections.abc import Callable
from typing import Any

from ppx_hooks._support import arguments
from ppx_hooks.triggers.base import RunView, Trigger, Wait


class Latch(Trigger):
    """A condition that one rank may meet alone.

    Attributes:
        shared: Set on several ranks, where a request goes to a vote.
        granted: Set on every rank, at the same iteration, once any rank has asked.
        wakers: Functions that have the manager ask this trigger at the next tick.
    """

    reads_update = False

    def __init__(self) -> None:
        self.shared = self.granted = False
        self.wakers: list[Callable[[], None]] = []

    def requested(self, manager: RunView) -> bool:
        """Return whether the condition holds on this rank."""
        raise NotImplementedError

    def consume(self, manager: RunView) -> None:
        """Note a firing."""
        raise NotImplementedError

    def ready(self, manager: RunView) -> bool:
        """Return whether it would fire, without firing."""
        return self.granted if self.shared else self.requested(manager)

    def fires(self, manager: RunView) -> bool:
        if not self.ready(manager):
            return False
        self.granted = False
        self.consume(manager)
        return True

    def wait(self, manager: RunView) -> Wait:
        return Wait(manager.iteration + 1) if self.ready(manager) else Wait()

    def wake(self) -> None:
        """Have every entry that uses this trigger ask it."""
        for waker in self.wakers:
            waker()


class ManualTrigger(Latch):
    """Fires once after each call of `fire`, which is safe from any thread or signal handler."""

    def __init__(self) -> None:
        super().__init__()
        self._raised = False

    def fire(self) -> None:
        """Fire at this tick if its entry has not had its turn yet, else at the next."""
        self._raised = True
        self.wake()

    def requested(self, manager: RunView) -> bool:
        return self._raised

    def consume(self, manager: RunView) -> None:
        self._raised = False

    def state_dict(self) -> dict[str, Any]:
        return {"raised": self._raised, "granted": self.granted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._raised = self._raised or state["raised"]
        self.granted = state["granted"]

    def __repr__(self) -> str:
        return "ManualTrigger()"


class OnceTrigger(Latch):
    """Fires at the first tick of a run, and with `call_on_resume` after each resume too."""

    agreed = True

    def __init__(self, call_on_resume: bool = False) -> None:
        super().__init__()
        self._call_on_resume = call_on_resume
        self._fired = False

    def requested(self, manager: RunView) -> bool:
        return not self._fired

    def consume(self, manager: RunView) -> None:
        self._fired = True

    def state_dict(self) -> dict[str, Any]:
        return {"fired": self._fired}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._fired = state["fired"] and not self._call_on_resume

    def __repr__(self) -> str:
        return "OnceTrigger()"


class TimeTrigger(Latch):
    """Fires each time the run's elapsed time passes a multiple of `seconds`.

    A step that outlasts several periods gives one firing. ``(30, "minute")`` is the same.
    """

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = float(arguments.exact("The period", seconds))
        self._next, self._last = self.seconds, 0.0

    def requested(self, manager: RunView) -> bool:
        return manager.elapsed_time >= self._next

    def consume(self, manager: RunView) -> None:
        self._last = manager.elapsed_time
        passed = self._last // self.seconds
        self._next = max((passed + 1) * self.seconds, self._next + self.seconds)

    def wait(self, manager: RunView) -> Wait:
        return super().wait(manager) if self.shared else Wait(seconds=self._next)

    def state_dict(self) -> dict[str, Any]:
        return {"last": self._last, "granted": self.granted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last = state["last"]
        self._next = (self._last // self.seconds + 1) * self.seconds
        self.granted = state["granted"]

    def __repr__(self) -> str:
        return f"every {self.seconds:g} s"
