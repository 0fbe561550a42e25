"""The folder of a run, its lock, and the writer that ppe's extensions save through."""

import contextlib
from pathlib import Path

import torch.distributed as dist

from ppx_hooks import storage
from ppx_hooks._support.internals.ppe_core import writing
from ppx_hooks.storage import Location, Lock, PathOrUrl
from ppx_hooks.storage.diversion import diversion
from ppx_hooks.storage.local import LocalLocation
from ppx_hooks.storage.ppe_writer import ObjectWriter
from ppx_hooks.storage.remote.objects import ObjectLocation


class RunFolder:
    """Nothing is created until an extension asks for it.

    Attributes:
        path: A ``pathlib.Path`` for a local folder, and a `Location` for one in an object store.
    """

    def __init__(self, out_dir: PathOrUrl, writer: writing.Writer | None) -> None:
        self._location = storage.output(getattr(writer, "out_dir", None) or out_dir)
        if diversion() is not None:  # In a rehearsal, it would write into the real folder.
            writer = None
        local = self._location.path if isinstance(self._location, LocalLocation) else None
        self.path: Path | Location = local or self._location
        if local is None and writer is not None:
            if type(writer.fs) is type(writing.Writer().fs):
                raise ValueError(
                    f"This writer saves to the local disk, and cannot reach {self._location}. "
                    "Leave writer= out: the run's own uploads in the background."
                )
        self._writer = writer
        self._lock: Lock | None = None
        self._was_claimed = False

    def open(self) -> None:
        """Prepare for a run, which may be one that was closed and now goes on."""
        if self._writer is not None:
            self._writer.initialize(self.as_text())
        # Claiming a remote folder at once shows wrong credentials before the first update.
        is_first = not (dist.is_available() and dist.is_initialized() and dist.get_rank())
        if self._was_claimed or (self._location.is_remote and is_first):
            self.claim()

    def claim(self) -> None:
        """Create the folder, and keep other runs out of it until `close`."""
        if self._lock is None:
            self._lock, self._was_claimed = self._location.lock(), True

    def as_text(self) -> str:
        """Return the path or the URL as text. A local folder is created."""
        self._location.create_folder()
        return str(self._location)

    def writer(self) -> writing.Writer:
        """Return ppe's writer."""
        if self._writer is None:
            if isinstance(self._location, ObjectLocation):
                self._writer = ObjectWriter(self._location)
            else:
                self._writer = writing.SimpleWriter(out_dir=self.as_text())
            self._writer.initialize(self.as_text())
        return self._writer

    def close(self) -> None:
        """Finish the writer's work and the uploads, and let other runs in."""
        lock, self._lock = self._lock, None
        with contextlib.ExitStack() as stack:
            stack.callback(self._location.wait if lock is None else lock.release)
            if self._writer is not None:
                self._writer.finalize()
