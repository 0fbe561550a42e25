"""BatchMetrics: metrics on the current training batch."""

import functools
from collections.abc import Mapping
from typing import Any

from ppx_hooks._support import arguments
from ppx_hooks._support.internals.ppe_core import PRIORITY_WRITER, reporting
from ppx_hooks._support.models.sandbox import Sandbox
from ppx_hooks.batches.structure import batch_size
from ppx_hooks.evaluation.metric_set import MetricSet
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.step.counting.counter import LossCounter, Setting
from ppx_hooks.step.counting.knowledge import Knowledge
from ppx_hooks.step.counting.terms import Piece, declared_count
from ppx_hooks.step.forward import Outputs
from ppx_hooks.step.handler import Handler
from ppx_hooks.step.listening import UpdateMeans
from ppx_hooks.step.updater import MicroBatch


class BatchMetrics(StockExtension):
    """Reports metrics of the current update's batch as ``train/<name>``.

    With `accumulate`, that is all of its micro-batches. Training goes as it would without it.

    Args:
        metrics: As for an `Evaluator`.
        mode: None measures the output that the update was made from, at no further forward pass.
            "eval" or "train" runs the updated model on the batch again, in that mode.
    """

    trigger = (1, "iteration")
    priority = PRIORITY_WRITER
    needs_all_ranks = reads_update = True
    same_on_all_ranks = True

    def __init__(self, metrics: Mapping[str, Any], *, mode: str | None = None) -> None:
        self._metrics = MetricSet(metrics)
        if not self._metrics.names or "loss" in self._metrics.names:
            raise ValueError("Give BatchMetrics at least one metric, and name none 'loss'.")
        if any(metric.predict for metric in self._metrics.whole_sets.values()):
            raise ValueError("A WholeSet with predict= is for an Evaluator, not for BatchMetrics.")
        self._mode = None if mode is None else arguments.one_of("mode", mode, ("eval", "train"))
        self._known = Knowledge()
        self._means: UpdateMeans | None = None
        self._manager: ExtensionsManager | None = None

    def initialize(self, manager: ExtensionsManager) -> None:
        if self._manager is manager:  # An interrupted run goes on.
            return
        handler = getattr(manager.trainer, "handler", None)
        if self._mode is not None and not isinstance(handler, Handler):
            raise ValueError(
                f"{self.name} needs a Trainer with a Handler to run the model again. Leave mode "
                "out, and have the step set manager.outputs = Outputs(output, target, loss)."
            )
        self._counts_given = getattr(handler, "counts_given", False)
        self._sandbox = Sandbox(manager.models.values())
        self._manager, uses_outputs = manager, self._mode is None
        self._means = UpdateMeans(
            manager,
            self._measure if uses_outputs else functools.partial(self._run_again, manager),
            functools.partial(self._metrics.reset, manager.device),
            needs_outputs=uses_outputs,
            needs_scores=uses_outputs and self._metrics.needs_scores,
        )

    def __call__(self, manager: ExtensionsManager) -> None:
        assert self._means is not None
        values = self._means.pairs()
        values |= {key: (value, manager.count) for key, value in self._metrics.compute().items()}
        manager.observation.update({f"train/{key}": pair for key, pair in values.items()})

    def _measure(self, seen: MicroBatch) -> Mapping[str, Any]:
        if not isinstance(seen.outputs, Outputs):
            raise ValueError(
                f"{self.name} has no output to measure. In a step or a loop of your own, set "
                "manager.outputs = ppx_hooks.Outputs(output, target, loss)."
            )
        output, target, loss = seen.outputs
        observes = not self._counts_given and declared_count(loss) is None
        if self._metrics.relay is not None:
            self._metrics.send(output, target, batch_size(seen.batch), {})
        return self._metrics.update(output, target, seen.scored, observes)

    def _run_again(self, manager: ExtensionsManager, seen: MicroBatch) -> Mapping[str, Any]:
        models, training = manager.models, self._mode == "train"
        computation = manager.trainer.handler.evaluating(models)
        setting = Setting([*models.values()], manager.device, manager.say, self._known, True, True)
        with self._sandbox.undone(training), reporting.report_scope({}):
            measured = LossCounter(setting).measure(computation, Piece(seen.batch, 1))
        return self._measure(seen._replace(outputs=measured.result, scored=measured.scored))
