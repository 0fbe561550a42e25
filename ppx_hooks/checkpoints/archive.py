"""A checkpoint in one file: what ``torch.save`` writes, with a checksum as the zip's comment."""

import os
import pickle
import re
import struct
import threading
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import torch

from ppx_hooks.storage import files

_STAMP = b"ppx_hooks crc32=%08x"
_STAMP_SIZE = len(_STAMP % 0)
_LEGACY_START = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_BLOCK = 1 << 22


class DamagedCheckpointError(ValueError):
    """A checkpoint's bytes are not those that were written."""


class _Summing:
    """A file that sums what passes, and keeps the error that torch.save would disguise."""

    def __init__(self, file: BinaryIO, cancel: threading.Event | None) -> None:
        self._file, self._cancel = file, cancel
        self.checksum = 0
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data)
        try:
            for start in range(0, len(view), _BLOCK):
                if self.error is None:
                    if self._cancel is not None and self._cancel.is_set():
                        raise InterruptedError("The write was cancelled.")
                    block = view[start : start + _BLOCK]
                    self.checksum = zlib.crc32(block, self.checksum)
                    self._file.write(block)
        except OSError as error:
            self.error = error
        return len(view)

    def flush(self) -> None:
        pass


def write(path: Path, state: Any, cancel: threading.Event | None = None) -> None:
    """Save `state` under `path`, whole or not at all."""
    with files.atomic(path) as file:
        summing = _Summing(file, cancel)
        torch.save(state, summing)  # type: ignore[arg-type]
        if summing.error is not None:
            raise summing.error
        file.seek(-2, os.SEEK_END)  # A zip ends with the length of its comment.
        file.write(struct.pack("<H", _STAMP_SIZE) + _STAMP % summing.checksum)


def checksum(path: Path, size: int) -> int:
    """Return the CRC-32 of a file's first `size` bytes."""
    total = 0
    with path.open("rb") as file:
        while size > 0 and (block := file.read(min(size, _BLOCK))):
            total, size = zlib.crc32(block, total), size - len(block)
    return total


def verify(path: Path) -> None:
    """Raise DamagedCheckpointError unless the file is as it was written."""
    size = path.stat().st_size - _STAMP_SIZE - 2
    with path.open("rb") as file:
        file.seek(max(size, 0))
        ending = file.read()
    if stamp := re.fullmatch(rb"ppx_hooks crc32=([0-9a-f]{8})", ending[2:]):
        sound = zlib.crc32(b"\0\0", checksum(path, size)) == int(stamp[1], 16)
        sound = sound and ending[:2] == struct.pack("<H", _STAMP_SIZE)
    else:
        sound = _members_are_sound(path)
    if not sound:
        raise DamagedCheckpointError(f"{path} is damaged: it is cut short, or fails its checksum.")


def _members_are_sound(path: Path) -> bool:
    """Check a file that plain torch.save wrote by the zip's own checksums, if it has them."""
    if _is_legacy(path):
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError):
        return False


def _is_legacy(path: Path) -> bool:
    """Return whether the file has torch's format from before 1.6, which has no checksums."""
    with path.open("rb") as file:
        return file.read(len(_LEGACY_START)) == _LEGACY_START


def read(path: Path, mapped: bool = False) -> Any:
    """Load a file onto the host. With `mapped`, tensors are read only as they are used."""
    mapped = mapped and not _is_legacy(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds Python objects, and loading those could run any code. If you trust it, "
            "load it with torch.load(weights_only=False) and pass on the result."
        ) from error
