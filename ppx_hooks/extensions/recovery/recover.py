"""Recover: skip what is bad, split what does not fit, and roll back what has diverged."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ppx_hooks._support import arguments
from ppx_hooks._support.models.memory import is_out_of_memory
from ppx_hooks.data import loaders
from ppx_hooks.data.failures import Tolerance
from ppx_hooks.evaluation.evaluator import Evaluator
from ppx_hooks.extensions.base import StockExtension, extensions_of
from ppx_hooks.extensions.recovery.evaluations import Supervisor
from ppx_hooks.extensions.recovery.events import Events
from ppx_hooks.extensions.recovery.gate import Iteration, UpdateGate
from ppx_hooks.extensions.recovery.ledger import Finding, Ledger
from ppx_hooks.extensions.recovery.narrator import Narrator
from ppx_hooks.extensions.recovery.own_steps import OwnSteps
from ppx_hooks.extensions.recovery.policy import Budgets, Policy
from ppx_hooks.extensions.recovery.rewinder import Rewinder
from ppx_hooks.extensions.recovery.thresholds import LONGEST_RISE, WINDOW
from ppx_hooks.extensions.safeguards import add_once
from ppx_hooks.extensions.saving.checkpoint import Checkpoint
from ppx_hooks.extensions.saving.keep_best import KeepBest
from ppx_hooks.extensions.training.guard import DivergenceCheck, is_loss
from ppx_hooks.manager import ExtensionsManager, StepResult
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
        self._ledger = ledger = Ledger()
        self._record, self._plan, self._older = ledger.record, ledger.plan, ledger.older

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
        if len(extensions_of(manager, Recover)) > 1:
            raise ValueError("A run takes one Recover. Remove the others.")
        if not extensions_of(manager, Checkpoint):
            manager.extend(Checkpoint())
        add_once(manager, DivergenceCheck).glances = False  # What it would end, this heals.
        self._manager, self._events = manager, add_once(manager, Events)
        manager.wrap_step(lambda step: functools.partial(self._iterate, step))
        manager.at_last_cut(self._check_the_end, phase="first")

    def initialize(self, manager: ExtensionsManager) -> None:
        self._origins = manager.tolerate(self._data_errors)
        self._narrator = narrator = Narrator(manager, self._events, self._ledger)
        manager.windows.gauges.append(self._totals)
        for keeper in extensions_of(manager, KeepBest):
            keeper.spares = 1
        for evaluator in extensions_of(manager, Evaluator):
            name, tolerance = manager.entry_of(evaluator).name, Tolerance(self._data_errors)
            evaluator.supervisor = Supervisor(manager, name, self._record, narrator, tolerance)

    def before_train(self, manager: ExtensionsManager) -> None:
        handler, ledger = manager.trainer.handler, self._ledger
        ledger.older.join(manager, is_whole=not loaders.can_seek(manager.loader))
        self._rewinder = Rewinder(manager, ledger, self._narrator)
        self._gate = UpdateGate(manager, ledger, self._narrator, self._spikes)
        self._own_steps = None
        if isinstance(handler, Handler):
            handler.gate = self._gate
        if not isinstance(handler, Handler) or handler.has_own_step:
            self._own_steps = OwnSteps(manager, self._gate, self._rewinder.are_weights_finite)
        self.after_rollback(manager)

    def after_rollback(self, manager: ExtensionsManager) -> None:
        self._ledger.keeps_plan = False
        self._rewinder.act(manager.iteration)

    def finalize(self, manager: ExtensionsManager) -> None:
        if isinstance(handler := getattr(manager.trainer, "handler", None), Handler):
            handler.gate = None
        for evaluator in extensions_of(manager, Evaluator):
            evaluator.supervisor = None

    def state_dict(self) -> dict[str, Any]:
        return self._ledger.state_dict()

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._ledger.load_state_dict(to_load)

    def _totals(self) -> dict[str, float]:
        """Give the logs the counts so far. Those of a healthy run get none."""
        done = sum(each.first <= self._manager.iteration for each in self._plan.rollbacks)
        totals = self._record.totals | {"rollbacks": done}
        return {f"recover/{name}": count for name, count in sorted(totals.items()) if count}

    def _check_the_end(self, manager: ExtensionsManager) -> None:
        plan, returns = self._plan, self._plan.returns
        if plan.going_back is None and plan.halt is None:
            policy = Policy(self._budgets, self._ledger, manager.iteration)
            policy.at_the_end(self._rewinder.are_weights_finite())
            self._rewinder.act(manager.iteration)
            if plan.returns > returns:  # Going back in memory leaves the run at its end.
                self._check_the_end(manager)

    # An iteration.

    def _iterate(self, step: RunStep, batches: Sequence[Any], sizes: Sequence[Any]) -> Any:
        now, narrator, result = self._manager.iteration + 1, self._narrator, None
        self._policy = Policy(self._budgets, self._ledger, now)
        narrator.batches = list(zip(batches, self._origins, strict=True))
        self._rewinder.begin_iteration(now)
        if self._plan.leaves_out(now):
            self._record.count("skipped")
            narrator.left_out(now)
        else:
            result = self._attempt(step, batches, sizes, now)
        narrator.batches, self._gate.iteration = (), Iteration()
        self._rewinder.act(now)
        # After going back in memory, this iteration's update is given up with the earlier ones.
        return self._uncounted(None) if self._plan.leaves_out(now) else result

    def _attempt(self, step: RunStep, batches: Any, sizes: Any, now: int) -> StepResult | None:
        """Make the update from the batches that some rank has loaded, and draw the conclusions."""
        record, origins, ranks = self._record, self._origins, self._manager.ranks.data.size
        for origin in origins:
            self._narrator.failed(origin, now)
        if not (loaded := [n for n, origin in enumerate(origins) if len(origin.failures) < ranks]):
            record.count("skipped")
            self._policy.count_trouble(None)
            return self._uncounted(None)
        iteration = Iteration([batches[n] for n in loaded], [sizes[n] for n in loaded])
        result = self._run(step, iteration, now)
        if finding := iteration.regretted or iteration.refused:
            result = self._uncounted(None if iteration.regretted else result)
            self._skip(finding, iteration.regretted is not None, now)
        elif any(origin.failures for origin in origins):
            record.kept_at = now
            self._policy.count_trouble(None)
        else:
            record.kept_at, record.in_a_row = now, 0
        self._older.settle(is_healthy=not (finding or record.rises))
        if confirmed := next((rise for rise in record.rises if rise.is_confirmed), None):
            self._policy.confirmed(confirmed)
        record.end_rises(now - LONGEST_RISE)
        return result

    def _run(self, step: RunStep, iteration: Iteration, now: int) -> StepResult | None:
        record, older, gate = self._record, self._older, self._gate
        is_compiled = getattr(self._manager.trainer.handler, "compiled", None) is not None
        # Trouble tends to come again, and a step that has been made is costly to take back.
        is_wary = "train" in record.sizes or now < record.refused_at + WINDOW
        gate.allows_one_graph = is_compiled and not (is_wary or now in self._plan.checked)
        gate.iteration, iteration.refused = iteration, self._plan.undone.get(now)
        must_undo = older.is_whole and now < record.regretted_at + WINDOW
        if must_undo or (older.is_due() and not record.rises):
            older.take()
        try:
            with iteration.undo:
                if self._own_steps is not None:
                    return self._own_steps.run(step, record)
                return None if iteration.refused else step(iteration.batches, iteration.sizes)
        except Exception as error:
            can_repeat = gate.allows_one_graph and self._manager.ranks.size == 1
            if not (can_repeat and is_out_of_memory(error)):
                raise
            iteration.regretted = Finding("out_of_memory", "memory has run out")
            return None

    def _skip(self, finding: Finding, has_stepped: bool, now: int) -> None:
        """Act on an update that was refused, or should have been."""
        is_lost = finding.kind == "non_finite" and not self._rewinder.are_weights_finite()
        # A forward pass may have written the batch's NaN into more than the buffers.
        if has_stepped or (is_lost and finding.is_in_data and now not in self._plan.undone):
            if not self._undo(finding, now):
                return
            is_lost = is_lost and not self._rewinder.are_weights_finite()
        self._record.refused_at = now
        self._record.count("skipped")
        self._narrator.skipped(finding, now)
        if is_lost:
            self._policy.weights_are_lost()
        elif finding.kind != "spike":  # Their rule bounds how many there are.
            self._policy.count_trouble(finding)

    def _undo(self, finding: Finding, now: int) -> bool:
        """Take back a step that has been made. Return whether that is done without going back."""
        older, record, is_one_graph = self._older, self._record, self._gate.allows_one_graph
        if not older.is_whole:
            self._policy.redo(finding, is_one_graph)
            return False
        record.refused_at = now
        record.regretted_at = record.regretted_at if is_one_graph else now
        if older.unproven is not None and finding.kind != "out_of_memory":
            older.go_back_to(older.unproven)
            return True
        if finding.kind != "spike":  # A spike does less harm than losing the latest updates.
            self._policy.weights_are_lost(f"{finding.text}, and the step has begun")
        return False

    def _uncounted(self, result: StepResult | None) -> StepResult:
        """Return the result of a skipped iteration, whose reports reach no mean."""
        manager, observation = self._manager, self._manager.observation
        if result is None:
            result = StepResult({}, skipped=list(manager.optimizers.values()))
        for key, value in observation.items():
            if type(value) is tuple and len(value) == 2:
                observation[key] = value[0], 0
        # An extension that reads these in every iteration still finds them.
        usual = (k for k in sorted(manager.reported) if k.startswith("train/"))
        absent = [k for k in usual if (is_loss(k) or "grad_norm" in k) and k not in observation]
        values = dict.fromkeys(absent, torch.tensor(math.nan, device="cpu")) | dict(result.values)
        return result._replace(values=values, counts={}, items=0, addends={})


def _checked(errors: Any) -> tuple[type[Exception], ...]:
    listed = tuple(errors) if isinstance(errors, list | tuple) else (errors,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in listed):
        raise TypeError(f"data_errors must be classes of errors, such as OSError, not {errors!r}.")
    return listed
