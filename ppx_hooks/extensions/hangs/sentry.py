"""Looks at the training thread, and ends the process when the run hangs."""

import contextlib
import dataclasses
import faulthandler
import json
import math
import os
import subprocess
import sys
import threading
import time
import traceback

from ppx_hooks._support.console.messages import printable
from ppx_hooks._support.console.secrets import masked
from ppx_hooks._support.internals.frames import frame_of
from ppx_hooks.distributed import lookout
from ppx_hooks.extensions.hangs import lifeline
from ppx_hooks.extensions.hangs.stalls import Hang, StallTimer, Status, hang_among
from ppx_hooks.extensions.recovery.events import Events
from ppx_hooks.manager import ExtensionsManager

#: That of the command ``timeout``.
EXIT_CODE = 124
_SECONDS_TO_WRITE = 10
_LOOKS_TO_HEAR_ALL = 4
_RUN_AT_WORK = ("/ppx_hooks/data/", "/ppx_hooks/manager/")


class Sentry:
    """Looks every `period` seconds. Without a `board`, the process is the whole run.

    Ranks post their status on the board. The first that is overdue becomes the judge: it reads them
    all, and posts the hang on which all exit.
    """

    def __init__(
        self,
        manager: ExtensionsManager,
        stopwatch: StallTimer,
        events: Events,
        board: lookout.Board | None,
        period: float,
    ) -> None:
        self._manager, self._ranks, self._events = manager, manager.ranks, events
        self._stopwatch, self._board, self._period = stopwatch, board, period
        self._watched, self._last_look = threading.get_ident(), time.monotonic()
        self._serial, self._is_judge = 0, board is None
        self._serials: list[list[int]] = []
        faulthandler.register(lifeline.DUMP, file=2)
        arguments = [lifeline.__file__, str(os.getpid()), f"rank {self._ranks.rank}"]
        self._lifeline = subprocess.Popen(
            [sys.executable, "-I", "-S", *arguments], stdin=subprocess.PIPE, bufsize=0
        )
        self._stop_looking = lookout.every(period, self._look)

    def _look(self) -> None:
        status = self._status()
        with contextlib.suppress(OSError):  # A signal to the group may have ended it early.
            assert self._lifeline.stdin is not None
            self._lifeline.stdin.write(f"{2 * status.limit + 10 * self._period}\n".encode())
        try:
            hang = self._confer(self._board, status) if self._board else hang_among([status])
        except RuntimeError:  # The store's host is gone, so this rank decides alone.
            self._is_judge, hang = True, self._cut_off(status)
        if hang is not None:
            self._exit(hang)

    def _status(self) -> Status:
        manager, frame = self._manager, frame_of(self._watched)
        before, self._last_look = self._last_look, time.monotonic()
        passed = min(self._last_look - before, 2 * self._period)  # It may have been suspended.
        is_ending = manager.stopped or manager.stage != "training"
        status = self._stopwatch.look(passed, frame, manager.iteration, is_ending)
        is_watched = manager.stage != "starting"
        if manager.trainer is None and not (status.phase == "step" and manager.error is None):
            # The script may have left its loop for good, and be free to do anything.
            files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
            is_watched &= any(part in file for file in files for part in _RUN_AT_WORK)
        if not is_watched:
            self._stopwatch.reset()
            status.limit = math.inf
        return status

    def _confer(self, board: lookout.Board, status: Status) -> Hang | None:
        store, self._serial = board.store, self._serial + 1
        status.serial, status.messages = self._serial, board.messages()
        board.post(dataclasses.asdict(status))
        if status.seconds and store.check(["watchdog/hang"]):
            return Hang(*json.loads(store.get("watchdog/hang")))
        if not status.is_overdue:
            if self._is_judge:
                self._is_judge, self._serials = False, []
                store.set("watchdog/judge", "0")
            return None
        self._is_judge = self._is_judge or store.add("watchdog/judge", 1) == 1
        hang = self._judge(board, status) if self._is_judge else None
        if hang is None:
            self._stopwatch.learn_nothing()  # This wait is for another rank's first slow work.
        else:
            store.set("watchdog/hang", json.dumps(hang._replace(stacks=[])))
        return hang

    def _judge(self, board: lookout.Board, own: Status) -> Hang | None:
        if (posted := board.read(range(self._ranks.size))) is None:
            return None
        everyone = [Status(**fields) for fields in posted]
        self._serials = [*self._serials[1 - _LOOKS_TO_HEAR_ALL :], [s.serial for s in everyone]]
        if len(self._serials) < _LOOKS_TO_HEAR_ALL:
            return None
        for status, serial in zip(everyone, self._serials[0], strict=True):
            if status.serial == serial:
                status.is_silent, status.seconds = True, own.seconds
        return hang_among(everyone)

    def _cut_off(self, status: Status) -> Hang | None:
        if not status.is_overdue:
            return None
        rank, phase = self._ranks.rank, "collective" if status.is_in_message else status.phase
        text = f"Hang: rank {rank} stands still in phase '{phase}', and cannot reach the others."
        return Hang(rank, phase, status.iteration, text, [status.stack])

    def _exit(self, hang: Hang) -> None:
        """Say why, and exit. The training thread may hold any lock, so none is waited for."""
        parts = [*hang.stacks, f"ppx_hooks: {hang.message}"] if self._is_judge else []
        if (error := self._manager.error) is not None:  # The exit would hide it.
            story = "".join(traceback.format_exception(error))
            parts.append(f"Rank {self._ranks.rank} was ending after this error:\n{story}")
        for line in masked("\n".join(["", *parts])).split("\n") if parts else ():
            os.write(2, f"{printable(line)}\n".encode())
        writer = threading.Thread(target=self._write_event, args=[hang], daemon=True)
        writer.start()
        writer.join(_SECONDS_TO_WRITE)
        os._exit(EXIT_CODE)

    def _write_event(self, hang: Hang) -> None:
        rank, phase, iteration, message, _ = hang
        with contextlib.suppress(OSError, RuntimeError):
            if self._ranks.is_main:
                self._events.write(
                    "hang", iteration, rank, message, phase=phase, number=time.time()
                )
                self._events.finalize(self._manager)
                self._events.wait()
                if self._board:
                    self._board.store.set("watchdog/written", "")
            # The exit of any rank ends the others, so all give rank 0 time to write.
            while self._board and not self._board.store.check(["watchdog/written"]):
                time.sleep(0.05)

    def close(self) -> None:
        """Stop watching."""
        self._stop_looking()
        self._lifeline.kill()
        self._lifeline.communicate()
        faulthandler.unregister(lifeline.DUMP)
