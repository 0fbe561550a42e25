"""TensorBoard's event files, written so that a resumed run can cut them back."""

import posixpath
import re
import struct
import threading
import time
from typing import Any

from tensorboardX import FileWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from ppx_hooks import storage
from ppx_hooks._support.internals.tensorboardx import RedirectedWriter
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import Journal, Location, names

# Each process of a run writes the next part. TensorBoard reads them in the order of their names.
_NAME = re.compile(r"events\.out\.tfevents\.([0-9]+)\.part([0-9]+)")


class EventFile(FileWriter):  # type: ignore[misc]
    """Takes the place of tensorboardX's file writer, whose queue loses events in a crash.

    Events go straight to the file. Those that come before `open` wait for it.
    """

    def __init__(self) -> None:
        self._folder = storage.location(".")
        self._journal: Journal | None = None
        self._is_elsewhere = False
        self._manager: ExtensionsManager | None = None
        self._early: list[Any] = []
        self._lock = threading.Lock()
        self.place: dict[str, int] | None = None

    def open(
        self,
        manager: ExtensionsManager,
        folder: Location,
        saved: dict[str, int] | None,
        keep_later: bool,
    ) -> bool:
        """Start a new part after the `saved` place. Return whether earlier parts lead up to it.

        Events after that place are cut. With `keep_later`, a copy of them is kept.
        """
        if self._journal is not None:
            self._journal.close()
        run = time.time_ns() if saved is None else saved["run"]
        found = {p: match for p in folder.iterdir() if (match := _NAME.fullmatch(p.name))}
        parts = {int(match[2]): path for path, match in found.items() if int(match[1]) == run}
        others = [path for path in found if path not in parts.values()]
        _put_away(manager, folder, others, move=True)
        ends = {} if saved is None else _beyond(parts, saved["part"], saved["size"])
        # A branch or a copy of the run may have written here since, and its events will not recur.
        out_dir, marker = storage.location(manager.out_dir), folder / ".last_run"
        own = names.short_hash(posixpath.relpath(f"/{out_dir.resolve()}", f"/{folder.resolve()}"))
        wrote_last = marker.is_file() and marker.read_bytes() == own.encode()
        if ends and (keep_later or not wrote_last):
            _put_away(manager, folder, list(parts.values()), move=False)
        if not wrote_last:
            marker.write_text(own)
        for journal, end in ends.items():
            journal.rewind(end)
        part = max([*parts, saved["part"] if saved else -1]) + 1
        self._manager, self._folder = manager, folder
        self._is_elsewhere = not folder.is_within(out_dir)
        self._journal = (folder / f"events.out.tfevents.{run}.part{part:06}").journal()
        self._journal.rewind(0)
        self.place = {"run": run, "part": part, "size": 0}
        self.add_event(Event(file_version="brain.Event:2"), 0)
        # A TensorBoard that is running has read what was cut. A start tells it to forget that,
        # unless it is the first start that it sees.
        if ends or not parts:
            start = Event(session_log=SessionLog(status=SessionLog.START))
            self.add_event(start, manager.iteration + 1 if ends else 0)
        early, self._early = self._early, []
        for event in early:
            self.add_event(*event)
        return bool(parts)

    def mute(self, manager: ExtensionsManager, folder: Location) -> None:
        """Drop all events, on a rank that does not write."""
        self._manager, self._folder, self._early = manager, folder, []

    def add_event(self, event: Any, step: int | None = None, walltime: float | None = None) -> None:
        """Append an event. Its step is the run's iteration, unless one is given."""
        if self._manager is None:
            self._early.append((event, step, walltime))
        elif self._journal is not None and self.place is not None:
            event.step = self._manager.iteration if step is None else int(step)
            event.wall_time = time.time() if walltime is None else walltime
            data = event.SerializeToString()
            pieces = struct.pack("<Q", len(data)), data
            record = b"".join(p + struct.pack("<I", masked_crc32c(p)) for p in pieces)
            with self._lock:
                self.place["size"] = self._journal.append(record)

    def get_logdir(self) -> str:
        """Return the folder of the files."""
        if self._manager is None:
            raise RuntimeError("This needs TensorBoard's folder. Call it once the run has started.")
        if self._folder.is_remote:
            raise RuntimeError(
                f"This method of tensorboardX writes local files, and cannot reach {self._folder}. "
                "Give TensorBoard a local log_dir."
            )
        return str(self._folder)

    def sync(self) -> None:
        """Have the events stored before a checkpoint that is committed later."""
        if self._journal is not None:
            self._journal.sync()
            if self._is_elsewhere:
                self._folder.wait()

    def flush(self) -> None:
        """Store the events. Scripts call this in their loops, so an upload is not waited for."""
        if self._journal is not None:
            self._journal.sync()

    def close(self) -> None:
        """Wait until the events are in one ordinary file. More can still be added afterwards."""
        if self._journal is not None:
            self._journal.close()
            self._folder.wait()


class BoardWriter(RedirectedWriter):
    """tensorboardX's `SummaryWriter`, on an `EventFile`."""

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: dict[str, float],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Write each value as ``<main_tag>/<tag>``, where tensorboardX would start other runs."""
        for tag, value in tag_scalar_dict.items():
            self.add_scalar(f"{main_tag}/{tag}", value, global_step, walltime)


def _beyond(parts: dict[int, Location], last: int, size: int) -> dict[Journal, int]:
    """Return the files that go on after a place, each with the size that it had there."""
    # Later parts stay as empty files: a running TensorBoard stalls if the one it reads is gone.
    ends = {path.journal(): size if n == last else 0 for n, path in parts.items() if n >= last}
    for journal in ends:
        journal.close()  # A killed run has left it open.
    return {journal: end for journal, end in ends.items() if journal.size > end}


def _put_away(
    manager: ExtensionsManager, folder: Location, paths: list[Location], move: bool
) -> None:
    """Keep an earlier run's files in a subfolder, which TensorBoard shows as a run of its own."""
    if paths:
        aside = folder.free_name("old")
        for path in paths:
            path.journal().close()
            (path.move if move else path.copy)(aside / path.name)
        manager.say(f"{folder} has the events of an earlier run: kept in {aside.name}.")
