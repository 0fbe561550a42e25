"""File objects over functions, for libraries that want a file."""

import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO


class Sink(io.RawIOBase):
    """A file object that can only be written from start to end, and hands each piece on."""

    def __init__(self, take: Callable[[memoryview], object]) -> None:
        self._take, self._position = take, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        view = memoryview(data)
        if view.nbytes:
            self._take(view.cast("B"))
        self._position += view.nbytes
        return view.nbytes


def source(size: int, fetch: Callable[[int, int], bytes]) -> BinaryIO:
    """Return a file object of `size` bytes, whose ranges come from ``fetch(start, end)``."""
    return io.BufferedReader(_Source(size, fetch))


class _Source(io.RawIOBase):
    """A fetch may be a request, so it reaches further ahead the longer the reading is in order."""

    _LEAST, _MOST = 1 << 16, 1 << 25

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch, self._position = size, fetch, 0
        self._start, self._fetched = 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        at, end = self._position, self._start + len(self._fetched)
        if at < self._size and not self._start <= at < end:
            ahead = 2 * len(self._fetched) if 0 <= at - end < self._LEAST else 0
            count = min(max(ahead, len(buffer), self._LEAST), self._MOST, self._size - at)
            self._start, self._fetched = at, memoryview(self._fetch(at, at + count))
        data = self._fetched[at - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
