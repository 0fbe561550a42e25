"""An object as a file that can be read from any place."""

from typing import BinaryIO

from ppx_hooks.storage import streams
from ppx_hooks.storage.remote.buckets import Bucket

_LEAST_READ, _MOST_READ = 1 << 16, 1 << 25


def open_object(bucket: Bucket, key: str, size: int) -> BinaryIO:
    """Open an object of that size for reading."""
    return streams.source(size, _Download(bucket, key, size).read)


class _Download:
    """Fetches ranges of an object, and further ahead the longer the reading is in order."""

    def __init__(self, bucket: Bucket, key: str, size: int) -> None:
        self._bucket, self._key, self._size = bucket, key, size
        self._pieces: list[tuple[int, memoryview]] = []  # The last fetch, each with its offset.
        self._end, self._ahead = 0, _LEAST_READ

    def read(self, start: int, end: int) -> memoryview:
        if not self._pieces or not self._pieces[0][0] <= start < self._end:
            self._fetch(start, end - start)
        offset, piece = next(item for item in reversed(self._pieces) if item[0] <= start)
        return piece[start - offset : end - offset]

    def _fetch(self, start: int, wanted: int) -> None:
        is_in_order = 0 <= start - self._end < _LEAST_READ
        self._ahead = min(max(self._ahead * 2 if is_in_order else 0, wanted), _MOST_READ)
        end = min(start + max(self._ahead, _LEAST_READ), self._size)
        self._pieces, self._end = [], start
        client = self._bucket.client
        for piece in self._bucket.persist(lambda: client.read(self._key, start, end)):
            self._pieces.append((self._end, memoryview(piece)))
            self._end += len(piece)
