"""A checkpoint in one file: what ``torch.save`` writes, with a checksum as the zip's comment."""

import contextlib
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
from ppx_hooks._support.serialization import codec
from ppx_hooks.storage import Location

BLOCK = 1 << 19  # Small enough to be still in the processor's cache when it is summed.
_NO_COMMENT = b"\0\0"  # A zip ends with the length of its comment.
_LEGACY_START = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_BAD_ZIP = (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError)


class DamagedCheckpointError(ValueError):
    """A checkpoint's bytes are not those that were written."""


def _ending(checksum: int) -> bytes:
    """Return what replaces `_NO_COMMENT`, given the CRC-32 of all that comes before."""
    comment = b"ppx_hooks crc32=%08x" % zlib.crc32(_NO_COMMENT, checksum)
    return struct.pack("<H", len(comment)) + comment


class _SummingWriter:
    """Sums what ``torch.save`` writes, and holds back the last bytes, which `finish` replaces."""

    def __init__(self, file: BinaryIO, cancel: threading.Event | None) -> None:
        self._file, self._cancel = file, cancel
        self._checksum, self._held = 0, b""
        self._error: Exception | None = None  # torch would disguise it as one of its own.

    def write(self, data: Any) -> int:
        view, count = memoryview(data), len(_NO_COMMENT)
        if len(view) < BLOCK:
            view = memoryview(self._held + view)
        else:
            self._pass_on(memoryview(self._held))
        self._pass_on(view[:-count])
        self._held = bytes(view[-count:])
        return len(data)

    def _pass_on(self, view: memoryview) -> None:
        try:
            for start in range(0, len(view) if self._error is None else 0, BLOCK):
                if self._cancel is not None and self._cancel.is_set():
                    raise InterruptedError("The write was cancelled.")
                block = view[start : start + BLOCK]
                self._checksum = zlib.crc32(block, self._checksum)
                self._file.write(block)
        except Exception as error:
            self._error = error

    def flush(self) -> None:
        pass

    def finish(self) -> None:
        if self._error is not None:
            raise self._error
        self._file.write(_ending(self._checksum))


def write(path: Location, state: Any, cancel: threading.Event | None = None) -> None:
    """Save encoded `state` under `path`, whole or not at all."""
    size = sum(tensor.numel() * tensor.element_size() for tensor in codec.tensors_in(state))
    with path.commit(size) as file:
        writer = _SummingWriter(file, cancel)
        torch.save(state, writer)  # type: ignore[arg-type]
        writer.finish()


def verify(path: Location) -> None:
    """Raise DamagedCheckpointError unless the file is as it was written."""
    with path.open() as file:
        require(_is_sound(file), path)


def require(is_sound: bool, path: Location) -> None:
    """Raise DamagedCheckpointError for a file that is not sound."""
    if not is_sound:
        raise DamagedCheckpointError(f"{path} is damaged: it is cut short, or fails its checksum.")


def _is_sound(file: BinaryIO) -> bool:
    body = file.seek(max(file.seek(0, os.SEEK_END) - len(_ending(0)), 0))
    ending = file.read()
    if not re.search(rb"ppx_hooks crc32=[0-9a-f]{8}\Z", ending):
        return _is_legacy(file) or _members_are_sound(file)
    checksum = file.seek(0)
    for start in range(0, body, BLOCK):
        checksum = zlib.crc32(file.read(min(BLOCK, body - start)), checksum)
    return ending == _ending(checksum)


def _members_are_sound(file: BinaryIO) -> bool:
    """Check a file that ``torch.save`` alone wrote by the zip's own checksums, if it has them."""
    try:
        with zipfile.ZipFile(file) as archive:
            return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    except _BAD_ZIP as error:
        _raise_failed_read(error)
        return False


def _raise_failed_read(error: Exception) -> None:
    """Raise the I/O error, if any, that zipfile has reported as damage to the file."""
    cause = error.__context__
    if isinstance(cause, OSError) and cause.errno != errno.EINVAL:  # That is a seek before 0.
        raise cause from None


def _is_legacy(file: BinaryIO) -> bool:
    """Return whether the file has torch's format from before 1.6, which has no checksums."""
    file.seek(0)
    return file.read(len(_LEGACY_START)) == _LEGACY_START


def read(path: Location, mapped: bool = False, verified: bool = True) -> Any:
    """Verify a file, and load it on the host. If `mapped`, a tensor takes memory only once used."""
    # A file in a bucket is fetched to the disk only if it must be read twice, or mapped.
    copy = path.on_disk() if verified or mapped else contextlib.nullcontext(path)
    with copy as local, storage.location(local).open() as file:
        require(not verified or _is_sound(file), path)
        mapped = mapped and not _is_legacy(file)
        file.seek(0)
        try:
            return torch.load(str(local) if mapped else file, "cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{path} holds Python objects, and loading those could run any code. If you trust "
                "it, load it with torch.load(weights_only=False) and pass on the result."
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
