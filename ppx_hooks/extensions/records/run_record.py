"""RunRecord: the entry that comes with any extension that writes to `out_dir`."""

import collections
import contextlib
import sys
import time
from typing import Any, Protocol

import psutil

from ppx_hooks import storage
from ppx_hooks.evaluation.evaluator import Evaluator
from ppx_hooks.extensions.base import StockExtension, charged_to
from ppx_hooks.extensions.records.life import Life, outcome_of
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.entries import Call, Entry
from ppx_hooks.records.files import Document
from ppx_hooks.records.goodput import (
    CHECKPOINTS,
    EVALUATION,
    REDONE,
    STARTUP,
    UPDATES,
    GoodputClock,
)
from ppx_hooks.storage import Location
from ppx_hooks.triggers import ManualTrigger, OnceTrigger

_RATE_SECONDS = 3600  # The rate is that of the last hour, which takes in evaluations and saves.


class Saves(Protocol):
    """What the record needs of a `Checkpoint`."""

    folder: Location
    suffix: str

    def save(self, manager: ExtensionsManager) -> Location:
        """Save at a cut, and return the checkpoint."""


class RunRecord(StockExtension):
    """Keeps ``run.json`` and ``status.json``, and carries out ``ppx save`` and ``ppx stop``.

    It is called after the first update of a life, and when a request has come. An ordinary
    iteration does not call it: a thread reads the counters.

    Attributes:
        checkpoints: The run's `Checkpoint` extensions, which add themselves.
    """

    phase = "last"
    needs_all_ranks = same_on_all_ranks = replicated = True
    reports = False
    _is_first_in_process = True

    def __init__(self) -> None:
        self._asked = ManualTrigger()
        self.trigger = OnceTrigger(call_on_resume=True) | self._asked
        self.checkpoints: list[Saves] = []
        self._life: Life | None = None
        self._stopwatch: GoodputClock | None = None
        self._kept_offset = 0.0  # The seconds of kept updates, less those of this life's updates.

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        self._start_clock()
        manager.wrap_calls(self._timed)
        manager.at_last_cut(lambda _: self._switch(CHECKPOINTS), phase="first")
        manager.at_last_cut(lambda _: self._switch(STARTUP), phase="last")
        if self.checkpoints:
            manager.at_interruption(lambda _: self._switch(CHECKPOINTS))

    def initialize(self, manager: ExtensionsManager) -> None:
        if self._stopwatch is None:  # The run has ended once in this process, and goes on.
            self._start_clock()

    # The clock.

    def _start_clock(self) -> None:
        """Count from the start of the process for a script's first run, and otherwise from now."""
        self._started = now = time.time()
        if RunRecord._is_first_in_process and hasattr(sys.modules["__main__"], "__file__"):
            self._started = min(psutil.Process().create_time(), now)
        RunRecord._is_first_in_process = False
        self._stopwatch = GoodputClock(since=now - self._started)
        self._samples: collections.deque[tuple[float, int]] = collections.deque()
        self._is_stopping = False

    def _switch(self, part: str) -> str:
        return self._stopwatch.switch(part) if self._stopwatch else part

    def _timed(self, entry: Entry | None, call: Call) -> Call:
        """Time evaluators, and charge each action of the cut, which has no entry, to saving."""
        if entry is not None and not isinstance(entry.extension, Evaluator):
            return call
        return charged_to(CHECKPOINTS if entry is None else EVALUATION, call, self._switch)

    def after_rollback(self, manager: ExtensionsManager) -> None:
        if self._stopwatch is not None and self._stopwatch.part == CHECKPOINTS:
            # A roll-back is an action of the cut, as a save is, but its time is lost work.
            self._stopwatch.switch(REDONE, ended_was=REDONE)
        self._samples = collections.deque([(time.monotonic(), manager.iteration)])

    def _kept(self) -> float:
        return self._kept_offset + (self._stopwatch.read()[UPDATES] if self._stopwatch else 0.0)

    def state_dict(self) -> dict[str, Any]:
        return {"update_seconds": self._kept()}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._kept_offset += to_load["update_seconds"] - self._kept()

    # The files.

    def run_id(self, manager: ExtensionsManager) -> str:
        """Return what identifies the run over all its lives. Call it on rank 0, after `restore`."""
        if self._life is None:
            manager.claim_out_dir()
            self._manager, self._first = manager, (manager.iteration, self._kept())
            self._moved = time.monotonic(), manager.iteration
            self._life = Life(manager, self._measure, self._asked.fire, bool(self.checkpoints))
            self._life.begin()
        return self._life.run_id

    def before_train(self, manager: ExtensionsManager) -> None:
        if manager.ranks.is_main:
            self.run_id(manager)

    def sync_files(self) -> None:
        """Write the status before each checkpoint, so that a kill never leaves an older one."""
        if (life := self._life) is not None:
            life.update_status()

    def _measure(self) -> tuple[Document, Document]:
        manager, now = self._manager, time.monotonic()
        iteration, seconds = manager.iteration, self._stopwatch.read() if self._stopwatch else {}
        if iteration != self._moved[1]:
            self._moved = now, iteration
        life = {
            "started": self._started,
            "ended": time.time(),
            "iterations": [self._first[0], iteration],
            "kept": [self._first[1], self._kept()],
            "seconds": seconds,
        }
        folder = f"{storage.location(manager.out_dir)}/"
        return life, {
            "epoch": manager.epoch,
            "max_epochs": None if manager.max_epochs is None else float(manager.max_epochs),
            "total_iterations": manager.total_iterations,
            "budgets": {u: [manager.totals.summed(u), n] for u, n in manager.totals.limits.items()},
            "rate": self._rate(now, iteration),
            "seconds_still": now - self._moved[0],
            "latest": {str(key): value for key, value in dict(manager.windows.latest).items()},
            "best": _bests(manager),
            "checkpoints": [[_relative(c.folder, folder), c.suffix] for c in self.checkpoints],
        }

    def _rate(self, now: float, iteration: int) -> float | None:
        """Return the iterations a second. The first sample is from after the first update."""
        if not (samples := self._samples):
            return None
        samples.append((now, iteration))
        then, before = samples.popleft() if now - samples[0][0] > _RATE_SECONDS else samples[0]
        return (iteration - before) / (now - then) if iteration > before else None

    def finalize(self, manager: ExtensionsManager) -> None:
        life, self._life = self._life, None
        if life is not None:
            outcome = ("stopped", "ppx stop") if self._is_stopping else outcome_of(manager)
            life.end(*outcome, is_idle=manager.iteration == self._first[0])
        self._kept_offset, self._stopwatch = self._kept(), None

    # Requests.

    def __call__(self, manager: ExtensionsManager) -> None:
        if self._stopwatch is not None and self._stopwatch.part != UPDATES:
            # The first update belongs to start-up: it waits for workers, and for any compiler.
            self._switch(UPDATES)
            self._samples.append((time.monotonic(), manager.iteration))
        waiting = self._life.waiting() if self._life and self.checkpoints else []
        if manager.ranks.any("a request from the command", bool(waiting)):
            manager.at_cut(self._answer, phase="last")

    def _answer(self, manager: ExtensionsManager) -> None:
        waiting = self._life.waiting() if self._life else []
        stops = manager.ranks.any("a request to stop", any(r.kind == "stop" for r in waiting))
        path = self.checkpoints[0].save(manager)
        if self._life is not None:
            self._life.answer(waiting, str(path))
        if stops and not manager.stopped:
            manager.say(f"ppx stop: saved {path}. Run the script again to go on.")
            self._is_stopping = True
            raise SystemExit(0)  # Any other status would have torchrun or a scheduler restart it.
        manager.say(f"ppx save: saved {path}.")


def _relative(path: Location, folder: str) -> str:
    """Make a path relative to the run's folder, which may move, or absolute if it is outside."""
    return str(path).removeprefix(folder) if str(path).startswith(folder) else str(path.resolve())


def _bests(manager: ExtensionsManager) -> dict[str, Any]:
    """Return the best value of each key that an extension watches, and so knows the mode of."""
    found: dict[str, Any] = {}
    for entry in manager.entries:
        # An extension of the script's may have a method of this name that means something else.
        best = None
        with contextlib.suppress(Exception):
            best = entry.optional("best_so_far")
        if isinstance(best, dict) and {"key", "mode", "value"} <= best.keys():
            found[best["key"]] = found.get(best["key"], {}) | best
    return {key: {k: v for k, v in best.items() if k != "key"} for key, best in found.items()}
