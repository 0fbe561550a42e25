"""A JSON Lines file that goes back with its run."""

import contextlib
import io
import json
import math
import zlib
from collections.abc import Generator, Iterator
from typing import Any

from ppx_hooks.extensions.logs.rows import Row
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import Journal, Location


class RowFile:
    """A file of rows, which a resumed run cuts back to the last row that its checkpoint saw.

    JSON has no NaN or infinity, so those are written as text that ``float`` reads.
    """

    def __init__(self) -> None:
        self.path: Location | None = None
        self._journal: Journal | None = None
        self._restored = False
        self._size = self._last_size = self._last_checksum = 0

    def open(self, manager: ExtensionsManager, path: Location, keep_later: bool = True) -> None:
        """Continue the file at `path`. One that another run wrote is renamed, not overwritten."""
        self.path, self._journal = path, path.journal()
        # After a crash the rows past the checkpoint come again. Any others must not be lost.
        self.go_back(manager, keep_later and not (manager.resumed_in_place and self._restored))

    def go_back(self, manager: ExtensionsManager, keep_later: bool) -> None:
        """Cut the file back to the state that was loaded."""
        assert self.path is not None and self._journal is not None
        journal, size = self._journal, self._size
        is_as_written = journal.size >= size and self._ends_at(journal, size)
        lines, has_later = (None, journal.size > size) if is_as_written else self._find(journal)
        is_found = is_as_written or lines is not None
        if journal.size and (not is_found or (has_later and keep_later)):
            journal.close()
            aside = self.path.parent.free_name(".old", self.path.name)
            self.path.copy(aside)
            whose = "an abandoned stretch" if manager.stage == "training" else "an earlier run"
            manager.say(f"{self.path} has rows of {whose}: kept as {aside.name}.")
        if lines is not None:
            self._rewrite(journal, lines)
        elif is_found:
            journal.rewind(size)
        else:
            journal.rewind(0)
            self._size = self._last_size = self._last_checksum = 0

    def _is_last(self, line: bytes) -> bool:
        return (len(line), zlib.crc32(line)) == (self._last_size, self._last_checksum)

    def _ends_at(self, journal: Journal, size: int) -> bool:
        if not size:
            return True
        with journal.open() as file:
            file.seek(size - self._last_size)
            return self._is_last(file.read(self._last_size))

    def _find(self, journal: Journal) -> tuple[int | None, bool]:
        """Count the lines up to the last row, in a file that an editor may have saved.

        Returns:
            That count, or None if the row is not there, and whether more lines follow.
        """
        with contextlib.closing(_tidy_lines(journal)) as lines:
            for count, line in enumerate(lines, 1):
                if self._is_last(line):
                    return count, next(lines, None) is not None
        return None, False

    def _rewrite(self, journal: Journal, count: int) -> None:
        assert self.path is not None
        journal.close()
        with self.path.commit() as file, contextlib.closing(_tidy_lines(journal)) as lines:
            for _, line in zip(range(count), lines, strict=False):
                file.write(line)
        self._journal = self.path.journal()
        self._size = self._journal.size

    def append(self, row: Row) -> None:
        """Add a row. If this raises, the file and the state are as they were."""
        assert self._journal is not None
        line = _line({key: v if math.isfinite(v) else json.dumps(v) for key, v in row.items()})
        self._size = self._journal.append(line)
        self._last_size, self._last_checksum = len(line), zlib.crc32(line)

    @property
    def size(self) -> int:
        """The bytes written so far."""
        return self._size

    def read(self, start: int, about: int) -> bytes:
        """Return whole lines from the byte `start` on, of `about` that many bytes."""
        assert self._journal is not None
        with self._journal.open() as file:
            file.seek(start)
            return file.read(about) + file.readline()

    def __iter__(self) -> Iterator[Row]:
        for line in _text_lines(self._journal) if self._journal else ():
            try:
                row = {
                    k: float(v) if isinstance(v, str) else v for k, v in json.loads(line).items()
                }
            except (ValueError, AttributeError):
                raise ValueError(
                    f"{self.path} has a line that is no row: {line.strip()[:60]!r}. Remove it."
                ) from None
            yield row

    def sync(self) -> None:
        """Have the rows stored before anything that is committed later."""
        if self._journal is not None:
            self._journal.sync()

    def close(self) -> None:
        """Leave the rows in one ordinary file."""
        if self._journal is not None:
            self._journal.close()

    def state_dict(self) -> dict[str, Any]:
        """Return where the file ends, and how to recognise its last row."""
        return {"size": self._size, "last_row": [self._last_size, self._last_checksum]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take a saved end, for `open` or `go_back`."""
        self._size, (self._last_size, self._last_checksum) = state["size"], state["last_row"]
        self._restored = True


def _line(row: Any) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _text_lines(journal: Journal) -> Generator[str, None, None]:
    if journal.size:
        with io.TextIOWrapper(journal.open(), "utf-8-sig", "surrogateescape") as file:
            yield from (line for line in file if line.strip())


def _tidy_lines(journal: Journal) -> Generator[bytes, None, None]:
    """Yield each row as it was first written, and any other line as it is."""
    for line in _text_lines(journal):
        try:
            tidy = _line(json.loads(line))
        except ValueError:
            tidy = line.encode(errors="surrogateescape")
        yield tidy
