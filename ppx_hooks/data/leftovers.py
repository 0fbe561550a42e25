"""The rest of a pass over a stream that was divided for another number of ranks."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ppx_hooks._support.rng import State
from ppx_hooks.data.cursor import Cursor, Loaded
from ppx_hooks.data.division import Division
from ppx_hooks.data.replayed import ReplayCursor
from ppx_hooks.data.stateful import stream_cursor
from ppx_hooks.distributed.topology import Ranks


def is_state(state: State) -> bool:
    """Return whether a cursor's state is that of a `Leftovers`."""
    return "leftovers" in state


def state_from(places: Sequence[State]) -> State | None:
    """Join the places that the ranks of a run have saved, as the state of a `Leftovers`.

    Returns None if the script had divided the data itself.
    """
    first, cursors = places[0], [place["cursor"] for place in places]
    if is_state(cursors[0]):
        parts = {n: part for cursor in cursors for n, part in cursor["leftovers"].items()}
        return {"leftovers": parts, "of": cursors[0]["of"], "turn": 0}
    if (count := first["parts"]) == 1 and not cursors[0].get("is_whole", len(places) == 1):
        return None
    parts = {
        n: cursor for n, cursor in enumerate(cursors[:count]) if not cursor["current"]["ended"]
    }
    return {"leftovers": parts, "of": count, "turn": 0}


class Leftovers(Cursor):
    """Reads on in the parts that the pass began with, so that no sample is repeated or skipped.

    The parts and the ranks form ``gcd(parts, ranks)`` groups. A group's ranks all read its parts in
    turn, and deal those batches out among themselves.

    Args:
        own: The cursor of the next pass.
    """

    is_stream = True

    def __init__(self, division: Division, own: Cursor, ranks: Ranks) -> None:
        self._division, self._own, self._ranks = division, own, ranks
        self._parts: dict[int, ReplayCursor] = {}
        self._count = self._groups = 1
        self._turn = 0

    def length(self) -> int | None:
        return self._own.length()

    def open(self, epoch: int) -> None:
        raise AssertionError("The next pass is divided anew, and has a cursor of its own.")

    def seek(self, state: State | None, midway: bool) -> None:
        assert state is not None
        self._count, self._turn = state["of"], state["turn"]
        self._groups = math.gcd(self._count, self._ranks.size)
        for index, saved in sorted(state["leftovers"].items()):
            if (index - self._ranks.rank) % self._groups == 0:
                part = self._parts[index] = stream_cursor(self._division.part(index, self._count))
                part.reader.tolerance = self._own.reader.tolerance
                part.seek(saved, midway=True)
                part.make_private(index)  # The ranks that share a part must draw alike.

    def fetch(self) -> Loaded | None:
        width, own = self._ranks.size // self._groups, self._ranks.rank // self._groups
        dealt = list(itertools.islice(self._in_turn(), width))
        return dealt[own] if len(dealt) > own else None

    def _in_turn(self) -> Iterator[Loaded]:
        while self._parts:
            index = next((n for n in self._parts if n >= self._turn), next(iter(self._parts)))
            self._turn = index + 1
            if (loaded := self._parts[index].fetch()) is None:
                self._parts.pop(index).reader.close()
            else:
                yield loaded

    def place(self, will_save: bool = False) -> Any:
        return self._turn, [(n, part, part.place(will_save)) for n, part in self._parts.items()]

    def state(self, place: Any) -> State:
        parts = {index: part.state(own) for index, part, own in place[1]}
        return {"leftovers": parts, "of": self._count, "turn": place[0]}

    def close(self) -> None:
        for part in self._parts.values():
            part.reader.close()
