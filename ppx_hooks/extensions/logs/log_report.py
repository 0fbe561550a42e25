"""LogReport: a run's rows in a JSON Lines file."""

import json
import math
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ppx_hooks.extensions.logs.rows import Row, RowWriter
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import files


class RowFile:
    """A JSON Lines file that a resumed run cuts back to where its checkpoint saw it.

    JSON has no NaN or infinity, so those are written as text that ``float`` reads.
    """

    def __init__(self) -> None:
        self.path: Path | None = None
        self._restored = False
        self._size = self._last_size = self._last_checksum = 0

    def open(self, manager: ExtensionsManager, path: Path) -> None:
        """Continue the file at `path`. One that another run wrote is renamed, not overwritten."""
        self.path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and (size := path.stat().st_size):
            continued = self._is_continued(path)
            # After a crash the rows past the checkpoint come again. Any others must not be lost.
            if not (manager.resumed_in_place and self._restored and (continued or not self._size)):
                if not continued or size > self._size:
                    aside = files.set_aside(path)
                    manager.say(f"{path} has rows of an earlier run: kept as {aside.name}.")
                    if continued:
                        shutil.copyfile(aside, path)
            if continued:
                os.truncate(path, self._size)
                return
        path.write_bytes(b"")
        self._size = self._last_size = self._last_checksum = 0

    def _is_continued(self, path: Path) -> bool:
        with path.open("rb") as file:
            file.seek(self._size - self._last_size)
            return self._size > 0 and zlib.crc32(file.read(self._last_size)) == self._last_checksum

    def append(self, row: Row) -> None:
        """Add a row."""
        assert self.path is not None
        safe = {key: v if math.isfinite(v) else json.dumps(v) for key, v in row.items()}
        line = json.dumps(safe).encode() + b"\n"
        with self.path.open("ab") as file:
            file.write(line)
        self._size += len(line)
        self._last_size, self._last_checksum = len(line), zlib.crc32(line)

    def __iter__(self) -> Iterator[Row]:
        if self.path is not None:
            with self.path.open("rb") as file:
                for line in file:
                    yield {
                        k: float(v) if isinstance(v, str) else v
                        for k, v in json.loads(line).items()
                    }

    def sync(self) -> None:
        """Wait until the rows are on the disk."""
        if self.path is not None:
            files.sync(self.path)

    def state_dict(self) -> dict[str, Any]:
        """Return where the file ends, and how to recognise it."""
        return {"size": self._size, "last_row": [self._last_size, self._last_checksum]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take a saved end, for `open`."""
        self._size, (self._last_size, self._last_checksum) = state["size"], state["last_row"]
        self._restored = True


class LogReport(RowWriter):
    """Appends a row of means to ``<out_dir>/log.jsonl`` each time its trigger fires.

    Args:
        keys: The keys to log. By default, all.
        filename: The file, within `out_dir`. A second LogReport writes ``log_1.jsonl``.
    """

    same_on_all_ranks = True

    def __init__(
        self,
        keys: str | Iterable[str] | None = None,
        filename: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(keys)
        self._filename = filename
        self._file = RowFile()

    def _path(self, manager: ExtensionsManager) -> Path:
        if self._filename is not None:
            return manager.out_dir / self._filename
        logs = [
            e.extension
            for e in sorted(manager.entries, key=lambda e: e.number)
            if isinstance(e.extension, LogReport)
        ]
        number = [log for log in dict.fromkeys(logs) if log._filename is None].index(self)
        return manager.out_dir / (f"log_{number}.jsonl" if number else "log.jsonl")

    def initialize(self, manager: ExtensionsManager) -> None:
        super().initialize(manager)
        for entry in manager.entries:
            other = entry.extension
            if isinstance(other, LogReport) and other is not self:
                if other._path(manager).resolve() == self._path(manager).resolve():
                    raise ValueError(
                        f"{self.name} and {entry.name} would both write {self._path(manager)}. "
                        "Give one another filename."
                    )

    def open(self, manager: ExtensionsManager) -> None:
        manager.claim_out_dir()
        self._file.open(manager, self._path(manager))

    def write(self, manager: ExtensionsManager, row: Row) -> None:
        self._file.append(row)

    @property
    def log(self) -> list[Row]:
        """The rows so far, read from the file."""
        return list(self._file)

    def sync_files(self) -> None:
        """Put the rows on the disk. A checkpoint's writer calls this first."""
        self._file.sync()

    def state_dict(self) -> dict[str, Any]:
        return self._file.state_dict()

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._file.load_state_dict(to_load)
