"""The global random state in which each fetch of a pass began, in a few bytes a fetch.

A shuffle buffer that draws from torch's generator gets other numbers in a replay, because the
dropout between its fetches is missing. The log puts the generator where dropout had left it.
"""

import heapq
import itertools
import struct
import zlib
from collections.abc import Iterator

import numpy as np

from ppx_hooks._support.internals import generator_memory as memory
from ppx_hooks._support.rng import State

# All three global generators are Mersenne Twisters, which refill 624 words at a time. So an entry
# holds the number of refills since the entry before, and the words only after a new seed.
_ENTRY = struct.Struct("<QiB")  # The fetch, the refills or -1, and the length of what follows.
_LONGEST_SEARCH, _CHUNK = 2048, 2**16
_TWISTER = np.random.MT19937(0)  # Each search sets its state. Making one takes 200 µs.


class DrawLog:
    """Records the state of each global generator that a fetch drew from, if others drew before."""

    def __init__(self, saved: dict[str, list[bytes]] | None = None) -> None:
        self._logs = {name: _GeneratorLog(name, chunks) for name, chunks in (saved or {}).items()}

    def note(self, fetch: int, before: State, after: State) -> None:
        """Record fetch number `fetch`, given the snapshots around it."""
        for name, state in before.items():
            if type(state) is bytes and state != after[name]:
                if name not in self._logs:
                    self._logs[name] = _GeneratorLog(name, [])
                self._logs[name].note(fetch, state, after[name])

    def state(self) -> dict[str, list[bytes]]:
        """Return the log, for `read_log`."""
        return {name: log.chunks() for name, log in self._logs.items()}


class _GeneratorLog:
    def __init__(self, name: str, chunks: list[bytes]) -> None:
        self._name, self._closed = name, chunks
        self._open = bytearray()
        self._words = self._left_at = b""
        self._search = _LONGEST_SEARCH

    def note(self, fetch: int, before: bytes, after: bytes) -> None:
        if before != self._left_at:
            words, rest = memory.split(self._name, before)
            refills = _refills(self._words, words, self._search) if self._words else -1
            # A step that seeds the generator makes every search fail, so they get shorter.
            self._search = _LONGEST_SEARCH if refills >= 0 else max(self._search // 2, 16)
            self._open += _ENTRY.pack(fetch, refills, len(rest)) + rest + words * (refills < 0)
            self._words = words
            if len(self._open) > _CHUNK:
                self._closed, self._open = self.chunks(), bytearray()
        self._left_at = after

    def chunks(self) -> list[bytes]:
        return [*self._closed, zlib.compress(self._open, 1)] if self._open else self._closed


def read_log(log: dict[str, list[bytes]]) -> Iterator[tuple[int, State]]:
    """Yield in order the number of a fetch, and a random state to put back before it."""
    return heapq.merge(*itertools.starmap(_entries, log.items()), key=lambda entry: entry[0])


def _entries(name: str, chunks: list[bytes]) -> Iterator[tuple[int, State]]:
    words, latest = b"", -1
    for data in map(zlib.decompress, chunks):
        at = 0
        while at < len(data):
            fetch, refills, length = _ENTRY.unpack_from(data, at)
            at += _ENTRY.size + length
            rest = data[at - length : at]
            if refills < 0:
                words, at = data[at : at + memory.WORD_BYTES], at + memory.WORD_BYTES
            elif refills:
                words = next(itertools.islice(_following(words), refills - 1, None))
            if fetch > latest:  # A resumed run logs again the fetches after its checkpoint's place.
                latest = fetch
                yield fetch, {name: memory.join(name, words, rest)}


def _following(words: bytes) -> Iterator[bytes]:
    """Yield the words of a twister after each of its next refills."""
    key = np.frombuffer(words, np.uint32)
    _TWISTER.state = {"bit_generator": "MT19937", "state": {"key": key, "pos": memory.WORDS}}
    view = memory.words_of(_TWISTER)
    while True:
        _TWISTER.random_raw(memory.WORDS, output=False)
        yield view.tobytes()


def _refills(old: bytes, new: bytes, most: int) -> int:
    """Return how many refills lead from the words `old` to `new`, or -1 if `most` do not."""
    if old == new:
        return 0
    later = enumerate(itertools.islice(_following(old), most), 1)
    return next((count for count, words in later if words == new), -1)


def words_drawn(name: str, before: object, after: object) -> float:
    """Return how much was drawn between two snapshots of the global generator `name`."""
    if not (isinstance(before, bytes) and isinstance(after, bytes)):
        return 0
    (old, old_rest), (new, new_rest) = memory.split(name, before), memory.split(name, after)
    refills = _refills(old, new, _LONGEST_SEARCH)
    moved = memory.next_index(name, new_rest) - memory.next_index(name, old_rest)
    return float("inf") if refills < 0 else refills * memory.WORDS + moved
