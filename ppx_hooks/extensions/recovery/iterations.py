"""Makes one iteration under `Recover`, and acts on what is found in it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ppx_hooks._support.models.memory import is_out_of_memory
from ppx_hooks.extensions.recovery import thresholds
from ppx_hooks.extensions.recovery.anchors import Anchors
from ppx_hooks.extensions.recovery.copies import RecentCopy
from ppx_hooks.extensions.recovery.gate import Iteration, UpdateGate
from ppx_hooks.extensions.recovery.ledger import Finding, Record, ReplayPlan
from ppx_hooks.extensions.recovery.narrator import Narrator
from ppx_hooks.extensions.recovery.own_steps import OwnSteps
from ppx_hooks.extensions.recovery.policy import Policy
from ppx_hooks.extensions.training.guard import is_loss
from ppx_hooks.manager import ExtensionsManager, StepResult
from ppx_hooks.manager.update import RunStep
from ppx_hooks.step.handler import Handler


class Iterations:
    """Follows the plan, skips what is bad, and has the `policy` of an iteration write the plan."""

    def __init__(
        self,
        manager: ExtensionsManager,
        record: Record,
        plan: ReplayPlan,
        older: RecentCopy,
        anchors: Anchors,
        narrator: Narrator,
        policy: Callable[[int], Policy],
        skips_spikes: bool,
    ) -> None:
        self._manager, self._record, self._plan, self._policy = manager, record, plan, policy
        self._older, self._anchors, self._narrator = older, anchors, narrator
        self._batches: Sequence[Any] = ()
        self.gate = UpdateGate(manager, record, older, skips_spikes, self._on_split)
        handler = manager.trainer.handler
        is_own = not isinstance(handler, Handler) or handler.has_own_step
        self._own_steps = OwnSteps(manager, record, self.gate, anchors) if is_own else None
        self._is_compiled = getattr(handler, "compiled", None) is not None

    def _on_split(self, size: int, short: list[int]) -> None:
        self._narrator.split("train", size, short, len(self._batches))

    def make(self, step: RunStep, batches: Sequence[Any], sizes: Sequence[Any]) -> Any:
        """Make the iteration's update, unless there is a reason not to."""
        record, now, self._batches = self._record, self._manager.iteration + 1, batches
        if self._plan.leaves_out(now):
            self._narrator.left_out(batches, now)
            return self.uncounted(None)
        origins, ranks = self._narrator.origins(len(batches)), self._manager.ranks.data.size
        for origin in origins:
            self._narrator.failures(origin, now)
        if not (loaded := [n for n, origin in enumerate(origins) if len(origin.failures) < ranks]):
            record.count("skipped")
            self._policy(now).count_trouble(None)
            return self.uncounted(None)
        iteration = Iteration([batches[n] for n in loaded], [sizes[n] for n in loaded])
        result = self._run(step, iteration, now)
        is_kept = not (iteration.refused or iteration.regretted)
        if not is_kept:
            result = self.uncounted(None if iteration.regretted else result)
            self._skip(iteration, now)
        elif any(origin.failures for origin in origins):
            self._policy(now).count_trouble(None)
        else:
            record.in_a_row = 0
        record.kept_at = now if is_kept else record.kept_at
        self._older.settle(is_kept and not record.rises)
        if confirmed := next((rise for rise in record.rises if rise.is_confirmed), None):
            self._policy(now).confirmed(confirmed)
        record.end_rises(now - thresholds.LONGEST_RISE)
        self._batches, self.gate.iteration = (), Iteration()
        return result

    def _run(self, step: RunStep, iteration: Iteration, now: int) -> StepResult | None:
        record, older, undone = self._record, self._older, self._plan.undone.get(now)
        # Trouble tends to come again, and a step that has been made is costly to take back.
        is_wary = "train" in record.sizes or now < record.refused_at + thresholds.WINDOW
        is_one_graph = self._is_compiled and not (is_wary or now in self._plan.checked)
        self.gate.allows_one_graph, iteration.refused = is_one_graph, undone
        must_undo = older.is_whole and now < record.regretted_at + thresholds.WINDOW
        if must_undo or (older.is_due() and not record.rises):
            older.take()
        self.gate.iteration, result = iteration, None
        try:
            if self._own_steps is not None:
                result = self._own_steps.run(step, undone)
            elif undone is None:
                result = step(iteration.batches, iteration.sizes)
        except Exception as error:
            if not (is_one_graph and self._manager.ranks.size == 1 and is_out_of_memory(error)):
                raise
            iteration.regretted = Finding("out_of_memory", "memory has run out")
        while iteration.undo:
            iteration.undo.pop()()
        return result

    def _skip(self, iteration: Iteration, now: int) -> None:
        """Act on an update that was refused, or should have been."""
        policy, finding = self._policy(now), iteration.regretted or iteration.refused
        assert finding is not None
        is_lost = finding.kind == "non_finite" and not self._anchors.are_weights_finite()
        # A forward pass may have written the batch's NaN into more than the buffers.
        has_spread = is_lost and finding.is_in_data and now not in self._plan.undone
        if iteration.regretted or has_spread:
            if not self._undo(finding, self.gate.allows_one_graph, now):
                return
            is_lost = is_lost and not self._anchors.are_weights_finite()
        self._record.refused_at = now
        self._narrator.skip(finding, self._batches, now)
        if is_lost:
            policy.weights_are_lost()
        elif finding.kind != "spike":  # Their rule bounds how many there are.
            policy.count_trouble(finding)

    def _undo(self, finding: Finding, is_one_graph: bool, now: int) -> bool:
        """Take back a step that has been made. Return whether that is done without going back."""
        older, record = self._older, self._record
        if not older.is_whole:
            self._policy(now).redo(finding, is_one_graph)
            return False
        record.refused_at = now
        record.regretted_at = record.regretted_at if is_one_graph else now
        if older.unproven is not None and finding.kind != "out_of_memory":
            older.go_back_to(older.unproven)
            return True
        if finding.kind != "spike":  # A spike does less harm than losing the latest updates.
            self._policy(now).weights_are_lost(f"{finding.text}, and the step has begun")
        return False

    def uncounted(self, result: StepResult | None) -> StepResult:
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
