"""BatchMetrics: metrics on the current training batch."""

from collections.abc import Mapping
from typing import Any

import torch
from pytorch_pfn_extras import reporting
from pytorch_pfn_extras.training.extension import PRIORITY_WRITER

from ppx_hooks._support import arguments, modes, modules
from ppx_hooks._support.generators import Streams
from ppx_hooks.evaluation.evaluator import Evaluator
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.updates import items_in_batch
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.metrics import logits_of, with_count
from ppx_hooks.step.forward import Outputs
from ppx_hooks.step.handler import Handler


class BatchMetrics(StockExtension):
    """Reports metrics of the current training batch as ``train/<name>``.

    With `accumulate`, that is the last micro-batch. Training goes as it would without it.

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
        self._metrics = Evaluator(Handler(), {}, metrics=metrics).metrics  # It checks them.
        if not self._metrics or "loss" in self._metrics:
            raise ValueError("Give BatchMetrics at least one metric, and name none 'loss'.")
        self._mode = None if mode is None else arguments.one_of("mode", mode, ("eval", "train"))

    def initialize(self, manager: ExtensionsManager) -> None:
        self._handler: Any = getattr(manager.trainer, "handler", None)
        if self._mode is not None and not isinstance(self._handler, Handler):
            raise ValueError(
                f"{self.name} needs a Trainer with a Handler to run the model again. Leave mode "
                "out, and have the step set manager.outputs = Outputs(output, target, loss)."
            )
        loss = None
        if isinstance(self._handler, Handler) and self._handler.step_function is None:
            step = "train_step" if self._mode is None else "eval_step"
            loss = self._handler.class_loss(manager.models, step)
        self._metrics = {name: with_count(fn, loss) for name, fn in self._metrics.items()}
        for metric in self._metrics.values():
            if isinstance(metric, torch.nn.Module):
                metric.to(manager.device)

    @torch.no_grad()
    def __call__(self, manager: ExtensionsManager) -> None:
        outputs = manager.outputs if self._mode is None else self._run_again(manager)
        if not isinstance(outputs, Outputs):
            raise ValueError(
                f"{self.name} has no output to measure. In a step or a loop of your own, set "
                "manager.outputs = ppx_hooks.Outputs(output, target, loss)."
            )
        count = items_in_batch(manager)
        for name, metric in self._metrics.items():
            value = _measured(metric, outputs)
            for key, part in value.items() if isinstance(value, Mapping) else [(None, value)]:
                if torch.is_tensor(part) and part.numel() != 1:
                    raise ValueError(f"Metric {name!r} must give one number, not {part.shape}.")
                full_name = f"train/{name}" if key is None else f"train/{name}/{key}"
                manager.observation[full_name] = part if type(part) is tuple else (part, count)

    def _run_again(self, manager: ExtensionsManager) -> Any:
        models, training = list(manager.models.values()), self._mode == "train"
        with (
            Streams(device=manager.device).preserved(),
            modes.in_mode(models, training),
            modes.buffers_kept(models if training else []),
            reporting.report_scope({}),
        ):
            outputs = self._handler.eval_step(manager.models, manager.batch)
        modules.reshard(models)
        return outputs


def _measured(metric: Any, outputs: Outputs) -> Any:
    if not hasattr(metric, "compute"):
        return metric(outputs.output, outputs.target)
    metric.reset()
    metric.update(logits_of(outputs.output), outputs.target)
    return metric.compute()
