"""The extension that each run of a rehearsal gets. It saves, takes notes, and kills the run."""

import json
import os
import signal
import sys
from typing import Any, NoReturn

from ppx_hooks.cli.rehearsal import variables
from ppx_hooks.cli.rehearsal.variables import Values
from ppx_hooks.data.trial import unseeded_order
from ppx_hooks.evaluation.evaluator import Evaluator
from ppx_hooks.extensions.base import extensions_of
from ppx_hooks.extensions.logs.rows import RowWriter
from ppx_hooks.extensions.saving.checkpoint import Checkpoint
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import Location
from ppx_hooks.triggers import get_trigger


class Director:
    """Follows ``plan.json`` in the rehearsal's `folder`, and writes ``<life>/rank_<n>.json``.

    The first life saves half-way and is killed at the end, so every later one resumes half-way.
    The script's limits stay as they are, since its schedules may depend on them.
    """

    name, phase, priority = "Rehearsal", "first", 10_000
    reports = False

    def __init__(self, folder: Location) -> None:
        self._plan = json.loads((folder / "plan.json").read_bytes())
        self._notes = folder / self._plan["life"]
        self._trace: dict[str, Any] = {"updates": {}, "problem": None, "overridden": None}
        self._save_at = self._end_at = -1
        self._before: dict[str, Values] = {}
        self._is_idle = False

    def preload(self, manager: ExtensionsManager) -> None:
        """Turn resuming on in a script that starts anew each time, to see what it would give."""
        for checkpoint in extensions_of(manager, Checkpoint):
            if self._plan["saved_at"] is not None and checkpoint.resume in (False, "fresh"):
                self._trace["overridden"], checkpoint.resume = repr(checkpoint.resume), True

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        if (self._notes / "done").exists():  # A launcher has restarted what was killed.
            _die()
        # The trial run of find_lr is no training, and leaves no trace in the run that follows.
        self._is_idle = any(entry.name == "find_lr" for entry in manager.entries)

    def before_init(self, manager: ExtensionsManager) -> None:
        """Silence the Checkpoints' triggers, and evaluate and log at the save and at the end."""
        self.preload(manager)
        for entry in manager.entries:
            if isinstance(entry.extension, Checkpoint):
                entry.trigger = get_trigger(lambda _: False)
            elif isinstance(entry.extension, Evaluator | RowWriter):
                entry.trigger |= lambda m: m.iteration in (self._save_at, self._end_at)
        for evaluator in extensions_of(manager, Evaluator):
            evaluator.shorten(self._plan["eval_batches"])

    def before_train(self, manager: ExtensionsManager) -> None:
        if self._is_idle:
            self._save_at = sys.maxsize
            return
        start, total, plan = manager.iteration, manager.total_iterations, self._plan
        self._save_at, self._end_at = plan["saved_at"], plan["ended_at"]
        if plan["saved_at"] is None:
            updates = plan["updates"] if total is None else min(plan["updates"], total - start)
            self._save_at, self._end_at = start + updates // 2, start + updates
            if updates < 2:
                self._end(manager, "The run has fewer than 2 updates to make. Raise its limit.")
        elif start != plan["saved_at"]:
            self._end(
                manager,
                f"The run saved at iteration {plan['saved_at']}, and its next start began at "
                f"{start}. If out_dir has the time or a random name in it, give it a fixed one.",
            )
        if not extensions_of(manager, Checkpoint):
            self._end(manager, "The run is never saved, so a kill loses it. Add ext.Checkpoint().")
        if plan["saved_at"] is None:
            self._check_order(manager)
        manager.at_cut(lambda _: self._note_variables(manager, "at_start"), phase="last")
        manager.at_last_cut(self._end_early, phase="first")

    def _check_order(self, manager: ExtensionsManager) -> None:
        """Read the start of the data twice, which only a rehearsal may do."""
        own = None if manager.loader is None else unseeded_order(manager.loader)
        if problem := next(filter(None, manager.ranks.exchange("the data's order", own)), None):
            self._end(manager, problem)

    def before_train_iter(self, manager: ExtensionsManager) -> None:
        if manager.iteration >= self._save_at:
            self._before = variables.inputs_of_update(manager)

    def after_train_iter(self, manager: ExtensionsManager) -> None:
        if manager.iteration == self._save_at:
            manager.at_cut(self._save, phase="last")
        elif manager.iteration > self._save_at:
            self._before |= variables.reports_of_update(manager)
            manager.at_cut(self._note_update, phase="first")

    def _save(self, manager: ExtensionsManager) -> None:
        extensions_of(manager, Checkpoint)[0].save(manager)
        self._note_variables(manager, "at_save")

    def _note_variables(self, manager: ExtensionsManager, moment: str) -> None:
        self._trace[moment], self._trace["weights"] = variables.of_script(manager)

    def _note_update(self, manager: ExtensionsManager) -> None:
        prefixes = tuple(f"{evaluator.prefix}/" for evaluator in extensions_of(manager, Evaluator))
        noted = self._before | variables.results_of_update(manager, prefixes)
        self._trace["updates"][manager.iteration] = noted
        if manager.iteration == self._end_at:
            self._end(manager)

    def _end_early(self, manager: ExtensionsManager) -> None:
        early = f"The run ended at iteration {manager.iteration}. Give a lower --updates."
        self._end(manager, None if self._trace["updates"] else early)

    def _end(self, manager: ExtensionsManager, problem: str | None = None) -> NoReturn:
        self._note_variables(manager, "at_end")
        self._trace |= {"problem": problem, "saved_at": self._save_at, "ended_at": self._end_at}
        (self._notes / f"rank_{manager.ranks.rank}.json").write_text(json.dumps(self._trace))
        manager.ranks.exchange("the end of a rehearsal", None)
        manager.ranks.on_main(
            "the end of a rehearsal", lambda: (self._notes / "done").write_text("")
        )
        _die()


def _die() -> NoReturn:
    """Nothing is closed, and nothing that the script does after training runs."""
    sys.stdout.flush()
    sys.stderr.flush()
    os.kill(os.getpid(), signal.SIGKILL)
    raise AssertionError("unreachable")
