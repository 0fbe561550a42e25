"""Shuffle: a shuffle buffer that is saved with its stream."""

from collections import UserDict
from collections.abc import Iterator
from typing import Any

import xxhash

from ppx_hooks._support import arguments
from ppx_hooks._support.serialization.as_bytes import from_bytes, to_bytes
from ppx_hooks.streams.source import END, SourcePass, worker_share
from ppx_hooks.streams.stream import Stream

# torchdata's workers send the entries of a state that have changed after every batch. With the
# buffer in pages of a few rows, that is a small part of it, and there are few entries to compare.
_PAGE = 16


class Shuffle(Stream):
    """Gives the rows of `source` in a random order, by drawing each from a buffer.

    The state holds the buffer, so a resumed stream loses no row. The order follows from `seed`,
    the epoch, the rank and the worker, and draws from no global generator.

    Args:
        source: An iterable of rows, or a dataset. A row is anything that a checkpoint can hold.
        buffer_size: The rows to draw from, in each worker.
    """

    def __init__(self, source: Any, buffer_size: int, seed: int = 0) -> None:
        super().__init__(source)
        self.buffer_size = arguments.whole("buffer_size", buffer_size)
        self.seed = arguments.whole("seed", seed, least=0)

    def _rows(self, source: SourcePass, held: list[bytes]) -> Iterator[Any]:
        key = f"{self.seed} {self.epoch} {self._rank} {worker_share()[0]}"
        while True:
            while len(held) < self.buffer_size and (row := source.next()) is not END:
                held.append(_saved(row))
            if not held:
                return
            # A hash of the place in the pass is a random number that needs no saved generator.
            given = source.read - len(held)
            slot = xxhash.xxh3_64_intdigest(f"{key} {given}".encode()) % len(held)
            held[slot], held[-1] = held[-1], held[slot]
            yield from_bytes(held.pop())

    def _save_held(self, held: list[bytes]) -> dict[int, tuple[bytes, ...]]:
        return {start: tuple(held[start : start + _PAGE]) for start in range(0, len(held), _PAGE)}

    def _load_held(self, saved: dict[int, tuple[bytes, ...]]) -> list[bytes]:
        return [row for start in sorted(saved) for row in saved[start]]


def _saved(row: Any) -> bytes:
    try:
        return to_bytes(
            dict(row) if isinstance(row, UserDict) else row
        )  # A tokenizer's own mapping.
    except TypeError as error:
        raise TypeError(
            "Shuffle saves its buffer with checkpoints, and cannot save this row. Turn its values "
            "into tensors, arrays, numbers, text or bytes first, or decode them after the Shuffle."
        ) from error
