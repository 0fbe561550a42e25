"""Judges what a step function does outside ``handler.update``, where nothing can be held back."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ppx_hooks._support.models import modules
from ppx_hooks._support.models.buffers import BufferBackup
from ppx_hooks._support.serialization import codec, members
from ppx_hooks.extensions.recovery import copies, readings
from ppx_hooks.extensions.recovery.anchors import Anchors
from ppx_hooks.extensions.recovery.gate import UpdateGate, hold_schedulers
from ppx_hooks.extensions.recovery.ledger import Finding, Record
from ppx_hooks.extensions.recovery.thresholds import LARGEST_NORM
from ppx_hooks.extensions.training.guard import is_loss
from ppx_hooks.manager import ExtensionsManager, StepResult
from ppx_hooks.manager.update import RunStep
from ppx_hooks.reporting.summaries import weigh

_BY_HAND = "by hand"  # The name of the update that a script makes itself.


class OwnSteps:
    """Calls a step function, and judges the steps that it makes itself by what it reports."""

    def __init__(
        self, manager: ExtensionsManager, record: Record, gate: UpdateGate, anchors: Anchors
    ) -> None:
        self._manager, self._record, self._gate, self._anchors = manager, record, gate, anchors
        self._buffers = BufferBackup(gate.holders)

    def run(self, step: RunStep, undone: Finding | None) -> StepResult | None:
        """Make the iteration, unless it is one that a replay must leave `undone`."""
        gate, iteration = self._gate, self._gate.iteration
        older_loss = self._ask(step) if gate.needs_answer(_BY_HAND) else None
        if undone is not None:
            gate.note(_BY_HAND, undone, older_loss)
            return None
        self._buffers.take()
        result = step(iteration.batches, iteration.sizes)
        if iteration.refused and not iteration.has_stepped:
            self._buffers.restore()  # The function may have run its models outside its updates.
        handled = [each for optimizers in iteration.updates.values() for each in optimizers]
        if by_hand := [o for o in self._manager.optimizers.values() if o not in handled]:
            self._review(by_hand, {} if handled else self._losses(result, {}), older_loss)
        else:
            self._record.histories.pop(_BY_HAND, None)
        return result

    def _losses(
        self, result: StepResult | None, reports: dict[str, Any]
    ) -> dict[str, tuple[float, Any]]:
        """Return the losses that the step has reported, each with what it is a mean over."""
        values = {**self._manager.observation, **reports, **(result.values if result else {})}
        # Beside the loss itself, another such key may be a part of it, its weight or its scale.
        keys = ["train/loss"] if "train/loss" in values else filter(is_loss, values)
        size, counts = self._gate.iteration.sizes[0], result.counts if result else {}
        weighed = weigh({key: values[key] for key in keys}, counts, 1 if size is None else size)
        return {key: (float(value) if count else 0.0, count) for key, value, count in weighed}

    def _read(self, losses: dict[str, tuple[float, Any]], tensors: Any) -> readings.UpdateReading:
        total = sum(value for value, _ in losses.values())
        # Players pull their losses in opposite ways, so their sum says only whether it is finite.
        is_game = len(losses) > 1 and len(self._manager.optimizers) > 1
        count = next((count for _, count in losses.values()), 1)
        return self._gate.read(0 * total if is_game else total, count, tensors)

    def _review(
        self, optimizers: Sequence[Optimizer], losses: dict[str, Any], older_loss: float | None
    ) -> None:
        own = self._read(losses, readings.gradients_of(optimizers))
        if not own.norm:  # The script has cleared the gradients, so the weights must tell.
            held = (p for optimizer in optimizers for p in modules.parameters_of(optimizer))
            own = self._read(losses, [p for p in held if p.requires_grad])
        reading = readings.joined(own, self._manager.ranks)
        # The gradients may be scaled, or left from an update that the script has skipped.
        if reading.norm < LARGEST_NORM or self._anchors.are_weights_finite():
            reading = reading._replace(norm=0.0)
        iteration, finding = (
            self._gate.iteration,
            self._gate.judge(_BY_HAND, own, reading, older_loss),
        )
        iteration.regretted = iteration.regretted or finding

    def _ask(self, step: RunStep) -> float:
        """Only the step function can compute its loss, so it is called with the older weights."""
        manager, iteration = self._manager, self._gate.iteration
        with self._undone(), self._gate.asking(list(manager.optimizers.values())) as reports:
            result = step(iteration.batches, iteration.sizes)
            own = self._read(self._losses(result, reports), ())
        return readings.joined(own, manager.ranks).loss

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        """After a block, put back all that a step changes and a checkpoint would hold."""
        manager, handler = self._manager, self._manager.trainer.handler
        optimizers = list(manager.optimizers.values())
        with contextlib.ExitStack() as stack:
            if getattr(handler, "gate", None) is not None:
                stack.callback(setattr, handler, "gate", handler.gate)
                handler.gate = None
            for undo in hold_schedulers(manager, optimizers, 0):
                stack.callback(undo)
            for member in [*manager.state_objects.values(), *manager.scalers.values()]:
                saved = codec.transformed(members.capture(member, manager.device), torch.clone)
                stack.callback(members.restore, member, saved, manager.device)
            for parameter in (p for each in optimizers for p in modules.parameters_of(each)):
                gradient = None if parameter.grad is None else parameter.grad.clone()
                stack.callback(setattr, parameter, "grad", gradient)
            stack.callback(copies.put_back, manager, copies.exact_copy(manager, with_frozen=True))
            yield
