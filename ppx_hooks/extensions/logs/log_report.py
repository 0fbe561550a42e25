"""LogReport: a run's rows in a JSON Lines file."""

from collections.abc import Iterable
from typing import Any

from ppx_hooks import storage
from ppx_hooks.extensions.logs.row_file import RowFile
from ppx_hooks.extensions.logs.rows import Row, RowWriter
from ppx_hooks.extensions.safeguards import add_record
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import Location, PathOrUrl


class LogReport(RowWriter):
    """Appends a row of means to ``<out_dir>/log.jsonl`` each time its trigger fires.

    Args:
        keys: The keys to log. By default, all.
        filename: The file, within `out_dir`. A second LogReport writes ``log_1.jsonl``.
    """

    same_on_all_ranks = True
    reads_update = False
    _keeps_abandoned_rows = True

    def __init__(
        self,
        keys: str | Iterable[str] | None = None,
        filename: PathOrUrl | None = None,
    ) -> None:
        super().__init__(keys)
        self._filename = filename
        self._file = RowFile()
        self._elsewhere: Location | None = None  # The file, unless it is within `out_dir`.

    def _path(self, manager: ExtensionsManager) -> Location:
        if self._filename is not None:
            return storage.output(self._filename, manager.out_dir)
        logs = [
            e.extension
            for e in sorted(manager.entries, key=lambda e: e.number)
            if isinstance(e.extension, LogReport)
        ]
        number = [log for log in dict.fromkeys(logs) if log._filename is None].index(self)
        return storage.location(f"log_{number}.jsonl" if number else "log.jsonl", manager.out_dir)

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        super().after_hook_is_attached(manager)
        add_record(manager)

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
        path = self._path(manager)
        self._elsewhere = None if path.is_within(storage.location(manager.out_dir)) else path
        self._file.open(manager, path)

    def after_rollback(self, manager: ExtensionsManager) -> None:
        if self.writes(manager):
            self._file.go_back(manager, keep_later=self._keeps_abandoned_rows)

    def write(self, manager: ExtensionsManager, row: Row) -> None:
        self._file.append(row)

    @property
    def log(self) -> list[Row]:
        """The rows so far, read from the file."""
        return list(self._file)

    def sync_files(self) -> None:
        """Store the rows. A checkpoint's writer calls this first."""
        self._file.sync()
        if self._elsewhere is not None:
            self._elsewhere.wait()

    def finalize(self, manager: ExtensionsManager) -> None:
        self._file.close()
        if self._elsewhere is not None:
            self._elsewhere.wait()

    def state_dict(self) -> dict[str, Any]:
        return self._file.state_dict()

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._file.load_state_dict(to_load)
