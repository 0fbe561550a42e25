"""Files and folders in an object store."""

import contextlib
import functools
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
from ppx_hooks.storage.remote.buckets import Bucket, persist
from ppx_hooks.storage.remote.client import part_size
from ppx_hooks.storage.remote.journal import ObjectJournal
from ppx_hooks.storage.remote.locks import BucketLease
from ppx_hooks.storage.remote.outbox import Change, Spool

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
        key = posixpath.normpath(f"/{self._key}/{name}").lstrip("/")
        return ObjectLocation(self._bucket, key)

    @property
    def parent(self) -> "ObjectLocation":
        return self / ".."

    def resolve(self) -> "ObjectLocation":
        return self

    def _head(self) -> dict[str, Any]:
        return self._bucket.read(self._key, self._bucket.client.head)

    def is_file(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self._key and self._head())
        return False

    def is_dir(self) -> bool:
        return bool(self.iterdir())

    def iterdir(self) -> list[Location]:
        folders, objects = self._bucket.read(self._key, self._bucket.client.children)
        return [ObjectLocation(self._bucket, key) for key in sorted({*folders, *objects})]

    def walk(self) -> Iterator[Location]:
        keys = self._bucket.read(self._key, self._bucket.client.descendants)
        return (ObjectLocation(self._bucket, key) for key in keys)

    def size(self) -> int:
        return int(self._head()["size"])

    def modified(self) -> float:
        return float(self._head()["last_modified"].timestamp())

    def open(self) -> BinaryIO:
        return self._bucket.open(self._key, self.size())

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[str]:
        with tempfile.NamedTemporaryFile() as copy:
            with self.open() as file:
                shutil.copyfileobj(file, copy, 1 << 22)
            copy.flush()
            yield copy.name

    @contextlib.contextmanager
    def commit(self, expected_size: int = 0) -> Iterator[BinaryIO]:
        spool, part, outbox = Spool(), part_size(expected_size), self._bucket.outbox
        overlaps = expected_size > part  # A large file is uploaded while it is being written.

        def upload() -> None:
            size = expected_size if overlaps else spool.size
            with contextlib.suppress(InterruptedError):  # The writer has raised its own error.
                self._bucket.upload(self._key, spool.parts(part), size)

        change = Change(upload, self._key, kind="growing")
        try:
            if overlaps:
                outbox.add(change)
            yield streams.Sink(spool.append)  # type: ignore[misc]
        except BaseException:
            spool.end(is_complete=False)
            raise
        spool.end(is_complete=True)
        change.kind = "write"
        if overlaps:
            outbox.drop_replaced()
        else:
            outbox.add(change)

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

        self._bucket.outbox.add(Change(upload, self._key))

    def journal(self) -> Journal:
        return ObjectJournal(self._bucket, self._key)

    def remove(self) -> None:
        remove = functools.partial(self._bucket.delete_tree, self._key)
        self._bucket.outbox.add(Change(remove, self._key, kind="remove"))

    def move(self, target: Location) -> None:
        """Copy everything and only then delete, so that a crash in between loses nothing."""
        assert isinstance(target, ObjectLocation)
        sizes = self._bucket.read(self._key, self._bucket.client.descendants)
        for key, size in (sizes or {self._key: self.size()}).items():
            place = target / key.removeprefix(self._key)
            if size > _LARGEST_COPY:
                ObjectLocation(self._bucket, key).copy(place)
            else:
                persist(functools.partial(self._copy_within_store, key, place._key))
        self.remove()
        self._bucket.read(self._key, lambda _: None)  # This waits for the removal.

    def _copy_within_store(self, key: str, target: str) -> None:
        confirm_leases(self)
        self._bucket.client.copy(key, target)

    def tidy_later(self, task: Callable[[], None]) -> None:
        """Call `task`, which deletes files from this folder, after the changes made so far."""
        self._bucket.outbox.add(Change(task, f"{self._key}/.tidy", kind="remove"))

    def lock(self, name: str = ".lock") -> Lock:
        return BucketLease(self._bucket, self / name, (self / name)._key, follows=False)

    def share_lock(self, name: str = ".lock") -> Lock:
        return BucketLease(self._bucket, self / name, (self / name)._key, follows=True)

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
