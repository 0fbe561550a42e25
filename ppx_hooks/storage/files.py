"""Files that survive a crash, and the lock on a run's folder."""

import contextlib
import errno
import fcntl
import hashlib
import itertools
import os
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, ClassVar

TEMPORARY = ".partial"


def file_name(text: str) -> str:
    """Turn any text into one harmless part of a path: ``val/loss`` gives ``val_loss``."""
    quoted = urllib.parse.quote(text.replace("/", "_"), safe="")
    return "%2E" + quoted[1:] if quoted.startswith(".") else quoted


def token(path: Path) -> str:
    """Stand for a path without revealing it: people pass checkpoints on."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def temporary_name(path: Path) -> Path:
    """Return the name that `path` has until it is complete."""
    return path.with_name(f".{path.name}{TEMPORARY}")


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file that appears under `path` whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_name(path)
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        sync(path.parent)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def set_aside(path: Path, label: str = "old") -> Path:
    """Rename a file or folder that is in the way to ``<name>.<label><n>``, and return that."""
    names = (path.with_name(f"{path.name}.{label}{n}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


class FolderLock:
    """Keeps other runs out of a folder for as long as this process lives, or until released.

    It is a POSIX record lock: the kernel drops it when the process dies, and forked loader
    workers, which may outlive a killed run, do not inherit it.
    """

    # A record lock does not exclude its own process.
    _held: ClassVar[set[tuple[int, Path]]] = set()

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder.resolve() / ".lock"
        self._key = (os.getpid(), self._path)
        if self._key in self._held:
            raise RuntimeError(
                f"Another run in this process is using {folder}. "
                "Call finalize() on its manager, or choose another out_dir."
            )
        while not self._acquire():
            self._file.close()
        self._held.add(self._key)

    def _acquire(self) -> bool:
        self._file = self._path.open("ab")
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            self._file.close()
            raise RuntimeError(
                f"Another live run is using {self._path.parent}. Wait for it or choose another "
                "out_dir. If these are ranks of one run, add extensions.Distribute()."
            ) from None
        # The last holder may have removed the file between our open and our lock.
        return os.fstat(self._file.fileno()).st_nlink > 0

    def release(self) -> None:
        """Let other runs in."""
        self._path.unlink(missing_ok=True)
        self._file.close()
        self._held.discard(self._key)
