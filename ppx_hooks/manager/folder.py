"""The folder of a run, its lock, and the writer that ppe's extensions save through."""

import os
from pathlib import Path

from pytorch_pfn_extras import writing

from ppx_hooks.storage.files import FolderLock


class RunFolder:
    """Nothing is created until an extension asks for it."""

    def __init__(self, out_dir: str | os.PathLike[str], writer: writing.Writer | None) -> None:
        self.path = Path(getattr(writer, "out_dir", None) or out_dir).expanduser()
        self._writer = writer
        self._lock: FolderLock | None = None
        self._was_claimed = False

    def open(self) -> None:
        """Prepare for a run, which may be one that was closed and now goes on."""
        if self._writer is not None:
            self._writer.initialize(self.as_text())
        if self._was_claimed:
            self.claim()

    def claim(self) -> None:
        """Create the folder, and keep other runs out of it until `close`."""
        if self._lock is None:
            self._lock, self._was_claimed = FolderLock(self.path), True

    def as_text(self) -> str:
        """Create the folder, and return its path as text."""
        self.path.mkdir(parents=True, exist_ok=True)
        return str(self.path)

    def writer(self) -> writing.Writer:
        """Return ppe's writer."""
        if self._writer is None:
            self._writer = writing.SimpleWriter(out_dir=self.as_text())
            self._writer.initialize(self.as_text())
        return self._writer

    def close(self) -> None:
        """Finish the writer's work, and let other runs in."""
        lock, self._lock = self._lock, None
        try:
            if self._writer is not None:
                self._writer.finalize()
        finally:
            if lock is not None:
                lock.release()
