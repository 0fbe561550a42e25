"""The watchdog's thread, which ends the process when the run hangs."""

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
from collections.abc import Callable
from typing import Any

from ppx_hooks._support.console.messages import printable
from ppx_hooks._support.internals.frames import frame_of
from ppx_hooks.extensions.recovery import lifeline
from ppx_hooks.extensions.recovery.events import Events
from ppx_hooks.extensions.recovery.stalls import Status, Stopwatch, Verdict, verdict_on
from ppx_hooks.manager import ExtensionsManager

#: That of the command ``timeout``.
EXIT_CODE = 124
_SECONDS_TO_WRITE = 10
_RUN_AT_WORK = ("/ppx_hooks/data/feed.py", "/ppx_hooks/manager/")


class Sentry:
    """Looks at the training thread every `period` seconds.

    Ranks post their status in the process group's store, since their own channels may be what
    hangs. The first that is overdue reads them all, and posts the verdict on which all exit.
    """

    def __init__(
        self,
        manager: ExtensionsManager,
        stopwatch: Stopwatch,
        events: Events,
        messages: Callable[[], int],
        period: float,
    ) -> None:
        self._manager, self._ranks, self._events = manager, manager.ranks, events
        self._stopwatch, self._messages, self._period = stopwatch, messages, period
        self._store: Any = self._ranks.group.get_group_store() if self._ranks.size > 1 else None
        self._watched, self._serial = threading.get_ident(), 0
        self._is_judge = False
        self._serials: list[list[int]] = []
        self._closed = threading.Event()
        faulthandler.register(lifeline.DUMP, file=2)
        arguments = [lifeline.__file__, str(os.getpid()), f"rank {self._ranks.rank}"]
        self._lifeline = subprocess.Popen(
            [sys.executable, "-I", "-S", *arguments], stdin=subprocess.PIPE, bufsize=0
        )
        self._thread = threading.Thread(target=self._watch, name="ppx_hooks watchdog", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._closed.wait(self._period):
            before, last = last, time.monotonic()
            status = self._look(min(last - before, 2 * self._period))
            with contextlib.suppress(OSError):  # A signal to the group may have ended it early.
                assert self._lifeline.stdin is not None
                self._lifeline.stdin.write(f"{2 * status.limit + 10 * self._period}\n".encode())
            if self._store is None:
                verdict = verdict_on([status])
            else:
                try:
                    verdict = self._confer(status)
                except RuntimeError:  # The store's host is gone, so this rank decides alone.
                    self._is_judge = True
                    verdict = self._alone(status)
            if verdict is not None:
                self._end(verdict)

    def _look(self, passed: float) -> Status:
        manager, frame = self._manager, frame_of(self._watched)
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

    def _confer(self, status: Status) -> Verdict | None:
        store, self._serial = self._store, self._serial + 1
        status.serial, status.messages = self._serial, self._messages()
        store.set(f"watchdog/{self._ranks.rank}", json.dumps(dataclasses.asdict(status)))
        if status.seconds and store.check(["watchdog/verdict"]):
            return Verdict(*json.loads(store.get("watchdog/verdict")))
        if not status.is_overdue:
            if self._is_judge:
                self._is_judge, self._serials = False, []
                store.set("watchdog/judge", "0")
            return None
        self._is_judge = self._is_judge or store.add("watchdog/judge", 1) == 1
        verdict = self._judge(status) if self._is_judge else None
        if verdict is None:
            self._stopwatch.excuse()
        else:
            store.set("watchdog/verdict", json.dumps(verdict._replace(stacks=[])))
        return verdict

    def _judge(self, own: Status) -> Verdict | None:
        keys = [f"watchdog/{rank}" for rank in range(self._ranks.size)]
        if not self._store.check(keys):
            return None
        everyone = [Status(**json.loads(text)) for text in self._store.multi_get(keys)]
        self._serials = [*self._serials[-3:], [status.serial for status in everyone]]
        if len(self._serials) < 4:  # It takes a few looks to tell who has fallen silent.
            return None
        for status, serial in zip(everyone, self._serials[0], strict=True):
            if status.serial == serial:
                status.is_silent, status.seconds = True, own.seconds
        return verdict_on(everyone)

    def _alone(self, status: Status) -> Verdict | None:
        if not status.is_overdue:
            return None
        rank, phase = self._ranks.rank, "collective" if status.is_in_message else status.phase
        text = f"Hang: rank {rank} stands still in phase '{phase}', and cannot reach the others."
        return Verdict(rank, phase, status.iteration, text, [status.stack])

    def _end(self, verdict: Verdict) -> None:
        """Say why, and exit. The training thread may hold any lock, so none is waited for."""
        if self._store is None or self._is_judge:
            lines = "\n".join([*verdict.stacks, f"ppx_hooks: {verdict.message}"]).split("\n")
            for line in ["", *lines]:
                os.write(2, f"{printable(line)}\n".encode())
        writer = threading.Thread(target=self._write_event, args=[verdict], daemon=True)
        writer.start()
        writer.join(_SECONDS_TO_WRITE)
        os._exit(EXIT_CODE)

    def _write_event(self, verdict: Verdict) -> None:
        rank, phase, iteration, message, _ = verdict
        with contextlib.suppress(OSError, RuntimeError):
            if self._ranks.is_main:
                self._events.write(
                    "hang", iteration, rank, message, phase=phase, number=time.time()
                )
                self._events.finalize(self._manager)
                self._events.wait()
                if self._store is not None:
                    self._store.set("watchdog/written", "")
            # The exit of any rank ends the others, so all give rank 0 time to write.
            while self._store is not None and not self._store.check(["watchdog/written"]):
                time.sleep(0.05)

    def close(self) -> None:
        """Stop watching."""
        self._closed.set()
        self._thread.join()
        self._lifeline.kill()
        self._lifeline.communicate()
        faulthandler.unregister(lifeline.DUMP)
