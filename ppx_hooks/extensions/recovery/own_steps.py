"""Judges what a step function does outside ``handler.update``, where nothing can be held back."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ppx_hooks._support.models import modules
from ppx_hooks._support.models.buffers import BufferBackup
from ppx_hooks._support.serialization import codec, members
from ppx_hooks.extensions.recovery import copies
from ppx_hooks.extensions.recovery.gate import UpdateGate, gradients_of, hold_schedulers
from ppx_hooks.extensions.recovery.ledger import Record
from ppx_hooks.extensions.training.guard import is_loss
from ppx_hooks.manager import ExtensionsManager, StepResult
from ppx_hooks.manager.update import RunStep
from ppx_hooks.reporting.summaries import weigh

_BY_HAND = "by hand"  # The name of the update that a script makes itself.


class OwnSteps:
    """Calls a step function, and judges the steps that it makes itself by what it reports."""

    def __init__(
        self, manager: ExtensionsManager, gate: UpdateGate, are_weights_finite: Callable[[], bool]
    ) -> None:
        self._manager, self._gate, self._are_weights_finite = manager, gate, are_weights_finite
        self._buffers = BufferBackup(gate.holders)

    def run(self, step: RunStep, record: Record) -> StepResult | None:
        """Make the gate's iteration, unless a replay has refused it beforehand."""
        gate, iteration = self._gate, self._gate.iteration
        older_loss = self._ask(step) if gate.needs_answer(_BY_HAND) else None
        if iteration.refused is not None:
            gate.note(_BY_HAND, iteration.refused, older_loss)
            return None
        self._buffers.take()
        result = step(iteration.batches, iteration.sizes)
        if iteration.refused and not iteration.has_stepped:
            self._buffers.restore()  # The function may have run its models outside its updates.
        handled = [each for optimizers in iteration.updates.values() for each in optimizers]
        if by_hand := [o for o in self._manager.optimizers.values() if o not in handled]:
            loss, count = (0.0, 1) if handled else self._loss(result, {})
            self._review(by_hand, loss, count, older_loss)
        else:
            record.histories.pop(_BY_HAND, None)
        return result

    def _loss(self, result: StepResult | None, reports: dict[str, Any]) -> tuple[float, Any]:
        """Return the sum of the losses that the step has reported, and what it is a mean over."""
        values = {**self._manager.observation, **reports, **(result.values if result else {})}
        # Beside the loss itself, another such key may be a part of it, its weight or its scale.
        keys = ["train/loss"] if "train/loss" in values else filter(is_loss, values)
        size, counts = self._gate.iteration.sizes[0], result.counts if result else {}
        losses = weigh({key: values[key] for key in keys}, counts, 1 if size is None else size)
        total = sum(float(value) for _, value, count in losses if count)
        # Players pull their losses in opposite ways, so their sum says only whether it is finite.
        is_game = len(losses) > 1 and len(self._manager.optimizers) > 1
        return 0 * total if is_game else total, losses[0][2] if losses else 1

    def _review(
        self, optimizers: Sequence[Optimizer], loss: float, count: Any, older_loss: float | None
    ) -> None:
        gate, iteration = self._gate, self._gate.iteration
        own, reading = gate.read(loss, count, gradients_of(optimizers))
        if not reading.norm:  # The script has cleared the gradients, so the weights must tell.
            held = (p for optimizer in optimizers for p in modules.parameters_of(optimizer))
            own, reading = gate.read(loss, count, [p for p in held if p.requires_grad])
        # The gradients may be scaled, or left from an update that the script has skipped.
        if reading._replace(value=0.0).is_sound or self._are_weights_finite():
            reading = reading._replace(norm=0.0)
        finding = gate.judge(_BY_HAND, own, reading, older_loss)
        iteration.regretted = iteration.regretted or finding

    def _ask(self, step: RunStep) -> float:
        """Call the step function with older weights. Then put back all that a checkpoint holds."""
        manager, handler, gate = self._manager, self._manager.trainer.handler, self._gate
        optimizers = list(manager.optimizers.values())
        with contextlib.ExitStack() as stack:
            if getattr(handler, "gate", None) is not None:
                stack.callback(setattr, handler, "gate", handler.gate)
                handler.gate = None
            hold_schedulers(stack, manager, optimizers, 0)
            for member in [*manager.state_objects.values(), *manager.scalers.values()]:
                saved = codec.transformed(members.capture(member, manager.device), torch.clone)
                stack.callback(members.restore, member, saved, manager.device)
            for parameter in (p for each in optimizers for p in modules.parameters_of(each)):
                gradient = None if parameter.grad is None else parameter.grad.clone()
                stack.callback(setattr, parameter, "grad", gradient)
            stack.callback(copies.put_back, manager, copies.exact_copy(manager, with_frozen=True))
            reports = stack.enter_context(gate.asking(optimizers))
            result = step(gate.iteration.batches, gate.iteration.sizes)
            return float(gate.read(*self._loss(result, reports))[1].value)
