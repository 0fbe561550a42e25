"""A growing file in a store that cannot append.

The file's own object holds its start. What was added since lies beside it in
``.<name>.tail/<offset>``, as segments that follow on one another. Segments are merged as they pile
up, so that there are few of them and each byte is uploaded only a few times.
"""

import contextlib
import functools
import threading
import time
from typing import BinaryIO

from ppx_hooks._support.background import OutageError
from ppx_hooks.storage import streams
from ppx_hooks.storage.remote.buckets import Bucket
from ppx_hooks.storage.remote.client import part_size
from ppx_hooks.storage.remote.outbox import Change, Spool

Segments = dict[int, int]  # The size of each, by its offset.
_SECONDS_BETWEEN_UPLOADS = 10
_SMALL = 1 << 14  # A file of this size costs no more to upload whole than in part.
_FAN_IN = 16  # A segment is merged with those after it once they are this many times its size.
_BLOCK = 1 << 22


class ObjectJournal:
    """A `Journal` that works on a local copy, which the outbox uploads in the background."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        folder, slash, name = key.rpartition("/")
        self._tail = f"{folder}{slash}.{name}.tail"
        self._turn = threading.Lock()
        self._stored: Segments | None  # None if a request may have been half carried out.
        self._copy, self._stored = bucket.read(key, lambda _: self._download())
        self._agreed = self.size  # The store has the copy's bytes up to here.

    def _download(self) -> tuple[Spool, Segments]:
        copy, stored = Spool(), self._list()
        try:
            for offset, size in _chain(stored).items():
                with self._bucket.open(self._key_of(offset), size) as file:
                    while block := file.read(_BLOCK):
                        copy.append(block)
        except FileNotFoundError as error:  # A live run has merged that segment since the listing.
            raise OutageError(str(error)) from None
        return copy, stored

    def _key_of(self, offset: int) -> str:
        return f"{self._tail}/{offset:016}" if offset else self._key

    def _list(self) -> Segments:
        client, stored = self._bucket.client, {}
        with contextlib.suppress(FileNotFoundError):
            stored[0] = client.head(self._key)["size"]
        for key, size in client.descendants(self._tail).items():
            if (name := key.removeprefix(f"{self._tail}/")).isdecimal():
                stored[int(name)] = size
        return stored

    @property
    def size(self) -> int:
        return self._copy.size

    def open(self) -> BinaryIO:
        return streams.source(self.size, self._copy.read)

    def append(self, data: bytes) -> int:
        self._bucket.outbox.raise_failure()
        self._copy.append(data)
        due = time.monotonic() + _SECONDS_BETWEEN_UPLOADS
        self._bucket.outbox.add(Change(self._upload, self._key, due, "growing"))
        return self.size

    def rewind(self, size: int) -> None:
        if size < self.size:
            shorter = Spool()  # An upload may be reading the old copy, so that stays as it is.
            for block in self._copy.parts(_BLOCK, 0, size):
                shorter.append(block)
            with self._turn:
                self._copy, self._agreed = shorter, min(self._agreed, size)
        self.sync()

    def sync(self) -> None:
        self._bucket.outbox.add(Change(self._upload, self._key, kind="growing"))

    def close(self) -> None:
        if self.size or self._stored != {}:
            upload = functools.partial(self._upload, in_one=True)
            self._bucket.outbox.add(Change(upload, self._key, kind="growing"))

    def _upload(self, in_one: bool = False) -> None:
        """Bring the store up to date. A crash at any point leaves a start of the file readable."""
        with self._turn:
            copy, size, agreed = self._copy, self.size, self._agreed
        stored, self._stored = self._list() if self._stored is None else self._stored, None
        # What was cut off goes first, so that no old segment ever follows on a new one.
        self._delete(stored, {offset for offset in stored if offset and offset >= agreed})
        if (start := _start_of_upload(_chain(stored), agreed, size, in_one)) is not None:
            parts = copy.parts(part_size(size - start), start, size)
            self._bucket.upload(self._key_of(start), parts, size - start)
            stored[start] = size - start
        with self._turn:
            self._agreed = size if copy is self._copy else self._agreed
        self._delete(stored, stored.keys() - _chain(stored).keys())
        self._stored = stored

    def _delete(self, stored: Segments, offsets: set[int]) -> None:
        for offset in sorted(offsets, reverse=True):
            self._bucket.delete(self._key_of(offset))
            del stored[offset]


def _chain(stored: Segments) -> Segments:
    """Return the segments that make up the file. Any other has been merged into one of these."""
    chain: Segments = {}
    while (end := sum(chain.values())) in stored and end not in chain:
        chain[end] = stored[end]
    return chain


def _start_of_upload(chain: Segments, agreed: int, size: int, in_one: bool) -> int | None:
    """Return the offset from which to upload the rest as one segment, or None if all is there."""
    if chain and size == agreed == sum(chain.values()) and not (in_one and len(chain) > 1):
        return None
    if not chain or in_one or size < _SMALL or size >= 2 * chain[0]:
        return 0
    for offset, length in chain.items():
        if offset + length > agreed or size - offset >= _FAN_IN * length:
            return offset
    return agreed
