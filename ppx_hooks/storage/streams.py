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


def source(size: int, read: Callable[[int, int], bytes | memoryview]) -> BinaryIO:
    """Return a file object of `size` bytes. ``read(start, end)`` may stop before `end`."""
    return io.BufferedReader(_Source(size, read))


class _Source(io.RawIOBase):
    def __init__(self, size: int, read: Callable[[int, int], bytes | memoryview]) -> None:
        self._size, self._read, self._position = size, read, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        data = self._read(self._position, end) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
