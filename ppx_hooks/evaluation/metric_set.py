"""The metrics of an Evaluator or of BatchMetrics, and the one way in which they are called."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks.data.batches import batch_size, fields_of
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.metrics import Derived, TopK
from ppx_hooks.reporting.summaries import weigh
from ppx_hooks.step.counting.observer import may_be_padded, unlike_samples
from ppx_hooks.step.counting.terms import Expression, Samples, Scored
from ppx_hooks.step.counting.trace import Trace
from ppx_hooks.step.forward import logits_of


class MetricSet:
    """Metric functions, metric objects and `Derived` metrics, by name.

    Attributes:
        needs_scores: Whether any of them measures what the loss has scored.
    """

    def __init__(self, metrics: Mapping[str, Any] | None) -> None:
        if metrics is not None and not hasattr(metrics, "items"):
            raise TypeError("metrics must map names to metrics, as in {'accuracy': accuracy}.")
        self.functions: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}
        self.derived: dict[str, Derived] = {}
        for name, metric in () if metrics is None else metrics.items():
            is_object = all(hasattr(metric, method) for method in ("update", "compute", "reset"))
            if isinstance(metric, Derived):
                self.derived[name] = metric
            elif isinstance(metric, type) or not (is_object or callable(metric)):
                raise TypeError(
                    f"Metric {name!r} must be fn(output, target), or an object with update, "
                    f"compute and reset, not {metric!r}."
                )
            else:
                (self.objects if is_object else self.functions)[name] = metric
        self.needs_scores = any(isinstance(each, TopK) for each in self.functions.values())
        self._is_checked = False

    @property
    def names(self) -> list[str]:
        """The names of the metrics that look at batches."""
        return [*self.functions, *self.objects]

    def reset(self, device: torch.device) -> None:
        """Have the metric objects start again, on `device`."""
        for metric in self.objects.values():
            metric.reset()
            if isinstance(metric, nn.Module):
                metric.to(device)

    def update(
        self, output: Any, target: Any, scored: Sequence[Scored], observes: bool
    ) -> dict[str, Any]:
        """Show one batch to the metric objects, and return what the functions make of it.

        With `observes`, a function's mean over padded targets comes with the count that it shows.
        """
        output = output if type(output) is Tensor else _as_logits(output)
        values = {}
        for name, function in self.functions.items():
            if isinstance(function, TopK):
                values[name] = function.counted(output, target, scored)
            elif observes and may_be_padded(target):
                values[name] = _with_count(function, output, target)
            else:
                values[name] = function(output, target)
        for metric in self.objects.values():
            metric.update(output, target)
        if not self._is_checked:
            _check_scalars(values)
            self._is_checked = True
        return values

    def compute(self) -> dict[str, Any]:
        """Return the scalars of the metric objects: ``name``, ``name/key`` or ``name/0``."""
        values: dict[str, Any] = {}
        for name, metric in self.objects.items():
            values |= _flattened(name, metric.compute())
        return values

    def shape_empty_states(self, ranks: Ranks) -> None:
        """Give a rank with no batch empty tensors like the others', for torchmetrics to join."""
        modules = (m for m in self.objects.values() if isinstance(m, nn.Module))
        for part in (part for metric in modules for part in metric.modules()):
            for state in getattr(part, "metric_state", {}).values():
                if isinstance(state, list):
                    own = [torch.atleast_1d(first)[:0].cpu().clone() for first in state[:1]]
                    like = next(filter(None, ranks.exchange("a metric's state", own)), [])
                    state += [] if state else [empty.to(part.device) for empty in like]


def _with_count(function: Any, output: Any, target: Any) -> Any:
    trace = Trace(())
    value = trace.watch(function, output, target)
    counts = Expression(trace, Samples(1), set(), ()).counts_of({"": value})
    counts = dict(unlike_samples(counts, target, batch_size(target)))
    return value if type(counts.get("", Samples(1))) is Samples else (value, counts[""])


def _as_logits(output: Any) -> Any:
    """Return an output's logits, with its other fields as attributes. Others stay as they are."""
    logits = logits_of(output)
    if logits is output or not isinstance(logits, Tensor):
        return logits
    logits, fields = logits.detach(), fields_of(output) or getattr(output, "__dict__", {})
    vars(logits).update({k: v for k, v in fields.items() if not hasattr(Tensor, str(k))})
    return logits


def _check_scalars(values: dict[str, Any]) -> None:
    for name in set(values).difference(key for key, _, _ in weigh(values, {})):
        found = getattr(values[name], "shape", type(values[name]).__name__)
        raise ValueError(f"Metric {name!r} must give one number, the batch's mean, not {found}.")


def _flattened(name: str, value: Any) -> dict[str, Any]:
    if getattr(value, "ndim", 0):
        value = value.reshape(()) if value.reshape(-1).shape[0] == 1 else list(value)
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {k: v for key, item in items for k, v in _flattened(f"{name}/{key}", item).items()}
    return {name: value}
