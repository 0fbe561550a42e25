"""TensorBoard's event files, written so that a resumed run can cut them back."""

import itertools
import os
import re
import shutil
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboardX import FileWriter, SummaryWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import files

# Each process of a run writes the next part. TensorBoard reads them in the order of their names.
_NAME = re.compile(r"events\.out\.tfevents\.([0-9]+)\.part([0-9]+)")


class EventFile(FileWriter):  # type: ignore[misc]
    """Takes the place of tensorboardX's file writer, whose queue loses events in a crash.

    Events go straight to the file. Those that come before `open` wait for it.
    """

    def __init__(self) -> None:
        self._folder = Path()
        self._path: Path | None = None
        self._manager: ExtensionsManager | None = None
        self._early: list[Any] = []
        self._lock = threading.Lock()
        self.place: dict[str, int] | None = None

    def open(self, manager: ExtensionsManager, folder: Path, saved: dict[str, int] | None) -> bool:
        """Start a new part after the `saved` place. Return whether earlier parts lead up to it."""
        folder.mkdir(parents=True, exist_ok=True)
        run = time.time_ns() if saved is None else saved["run"]
        found = {p: match for p in folder.iterdir() if (match := _NAME.fullmatch(p.name))}
        parts = {int(match[2]): path for path, match in found.items() if int(match[1]) == run}
        _put_away(manager, folder, [path for path in found if path not in parts.values()])
        ends = {} if saved is None else _beyond(parts, saved["part"], saved["size"])
        # After a crash the events past the checkpoint come again. Any others must not be lost, and
        # a branch or a copy of the run may have written here since.
        marker = folder / ".last_run"
        own = files.token(Path(os.path.relpath(manager.out_dir.resolve(), folder.resolve())))
        wrote_last = marker.exists() and marker.read_bytes() == own.encode()
        if ends and not (manager.resumed_in_place and wrote_last):
            _put_away(manager, folder, list(parts.values()), shutil.copyfile)
        if not wrote_last:
            with files.atomic(marker) as file:
                file.write(own.encode())
        for path, end in ends.items():
            os.truncate(path, end)
        part = max([*parts, saved["part"] if saved else -1]) + 1
        self._manager, self._folder = manager, folder
        self._path = folder / f"events.out.tfevents.{run}.part{part:06}"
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

    def mute(self, manager: ExtensionsManager, folder: Path) -> None:
        """Drop all events, on a rank that does not write."""
        self._manager, self._folder, self._early = manager, folder, []

    def add_event(self, event: Any, step: int | None = None, walltime: float | None = None) -> None:
        """Append an event. Its step is the run's iteration, unless one is given."""
        if self._manager is None:
            self._early.append((event, step, walltime))
        elif self._path is not None and self.place is not None:
            event.step = self._manager.iteration if step is None else int(step)
            event.wall_time = time.time() if walltime is None else walltime
            data = event.SerializeToString()
            pieces = struct.pack("<Q", len(data)), data
            record = b"".join(p + struct.pack("<I", masked_crc32c(p)) for p in pieces)
            with self._lock, self._path.open("ab") as file:
                file.write(record)
                self.place["size"] += len(record)

    def get_logdir(self) -> str:
        """Return the folder of the files."""
        if self._manager is None:
            raise RuntimeError("This needs TensorBoard's folder. Call it once the run has started.")
        return str(self._folder)

    def flush(self) -> None:
        """Wait until the events are on the disk."""
        if self._path is not None:
            files.sync(self._path)

    def close(self) -> None:
        """Do nothing: the file is open only while an event is written."""


class Writer(SummaryWriter):  # type: ignore[misc]
    """tensorboardX's `SummaryWriter`, on an `EventFile`."""

    all_writers: Any

    def __init__(self, file: EventFile) -> None:
        self._file = file
        super().__init__(logdir=".")

    def _get_file_writer(self) -> EventFile:
        self.file_writer, self.all_writers = self._file, self.all_writers or {"": self._file}
        return self._file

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


def _beyond(parts: dict[int, Path], last: int, size: int) -> dict[Path, int]:
    """Return the files that go on after a place, each with the size that it had there."""
    # Later parts stay as empty files: a running TensorBoard stalls if the one it reads is gone.
    ends = {path: size if part == last else 0 for part, path in parts.items() if part >= last}
    return {path: end for path, end in ends.items() if path.stat().st_size > end}


def _put_away(
    manager: ExtensionsManager,
    folder: Path,
    paths: list[Path],
    move: Callable[[Path, Path], object] = Path.rename,
) -> None:
    """Keep an earlier run's files in a subfolder, which TensorBoard shows as a run of its own."""
    if paths:
        aside = next(p for n in itertools.count(1) if not (p := folder / f"old{n}").exists())
        aside.mkdir()
        for path in paths:
            move(path, aside / path.name)
        manager.say(f"{folder} has the events of an earlier run: kept in {aside.name}.")
