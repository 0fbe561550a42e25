"""The lock on a local folder: the kernel's where the file system has it, and otherwise a lease."""

import contextlib
import errno
import fcntl
import json
import os
import time
import uuid
import weakref
from pathlib import Path

from ppx_hooks.storage import lease
from ppx_hooks.storage.base import UNFINISHED, Location, Lock
from ppx_hooks.storage.lease import Lease, Versioned

UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP})
_NO_LOCKS = UNSUPPORTED | {errno.ENOLCK, 524}  # Linux's own ENOTSUPP, which NFS lets out.
_HELD: "weakref.WeakSet[_KernelLock]" = weakref.WeakSet()


def acquire(file: Location) -> Lock:
    """Take the lock whose file is `file`, or raise if a live run has it."""
    path = Path(str(file.resolve()))
    _check_abilities(Path(str(file.parent)))
    try:
        return _KernelLock(path, file.parent)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return _FileLease(file, path)


def _check_abilities(folder: Path) -> None:
    """Refuse a mount that cannot do what safe writing needs, before any work depends on it."""
    first, second = (folder / f".{uuid.uuid4().hex}{UNFINISHED}" for _ in range(2))
    try:
        first.write_bytes(b"a")
        try:
            first.replace(second)
            with second.open("ab") as file:
                file.write(b"b")
            os.truncate(second, 1)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise OSError(
                error.errno,
                f"The file system of {folder} cannot rename, append to or shorten a file "
                f"({error.strerror}). If it is a mounted bucket, give the bucket's URL in its "
                "place: s3://bucket/run, gs://bucket/run or az://container/run",
            ) from None
    finally:
        for path in (first, second):
            with contextlib.suppress(OSError):
                path.unlink()


class _KernelLock:
    """A lock that the kernel drops when the process dies.

    It is an ``flock``. A POSIX record lock would be dropped as soon as the process closed any
    handle of the file, as copying the folder does.
    """

    def __init__(self, path: Path, folder: Location) -> None:
        self._path = path
        while not self._try(folder):
            self.file.close()
        _HELD.add(self)
        self.file.truncate(0)
        self.file.write(json.dumps(lease.describe_self(folder)).encode())

    def _try(self, folder: Location) -> bool:
        self.file = self._path.open("a+b", buffering=0)
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            with self.file:
                if not isinstance(error, BlockingIOError | PermissionError):
                    raise
                self.file.seek(0)
                raise lease.refusal(folder, lease.holder_in(self.file.read())) from None
        # The last holder may have removed the file between the opening and the locking.
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self.file.fileno()), self._path.stat())
        return False

    def release(self) -> None:
        if not self.file.closed:
            with self.file:
                self._path.unlink(missing_ok=True)


def _close_inherited_locks() -> None:
    """Drop the locks in a forked worker, which may outlive a killed run."""
    for lock in _HELD:
        lock.file.close()


os.register_at_fork(after_in_child=_close_inherited_locks)


class _FileLease(Lease):
    """A lease on a file system without locks.

    Comparing and writing are two steps here. So a new holder looks again after a moment, and every
    commit looks once more: of two runs that start together, only one goes on.
    """

    def __init__(self, file: Location, path: Path) -> None:
        super().__init__(file)
        self._path = path
        holder = lease.holder_in(found.content) if (found := self._read()) else {}
        # A local write cannot be fenced off, so a holder that is merely paused keeps the folder.
        if holder.get("folder") == self.folder.hashed and lease.is_running(holder):
            raise lease.refusal(file.parent, holder)
        self.acquire()

    def _read(self) -> Versioned | None:
        with contextlib.suppress(FileNotFoundError):
            return Versioned(self._path.read_bytes(), None)
        return None

    def _swap(self, expected: Versioned | None, content: bytes) -> Versioned | None:
        if self._read() != expected:
            return None
        temporary = self._path.with_name(f".{uuid.uuid4().hex}{UNFINISHED}")
        try:
            temporary.write_bytes(content)
            temporary.replace(self._path)
        finally:
            temporary.unlink(missing_ok=True)
        if self._held is None:
            time.sleep(0.1)
        found = self._read()
        return found if found and found.content == content else None

    def _clear(self, expected: Versioned) -> None:
        self._path.unlink(missing_ok=True)
