"""System calls that make changes to local files survive a crash."""

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP})


def sync(descriptor: int) -> None:
    """Wait until an open file is on the disk, where the file system can tell."""
    with _unless_unsupported():
        os.fsync(descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync stops at the drive's cache.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_path(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    # Some network file systems refuse to open or sync a folder in these ways too.
    refusals = (errno.EACCES, errno.EPERM, errno.EBADF) if path.is_dir() else ()
    with _unless_unsupported(*refusals):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _unless_unsupported(*more: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, errno.ENOTTY, *more):
            raise


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, so that a crash cannot take their names away."""
    if not folder.is_dir():
        if folder.parent != folder:
            make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_path(folder.parent)


@contextlib.contextmanager
def replacing(path: Path, temporary: Path, synced: bool = True) -> Iterator[BinaryIO]:
    """Write to `temporary`, and rename that to `path` at the end. `synced` waits for the disk."""
    make_folder(path.parent)
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            if synced:
                sync(file.fileno())
        temporary.replace(path)
        if synced:
            sync_path(path.parent)
    except OSError as error:
        if error.errno is not None:
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)
