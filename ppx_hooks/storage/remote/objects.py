"""Files and folders in an object store."""

import contextlib
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NoReturn

from ppx_hooks._support.background import OutageError
from ppx_hooks._support.console.messages import say
from ppx_hooks.storage import streams
from ppx_hooks.storage.base import Journal, Location, Lock
from ppx_hooks.storage.lease import confirm_leases
from ppx_hooks.storage.remote.buckets import Bucket
from ppx_hooks.storage.remote.client import part_size
from ppx_hooks.storage.remote.download import open_object
from ppx_hooks.storage.remote.journal import ObjectJournal
from ppx_hooks.storage.remote.locks import BucketLock
from ppx_hooks.storage.remote.outbox import Change
from ppx_hooks.storage.remote.spool import Spool

_REFUSED: set[str] = set()  # The records whose failure has been said.
_LARGEST_COPY = 1 << 30  # A server must finish its copy within the timeout of one request.


class ObjectLocation(Location):
    """A `Location` in a bucket. Reads wait for their answer, and changes go through the outbox."""

    is_remote = True

    def __init__(self, bucket: Bucket, key: str = "") -> None:
        self._bucket, self._key = bucket, key

    def __str__(self) -> str:
        return f"{self._bucket.client.url}/{self._key}".removesuffix("/")

    def __fspath__(self) -> NoReturn:
        raise TypeError(
            f"{self} is in an object store, and has no local path. Write to it with "
            "`with path.commit() as file:` or write_bytes, and read it with open or read_bytes."
        )

    def __truediv__(self, name: str) -> "ObjectLocation":
        return self._at(posixpath.normpath(f"/{self._key}/{name}").lstrip("/"))

    def _at(self, key: str) -> "ObjectLocation":
        return ObjectLocation(self._bucket, key)

    @property
    def parent(self) -> "ObjectLocation":
        return self._at(self._key.rpartition("/")[0])

    def resolve(self) -> "ObjectLocation":
        return self

    def _head(self) -> dict[str, Any]:
        return self._bucket.read(self._key, self._bucket.client.head)

    def _sizes_below(self) -> dict[str, int]:
        return self._bucket.read(self._key, self._bucket.client.descendants)

    def is_file(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self._key and self._head())
        return False

    def is_dir(self) -> bool:
        return bool(self.iterdir())

    def iterdir(self) -> list[Location]:
        folders, objects = self._bucket.read(self._key, self._bucket.client.children)
        return [self._at(key) for key in sorted({*folders, *objects})]

    def walk(self) -> Iterator[Location]:
        return map(self._at, self._sizes_below())

    def size(self) -> int:
        return int(self._head()["size"])

    def modified(self) -> float:
        return float(self._head()["last_modified"].timestamp())

    def open(self) -> BinaryIO:
        return open_object(self._bucket, self._key, self.size())

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[str]:
        with tempfile.NamedTemporaryFile() as copy:
            with self.open() as file:
                shutil.copyfileobj(file, copy, 1 << 22)
            copy.flush()
            yield copy.name

    def _queue(self, change: Change) -> None:
        self._bucket.outbox.add(change)
        self._bucket.outbox.drop_replaced()

    @contextlib.contextmanager
    def commit(self, expected_size: int = 0) -> Iterator[BinaryIO]:
        spool, part = Spool(), part_size(expected_size)

        def upload() -> None:
            with contextlib.suppress(InterruptedError):  # The writer has raised its own error.
                self._bucket.upload(self._key, spool.parts(part), expected_size or spool.size)

        def take(data: memoryview) -> None:
            before = spool.size
            spool.append(data)
            if before < part <= spool.size:  # A large file's upload overlaps with its writing.
                self._queue(change)

        change = Change(upload, self._key, kind="begun")
        try:
            yield streams.Sink(take)  # type: ignore[misc]
        except BaseException:
            spool.end(is_complete=False)
            raise
        spool.end(is_complete=True)
        change.kind = "write"
        if spool.size < part:
            self._bucket.outbox.add(change)
        self._bucket.outbox.drop_replaced()

    def write_record(self, data: bytes, synced: bool) -> None:
        def upload() -> None:
            try:
                self._bucket.upload(self._key, iter([data]), len(data))
            except (OutageError, InterruptedError):
                raise
            except OSError as error:  # In the outbox, this would end the run.
                if str(self) not in _REFUSED:
                    say(f"The record of the run is not up to date: {error}")
                _REFUSED.add(str(self))

        self._queue(Change(upload, self._key))

    def journal(self) -> Journal:
        return ObjectJournal(self._bucket, self._key)

    def remove(self) -> None:
        self._queue(Change(lambda: self._bucket.delete_tree(self._key), self._key, kind="remove"))

    def move(self, target: Location) -> None:
        """Copy everything and only then delete, so that a crash in between loses nothing."""
        assert isinstance(target, ObjectLocation)
        for key, size in (self._sizes_below() or {self._key: self.size()}).items():
            self._at(key)._copy_within_store(target / key.removeprefix(self._key), size)
        self.remove()
        self._bucket.settle(self._key)

    def _copy_within_store(self, target: "ObjectLocation", size: int) -> None:
        def request(key: str) -> None:
            confirm_leases(self)
            self._bucket.client.copy(key, target._key)

        if size > _LARGEST_COPY:
            self.copy(target)
        else:
            self._bucket.read(self._key, request)

    def tidy_later(self, task: Callable[[], None]) -> None:
        """Call `task`, which deletes files from this folder, after the changes made so far."""
        self._queue(Change(task, f"{self._key}/.tidy", kind="remove"))

    def lock(self, name: str = ".lock") -> Lock:
        return BucketLock(self._bucket, self / name, (self / name)._key)

    def share_lock(self, name: str = ".lock") -> Lock:
        return BucketLock(self._bucket, self / name, (self / name)._key, follow=True)

    def wait(self) -> None:
        self._bucket.outbox.wait()

    def abandon(self) -> None:
        self._bucket.outbox.abandon()

    @property
    def is_busy(self) -> bool:
        return self._bucket.outbox.is_busy(self._key)

    @property
    def is_stalled(self) -> bool:
        return self._bucket.outbox.outage is not None
