"""What the watcher does for a `Watchdog`: find the rank that hangs, say so, and end the process."""

import collections
import contextlib
import dataclasses
import json
import math
import os
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from ppx_hooks._support.console.messages import printable
from ppx_hooks._support.console.secrets import masked
from ppx_hooks._support.internals.frames import frame_of
from ppx_hooks.distributed.watcher import Watcher
from ppx_hooks.extensions.hangs.lifeline import Lifeline
from ppx_hooks.extensions.hangs.stalls import StallTimer, Status
from ppx_hooks.extensions.recovery.events import Events
from ppx_hooks.manager import ExtensionsManager

_EXIT_CODE = 124  # That of the command `timeout`.
_SECONDS_TO_WRITE = 10
_LOOKS_TO_HEAR_ALL = 4
_RUN_AT_WORK = ("/ppx_hooks/data/", "/ppx_hooks/manager/")


class Hang(NamedTuple):
    """The rank at fault, unless there are several or all wait for each other, and what to say."""

    rank: int | None
    phase: str
    iteration: int
    text: str
    stacks: Sequence[str] = ()


class Sentry:
    """Times the thread that makes it.

    Each rank posts its status. The first that is overdue becomes the judge: it reads them all, and
    posts the hang on which all exit.
    """

    def __init__(
        self, manager: ExtensionsManager, watcher: Watcher, timer: StallTimer, events: Events
    ) -> None:
        self._manager, self._watcher, self._timer, self._events = manager, watcher, timer, events
        self._ranks, self._thread = manager.ranks, threading.get_ident()
        self._looks, self._is_judge = 0, False
        self._serials: collections.deque[list[int]] = collections.deque(maxlen=_LOOKS_TO_HEAR_ALL)
        self.lifeline = Lifeline(f"rank {self._ranks.rank}")

    def look(self) -> None:
        """Exit if the run hangs."""
        status, store, hang = self._status(), self._watcher.store, None
        self.lifeline.renew(2 * status.limit + 10 * self._watcher.period)
        if store is not None:
            hang = self._confer(store, status)
        elif status.is_overdue and self._ranks.size == 1:
            hang = hang_among([status])
        elif status.is_overdue:
            rank, phase = self._ranks.rank, "collective" if status.is_in_message else status.phase
            text = f"rank {rank} stands still in phase '{phase}', and cannot reach the others"
            hang = Hang(rank, phase, status.iteration, text, [status.stack])
        if hang is not None:
            self._exit(hang)

    def _status(self) -> Status:
        manager, watcher, frame = self._manager, self._watcher, frame_of(self._thread)
        is_ending = manager.stopped or manager.stage != "training"
        status = self._timer.look(watcher.period, frame, manager.iteration, is_ending)
        self._looks += 1
        status.serial, status.messages = self._looks, watcher.messages()
        is_watched = manager.stage != "starting"
        if manager.trainer is None and not (status.phase == "step" and manager.error is None):
            # The script may have left its loop for good, and be free to do anything.
            files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
            is_watched &= any(part in file for file in files for part in _RUN_AT_WORK)
        if not is_watched:
            self._timer.reset()
            status.limit = math.inf
        return status

    def _confer(self, store: Any, status: Status) -> Hang | None:
        self._watcher.post("status", dataclasses.asdict(status))
        if status.seconds and store.check(["hang"]):
            return Hang(*json.loads(store.get("hang")))
        if not status.is_overdue:
            if self._is_judge:
                self._is_judge = False
                self._serials.clear()
                store.set("judge", "0")
            return None
        self._is_judge = self._is_judge or store.add("judge", 1) == 1
        hang = self._judge(status) if self._is_judge else None
        if hang is None:
            self._timer.is_typical = False  # This wait is for another rank's first slow work.
        else:
            store.set("hang", json.dumps(hang._replace(stacks=[])))
        return hang

    def _judge(self, own: Status) -> Hang | None:
        everyone = [Status(**s) for s in self._watcher.read("status", range(self._ranks.size))]
        self._serials.append([status.serial for status in everyone])
        if len(self._serials) < _LOOKS_TO_HEAR_ALL or not self._serials[0]:
            return None
        for status, serial in zip(everyone, self._serials[0], strict=True):
            if status.serial == serial:
                status.is_silent, status.seconds = True, own.seconds
        return hang_among(everyone)

    def _exit(self, hang: Hang) -> None:
        """Say why, and exit. The training thread may hold any lock, so none is waited for."""
        message = (
            f"Hang after iteration {hang.iteration}: {hang.text}. Exiting, so that a restart goes "
            "on from the last checkpoint."
        )
        parts = [*hang.stacks, f"ppx_hooks: {message}"] if hang.stacks else []
        if (error := self._manager.error) is not None:  # The exit would hide it.
            story = "".join(traceback.format_exception(error))
            parts.append(f"Rank {self._ranks.rank} was ending after this error:\n{story}")
        for line in masked("\n".join(["", *parts])).split("\n") if parts else ():
            os.write(2, f"{printable(line)}\n".encode())
        writer = threading.Thread(target=self._write_event, args=[hang, message], daemon=True)
        writer.start()
        writer.join(_SECONDS_TO_WRITE)
        os._exit(_EXIT_CODE)

    def _write_event(self, hang: Hang, message: str) -> None:
        store, details = self._watcher.store, {"phase": hang.phase, "number": time.time()}
        with contextlib.suppress(OSError, RuntimeError):
            if self._ranks.is_main:
                self._events.write("hang", hang.iteration, hang.rank, message, **details)
                self._events.finalize(self._manager)
                self._events.path.wait()
                if store is not None:
                    store.set("written", "")
            # The exit of any rank ends the others, so all give rank 0 time to write.
            while store is not None and not store.check(["written"]):
                time.sleep(0.05)


def hang_among(everyone: Sequence[Status]) -> Hang | None:
    """Return who hangs. None if a rank that the others wait for is still within its limit."""
    fewest = min(status.messages for status in everyone)
    suspects = [rank for rank, status in enumerate(everyone) if status.is_silent] or [
        rank for rank, s in enumerate(everyone) if s.messages == fewest and not s.is_in_message
    ]
    if not all(everyone[rank].is_overdue for rank in suspects):
        return None
    stacks = [_stack_of(rank, status, rank not in suspects) for rank, status in enumerate(everyone)]
    if not suspects:
        first = max(everyone, key=lambda status: status.seconds)
        text = f"every rank has waited in a collective for {first.seconds:.0f} s"
        return Hang(None, "collective", first.iteration, text, stacks)
    first, rank = everyone[suspects[0]], suspects[0] if len(suspects) == 1 else None
    who = f"ranks {suspects[:8]} have" if rank is None else f"rank {rank} has"
    what = "given no sign of life" if first.is_silent else f"stood still in phase '{first.phase}'"
    text = f"{who} {what} for {first.seconds:.0f} s, beyond its limit of {first.limit:.0f} s"
    if len(suspects) < len(everyone):
        text += ", and the others wait in a collective"
    return Hang(rank, first.phase, first.iteration, text, stacks)


def _stack_of(rank: int, status: Status, waits: bool) -> str:
    phase = f"'collective' (within '{status.phase}')" if waits else f"'{status.phase}'"
    where = "silent since" if status.is_silent else "in"
    return f"Rank {rank}, {where} phase {phase}, for {status.seconds:.0f} s:\n{status.stack}"
