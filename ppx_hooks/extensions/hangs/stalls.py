"""How long this rank has stood still, and how long it may."""

import collections
import dataclasses
import traceback
from types import CodeType, FrameType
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


@dataclasses.dataclass
class Status:
    """One rank at one moment.

    Attributes:
        seconds, limit: How long nothing has moved, and how long that may last.
        messages: How many the rank has started.
        is_in_message: Whether its stack shows it waiting for one.
        serial: The number of this status. It stays the same for a rank that has fallen silent.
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
    """Learns how long each phase stands still. Training enters phases, and the watcher looks.

    It counts looks and reads no clock, so a job that was suspended does not wake up to be ended.

    Attributes:
        phase: The one that the run is in.
        beats: Goes up whenever the run moves.
        visits: How often each phase has begun.
        is_typical: Whether the present wait tells what its phase usually needs.
    """

    def __init__(self, factor: float, at_least: float, at_first: float) -> None:
        self._factor, self.at_least, self._at_first = factor, at_least, max(at_first, at_least)
        self.phase, self.beats = Phase("start"), 0
        self.visits: dict[Phase, int] = collections.defaultdict(int)
        self._longest: dict[Phase, float] = collections.defaultdict(float)
        self._seen_beats, self._seen = self.beats, self.phase
        self.reset()

    def enter(self, phase: Phase) -> None:
        """Begin a phase."""
        self.visits[phase] += 1
        self.phase = phase
        self.beats += 1

    def reset(self) -> None:
        """Start counting anew, and learn nothing from this wait."""
        self._seconds, self._moved_at, self.is_typical = 0.0, 0.0, False
        self._places: set[int] = set()

    def look(
        self, passed: float, frame: FrameType | None, iteration: int, is_ending: bool
    ) -> Status:
        """Note that `passed` seconds have gone by, and where the training thread is now.

        The end of a run, with its last save and its uploads, happens once and is never learned.
        """
        self._seconds += passed
        beats, phase = self.beats, self.phase
        if beats != self._seen_beats:
            if self.is_typical:
                self._longest[self._seen] = max(self._longest[self._seen], self._seconds)
            self._seen_beats, self._seen = beats, phase
            self.reset()
            # A first step or batch includes the start-up. A first evaluation is like the next.
            self.is_typical = self.visits[phase] > 1 or phase.key is not None
        stack = list(traceback.walk_stack(frame)) if frame else []
        self._read_stack([(each.f_code, line) for each, line in stack])
        learned = max(self.at_least, self._factor * self._longest[phase])
        limit = max(learned, self._at_first)
        if self.visits[phase] > _VISITS_TO_LEARN and not is_ending:
            limit = min(limit, self._moved_at + learned)
        status = Status("end" if is_ending else phase.name, iteration, self._seconds, limit)
        status.is_in_message = frame is not None and frame.f_code.co_filename.endswith(_MESSAGES)
        if 2 * self._seconds > self.at_least:
            status.stack = "".join(traceback.StackSummary.extract(reversed(stack)).format())
        return status

    def _read_stack(self, lines: list[tuple[CodeType, int]]) -> None:
        """Count it as movement if the stack is new, or shows a compiler or a debugger."""
        if (place := hash(tuple(lines))) not in self._places:
            self._places.add(place)
            self._moved_at = self._seconds
        for code, _ in lines:
            if code.co_filename.endswith(_DEBUGGERS):
                self.reset()
            elif code.co_name in _COMPILING and any(p in code.co_filename for p in _COMPILER):
                self._moved_at, self.is_typical = self._seconds, False
