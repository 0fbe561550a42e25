"""The interface between a run and its storage."""

import abc
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import BinaryIO, Protocol

from ppx_hooks.storage import names

UNFINISHED = ".partial"


class Lock(Protocol):
    """Keeps other runs out of a folder."""

    def release(self) -> None:
        """Finish the writes to the folder, and let other runs in."""


class Journal(Protocol):
    """A file that grows at its end, and can be cut back."""

    @property
    def size(self) -> int:
        """The number of bytes in the file."""

    def open(self) -> BinaryIO:
        """Return the content, for reading."""

    def append(self, data: bytes) -> int:
        """Add all of `data` or, if this raises, none of it. Return the new size."""

    def rewind(self, size: int) -> None:
        """Drop all but the first `size` bytes. A file that is missing is created."""

    def sync(self) -> None:
        """Make sure that the content is stored before anything that is committed later."""

    def close(self) -> None:
        """Leave the content as one ordinary file. The journal can still be used afterwards."""


class Location(abc.ABC):
    """A file or a folder, on a disk or in an object store. Folders come with their first file.

    Writes take effect in order, a removal only after the writes before it, and a read sees both. An
    object store makes them in the background, so they are safe from a crash only after `wait`.
    """

    is_remote = False

    @abc.abstractmethod
    def __str__(self) -> str: ...

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Location": ...

    @property
    @abc.abstractmethod
    def parent(self) -> "Location":
        """The folder that holds this."""

    @abc.abstractmethod
    def resolve(self) -> "Location":
        """Return the one spelling that all names of this place share."""

    @abc.abstractmethod
    def is_file(self) -> bool:
        """Return whether there is a file here."""

    @abc.abstractmethod
    def is_dir(self) -> bool:
        """Return whether there is a folder here."""

    @abc.abstractmethod
    def iterdir(self) -> list["Location"]:
        """List a folder by name. A missing folder is empty, and a failure is an error."""

    @abc.abstractmethod
    def walk(self) -> Iterator["Location"]:
        """Yield every file in a folder, at any depth."""

    @abc.abstractmethod
    def size(self) -> int:
        """Return the number of bytes in a file."""

    @abc.abstractmethod
    def modified(self) -> float:
        """Return when a file was last written, in seconds since 1970."""

    @abc.abstractmethod
    def open(self) -> BinaryIO:
        """Open a file for reading."""

    @abc.abstractmethod
    def on_disk(self) -> AbstractContextManager[str]:
        """Give the path of a local file with this content, for libraries that map files."""

    @abc.abstractmethod
    def commit(self, expected_size: int = 0) -> AbstractContextManager[BinaryIO]:
        """Open a file for writing from start to end. It appears whole, or not at all."""

    @abc.abstractmethod
    def journal(self) -> Journal:
        """Open a file for appending and rewinding."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Delete a file, or a folder with all that it holds. Nothing need be there."""

    @abc.abstractmethod
    def move(self, target: "Location") -> None:
        """Move a file or a folder to a free name in the same storage."""

    @abc.abstractmethod
    def lock(self, name: str = ".lock") -> Lock:
        """Check that a folder can be written, and keep other runs out of it."""

    def share_lock(self, name: str = ".lock") -> Lock | None:
        """Let this process write to a folder only while the lock that rank 0 now has lasts."""
        return None

    def create_folder(self) -> None:  # noqa: B027
        """Create this folder while it is still empty, where the storage has empty folders."""

    def wait(self) -> None:  # noqa: B027
        """Wait until all changes are stored, and raise the error of one that failed."""

    def abandon(self) -> None:  # noqa: B027
        """Give up the changes that are not stored yet."""

    @property
    def is_busy(self) -> bool:
        """Whether changes to this file or folder are still on their way."""
        return False

    @property
    def is_stalled(self) -> bool:
        """Whether changes are waiting for an outage to end."""
        return False

    @property
    def name(self) -> str:
        """The last part of the path."""
        return str(self).rpartition("/")[2]

    @property
    def hashed(self) -> str:
        """Stands for this path in a checkpoint, which people pass on, without revealing it."""
        return names.short_hash(str(self))

    @property
    def unfinished(self) -> "Location":
        """The hidden name beside this one that a write leaves behind if it is killed."""
        return self.parent / names.with_ending(f".{self.name}", UNFINISHED)

    def exists(self) -> bool:
        """Return whether there is a file or a folder here."""
        return self.is_file() or self.is_dir()

    def is_within(self, folder: "Location") -> bool:
        """Return whether this is `folder` or lies somewhere in it."""
        return f"{self.resolve()}/".startswith(f"{str(folder.resolve()).rstrip('/')}/")

    def read_bytes(self) -> bytes:
        """Return the content of a file."""
        with self.open() as file:
            return file.read()

    def read_text(self, encoding: str = "utf-8") -> str:
        """Return the content of a file as text."""
        return self.read_bytes().decode(encoding)

    def write_bytes(self, data: bytes) -> None:
        """Commit a file with this content."""
        with self.commit(len(data)) as file:
            file.write(data)

    @abc.abstractmethod
    def write_record(self, data: bytes, synced: bool) -> None:
        """Replace a file that the run can do without: its failure holds up no other change.

        Unless it is `synced`, no disk is waited for, and a power cut may leave the file empty.
        """

    def write_text(self, text: str, encoding: str = "utf-8") -> None:
        """Commit a file with this text."""
        self.write_bytes(text.encode(encoding))

    def copy(self, target: "Location") -> None:
        """Commit a copy of a file."""
        with self.open() as source, target.commit(self.size()) as file:
            while block := source.read(1 << 22):
                file.write(block)

    def free_name(self, label: str, stem: str = "") -> "Location":
        """Return the first of ``<stem><label>1``, ``<stem><label>2``... that this folder lacks."""
        taken = {entry.name for entry in self.iterdir()}
        tried = (names.with_ending(stem, f"{label}{number}") for number in itertools.count(1))
        return self / next(name for name in tried if name not in taken)

    def set_aside(self, label: str = "old") -> "Location":
        """Move a file or folder that is in the way to ``<name>.<label><n>``, and return that."""
        target = self.parent.free_name(f".{label}", self.name)
        self.move(target)
        return target

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Location) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"
