"""An evaluator of ppe as an Evaluator: ppe's steps and keys, in our loop."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from pytorch_pfn_extras import reporting
from pytorch_pfn_extras import training as ppe
from pytorch_pfn_extras.training.extension import PRIORITY_WRITER
from torch import nn

from ppx_hooks._support.console.notebook import new_bar
from ppx_hooks._support.internals.ppe import (
    DistributedEvaluator,
    profile_of,
    wants_bar,
    with_metrics,
)
from ppx_hooks._support.models import modes
from ppx_hooks.distributed.topology import Ranks, everyone
from ppx_hooks.evaluation.evaluator import Evaluator
from ppx_hooks.evaluation.measurement import Measurement
from ppx_hooks.step import forward
from ppx_hooks.step.forward import Outputs
from ppx_hooks.step.handler import Handler


class EvaluationSteps(Handler):
    """Evaluates batches with a handler of ppe, which it holds as `wrapped`.

    Args:
        evaluator: The evaluator of ppe that the handler is shown. By default, one without metrics.
    """

    def __init__(self, wrapped: Any, evaluator: ppe.Evaluator | None = None) -> None:
        super().__init__()
        self.wrapped, self._evaluator, self._index = wrapped, evaluator, 0

    def place(self, device: torch.device) -> None:
        """Begin an evaluation, whose batches count from 0."""
        super().place(device)
        self._index = 0

    def eval_step(self, models: Mapping[str, nn.Module], batch: Any) -> Outputs:
        """Run one batch through ppe's ``eval_step``, the metrics and ``eval_post_step``."""
        evaluator = self._evaluator or ppe.Evaluator(self.wrapped, dict(models))
        completed = []

        def complete(index: int, outputs: Any) -> None:
            completed.append(with_metrics(evaluator, batch, outputs))
            self.wrapped.eval_post_step(evaluator, index, batch, completed[-1])

        self.wrapped.eval_step(evaluator, self._index, batch, complete)
        if not completed:
            raise RuntimeError(
                f"{type(self.wrapped).__name__}.eval_step returned without calling complete_fn. "
                "Call it within the step: each batch is counted before the next begins."
            )
        self._index += 1
        # ppe singles out no loss: a key of that name is whatever was reported under it.
        loss: Any = reporting.get_current_reporter().observation.get("loss")
        return Outputs(completed[0], forward.target_of(batch), loss)


class PpeEvaluator(Evaluator):
    """What a Trainer runs for an evaluator of ppe, which it holds as `wrapped`."""

    priority = PRIORITY_WRITER - 1  # ppe registers evaluators last, so other writers run first.

    def __init__(self, wrapped: ppe.Evaluator) -> None:
        if type(wrapped).run is not ppe.Evaluator.run:
            raise TypeError(
                f"{type(wrapped).__name__} has its own run(), which the Trainer would not call. "
                "Register it as an extension: trainer.extend(lambda _: evaluator.run(loader), "
                "trigger=(1, 'epoch'), priority=PRIORITY_WRITER)."
            )
        super().__init__(EvaluationSteps(wrapped.handler, wrapped), wrapped.models)
        self.wrapped = wrapped
        self._is_set_up = False

    def set_up(self) -> None:
        """Call the handler's ``eval_setup``, once. It leaves the models in eval mode."""
        if not self._is_set_up:
            self._is_set_up = True
            self.wrapped.handler.eval_setup(self.wrapped, self._loader)

    def before_train(self, manager: Any) -> None:
        """Set up for a run whose handler is not ppe's, and would not switch the modes back."""
        with modes.in_mode(self.models.values(), False):
            self.set_up()

    def after_train(self, manager: Any) -> None:
        """Make no closing evaluation: ppe calls an evaluator only when its trigger fires."""

    def _measure(self, batches: Iterable[Any], device: torch.device, ranks: Ranks) -> Measurement:
        wrapped, handler, manager = self.wrapped, self.wrapped.handler, self._manager
        if manager:
            handler.train_validation_begin(manager.trainer, wrapped)
        handler.eval_loop_begin(wrapped)
        hidden = None if wants_bar(wrapped) and ranks.is_main else True  # None: in a file.
        bar = new_bar(desc="validation", total=self.length, leave=False, disable=hidden)
        with bar, profile_of(wrapped) or contextlib.nullcontext():
            measurement = super()._measure(self._counted(batches, bar), device, ranks)
        handler.eval_loop_end(wrapped)
        if manager:
            handler.train_validation_end(manager.trainer, wrapped)
        return measurement

    def _counted(self, batches: Iterable[Any], bar: Any) -> Iterator[Any]:
        for batch in batches:
            yield batch
            bar.update()
            if (profile := profile_of(self.wrapped)) is not None:
                profile.step()

    def _results(self, measurement: Measurement, ranks: Ranks) -> dict[str, float]:
        if ranks.size == 1 and isinstance(self.wrapped, DistributedEvaluator):
            ranks = everyone()  # The script has divided the data, and joined the group.
        # ppe's handler names the keys in full, and the script's extensions look for those.
        prefix, self.prefix = self.prefix, ""
        try:
            return super()._results(measurement, ranks)
        finally:
            self.prefix = prefix
