"""Recover: skip what is bad, split what does not fit, and roll back what has diverged."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from ppx_hooks._support import arguments
from ppx_hooks._support.models import modules
from ppx_hooks.data import loaders
from ppx_hooks.data.failures import Tolerance
from ppx_hooks.evaluation.evaluator import Evaluator
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.recovery.anchors import Anchors
from ppx_hooks.extensions.recovery.copies import RecentCopy
from ppx_hooks.extensions.recovery.evaluations import Supervisor
from ppx_hooks.extensions.recovery.events import Events
from ppx_hooks.extensions.recovery.iterations import Iterations
from ppx_hooks.extensions.recovery.ledger import Record, ReplayPlan
from ppx_hooks.extensions.recovery.narrator import Narrator
from ppx_hooks.extensions.recovery.policy import Budgets, Policy
from ppx_hooks.extensions.safeguards import add_once
from ppx_hooks.extensions.saving.checkpoint import Checkpoint
from ppx_hooks.extensions.saving.keep_best import KeepBest
from ppx_hooks.extensions.training.guard import DivergenceCheck
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.update import RunStep
from ppx_hooks.step.handler import Handler

Errors = type[Exception] | Sequence[type[Exception]]


class Recover(StockExtension):
    """Heals a run that meets a NaN, a corrupt file, a batch that is too large or a divergence::

        trainer.extend(extensions.Recover())

    An update that is not finite is skipped, and so is a batch that fails to load. A batch that runs
    out of memory is split. If the loss rises while older weights still do well on the same batches,
    the run rolls back and leaves out the iterations at fault. Each event is printed, counted in the
    logs and kept in ``<out_dir>/events.jsonl``. A run that cannot go on within the budgets saves
    and raises RuntimeError.

    It waits for the device once in each update, and keeps a copy of the trained weights on the
    host. It adds a `Checkpoint` to a run that has none.

    Args:
        skips: The most iterations, in any 1,000, that may skip a NaN or a batch.
        in_a_row: The most such iterations in a row.
        rollbacks: The most roll-backs in any 1,000 iterations.
        spikes: Whether to skip an update whose loss or gradient norm is over ten times the upper
            quartile of the last 64.
        data_errors: The errors of a loader that cost only their batch. By default, all
            but those that are typical of bugs, such as TypeError, KeyError and AssertionError.
    """

    needs_all_ranks = same_on_all_ranks = replicated = True
    reports = False

    def __init__(
        self,
        *,
        skips: int = 100,
        in_a_row: int = 32,
        rollbacks: int = 3,
        spikes: bool = False,
        data_errors: Errors | None = None,
    ) -> None:
        self._budgets = Budgets(
            arguments.whole("skips", skips, least=0),
            arguments.whole("in_a_row", in_a_row),
            arguments.whole("rollbacks", rollbacks, least=0),
        )
        self._spikes = arguments.flag("spikes", spikes)
        self._data_errors = None if data_errors is None else _checked(data_errors)
        self._record, self._plan, self._older = Record(), ReplayPlan(), RecentCopy()
        self._has_state = self._is_going_back = self._awaits_weights = False

    def expect_change(self) -> None:
        """Take the next losses as usual. Call it on all ranks when the objective changes."""
        self._record.histories.clear()

    # Joining the run.

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        if manager.trainer is None:
            raise ValueError(
                "Recover needs a Trainer: it cannot repeat the body of a loop of your own. Make "
                "that body a step function, or use NonFiniteGuard."
            )
        extensions = [entry.extension for entry in manager.entries]
        if any(isinstance(other, Recover) and other is not self for other in extensions):
            raise ValueError("A run takes one Recover. Remove the others.")
        if not any(isinstance(other, Checkpoint) for other in extensions):
            manager.extend(Checkpoint())
        add_once(manager, DivergenceCheck).glances = False  # What it would end, this heals.
        self._manager, self._events = manager, add_once(manager, Events)
        manager.wrap_step(lambda step: functools.partial(self._iterate, step))
        manager.at_last_cut(self._check_the_end, phase="first")

    def initialize(self, manager: ExtensionsManager) -> None:
        self._origins = manager.tolerate(self._data_errors)
        self._narrator = narrator = Narrator(manager, self._events, self._record, self._origins)
        manager.windows.gauges.append(self._totals)
        for entry in manager.entries:
            if isinstance(entry.extension, KeepBest):
                entry.extension.spares = 1
            if isinstance(entry.extension, Evaluator) and entry.owns_extension:
                parts = self._record, narrator, Tolerance(self._data_errors)
                entry.extension.supervisor = Supervisor(manager, entry.name, *parts)

    def before_train(self, manager: ExtensionsManager) -> None:
        plan, older = self._plan, self._older
        older.join(manager, is_whole=not loaders.can_seek(manager.loader))
        self._anchors = anchors = Anchors(manager, plan, keeps_states=not older.is_whole)
        parts = self._record, plan, older, anchors, self._narrator
        self._iterations = Iterations(manager, *parts, self._policy, self._spikes)
        if isinstance(handler := manager.trainer.handler, Handler):
            handler.gate = self._iterations.gate
        self._is_going_back = False
        is_own = self._has_state and manager.resumed_in_place
        if not (older.is_whole or (is_own and anchors.reach(plan.horizon(manager.iteration)))):
            plan.floor, plan.going_back = manager.iteration, None
            manager.at_cut(self._save_start, phase="last")
        self._act(manager.iteration)

    def _save_start(self, manager: ExtensionsManager) -> None:
        parts = modules.parts_of(manager.models.values())
        # A lazy layer has no weights to save until it has seen a batch.
        self._awaits_weights = not manager.iteration and any(map(modules.is_lazy, parts))
        if not self._awaits_weights:
            self._anchors.save_start(manager)

    def finalize(self, manager: ExtensionsManager) -> None:
        handler = getattr(manager.trainer, "handler", None)
        if isinstance(handler, Handler):
            handler.gate = None
        for entry in manager.entries:
            if isinstance(entry.extension, Evaluator):
                entry.extension.supervisor = None

    # An iteration.

    def _iterate(self, step: RunStep, batches: Sequence[Any], sizes: Sequence[Any]) -> Any:
        manager, now = self._manager, self._manager.iteration + 1
        if self._awaits_weights:
            manager.at_cut(self._save_start, phase="last")
        elif now == self._plan.furthest:  # A crash from here on need not repeat the roll-back.
            self._anchors.save_soon()
        result = self._iterations.make(step, batches, sizes)
        self._act(now)
        # After going back in memory, this iteration's update is given up with the earlier ones.
        return self._iterations.uncounted(None) if self._plan.leaves_out(now) else result

    def _policy(self, now: int) -> Policy:
        kept = self._older.kept or {"iteration": now - 1}
        in_memory = kept["iteration"] if self._older.is_whole else None
        return Policy(self._budgets, self._record, self._plan, now, in_memory)

    def _totals(self) -> dict[str, float]:
        """Give the logs the counts so far. Those of a healthy run get none."""
        done = sum(each.first <= self._manager.iteration for each in self._plan.rollbacks)
        totals = self._record.totals | {"rollbacks": done}
        return {f"recover/{name}": count for name, count in sorted(totals.items()) if count}

    def _check_the_end(self, manager: ExtensionsManager) -> None:
        plan, returns = self._plan, self._plan.returns
        if plan.going_back is None and plan.halt is None:
            self._policy(manager.iteration).at_the_end(self._anchors.are_weights_finite())
            self._act(manager.iteration)
            if plan.returns > returns:  # Going back in memory leaves the run at its end.
                self._check_the_end(manager)

    # Going back, and giving up.

    def _act(self, now: int) -> None:
        plan, request = self._plan, self._plan.going_back
        if request is not None and request["latest"] == request["iteration"]:
            self._announce(request["latest"])  # The run goes on from where it is.
        elif request is not None and self._older.is_whole:
            self._go_back_in_memory(request["latest"])
        if plan.going_back is not None:
            self._manager.at_cut(self._go_back, phase="first")
        elif plan.halt is not None and now >= plan.halt[0]:
            self._manager.at_cut(self._halt, phase="first")

    def _announce(self, to: int) -> None:
        request, self._plan.going_back = self._plan.going_back, None
        assert request is not None
        now, details = request["iteration"], {"to": to, "skipped": request["skipped"]}
        text = f"Iteration {now}: {request['text']}, from the state at iteration {to}."
        self._events.add(request["kind"], now, None, text, number=self._plan.returns, **details)

    def _go_back_in_memory(self, to: int) -> None:
        """Put the weights and the optimizers back, while the counters and the data go on."""
        record = self._record
        self._announce(to)
        self._older.go_back()
        record.count("skipped", max(record.kept_at - to, 0))
        record.kept_at, record.in_a_row = min(record.kept_at, to), 0
        record.end_rises(self._manager.iteration + 1)

    def _go_back(self, manager: ExtensionsManager) -> None:
        def announce(to: int) -> None:
            self._announce(to)
            self._is_going_back = True

        if (request := self._plan.going_back) and manager.stage == "training":  # Or a resume will.
            self._anchors.go_back(request["latest"], announce)

    def after_rollback(self, manager: ExtensionsManager) -> None:
        self._is_going_back = False
        self._act(manager.iteration)

    def _halt(self, manager: ExtensionsManager) -> None:
        if self._plan.halt is None or manager.stage != "training":
            return
        (_, story), self._plan.halt = self._plan.halt, None
        first_line, number = story.partition(" The latest events")[0], self._plan.returns
        self._events.write("gave_up", manager.iteration, None, first_line, number=number)
        # A run that has learned nothing would only tie its folder to the faulty data.
        saved = f"The run is saved in {self._anchors.save_now()}. " if self._record.kept_at else ""
        error = RuntimeError(f"{story}\n{saved}All events are in {self._events.path}.")
        if (trace := self._narrator.last_trace) and "the loader has failed" in story:
            raise error from RuntimeError(f"The loader's last error:\n{trace}")
        raise error

    def state_dict(self) -> dict[str, Any]:
        record, plan = dataclasses.asdict(self._record), dataclasses.asdict(self._plan)
        return {"record": record, "plan": plan, "older": self._older.kept}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._record.load(to_load["record"])
        self._older.kept, self._has_state = to_load["older"], True
        if not self._is_going_back:
            self._plan.load(to_load["plan"])


def _checked(errors: Any) -> tuple[type[Exception], ...]:
    listed = tuple(errors) if isinstance(errors, list | tuple) else (errors,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in listed):
        raise TypeError(f"data_errors must be classes of errors, such as OSError, not {errors!r}.")
    return listed
