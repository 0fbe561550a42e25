"""The rest of a pass over a stream that was divided for another number of ranks."""

import itertools
import math
from collections.abc import Iterator, Sequence

from ppx_hooks._support.rng import State
from ppx_hooks.data.cursor import Cursor, Loaded, Place
from ppx_hooks.data.ranks.division import Division
from ppx_hooks.data.reader import Reader
from ppx_hooks.data.replayed import ReplayCursor
from ppx_hooks.data.stateful import stream_cursor
from ppx_hooks.distributed.topology import Ranks


def is_state(state: State) -> bool:
    """Return whether a cursor's state is that of a `Leftovers`."""
    return "leftovers" in state


def joined(own: State, places: Sequence[State], ranks_before: int, ranks: Ranks) -> State | None:
    """Join the `places` that the ranks of a run have saved, as the state of a `Leftovers`.

    Returns None if some are missing, or if the script had divided the data itself.
    """
    if is_state(own) and ranks_before == ranks.size:
        return own
    if len(places) != ranks_before:
        return None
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
        reader: That of the next pass, which is divided anew.
    """

    def __init__(self, division: Division, reader: Reader, ranks: Ranks) -> None:
        self._division, self.reader, self._ranks = division, reader, ranks
        self._parts: dict[int, ReplayCursor] = {}
        self._count, self._groups, self._turn = 1, 1, 0

    def open(self, epoch: int) -> None:
        raise AssertionError("The next pass is divided anew, and has a cursor of its own.")

    def seek(self, state: State | None, midway: bool) -> None:
        assert state is not None
        self._count, self._turn = state["of"], state["turn"]
        self._groups = math.gcd(self._count, self._ranks.size)
        for index, saved in sorted(state["leftovers"].items()):
            if (index - self._ranks.rank) % self._groups == 0:
                part = self._parts[index] = stream_cursor(self._division.part(index, self._count))
                part.reader.tolerance = self.reader.tolerance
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
                self._parts.pop(index).stop()
            else:
                yield loaded

    def place(self, will_save: bool) -> Place:
        own = {"of": self._count, "turn": self._turn}
        parts = {index: part.place(will_save) for index, part in self._parts.items()}
        return lambda: own | {"leftovers": {index: place() for index, place in parts.items()}}

    def close(self) -> None:
        for part in self._parts.values():
            part.stop()
