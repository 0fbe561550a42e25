"""Recover: skip what is bad, split what does not fit, and roll back what has diverged."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ppx_hooks._support import arguments
from ppx_hooks._support.models import modules
from ppx_hooks.data.failures import Tolerance
from ppx_hooks.evaluation.evaluator import Evaluator
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.recovery import memory
from ppx_hooks.extensions.recovery.anchors import Anchors
from ppx_hooks.extensions.recovery.evaluations import Supervisor
from ppx_hooks.extensions.recovery.events import Events
from ppx_hooks.extensions.recovery.gate import Gate
from ppx_hooks.extensions.recovery.ledger import WINDOW, Finding, Plan, Record
from ppx_hooks.extensions.recovery.narrator import Narrator
from ppx_hooks.extensions.recovery.policy import PATIENCE, Budgets, Policy
from ppx_hooks.extensions.safeguards import add_once
from ppx_hooks.extensions.saving.checkpoint import Checkpoint
from ppx_hooks.extensions.saving.keep_best import KeepBest
from ppx_hooks.extensions.training.guard import DivergenceCheck, is_loss
from ppx_hooks.manager import ExtensionsManager, StepResult
from ppx_hooks.manager.update import RunStep
from ppx_hooks.reporting.summaries import weigh
from ppx_hooks.step.handler import Handler

Errors = type[Exception] | Sequence[type[Exception]]


class Recover(StockExtension):
    """Heals a run that meets a NaN, a spike, a corrupt file or a batch that is too large::

        trainer.extend(extensions.Recover())

    A bad update is skipped, and so is a batch that fails to load. A batch that runs out of memory
    is split. A run that diverges rolls back to a checkpoint, and leaves out the batches at fault.
    Each event is printed, counted in the logs and kept in ``<out_dir>/events.jsonl``. When a
    budget is spent, the run saves and raises RuntimeError.

    It waits for the device once in each update. It adds a `Checkpoint` to a run that has none.

    Args:
        skips: The most iterations, in any 1,000, that may skip an update or a batch.
        in_a_row: The most such iterations in a row.
        rollbacks: The most roll-backs in any 1,000 iterations.
        spikes: Whether to act on spikes and on a rising loss, and not only on NaN and infinity.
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
        spikes: bool = True,
        data_errors: Errors | None = None,
    ) -> None:
        self._budgets = Budgets(
            arguments.whole("skips", skips, least=0),
            arguments.whole("in_a_row", in_a_row),
            arguments.whole("rollbacks", rollbacks, least=0),
        )
        self._spikes = arguments.flag("spikes", spikes)
        self._data_errors = None if data_errors is None else _checked(data_errors)
        self._record, self._plan = Record(), Plan()
        self._has_state = self._is_going_back = self._awaits_weights = False

    def expect_change(self) -> None:
        """Take the next losses as usual. Call it on all ranks when the objective changes."""
        self._restart_histories(keeps_scale=False)

    def _restart_histories(self, keeps_scale: bool) -> None:
        histories = self._record.histories
        histories.update({name: each.restarted(keeps_scale) for name, each in histories.items()})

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
        manager.wrap_step(self._wrap)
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
        self._anchors = anchors = Anchors(manager, lambda: self._plan)
        split, is_unharmed = self._narrator.split, anchors.are_weights_finite
        self._gate = Gate(manager, self._record, self._spikes, split, is_unharmed)
        handler = manager.trainer.handler
        self._is_compiled = getattr(handler, "compiled", None) is not None
        if isinstance(handler, Handler):
            handler.gate = self._gate
        self._is_going_back = False
        is_own = self._has_state and manager.resumed_in_place
        if not (is_own and anchors.reach(self._plan.horizon(manager.iteration))):
            self._plan.floor, self._plan.going_back = manager.iteration, None
            manager.at_cut(self._save_start, phase="last")
        self._act_at_cut(manager.iteration)

    def _save_start(self, manager: ExtensionsManager) -> None:
        parts = (part for model in manager.models.values() for part in model.modules())
        # A lazy layer has no weights to save until it has seen a batch.
        self._awaits_weights = not manager.iteration and any(map(modules.is_lazy, parts))
        if self._awaits_weights:
            self._plan.furthest = max(self._plan.furthest, 1)
        else:
            self._anchors.save_start(manager)

    def finalize(self, manager: ExtensionsManager) -> None:
        handler = getattr(manager.trainer, "handler", None)
        if isinstance(handler, Handler):
            handler.gate = None
        for entry in manager.entries:
            if isinstance(entry.extension, Evaluator):
                entry.extension.supervisor = None

    # An iteration.

    def _iterate(self, run: RunStep, batches: Sequence[Any], sizes: Sequence[Any]) -> Any:
        """Make the iteration's update, unless there is a reason not to."""
        gate, record = self._gate, self._record
        now = self._manager.iteration + 1
        is_unusual = now <= self._plan.furthest + PATIENCE or record.in_a_row > 0
        for origin in self._origins:
            if origin.failures:
                is_unusual = True
        if is_unusual:
            return self._follow_plan(run, batches, sizes, now)
        gate.batches, gate.sizes, gate.has_judged = batches, sizes, False
        result = run(batches, sizes)
        if not gate.has_judged or gate.refused or gate.regretted or gate.drift:
            return self._conclude(result, batches, now, has_failures=False)
        record.kept_at = now
        return result

    def _wrap(self, run: RunStep) -> RunStep:
        if getattr(self._manager.trainer.handler, "has_own_step", False):
            run = functools.partial(self._gate.around_script, run)
        if self._is_compiled:
            run = functools.partial(self._run_compiled, run)
        return functools.partial(self._iterate, run)

    def _run_compiled(self, run: RunStep, batches: Sequence[Any], sizes: Sequence[Any]) -> Any:
        """Leave the update one graph while all is well, which keeps its speed and its bits."""
        gate, record, now = self._gate, self._record, self._manager.iteration + 1
        # Trouble tends to come again, and undoing a step costs a replay.
        is_wary = "train" in record.sizes or now < record.refused_at + WINDOW
        gate.allows_one_graph = not (is_wary or now in self._plan.checked)
        try:
            return run(batches, sizes)
        except Exception as error:
            may_be_one_graph = gate.allows_one_graph and self._manager.ranks.size == 1
            if not (may_be_one_graph and memory.is_out_of_memory(error)):
                raise
        gate.has_judged, gate.regretted = True, Finding("out_of_memory", "memory has run out")
        return None

    def _review_own_step(self, result: StepResult | None) -> None:
        """Judge a step that has not used ``handler.update``, by the losses that it has reported."""
        manager = self._manager
        values = {**manager.observation, **(result.values if result else {})}
        # Beside the loss itself, another such key may be a part of it, its weight or its scale.
        keys = ["train/loss"] if "train/loss" in values else filter(is_loss, values)
        losses = {key: values[key] for key in keys}
        size = self._gate.sizes[0]
        weighed = weigh(losses, result.counts if result else {}, 1 if size is None else size)
        total = sum(float(value) for _, value, count in weighed if count)
        count = next((count for _, _, count in weighed), 1)
        stepped = [o for o in manager.optimizers.values() if modules.parameters_of(o)]
        self._gate.review_script(stepped, total, count)

    def _follow_plan(
        self, run: RunStep, batches: Sequence[Any], sizes: Sequence[Any], now: int
    ) -> Any:
        """Make an iteration that may be part of a trial, or follow a roll-back."""
        plan, gate = self._plan, self._gate
        gate.excuse, gate.loss = plan.excuse(now), math.nan
        result, gate.excuse = self._iterate_with_care(run, batches, sizes, now), None
        if plan.going_back is None and plan.halt is None:
            if plan.trial is not None and now >= plan.trial.last:
                self._policy(now).end_trial()
            elif len(self._record.histories) == 1 and math.isfinite(gate.loss):
                self._policy(now).note_loss(gate.loss)
            self._act_at_cut(now)
        return result

    def _iterate_with_care(
        self, run: RunStep, batches: Sequence[Any], sizes: Sequence[Any], now: int
    ) -> Any:
        """The same after a trouble, for a batch that failed to load, and in a replay."""
        manager, plan, gate = self._manager, self._plan, self._gate
        if self._awaits_weights:
            manager.at_cut(self._save_start, phase="last")
        elif now == plan.furthest:  # A crash from here on need not repeat the roll-back.
            self._anchors.save_soon()
        if now in plan.new_levels:
            self._restart_histories(keeps_scale=True)
        if plan.leaves_out(now):
            self._narrator.left_out(batches, now)
            self._record.first_losses = []
            self._act_at_cut(now)
            return self._uncounted(None)
        origins = self._narrator.origins(len(batches))
        for origin in origins:
            self._narrator.failures(origin, now)
        failed = [len(origin.failures) for origin in origins]
        if all(count == manager.ranks.data.size for count in failed):
            self._policy(now).after_trouble(None, self._anchors.are_weights_finite)
            self._record.count("skipped")
            self._act_at_cut(now)
            return self._uncounted(None)
        if now in plan.undone:
            gate.has_judged, gate.refused = True, plan.undone[now]
            return self._conclude(self._uncounted(None), batches, now, any(failed))
        loaded = [n for n, count in enumerate(failed) if count < manager.ranks.data.size]
        gate.batches, gate.sizes = [batches[n] for n in loaded], [sizes[n] for n in loaded]
        gate.has_judged, gate.unloaded = False, len(batches) - len(loaded)
        result, gate.unloaded = run(gate.batches, gate.sizes), 0
        return self._conclude(result, batches, now, any(failed))

    def _conclude(self, result: Any, batches: Sequence[Any], now: int, has_failures: bool) -> Any:
        """Act on what the gate has found in this iteration."""
        gate, record, policy = self._gate, self._record, self._policy(now)
        if not gate.has_judged:
            self._review_own_step(result)
        refused, regretted, drift = gate.refused, gate.regretted, gate.drift
        gate.refused = gate.regretted = gate.drift = None
        while gate.undo:
            gate.undo.pop()()
        if refused and refused.is_in_data and not (regretted or now in self._plan.undone):
            # A forward pass may have written the batch's NaN into more than the buffers.
            regretted = None if self._anchors.are_weights_finite() else refused
        if regretted:
            policy.redo(regretted, self._is_compiled and gate.allows_one_graph)
            result = self._uncounted(None)
        elif refused:
            record.refused_at = now
            self._narrator.skip(refused, batches, now)
            policy.after_trouble(refused, self._anchors.are_weights_finite)
            result = self._uncounted(result)
        else:
            record.kept_at, record.suspects = now, []
            record.are_spikes = record.are_tolerable = True
            if drift:
                policy.drifted(drift)
            elif has_failures:
                policy.after_trouble(None, self._anchors.are_weights_finite)
            else:
                record.in_a_row = 0
        self._act_at_cut(now)
        return result

    def _uncounted(self, result: StepResult | None) -> StepResult:
        """Return the result of a skipped iteration, whose reports reach no mean."""
        manager = self._manager
        if result is None:
            result = StepResult({}, skipped=list(manager.optimizers.values()))
        observation = manager.observation
        for key, value in observation.items():
            if type(value) is tuple and len(value) == 2:
                observation[key] = value[0], 0
        # An extension that reads these in every iteration still finds them.
        usual = (k for k in sorted(manager.reported) if k.startswith("train/"))
        absent = [k for k in usual if (is_loss(k) or "grad_norm" in k) and k not in observation]
        values = dict.fromkeys(absent, torch.tensor(math.nan, device="cpu")) | dict(result.values)
        return result._replace(values=values, counts={}, items=0, addends={})

    def _policy(self, now: int) -> Policy:
        return Policy(self._budgets, self._record, self._plan, now)

    def _totals(self) -> dict[str, float]:
        """Give the logs the counts so far. Those of a healthy run get none."""
        done = sum(each.first <= self._manager.iteration for each in self._plan.rollbacks)
        totals = self._record.totals | {"rollbacks": done}
        return {f"recover/{name}": count for name, count in sorted(totals.items()) if count}

    # The cut.

    def _act_at_cut(self, now: int) -> None:
        plan = self._plan
        if plan.going_back is not None:
            self._manager.at_cut(self._go_back, phase="first")
        elif plan.halt is not None and now >= plan.halt[0]:
            self._manager.at_cut(self._halt, phase="first")

    def _check_the_end(self, manager: ExtensionsManager) -> None:
        if self._plan.going_back is None and self._plan.halt is None:
            histories = self._record.histories.values() if self._gate.judges_drift else ()
            drift = next(filter(None, (history.drift() for history in histories)), None)
            self._policy(manager.iteration).at_the_end(self._anchors.are_weights_finite(), drift)
            self._act_at_cut(manager.iteration)

    def _go_back(self, manager: ExtensionsManager) -> None:
        request = self._plan.going_back
        if request is None or manager.stage != "training":  # A resumed run will do it.
            return

        def announce(to: int) -> None:
            now, details = request["iteration"], {"to": to, "skipped": request["skipped"]}
            text = f"Iteration {now}: {request['text']}, from the state at iteration {to}."
            self._events.add(request["kind"], now, None, text, number=self._plan.returns, **details)
            self._plan.going_back, self._is_going_back = None, True

        self._anchors.go_back(request["latest"], announce)

    def after_rollback(self, manager: ExtensionsManager) -> None:
        self._is_going_back = False
        self._act_at_cut(manager.iteration)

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
        return {"record": dataclasses.asdict(self._record), "plan": dataclasses.asdict(self._plan)}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        # The gate holds this object.
        vars(self._record).update(vars(Record.from_state(to_load["record"])))
        self._has_state = True
        if not self._is_going_back:
            self._plan = Plan.from_state(to_load["plan"])


def _checked(errors: Any) -> tuple[type[Exception], ...]:
    listed = tuple(errors) if isinstance(errors, list | tuple) else (errors,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in listed):
        raise TypeError(f"data_errors must be classes of errors, such as OSError, not {errors!r}.")
    return listed
