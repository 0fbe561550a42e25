"""What the update and the evaluation call to run compiled."""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks._support import modules
from ppx_hooks.step.compiled.compiler import CompiledLoss, CompiledStep, Compiler
from ppx_hooks.step.compiled.graph import Stepping
from ppx_hooks.step.counting.observer import Computation, Measured, Observer


class CompiledUpdate:
    """One loss with the step of its optimizers.

    Args:
        obstacle: Why the run's settings do not allow one graph, if that is so.
    """

    def __init__(
        self, loss: CompiledLoss, step: CompiledStep, obstacle: str | None, keep_scores: bool
    ) -> None:
        self._loss, self._step, self._obstacle = loss, step, obstacle
        self._keep_scores = keep_scores
        self.can_be_whole = functools.partial(loss.can_be_whole, obstacle, step)
        self.in_parts = functools.partial(in_parts, loss)

    def whole(
        self, computation: Computation, batch: Any, samples: Any, clip_norm: float | None
    ) -> tuple[Measured, Tensor | None] | None:
        """Make the update as one graph. If that returns None, it must be made eagerly."""
        stepping = tuple.__new__(Stepping, (self._step.inputs, clip_norm))
        done = self._loss.whole(computation.compute, batch, samples, stepping, self._keep_scores)
        if done is not None:
            stepping.inputs.after_step()
        return done


def in_parts(loss: CompiledLoss, computation: Computation) -> Computation:
    """Return a computation whose forward and backward passes are compiled."""
    return Computation(functools.partial(loss.in_parts, computation.compute))


class CompiledObserver(Observer):
    """Measures the batches of an evaluation by one graph each, where that is possible."""

    def __init__(
        self,
        loss: CompiledLoss,
        obstacle: str | None,
        models: Collection[nn.Module],
        device: torch.device,
        keep_scores: bool,
    ) -> None:
        super().__init__(models, device, keep_scores, compiles=True)
        self._loss, self._obstacle = loss, obstacle

    def measure(self, computation: Computation, batch: Any, samples: float) -> Measured:
        if not self._loss.can_be_whole(self._obstacle, None):
            return super().measure(in_parts(self._loss, computation), batch, samples)
        done = self._loss.whole(computation.compute, batch, samples, None, self.keep_scores)
        return super().measure(computation, batch, samples) if done is None else done[0]


class Compiled(Compiler):
    """What a Handler with ``compile=True`` holds."""

    def update(
        self,
        subject: str,
        models: Collection[nn.Module],
        step: CompiledStep,
        obstacle: str | None,
        keep_scores: bool,
    ) -> CompiledUpdate:
        """Return the compiled form of an update."""
        return CompiledUpdate(self.loss(subject, models), step, obstacle, keep_scores)

    def observer(
        self, subject: str, models: Collection[nn.Module], device: torch.device, keep_scores: bool
    ) -> Observer:
        """Return what measures the batches of an evaluation."""
        obstacle = "the model is sharded" if modules.sharded_units(models) else None
        return CompiledObserver(self.loss(subject, models), obstacle, models, device, keep_scores)
