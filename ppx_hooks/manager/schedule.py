"""The tick's schedule: an entry is looked at only when its trigger could fire."""

import collections
import functools
import heapq
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ppx_hooks.manager.entries import Call, Entry
from ppx_hooks.manager.parts import Parts
from ppx_hooks.triggers.base import ALWAYS
from ppx_hooks.triggers.latches import Latch


class TickEntry(NamedTuple):
    """An entry of the tick, with the function that asks its trigger and the one that runs it."""

    entry: Entry
    ask: Call
    call: Call


class _Queue:
    """Turns by the value that they wait for a counter to reach.

    Attributes:
        now: Reads the counter.
        heap: Pairs of a value and a turn, the earliest first.
    """

    def __init__(self, now: Callable[[], float]) -> None:
        self.now = now
        self.heap: list[tuple[float, int]] = []
        self._queued: set[tuple[float, int]] = set()

    def add(self, value: float, turn: int) -> None:
        # An earlier wait of the same turn stays, and costs one needless question to its trigger.
        if value != math.inf and (value, turn) not in self._queued:
            self._queued.add((value, turn))
            heapq.heappush(self.heap, (value, turn))

    def release(self, due: set[int]) -> None:
        now = self.now()
        while self.heap and self.heap[0][0] <= now:
            item = heapq.heappop(self.heap)
            self._queued.remove(item)
            due.add(item[1])


def _queues(parts: Parts) -> dict[str, _Queue]:
    """Return a queue for each counter, under the name that a `Wait` has for it."""
    progress, totals = functools.partial(getattr, parts.progress), parts.totals.summed
    return {
        "iteration": _Queue(functools.partial(progress, "iteration")),
        "epoch": _Queue(functools.partial(progress, "epoch")),
        "seconds": _Queue(functools.partial(progress, "elapsed_time")),
        "samples": _Queue(functools.partial(totals, "sample")),
        "tokens": _Queue(functools.partial(totals, "token")),
    }


class Schedule:
    """Runs the tick. An entry's turn is its place in `slots`, which are in order of priority.

    An entry is polled, which is to be asked in every iteration, or it waits: for a counter, for
    a key, or for a latch such as a `ManualTrigger`.
    """

    def __init__(self, parts: Parts, slots: list[TickEntry]) -> None:
        manager = parts.manager
        self._manager, self._reports, self._slots = manager, parts.reports, slots
        self._polled: set[int] = set()
        self._by_counter = _queues(parts)
        self._by_key: dict[str, set[int]] = collections.defaultdict(set)
        self._woken: list[int] = []  # Appending is atomic, so any thread may wake a latch.
        self._asked: list[int] = []
        wakers: dict[Latch, list[Callable[[], None]]] = collections.defaultdict(list)
        for turn, slot in enumerate(slots):
            for leaf in slot.entry.trigger.leaves():
                if isinstance(leaf, Latch):
                    wakers[leaf].append(functools.partial(self._woken.append, turn))
                    leaf.wakers = wakers[leaf]
            if slot.entry.trigger.wait(manager) is ALWAYS:
                self._polled.add(turn)
            else:
                self._enqueue(turn)

    def _enqueue(self, turn: int) -> None:
        wait = self._slots[turn].entry.trigger.wait(self._manager)
        for counter, queue in self._by_counter.items():
            queue.add(getattr(wait, counter), turn)
        for key in wait.keys:
            self._by_key[key].add(turn)

    def is_due(self) -> bool:
        """Return whether a tick would ask any trigger now."""
        if self._polled or self._woken or self._due_queues():
            return True
        return not self._by_key.keys().isdisjoint(self._reports.observation)

    def _due_queues(self) -> list[_Queue]:
        return [q for q in self._by_counter.values() if q.heap and q.heap[0][0] <= q.now()]

    def tick(self, poll: bool) -> bool:
        """Run the entries that fire. Return whether any but the polled ones had a turn."""
        self._asked = []
        due: set[int] = set()
        for queue in self._due_queues():
            queue.release(due)
        return self._take_turns(due | self._polled if poll else due, due)

    def finish_tick(self, failed: str | None, done: list[str], poll: bool) -> bool:
        """Go on with a tick that was interrupted, from the entry that is named `failed`."""
        names = [slot.entry.name for slot in self._slots]
        first = names.index(failed) if failed in names else 0
        self._asked = [turn for turn, name in enumerate(names) if name in done]
        rest = set(range(first, len(names))).difference(self._asked, () if poll else self._polled)
        return self._take_turns(rest, rest)

    def asked(self) -> list[Entry]:
        """List the entries that have had a turn in this tick. If one has raised, it is the last."""
        return [self._slots[turn].entry for turn in self._asked]

    def _take_turns(self, first: Iterable[int], due: set[int]) -> bool:
        """Give turns in order. Those in `due`, which may grow, get a new wait afterwards."""
        manager, observation = self._manager, self._reports.observation
        turns, keys_seen = sorted(first), 0
        while True:
            # An entry may report a key, or fire a trigger, that another one waits for.
            if self._woken or (self._by_key and len(observation) != keys_seen):
                keys_seen = len(observation)
                self._add_newly_due(turns, due)
            if not turns:
                break
            self._asked.append(turn := heapq.heappop(turns))
            entry, ask, call = self._slots[turn]
            if ask(manager):
                entry.called = True
                call(manager)
        for turn in due - self._polled:
            self._enqueue(turn)
        return bool(due)

    def _add_newly_due(self, turns: list[int], due: set[int]) -> None:
        asked, reported = self._asked, self._by_key.keys() & self._reports.observation.keys()
        new = {turn for key in reported for turn in self._by_key[key]}
        while self._woken:
            due.add(turn := self._woken.pop())
            if not asked or turn > asked[-1]:  # One whose turn is over waits for the next tick.
                new.add(turn)
        for turn in new.difference(turns, asked):
            due.add(turn)
            heapq.heappush(turns, turn)
