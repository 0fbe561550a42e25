"""A JSON Lines file that goes back with its run."""

import io
import json
import math
import zlib
from collections.abc import Iterator
from typing import Any, ClassVar

from ppx_hooks.extensions.logs.rows import Row
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import Location


class RowFile:
    """A file of rows, which a resumed run cuts back to the last row that its checkpoint saw.

    JSON has no NaN or infinity, so those are written as text that ``float`` reads.

    Args:
        state: What `state_dict` gave, or `EMPTY` for a new file.
        keep_later: Whether to keep a copy of rows that come after that state's.

    Attributes:
        size: The bytes written so far.
    """

    EMPTY: ClassVar[dict[str, Any]] = {"size": 0, "last_row": [0, 0]}

    def __init__(
        self, manager: ExtensionsManager, path: Location, state: Any, keep_later: bool
    ) -> None:
        self.path, self.journal = path, path.journal()
        self.go_back(manager, state, keep_later)

    def go_back(self, manager: ExtensionsManager, state: Any, keep_later: bool) -> None:
        """Cut the file back to a state. One that another run wrote is copied aside first."""
        self.size: int = state["size"]
        self._last_row: list[int] = state["last_row"]  # Its length and its checksum.
        if self._is_as_written():
            if keep_later and self.journal.size > self.size:
                self._copy_aside(manager)
            return self.journal.rewind(self.size)
        # An editor may have saved the file with other spaces and line ends.
        lines = list(map(_as_written, self._lines()))
        count = next((n for n, line in enumerate(lines, 1) if _mark(line) == self._last_row), 0)
        if count < len(lines) and (keep_later or not count):
            self._copy_aside(manager)
        self.journal.close()
        self.path.write_bytes(content := b"".join(lines[:count]))
        self.journal, self.size = self.path.journal(), len(content)
        self._last_row = self._last_row if count else [0, 0]

    def _is_as_written(self) -> bool:
        length = self._last_row[0]
        if self.size and self.journal.size >= self.size:
            return _mark(self.read(self.size - length, length - 1)) == self._last_row
        return not self.size

    def _copy_aside(self, manager: ExtensionsManager) -> None:
        self.journal.close()
        self.path.copy(aside := self.path.parent.free_name(".old", self.path.name))
        whose = "an abandoned stretch" if manager.stage == "training" else "an earlier run"
        manager.say(f"{self.path} has rows of {whose}: kept as {aside.name}.")

    def append(self, row: Row) -> None:
        """Add a row. If this raises, the file and the state are as they were."""
        line = _line({key: v if math.isfinite(v) else json.dumps(v) for key, v in row.items()})
        self.size, self._last_row = self.journal.append(line), _mark(line)

    def read(self, start: int, about: int) -> bytes:
        """Return whole lines from the byte `start` on, of `about` that many bytes."""
        with self.journal.open() as file:
            file.seek(start)
            return file.read(about) + file.readline()

    def _lines(self) -> Iterator[str]:
        if self.journal.size:
            with io.TextIOWrapper(self.journal.open(), "utf-8-sig", "surrogateescape") as file:
                yield from (line for line in file if line.strip())

    def __iter__(self) -> Iterator[Row]:
        for line in self._lines():
            try:
                yield {k: float(v) if type(v) is str else v for k, v in json.loads(line).items()}
            except (ValueError, AttributeError):
                raise ValueError(
                    f"{self.path} has a line that is no row: {line.strip()[:60]!r}. Remove it."
                ) from None

    def state_dict(self) -> dict[str, Any]:
        """Return where the file ends, and how to recognise its last row."""
        return {"size": self.size, "last_row": self._last_row}


def _line(row: Any) -> bytes:
    return json.dumps(row).encode() + b"\n"


def _mark(line: bytes) -> list[int]:
    return [len(line), zlib.crc32(line)]


def _as_written(line: str) -> bytes:
    """Return a row as `append` writes it, and any other line as it is."""
    try:
        return _line(json.loads(line))
    except ValueError:
        return line.encode(errors="surrogateescape")
