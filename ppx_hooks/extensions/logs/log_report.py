"""LogReport: a run's rows in a JSON Lines file."""

from collections.abc import Iterable
from typing import Any

from ppx_hooks import storage
from ppx_hooks.extensions.base import extensions_of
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
        self._file: Any = None  # A RowFile, on the rank that writes.
        self._loaded: dict[str, Any] | None = None  # A state that the file is yet to go back to.

    def _path(self, manager: ExtensionsManager) -> Location:
        if self._filename is not None:
            return storage.output(self._filename, manager.out_dir)
        unnamed = (log for log in extensions_of(manager, LogReport) if log._filename is None)
        own = manager.entry_of(self).number
        number = sum(manager.entry_of(log).number < own for log in unnamed)
        return storage.location(f"log_{number}.jsonl" if number else "log.jsonl", manager.out_dir)

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        super().after_hook_is_attached(manager)
        add_record(manager)

    def initialize(self, manager: ExtensionsManager) -> None:
        super().initialize(manager)
        path = self._path(manager)
        for other in extensions_of(manager, LogReport):
            if other is not self and other._path(manager).resolve() == path.resolve():
                raise ValueError(
                    f"{self.name} and {other.name} would both write {path}. Give one another "
                    "filename."
                )

    def open(self, manager: ExtensionsManager) -> None:
        out_dir, path = storage.location(manager.claim_out_dir()), self._path(manager)
        self._is_elsewhere = not path.is_within(out_dir)
        # After a crash the rows past the checkpoint come again. Any others must not be lost.
        come_again = manager.resumed_in_place and self._loaded is not None
        keep_later = self._keeps_abandoned_rows and not come_again
        self._file, self._loaded = RowFile(manager, path, self.state_dict(), keep_later), None

    def after_rollback(self, manager: ExtensionsManager) -> None:
        if self.writes(manager):
            self._file.go_back(manager, self.state_dict(), self._keeps_abandoned_rows)
            self._loaded = None

    def write(self, manager: ExtensionsManager, row: Row) -> None:
        self._file.append(row)

    @property
    def log(self) -> list[Row]:
        """The rows so far, read from the file."""
        return list(self._file or ())

    def sync_files(self) -> None:
        """Store the rows. A checkpoint's writer calls this first."""
        if self._file is not None:
            self._file.journal.sync()
            self._wait_for_upload()

    def finalize(self, manager: ExtensionsManager) -> None:
        if self._file is not None:
            self._file.journal.close()
            self._wait_for_upload()

    def _wait_for_upload(self) -> None:
        if self._is_elsewhere:  # Within `out_dir`, files are stored in the order of their changes.
            self._file.path.wait()

    def state_dict(self) -> dict[str, Any]:
        return self._loaded or (self._file.state_dict() if self._file else RowFile.EMPTY)

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._loaded = to_load
