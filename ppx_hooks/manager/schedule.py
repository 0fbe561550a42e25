"""The tick's schedule: an entry is looked at only when its trigger could fire."""

import collections
import functools
import heapq
import math
from collections.abc import Callable
from typing import Any

from ppx_hooks.manager.entries import Call, Entry
from ppx_hooks.triggers import IntervalTrigger
from ppx_hooks.triggers.base import ALWAYS, Run
from ppx_hooks.triggers.latches import Latch


class _Queue:
    """Entries by the value of a counter that they wait for."""

    def __init__(self) -> None:
        self.first = math.inf
        self._heap: list[tuple[float, int]] = [(math.inf, -1)]
        self._queued: set[tuple[float, int]] = set()

    def add(self, value: float, turn: int) -> None:
        # A wait that is out of date stays: it costs one needless question.
        if value != math.inf and (value, turn) not in self._queued:
            self._queued.add((value, turn))
            heapq.heappush(self._heap, (value, turn))
            self.first = self._heap[0][0]

    def release(self, now: float, due: set[int]) -> None:
        while self.first <= now:
            item = heapq.heappop(self._heap)
            self._queued.remove(item)
            due.add(item[1])
            self.first = self._heap[0][0]


class Schedule:
    """Runs the tick. An entry's turn is its place in the order of priority.

    Args:
        slots: In order, each entry with the function that asks its trigger, and its call.
        wake: Has the manager run the next tick.
    """

    def __init__(
        self, run: Run, slots: list[tuple[Entry, Call, Call]], wake: Callable[[], None]
    ) -> None:
        self._run, self._slots, self._wake = run, slots, wake
        self._iterations, self._epochs, self._seconds = _Queue(), _Queue(), _Queue()
        self._amounts = {"sample": _Queue(), "token": _Queue()}
        self._woken: list[int] = []
        self._polled: list[int] = []
        self._certain = [_is_certain(ask) for _, ask, _ in slots]
        self.failure: tuple[Entry | None, list[Entry]] = None, []
        self.watched: dict[str, set[int]] = {}
        wakers: dict[Latch, list[Callable[[], None]]] = collections.defaultdict(list)
        for turn, (entry, _, _) in enumerate(slots):
            for leaf in entry.trigger.leaves():
                if isinstance(leaf, Latch):
                    wakers[leaf].append(functools.partial(self._call_up, turn))
                    leaf.wakers = wakers[leaf]
            if entry.trigger.wait(run) is ALWAYS:
                self._polled.append(turn)
            else:
                self._enqueue(turn)
        self._is_polled = frozenset(self._polled)
        self.is_polling = bool(self._polled)
        self._routine = [
            (made, None if self._certain[turn] else slots[turn][1], slots[turn][2])
            for made, turn in enumerate(self._polled, 1)
        ]

    def _call_up(self, turn: int) -> None:
        self._woken.append(turn)  # Atomic, so any thread may do it.
        self._wake()

    def _enqueue(self, turn: int) -> None:
        wait = self._slots[turn][0].trigger.wait(self._run)
        self._iterations.add(wait.iteration, turn)
        self._epochs.add(wait.epoch, turn)
        self._seconds.add(wait.seconds, turn)
        self._amounts["sample"].add(wait.samples, turn)
        self._amounts["token"].add(wait.tokens, turn)
        for key in wait.keys:
            self.watched.setdefault(key, set()).add(turn)

    @property
    def next_iteration(self) -> float:
        """The first iteration with work, apart from polls, epoch ends, clocks and keys."""
        return 0 if self._woken else self._iterations.first

    @property
    def next_seconds(self) -> float:
        """The first elapsed time with work."""
        return self._seconds.first

    def note_total(self, unit: str, total: int) -> None:
        """Have the next tick ask the entries that wait for so many samples or tokens."""
        if self._amounts[unit].first <= total:
            self._amounts[unit].release(total, due := set())  # type: ignore[var-annotated]
            for turn in due:
                self._call_up(turn)

    def poll(self) -> bool:
        """The tick when nothing is due: run the entries that are asked every iteration."""
        run, watched = self._run, self.watched
        for made, ask, call in self._routine:
            try:
                if ask is not None and not ask(run):
                    continue
                call(run)
            except BaseException:
                self._note_failure(self._polled[:made])
                raise
            if self._woken or (watched and not watched.keys().isdisjoint(run.observation)):
                return self._take_turns(self._polled[made:], self._polled[:made], set())
        return False

    def finish_tick(self, failed: str | None, done: list[str], poll: bool) -> bool:
        """Go on with a tick that was interrupted, from the entry that is named `failed`."""
        names = [entry.name for entry, _, _ in self._slots]
        first = names.index(failed) if failed in names else 0
        finished = [turn for turn, name in enumerate(names) if name in done]
        rest = set(range(first, len(names))).difference(finished, () if poll else self._polled)
        return self._take_turns(sorted(rest), finished, rest)

    def _note_failure(self, turns: list[int]) -> None:
        """Note in `failure` the entry that raised, which had the last turn, and those before it."""
        *done, failed = (self._slots[turn][0] for turn in turns)
        self.failure = failed, done

    def tick(self, poll: bool) -> bool:
        """Run the entries that fire. Return whether any but the polled ones had a turn."""
        run = self._run
        due: set[int] = set()
        self._iterations.release(run.iteration, due)
        self._epochs.release(run.epoch, due)
        self._seconds.release(run.elapsed_time, due)
        return self._take_turns(sorted(due.union(self._polled if poll else ())), [], due)

    def _take_turns(self, turns: list[int], done: list[int], due: set[int]) -> bool:
        run, woken, watched = self._run, self._woken, self.watched
        observation, keys_seen = run.observation, 0
        while True:
            # An entry may report a key, or fire a trigger, that another one waits for.
            if woken or (watched and len(observation) != keys_seen):
                keys_seen = len(observation)
                self._add_newly_due(turns, done, due, observation)
            if not turns:
                break
            turn = heapq.heappop(turns)
            done.append(turn)
            entry, ask, call = self._slots[turn]
            try:
                if self._certain[turn] or ask(run):
                    entry.called = True
                    call(run)
            except BaseException:
                self._note_failure(done)
                raise
        for turn in due - self._is_polled:
            self._enqueue(turn)
        return bool(due)

    def _add_newly_due(
        self, turns: list[int], done: list[int], due: set[int], observation: dict[str, Any]
    ) -> None:
        new = {turn for key in self.watched if key in observation for turn in self.watched[key]}
        while self._woken:
            turn = self._woken.pop()
            due.add(turn)
            if not done or turn > done[-1]:  # One whose turn is over waits for the next tick.
                new.add(turn)
        for turn in new.difference(turns, done):
            due.add(turn)
            heapq.heappush(turns, turn)


def _is_certain(ask: Call) -> bool:
    return type(ask) is IntervalTrigger and ask.each_iteration
