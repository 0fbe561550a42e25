"""The rest of a pass over a stream that was divided for another number of ranks."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ppx_hooks._support.rng import Apart, GlobalGenerators, State
from ppx_hooks.data.division import Division
from ppx_hooks.data.sources import END, Source
from ppx_hooks.data.stateful import stream_source
from ppx_hooks.data.streams import StreamSource
from ppx_hooks.distributed.topology import Ranks


def is_state(state: State) -> bool:
    """Return whether a source's state is that of a `Leftovers`."""
    return "leftovers" in state


def state_from(places: Sequence[State]) -> State | None:
    """Join the places that the ranks of a run have saved, as the state of a `Leftovers`.

    Returns None if the script had divided the data itself.
    """
    first = places[0]
    if is_state(first["source"]):
        parts = {n: p for own in places for n, p in own["source"]["leftovers"].items()}
        return {"leftovers": parts, "of": first["source"]["of"], "turn": 0}
    # Format 1 has no `sees_all`, but the state of its stream tells the same.
    sees_all = first["sees_all"] or first["source"].get("split", len(places) == 1)
    if (count := first.get("parts", 1)) == 1 and not sees_all:
        return None
    parts = {
        index: {"source": own["source"], "fingerprint": own["fingerprint"]}
        for index, own in enumerate(places[:count])
        if not own["source"].get("spent")
    }
    return {"leftovers": parts, "of": count, "turn": 0}


@dataclasses.dataclass
class _Part:
    """One part of the stream, with the global random state that it draws from."""

    source: StreamSource
    random: Apart
    batches: Iterator[Any]


class Leftovers(Source):
    """Reads on in the parts that the pass began with, so that no sample is repeated or skipped.

    The parts and the ranks form as many groups as divides both their numbers. A group's ranks all
    read its parts in turn, and deal those batches out among themselves.

    Args:
        own: The source of the next pass.
        innermost: That which reads for it, and has been told which errors to go on after.
    """

    def __init__(self, division: Division, own: Source, ranks: Ranks, innermost: Source) -> None:
        super().__init__(own.loader)
        self._division, self._own, self._ranks = division, own, ranks
        self._innermost = innermost
        self._globals = GlobalGenerators()
        self._parts: dict[int, _Part] = {}
        self._count = self._groups = 1
        self._turn = 0

    def length(self) -> int | None:
        return self._own.length()

    def sees_all(self) -> bool:
        return self._own.sees_all()

    def seek(self, state: State | None, midway: bool) -> None:
        assert state is not None
        self._count, self._turn = state["of"], state["turn"]
        self._groups = math.gcd(self._count, self._ranks.size)
        for index, saved in sorted(state["leftovers"].items()):
            if (index - self._ranks.rank) % self._groups == 0:
                source = stream_source(self._division.part(index, self._count))
                source.fingerprint = saved["fingerprint"]
                if source.reader is not None and self._innermost.reader is not None:
                    source.reader.tolerance = self._innermost.reader.tolerance
                # One process has no random state for its data alone. Those who share a part must
                # draw alike, and every replay ends in the same state.
                self._globals.seed(index)
                source.seek(saved["source"], midway=True)
                random = saved["source"].get("private") or self._globals.snapshot()
                self._parts[index] = _Part(source, Apart(random), source.rest_of_pass())

    def rest_of_pass(self) -> Iterator[Any]:
        width, own = self._ranks.size // self._groups, self._ranks.rank // self._groups
        while len(dealt := list(itertools.islice(self._in_turn(), width))) > own:
            batch, self.size = dealt[own]
            yield batch

    def _in_turn(self) -> Iterator[tuple[Any, int | None]]:
        while self._parts:
            index = next((n for n in self._parts if n >= self._turn), next(iter(self._parts)))
            part, self._turn = self._parts[index], index + 1
            with part.random:
                batch = next(part.batches, END)
            if batch is END:
                self._parts.pop(index).source.close()
            else:
                yield batch, part.source.size

    def place(self, position: int, will_save: bool = False) -> Any:
        parts = self._parts.items()
        return self._turn, [(n, p.source, p.source.place(0), p.random.state) for n, p in parts]

    def state(self, place: Any, next_batch: Any = END) -> State:
        parts = {
            index: {
                "source": source.state(own) | {"private": random},
                "fingerprint": source.fingerprint,
            }
            for index, source, own, random in place[1]
        }
        return {"leftovers": parts, "of": self._count, "turn": place[0]}

    def close(self) -> None:
        for part in self._parts.values():
            part.source.close()
