"""A checkpoint in one file: what ``torch.save`` writes, with a checksum as the zip's comment."""

import errno
import os
import pickle
import re
import struct
import threading
import zipfile
import zlib
from typing import Any, BinaryIO

import torch

from ppx_hooks import storage
from ppx_hooks.storage import Location
from ppx_hooks.storage.streams import Reader

_STAMP = b"ppx_hooks crc32=%08x"
_STAMP_SIZE = len(_STAMP % 0)
_NO_COMMENT = b"\0\0"  # A zip ends with the length of its comment.
_LEGACY_START = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_BAD_ZIP = (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError)
BLOCK = 1 << 19  # Small enough to be still in the processor's cache when it is summed.


class DamagedCheckpointError(ValueError):
    """A checkpoint's bytes are not those that were written."""


class _StampingWriter:
    """Sums what ``torch.save`` writes, and holds back the end, where the stamp will go.

    Attributes:
        error: The first error of the file, which torch would disguise as one of its own.
    """

    def __init__(self, file: BinaryIO, cancel: threading.Event | None) -> None:
        self._file, self._cancel = file, cancel
        self._checksum, self._end = 0, b""
        self.error: Exception | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data)
        held = len(_NO_COMMENT)
        if len(view) < BLOCK:
            pending = self._end + view
            self._pass_on(memoryview(pending)[:-held])
            self._end = pending[-held:]
        else:
            self._pass_on(memoryview(self._end))
            self._pass_on(view[:-held])
            self._end = bytes(view[-held:])
        return len(view)

    def _pass_on(self, view: memoryview) -> None:
        try:
            for start in range(0, len(view) if self.error is None else 0, BLOCK):
                if self._cancel is not None and self._cancel.is_set():
                    raise InterruptedError("The write was cancelled.")
                block = view[start : start + BLOCK]
                self._checksum = zlib.crc32(block, self._checksum)
                self._file.write(block)
        except Exception as error:
            self.error = error

    def flush(self) -> None:
        pass

    def stamp(self) -> None:
        if self.error is not None:
            raise self.error
        checksum = zlib.crc32(self._end, self._checksum)
        self._file.write(struct.pack("<H", _STAMP_SIZE) + _STAMP % checksum)


def write(
    path: Location, state: Any, cancel: threading.Event | None = None, expected_size: int = 0
) -> None:
    """Save `state` under `path`, whole or not at all."""
    with path.commit(expected_size) as file:
        writer = _StampingWriter(file, cancel)
        torch.save(state, writer)  # type: ignore[arg-type]
        writer.stamp()


class _VerifyingReader:
    """Sums a file while it is being loaded, so that its bytes are read once.

    Attributes:
        error: The first error of the file, which torch would disguise as one of its own.
    """

    def __init__(self, path: Location, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self.size = file.seek(0, os.SEEK_END)
        self._body = max(self.size - _STAMP_SIZE - len(_NO_COMMENT), 0)
        file.seek(self._body)
        self._ending = file.read()
        self.stamp = re.fullmatch(rb"ppx_hooks crc32=([0-9a-f]{8})", self._ending[2:])
        self._checksum = self._summed = 0
        self.error: OSError | None = None

    def fill(self, position: int, view: memoryview) -> int:
        if self.error is not None:
            return 0
        try:
            if position - self._summed < 4096:  # torch skips the padding between two tensors.
                self._sum_up_to(position)
            return self._read(position, view[:BLOCK])
        except OSError as error:
            self.error = error
            return 0

    def _read(self, position: int, view: memoryview) -> int:
        self._file.seek(position)
        count: int = self._file.readinto(view)  # type: ignore[attr-defined]
        if position <= self._summed < (end := min(position + count, self._body)):
            new = view[self._summed - position : end - position]
            self._checksum, self._summed = zlib.crc32(new, self._checksum), end
        return count

    def _sum_up_to(self, end: int) -> None:
        end = min(end, self._body)
        block = memoryview(bytearray(min(max(end - self._summed, 0), BLOCK)))
        while self._summed < end and self._read(self._summed, block[: end - self._summed]):
            pass

    def verify(self) -> None:
        """Read what is left, and raise DamagedCheckpointError unless the file is as written."""
        if self.error is not None:
            raise self.error from None
        if self.stamp is None:
            is_sound = _members_are_sound(self._file)
        else:
            self._sum_up_to(self._body)
            is_sound = zlib.crc32(_NO_COMMENT, self._checksum) == int(self.stamp[1], 16)
            is_sound = is_sound and self._ending[:2] == struct.pack("<H", _STAMP_SIZE)
        if not is_sound:
            raise DamagedCheckpointError(
                f"{self._path} is damaged: it is cut short, or fails its checksum."
            ) from None


def _members_are_sound(file: BinaryIO) -> bool:
    """Check a file that ``torch.save`` alone wrote by the zip's own checksums, if it has them."""
    if _is_legacy(file):
        return True
    try:
        with zipfile.ZipFile(file) as archive:
            return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    except _BAD_ZIP as error:
        _raise_failed_read(error)
        return False


def _raise_failed_read(error: Exception) -> None:
    """zipfile reports a read that failed as a bad zip, but that file may well be sound."""
    cause = error.__context__
    if isinstance(cause, OSError) and cause.errno != errno.EINVAL:  # That is a seek before 0.
        raise cause from None


def _is_legacy(file: BinaryIO) -> bool:
    """Return whether the file has torch's format from before 1.6, which has no checksums."""
    file.seek(0)
    return file.read(len(_LEGACY_START)) == _LEGACY_START


def verify(path: Location) -> None:
    """Raise DamagedCheckpointError unless the file is as it was written."""
    with path.open() as file:
        _VerifyingReader(path, file).verify()


def read(path: Location) -> Any:
    """Load a file into host memory, and verify it on the way."""
    with path.open() as file:
        reader = _VerifyingReader(path, file)
        if reader.stamp is None:
            reader.verify()
            file.seek(0)
            return _load(path, file, mapped=False)
        try:
            state = _load(path, Reader(reader.size, reader.fill), mapped=False)
        except Exception:
            reader.verify()  # Damage is the likelier cause, and the one that callers act on.
            raise
        reader.verify()
        return state


def read_mapped(path: Location, verified: bool = True) -> Any:
    """Load a file so that a tensor takes memory only once it is used."""
    with path.on_disk() as name, storage.location(name).open() as file:
        if verified:
            _VerifyingReader(path, file).verify()
        return _load(path, name, mapped=not _is_legacy(file))


def _load(path: Location, source: Any, mapped: bool) -> Any:
    try:
        return torch.load(source, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds Python objects, and loading those could run any code. If you trust it, "
            "load it with torch.load(weights_only=False) and pass on the result."
        ) from error


def pickled_part(path: Location) -> bytes:
    """Return all of a file but its tensors, for searching. It is empty if the file is no zip."""
    with path.open() as file:
        try:
            with zipfile.ZipFile(file) as archive:
                member = next(m for m in archive.infolist() if m.filename.endswith("/data.pkl"))
        except (*_BAD_ZIP, StopIteration) as error:
            _raise_failed_read(error)
            return b""
        # torch does not compress. Reading past zipfile skips a checksum that torch may leave out.
        file.seek(member.header_offset)
        return file.read(member.file_size + 1024)
