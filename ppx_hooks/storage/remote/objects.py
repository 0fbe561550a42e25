"""Files and folders in an object store."""

import contextlib
import io
import posixpath
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NoReturn, TypeVar

from ppx_hooks.storage.base import Journal, Location, Lock
from ppx_hooks.storage.lease import confirm_leases
from ppx_hooks.storage.remote import transfers
from ppx_hooks.storage.remote.buckets import Bucket
from ppx_hooks.storage.remote.journal import ObjectJournal
from ppx_hooks.storage.remote.locks import BucketLock
from ppx_hooks.storage.remote.outbox import Change
from ppx_hooks.storage.remote.spool import Spool
from ppx_hooks.storage.streams import Reader, Writer

T = TypeVar("T")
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

    def _ask(self, request: Callable[[str], T]) -> T:
        self._bucket.outbox.settle(self._key, self._bucket.patience)
        return self._bucket.persist(lambda: request(self._key))

    def is_file(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(self._key and self._ask(self._bucket.client.head))
        return False

    def is_dir(self) -> bool:
        return bool(self.iterdir())

    def iterdir(self) -> list[Location]:
        # Consoles and mounts make an empty object that stands for the folder itself.
        keys = set(self._ask(self._bucket.client.children)) - {self._key}
        return [self._at(key) for key in sorted(keys)]

    def walk(self) -> Iterator[Location]:
        return map(self._at, self._ask(self._bucket.client.descendants))

    def size(self) -> int:
        return int(self._ask(self._bucket.client.head)["size"])

    def modified(self) -> float:
        return float(self._ask(self._bucket.client.head)["last_modified"].timestamp())

    def open(self) -> BinaryIO:
        size = self.size()
        fill = transfers.Downloader(self._bucket, self._key, size).fill
        return io.BufferedReader(Reader(size, fill))

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[str]:
        with tempfile.NamedTemporaryFile() as copy:
            with self.open() as file:
                shutil.copyfileobj(file, copy, 1 << 22)
            copy.flush()
            yield copy.name

    def _uploader(self) -> transfers.Uploader:
        def confirm() -> None:
            confirm_leases(self)
            self._bucket.outbox.confirm_wanted()  # Its run may have ended, and has no lease then.

        return transfers.Uploader(self._bucket, confirm)

    @contextlib.contextmanager
    def commit(self, expected_size: int = 0) -> Iterator[BinaryIO]:
        outbox, spool, uploader = self._bucket.outbox, Spool(), self._uploader()
        part = transfers.part_size(expected_size)

        def upload() -> None:
            with contextlib.suppress(InterruptedError):  # The writer has raised its own error.
                uploader.upload(self._key, spool.parts(part), part)

        def take(data: memoryview) -> None:
            before = spool.size
            spool.append(data)
            if before < part <= spool.size:  # A large file's upload overlaps with its writing.
                outbox.add(change)

        change = Change("write", self._key, upload)
        file: Any = Writer(take)
        try:
            yield file
        except BaseException:
            spool.end(is_complete=False)
            raise
        spool.end(is_complete=True)
        if spool.size < part:
            outbox.add(change)
        outbox.drop_replaced_by(change)

    def journal(self) -> Journal:
        return ObjectJournal(self._bucket, self._key, self._uploader())

    def remove(self) -> None:
        uploader = self._uploader()

        def delete() -> None:
            for key in [self._key, *self._bucket.client.descendants(self._key)]:
                uploader.delete(key)

        self._bucket.outbox.add(Change("remove", self._key, delete))

    def move(self, target: Location) -> None:
        """Copy everything and only then delete, so that a crash in between loses nothing."""
        assert isinstance(target, ObjectLocation)
        client = self._bucket.client
        for key, size in (self._ask(client.descendants) or {self._key: self.size()}).items():
            copy = target / key.removeprefix(self._key)
            if size > _LARGEST_COPY:
                self._at(key).copy(copy)
            else:
                self._bucket.persist(lambda: confirm_leases(self))
                self._at(key)._ask(lambda key, to=copy._key: client.copy(key, to))  # type: ignore[misc]
        self.remove()
        self._bucket.outbox.settle(self._key, self._bucket.patience)

    def tidy_later(self, task: Callable[[], None]) -> None:
        """Call `task`, which deletes files from this folder, after the changes made so far."""
        self._bucket.outbox.add(Change("remove", f"{self._key}/.tidy", task))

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
        return self._bucket.outbox.is_stalled
