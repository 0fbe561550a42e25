"""Triggers that count iterations, epochs, samples, tokens or events."""

import bisect
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from ppx_hooks._support import arguments
from ppx_hooks._support.events import EVENTS
from ppx_hooks.triggers.base import ALWAYS, RunView, Trigger, Wait

_UNITS = {"epoch": "epoch", "iteration": "iteration", "iter": "iteration", "step": "iteration"}
#: The units that measure the data, and of which an update makes many.
AMOUNTS = ("sample", "token")
_UNITS |= {unit: unit for unit in AMOUNTS}
Point = Fraction | int


def singular(unit: Any) -> str:
    """Return a unit's name in lower case and without a plural s."""
    return str(unit).strip().lower().removesuffix("s")


def _unit(unit: Any) -> str:
    if singular(unit) not in _UNITS:
        raise ValueError(
            f"The unit must be 'epoch', 'iteration', 'sample' or 'token', not {unit!r}. "
            "A tuple also takes 'second', 'minute', 'hour' and 'day'."
        )
    return _UNITS[singular(unit)]


def _point(name: str, value: Any, zero: bool = False) -> Point:
    exact = arguments.exact(name, value, zero=zero)
    return int(exact) if exact.denominator == 1 else exact  # Only a true fraction stays one.


def epochs_done(run: RunView, back: int = 0) -> Point:
    """Return the exact number of epochs made, now or (with `back` = 1) an iteration ago."""
    epoch, position = run.epoch, run.iteration - back - run.epoch_start
    if position < 0:
        epoch, position = epoch - 1, run.iteration - back - run.last_epoch_start
    length = run.iters_per_epoch
    # An epoch that outruns its stated length is not done until it ends.
    return epoch + Fraction(min(position, length - 1), length) if length and position else epoch


def wait_for_epochs(run: RunView, point: Point) -> Wait:
    """Return the wait until `point` epochs are made."""
    if point >= run.epoch + 1:
        return Wait(epoch=math.floor(point))
    steps = math.ceil((point - run.epoch) * (run.iters_per_epoch or 1))
    return Wait(iteration=max(run.epoch_start + steps, run.iteration + 1), epoch=run.epoch + 1)


def require_length(run: RunView, what: object) -> None:
    """Refuse a fraction of an epoch whose length nobody knows."""
    if run.iters_per_epoch is None:
        raise ValueError(
            f"{what} needs a fraction of an epoch, but the data has no length. "
            "Count in iterations, or give the epoch a length with run(..., train_len=N)."
        )


class _Points(Trigger):
    """Fires at the first iteration at or past each of some points."""

    pure = agreed = True
    reads_update = False
    unit: str
    _fractional: bool

    def _after(self, done: Point) -> Point | None:
        """Return the first point beyond `done`."""
        raise NotImplementedError

    def fires(self, manager: RunView) -> bool:
        now: Point = manager.iteration
        if now == 0:
            return False
        if self.unit == "iteration":
            before = now - 1
        elif self.unit in AMOUNTS:
            before, now = manager.totals.before(self.unit), manager.totals.now(self.unit)
        else:
            before, now = epochs_done(manager, back=1), epochs_done(manager)
        point = self._after(before)
        return point is not None and point <= now

    def wait(self, manager: RunView) -> Wait:
        if self.unit in AMOUNTS:
            amount = float(self._after(manager.totals.now(self.unit)) or math.inf)
            return Wait(samples=amount) if self.unit == "sample" else Wait(tokens=amount)
        by_epoch = self.unit == "epoch"
        point = self._after(epochs_done(manager) if by_epoch else manager.iteration)
        if point is None:
            return Wait()
        return wait_for_epochs(manager, point) if by_epoch else Wait(math.ceil(point))

    def bind(self, manager: RunView, name: str) -> None:
        if self.unit in AMOUNTS:
            manager.totals.use(self.unit)
        if self.unit == "epoch" and self._fractional:
            require_length(manager, self)


class IntervalTrigger(_Points):
    """Fires every `period` epochs, iterations, samples or tokens. So does ``(period, unit)``.

    Fractions are exact: with 12 iterations an epoch, ``(0.1, "epoch")`` fires at the first
    iteration at or past each multiple of 1.2.
    """

    def __init__(self, period: float | Fraction, unit: str) -> None:
        self.period, self.unit = _point("The period", period), _unit(unit)
        self._fractional = isinstance(self.period, Fraction)

    def _after(self, done: Point) -> Point:
        return (done // self.period + 1) * self.period

    def wait(self, manager: RunView) -> Wait:
        return ALWAYS if self.each_iteration else super().wait(manager)

    @property
    def each_iteration(self) -> bool:
        """Whether it fires at every tick."""
        return self.unit == "iteration" and self.period <= 1

    def get_training_length(self) -> tuple[float, str]:
        """Return (period, unit), for ppe's ProgressBar."""
        return (float(self.period) if self._fractional else int(self.period)), self.unit

    def __repr__(self) -> str:
        return repr(self.get_training_length())


class EpochLastIterTrigger(IntervalTrigger):
    """Fires at the last iteration of every epoch, also when the data has no length."""

    def __init__(self) -> None:
        super().__init__(1, "epoch")


class ManualScheduleTrigger(_Points):
    """Fires at the given epochs, iterations, samples or tokens: a number, or a collection."""

    def __init__(self, points: float | Iterable[float], unit: str) -> None:
        many = isinstance(points, Iterable) and getattr(points, "ndim", 1) > 0
        given: Any = points if many else [points]
        self.points, self.unit = sorted({_point("A point", p) for p in given}), _unit(unit)
        self._fractional = any(isinstance(point, Fraction) for point in self.points)

    def _after(self, done: Point) -> Point | None:
        index = bisect.bisect_right(self.points, done)
        return self.points[index] if index < len(self.points) else None

    def __repr__(self) -> str:
        more = f", ..., {float(self.points[-1]):g}" if len(self.points) > 5 else ""
        return f"at {self.unit} {', '.join(f'{float(p):g}' for p in self.points[:5])}{more}"


class On(Trigger):
    """Fires at an event of the loop, such as ``"before_train_epoch"``, or at every n-th one."""

    agreed = True
    reads_update = False

    def __init__(self, event: str, every: int = 1) -> None:
        self.event = arguments.one_of("The event", event, EVENTS)
        self.every = arguments.whole("every", every)
        self.events = frozenset({event})
        self._count = 0

    def fires(self, manager: RunView) -> bool:
        if manager.event != self.event:
            return False
        self._count = (self._count + 1) % self.every
        return self._count == 0

    def wait(self, manager: RunView) -> Wait:
        return Wait()

    def state_dict(self) -> dict[str, Any]:
        return {"count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count = state["count"]

    def __repr__(self) -> str:
        return f"On({self.event!r}" + (f", every={self.every})" if self.every > 1 else ")")
