"""File objects over functions, for libraries that want a file."""

import io
import os
from collections.abc import Callable
from typing import Any


class Writer(io.RawIOBase):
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


class Reader(io.RawIOBase):
    """A file object of `size` bytes. ``fill(position, view)`` returns how much it has filled."""

    def __init__(self, size: int, fill: Callable[[int, memoryview], int]) -> None:
        self._size, self._fill, self._position = size, fill, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._size - self._position, 0)]
        done = 0
        while done < len(view) and (filled := self._fill(self._position + done, view[done:])):
            done += filled
        self._position += done
        return done
