"""Bytes that wait on the local disk for their upload."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from typing import Any


class Spool:
    """A temporary file that one thread fills while another uploads it.

    It has no name, so a killed run leaves nothing behind. Its space is freed with the object.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False
        self._grown = threading.Condition()
        self.size = 0
        self.is_complete = self.is_cancelled = False

    def append(self, data: Any) -> None:
        """Add all of `data` or, if this raises, none of it."""
        view, end = memoryview(data).cast("B"), self.size
        try:
            while view:
                written = os.pwrite(self._file.fileno(), view, end)
                view, end = view[written:], end + written
        except OSError as error:
            error.filename = f"a file in {tempfile.gettempdir()} (TMPDIR) that awaits its upload"
            raise
        with self._grown:
            self.size = end
            self._grown.notify_all()

    def end(self, is_complete: bool) -> None:
        """Tell the uploader that nothing more will come."""
        with self._grown:
            self.is_complete, self.is_cancelled = is_complete, not is_complete
            self._grown.notify_all()

    def read(self, start: int, end: int) -> bytes:
        """Return a range of the content."""
        return os.pread(self._file.fileno(), max(min(end, self.size) - start, 0), start)

    def parts(self, size: int) -> Iterator[bytes]:
        """Yield the content as it arrives. Raise InterruptedError if it will never be complete."""
        start = 0
        while True:
            with self._grown:
                while self.size < start + size and not (self.is_complete or self.is_cancelled):
                    self._grown.wait()
            if self.is_cancelled:
                raise InterruptedError("The write was cancelled.")
            if start >= self.size:
                return
            yield self.read(start, start + size)
            start += size
