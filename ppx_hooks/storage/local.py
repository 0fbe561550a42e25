"""Files on a local or mounted file system."""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from ppx_hooks.storage import local_lock
from ppx_hooks.storage.base import Journal, Location, Lock
from ppx_hooks.storage.lease import confirm_leases


class LocalLocation(Location):
    """A `Location` with a `path`. Each change is on the disk when its call returns."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def __fspath__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "LocalLocation":
        return LocalLocation(self.path / name)

    @property
    def parent(self) -> "LocalLocation":
        return LocalLocation(self.path.parent)

    def resolve(self) -> "LocalLocation":
        return LocalLocation(self.path.resolve())

    def is_file(self) -> bool:
        return self.path.is_file()

    def is_dir(self) -> bool:
        return self.path.is_dir()

    def iterdir(self) -> list[Location]:
        with contextlib.suppress(FileNotFoundError):
            return [LocalLocation(path) for path in sorted(self.path.iterdir())]
        return []

    def walk(self) -> Iterator[Location]:
        seen = set()
        for folder, folders, files in os.walk(self.path, onerror=_raise, followlinks=True):
            if (real := os.path.realpath(folder)) in seen:  # Links may go in a circle.
                folders.clear()
            else:
                seen.add(real)
                yield from (LocalLocation(Path(folder, name)) for name in files)

    def size(self) -> int:
        return self.path.stat().st_size

    def modified(self) -> float:
        return self.path.stat().st_mtime

    def open(self) -> BinaryIO:
        return self.path.open("rb")

    def on_disk(self) -> AbstractContextManager[str]:
        return contextlib.nullcontext(str(self.path))

    @contextlib.contextmanager
    def commit(self, expected_size: int = 0, synced: bool = True) -> Iterator[BinaryIO]:
        """Write under a hidden name, and rename the file once it is on the disk."""
        confirm_leases(self)
        self.parent.create_folder()
        temporary = Path(str(self.unfinished))
        try:
            with temporary.open("wb") as file:
                yield file
                file.flush()
                if synced:
                    _sync(file.fileno())
            confirm_leases(self)
            temporary.replace(self.path)
            if synced:
                _sync_path(self.path.parent)
        except OSError as error:
            if error.errno is not None:
                error.filename = str(self)
            raise
        finally:
            temporary.unlink(missing_ok=True)

    def write_record(self, data: bytes, synced: bool) -> None:
        with self.commit(synced=synced) as file:
            file.write(data)

    def journal(self) -> Journal:
        return _LocalJournal(self)

    def remove(self) -> None:
        confirm_leases(self)
        if self.path.is_dir() and not self.path.is_symlink():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)

    def move(self, target: Location) -> None:
        confirm_leases(self)
        target.parent.create_folder()
        _sync_path(self.path.rename(str(target)).parent)

    def lock(self, name: str = ".lock") -> Lock:
        self.resolve().create_folder()
        return local_lock.acquire(self / name)

    def create_folder(self) -> None:
        if not self.is_dir():
            if self.parent != self:
                self.parent.create_folder()
            self.path.mkdir(exist_ok=True)
            _sync_path(self.path.parent)  # So that a crash cannot take its name away.


def _sync(descriptor: int) -> None:
    """Wait until an open file is on the disk, where the file system can tell."""
    try:
        os.fsync(descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync stops at the drive's cache.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    except OSError as error:
        if error.errno not in {*local_lock.UNSUPPORTED, errno.ENOTTY}:
            raise


def _sync_path(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:  # Some network file systems refuse to open or to sync a folder.
        refusals = {errno.EACCES, errno.EPERM, errno.EBADF, *local_lock.UNSUPPORTED}
        if not (path.is_dir() and error.errno in refusals):
            raise


def _raise(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


class _LocalJournal:
    """The file is opened for each append, so one that an editor has replaced is still followed."""

    def __init__(self, location: LocalLocation) -> None:
        self._location, self._path = location, location.path
        self._torn_at: int | None = None  # Where an append began that has not ended.

    @property
    def size(self) -> int:
        self._mend()
        return self._location.size() if self._path.exists() else 0

    def open(self) -> BinaryIO:
        self._mend()
        return self._location.open()

    def append(self, data: bytes) -> int:
        self._mend()
        confirm_leases(self._location)
        try:
            with self._path.open("ab") as file:
                start = self._torn_at = file.tell()
                file.write(data)
        except BaseException:
            with contextlib.suppress(OSError):  # If this fails too, the next use tries again.
                self._mend()
            raise
        self._torn_at = None
        return start + len(data)

    def _mend(self) -> None:
        if self._torn_at is not None:
            self.rewind(self._torn_at)

    def rewind(self, size: int) -> None:
        confirm_leases(self._location)
        if not self._path.exists():
            self._location.parent.create_folder()
            self._path.touch()
        if self._location.size() > size:
            os.truncate(self._path, size)
        self._torn_at = None

    def sync(self) -> None:
        _sync_path(self._path)

    def close(self) -> None:
        self._mend()
