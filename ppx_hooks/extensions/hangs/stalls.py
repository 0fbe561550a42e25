"""Whether a rank has stood still for too long, and which rank the others are waiting for."""

import collections
import dataclasses
import math
import traceback
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

_VISITS_TO_LEARN = 2
_COMPILER = ("/torch/_dynamo/", "/torch/_inductor/", "/torch/_functorch/")
_COMPILING = {"compile_inner", "_compile", "compile_fx", "compile_graph", "compile_to_module"}
_DEBUGGERS = ("/bdb.py", "/pydevd.py")
_MESSAGES = ("/torch/distributed/distributed_c10d.py", "/ppx_hooks/distributed/topology.py")


class Phase(NamedTuple):
    """A part of the run. Those with one `name`, such as two evaluators, are told apart by `key`."""

    name: str
    key: object = None


class Heart:
    """What the training thread tells the watchdog's, at the cost of a few assignments.

    Attributes:
        beats: Goes up whenever the run moves.
        visits: How often each phase has begun.
    """

    def __init__(self, phase: Phase) -> None:
        self.phase, self.beats = phase, 0
        self.visits: dict[Phase, int] = collections.defaultdict(int)

    def enter(self, phase: Phase) -> None:
        """Begin a phase."""
        self.visits[phase] += 1
        self.phase = phase
        self.beats += 1


@dataclasses.dataclass
class Status:
    """One rank at one moment.

    Attributes:
        seconds, limit: How long nothing has moved, and how long that may last.
        messages: How many collectives the rank has started.
        is_in_message: Whether its stack shows it waiting for one.
        serial: The number of this status. It stays the same for a rank that no longer answers.
    """

    phase: str
    iteration: int
    seconds: float
    limit: float
    stack: str = ""
    messages: int = 0
    is_in_message: bool = False
    serial: int = 0
    is_silent: bool = False

    @property
    def is_overdue(self) -> bool:
        """Whether the rank has stood still beyond its limit."""
        return self.seconds > self.limit


class StallTimer:
    """Looks at the heart now and then, and so learns how long each phase stands still.

    It counts the seconds that it is told, and not those of a clock, so a job that has been
    suspended does not wake up to be ended.
    """

    def __init__(self, heart: Heart, factor: float, at_least: float, at_first: float) -> None:
        self._heart, self._factor = heart, factor
        self._at_least, self._at_first = at_least, max(at_first, at_least)
        self._longest: dict[Phase, float] = collections.defaultdict(float)
        self._beats, self._phase = -1, heart.phase
        self._seconds = self._moved_at = 0.0
        self._places: set[int] = set()
        self._is_typical = True

    def look(
        self, passed: float, frame: FrameType | None, iteration: int, is_ending: bool
    ) -> Status:
        """Note that `passed` seconds have gone by, and where the training thread is now.

        The end of a run, with its last save and its uploads, happens once and is never learned.
        """
        heart, frames = self._heart, list(traceback.walk_stack(frame)) if frame else []
        if (beats := heart.beats) != self._beats:
            if self._is_typical:
                self._longest[self._phase] = max(self._longest[self._phase], self._seconds + passed)
            self._beats, self._phase, self._seconds, self._places = beats, heart.phase, 0.0, set()
            # A first step or batch includes the start-up. A first evaluation is like the next.
            self._is_typical = heart.visits[self._phase] > 1 or self._phase.key is not None
        else:
            self._seconds += passed
        codes = [each.f_code for each, _ in frames]
        if any(code.co_filename.endswith(_DEBUGGERS) for code in codes):
            self.reset()
        # Code that keeps getting to new places is slow, which is not yet a hang.
        place = hash(tuple((each.f_code, line) for each, line in frames))
        if place not in self._places:
            self._places.add(place)
            self._moved_at = self._seconds
        if any(
            c.co_name in _COMPILING and any(p in c.co_filename for p in _COMPILER) for c in codes
        ):
            self._moved_at, self._is_typical = self._seconds, False
        learned = max(self._at_least, self._factor * self._longest[self._phase])
        limit = max(learned, self._at_first)
        if heart.visits[self._phase] > _VISITS_TO_LEARN and not is_ending:
            limit = min(limit, self._moved_at + learned)
        status = Status("end" if is_ending else self._phase.name, iteration, self._seconds, limit)
        status.is_in_message = any(code.co_filename.endswith(_MESSAGES) for code in codes[:1])
        if 2 * self._seconds > self._at_least:
            status.stack = "".join(traceback.StackSummary.extract(reversed(frames)).format())
        return status

    def learn_nothing(self) -> None:
        """Do not take the length of this wait for what its phase usually needs."""
        self._is_typical = False

    def reset(self) -> None:
        """Start counting anew, because the run is not expected to move."""
        self._seconds, self._moved_at, self._is_typical = 0.0, 0.0, False


class Hang(NamedTuple):
    """The rank at fault, unless all wait for each other, and what to print."""

    rank: int | None
    phase: str
    iteration: int
    message: str
    stacks: list[str]


def hang_among(everyone: Sequence[Status]) -> Hang | None:
    """Return who hangs. None if a rank that the others wait for is still within its limit."""
    fewest = min((s.messages for s in everyone if not s.is_silent), default=math.inf)
    is_any_silent = any(status.is_silent for status in everyone)
    waiting = [
        not s.is_silent and (s.messages > fewest or s.is_in_message or is_any_silent)
        for s in everyone
    ]
    suspects = [rank for rank, waits in enumerate(waiting) if not waits]
    if not all(everyone[rank].is_overdue for rank in suspects):
        return None
    stacks = [
        f"Rank {rank}, {_doing(status, waits)}, for {status.seconds:.0f} s:\n{status.stack}"
        for rank, (status, waits) in enumerate(zip(everyone, waiting, strict=True))
    ]
    if not suspects:
        first = max(everyone, key=lambda status: status.seconds)
        text = f"every rank has waited in a collective for {first.seconds:.0f} s"
        return Hang(None, "collective", first.iteration, _message(first, text), stacks)
    first = everyone[suspects[0]]
    who = f"rank {suspects[0]} has" if len(suspects) == 1 else f"ranks {suspects[:8]} have"
    what = "given no sign of life" if first.is_silent else f"stood still in phase '{first.phase}'"
    text = f"{who} {what} for {first.seconds:.0f} s, beyond its limit of {first.limit:.0f} s"
    if any(waiting):
        text += ", and the others wait in a collective"
    rank = suspects[0] if len(suspects) == 1 else None
    return Hang(rank, first.phase, first.iteration, _message(first, text), stacks)


def _doing(status: Status, waits: bool) -> str:
    if status.is_silent:
        return f"silent since phase '{status.phase}'"
    return (
        f"in phase 'collective' (within '{status.phase}')"
        if waits
        else f"in phase '{status.phase}'"
    )


def _message(status: Status, text: str) -> str:
    return (
        f"Hang after iteration {status.iteration}: {text}. Exiting, so that a restart goes on "
        "from the last checkpoint."
    )
