"""A growing file in a store that cannot append.

The file's own object holds its start. What was added since lies beside it in
``.<name>.tail/<offset>``, as segments that follow on one another. Segments are merged as they pile
up, so that there are few of them and each byte is uploaded only a few times.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import BinaryIO

from ppx_hooks.storage import streams
from ppx_hooks.storage.remote.buckets import Bucket
from ppx_hooks.storage.remote.client import part_size
from ppx_hooks.storage.remote.download import open_object
from ppx_hooks.storage.remote.outbox import Change
from ppx_hooks.storage.remote.spool import Spool

_SECONDS_BETWEEN_UPLOADS = 10
_SMALL = 1 << 14  # A file of this size costs no more to upload whole than in part.
_FAN_IN = 16  # A segment is merged with those after it once they are this many times its size.


class _RewoundError(Exception):
    """The file was cut back during its upload."""


class ObjectJournal:
    """A `Journal` that works on a local copy, which the outbox uploads in the background."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        folder, slash, name = key.rpartition("/")
        self._tail = f"{folder}{slash}.{name}.tail"
        self._turn = threading.Lock()
        self._copy = Spool()
        self._segments: dict[int, int] = {}  # The size of each stored segment, by its offset.
        self._strays: set[int] = set()  # Segments that are, or may be, there but do not count.
        self._download()
        self._stored = self._copy.size  # Up to here the store agrees with the copy.
        self._merge_all = False
        self._cut_to: int | None = None  # The least size since the current upload began.
        self._in_doubt = -1  # The offset of a segment whose upload got no answer.

    def _segment_key(self, offset: int) -> str:
        return f"{self._tail}/{offset:016}" if offset else self._key

    def _download(self) -> None:
        bucket, sizes = self._bucket, {}
        with contextlib.suppress(FileNotFoundError):
            sizes[0] = bucket.read(self._key, bucket.client.head)["size"]
        for key, size in bucket.read(self._tail, bucket.client.descendants).items():
            if (name := key.removeprefix(f"{self._tail}/")).isdecimal():
                sizes[int(name)] = size
        while (offset := self._copy.size) in sizes:
            size = self._segments[offset] = sizes.pop(offset)
            with open_object(bucket, self._segment_key(offset), size) as file:
                while block := file.read(min(size, 1 << 22)):
                    self._copy.append(block)
        self._strays = set(sizes)

    @property
    def size(self) -> int:
        return self._copy.size

    def open(self) -> BinaryIO:
        return streams.source(self.size, self._copy.read)

    def append(self, data: bytes) -> int:
        self._bucket.outbox.raise_failure()
        with self._turn:
            self._copy.append(data)
        self._upload_by(time.monotonic() + _SECONDS_BETWEEN_UPLOADS)
        return self.size

    def _upload_by(self, due: float) -> None:
        self._bucket.outbox.add(Change(self._upload, self._key, due, "append"))

    def rewind(self, size: int) -> None:
        with self._turn:
            if size < self.size:
                self._copy.size, self._stored = size, min(self._stored, size)
                self._cut_to = size if self._cut_to is None else min(self._cut_to, size)
        self.sync()

    def sync(self) -> None:
        self._upload_by(0)

    def close(self) -> None:
        if self._segments or self.size:
            self._merge_all = True
            self.sync()

    def _upload(self) -> None:
        while True:
            with contextlib.suppress(_RewoundError):
                return self._bring_up_to_date()

    def _bring_up_to_date(self) -> None:
        """A crash at any point of this leaves a start of the file readable."""
        with self._turn:
            size, stored, merge_all = self.size, self._stored, self._merge_all
            self._cut_to = None
        # What was cut goes first, from the end, so that no old segment ever follows on a new one.
        for offset in [offset for offset in self._segments if offset and offset >= stored]:
            self._strays.add(offset)
            del self._segments[offset]
        self._delete_strays()
        start = self._start_of_upload(size, stored, merge_all)
        if self._in_doubt in self._segments and (start is None or self._in_doubt < start):
            start = self._in_doubt
        if start is not None:
            self._upload_segment(start, size)
        self._merge_all = self._merge_all and not (merge_all and size == self.size)

    def _upload_segment(self, start: int, end: int) -> None:
        # If the answer is lost, the store may hold either the old segment or the new one.
        self._in_doubt = start
        self._strays |= {start} - {0, *self._segments}
        self._bucket.upload(self._segment_key(start), self._parts(start, end), end - start)
        self._in_doubt = -1
        self._strays = {offset for offset in self._segments if offset > start}
        self._segments = {o: n for o, n in self._segments.items() if o < start}
        self._segments[start] = end - start
        with self._turn:
            self._stored = end if self._cut_to is None else min(end, self._cut_to)
        self._delete_strays()

    def _start_of_upload(self, size: int, stored: int, merge_all: bool) -> int | None:
        """Return the offset from which to upload one segment, or None if nothing is to be done."""
        if not self._segments or (merge_all and len(self._segments) > 1):
            return 0
        if size == stored == sum(self._segments.values()):
            return None
        if merge_all or size < _SMALL or size >= 2 * self._segments[0]:
            return 0
        for offset, length in self._segments.items():
            if offset + length > stored or size - offset >= _FAN_IN * length:
                return offset
        return stored if size > stored else None

    def _parts(self, start: int, end: int) -> Iterator[bytes]:
        for offset in range(start, end, size := part_size(end - start)):
            with self._turn:
                if self._cut_to is not None:
                    raise _RewoundError
                part = self._copy.read(offset, min(offset + size, end))
            yield part

    def _delete_strays(self) -> None:
        for offset in sorted(self._strays, reverse=True):
            self._bucket.delete(self._segment_key(offset))
            self._strays.discard(offset)
