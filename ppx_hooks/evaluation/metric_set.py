"""The metrics of an Evaluator or of BatchMetrics, and the one way in which they are called."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ppx_hooks._support.internals import dynamo
from ppx_hooks.batches import outputs
from ppx_hooks.batches.structure import fields_of, map_batch
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.evaluation.relay import Relay
from ppx_hooks.metrics import Derived, TopK, WholeSet
from ppx_hooks.reporting.summaries import weigh
from ppx_hooks.step.counting.terms import Scored, on_host
from ppx_hooks.step.counting.trace import Trace
from ppx_hooks.step.forward import logits_of


class MetricSet:
    """Metric functions, metric objects, and `WholeSet` and `Derived` metrics, by name.

    Attributes:
        needs_scores: Whether any of them measures what the loss has scored.
        relay: Carries batches to the metrics that must see those of all ranks, if there are any.
    """

    def __init__(self, metrics: Mapping[str, Any] | None) -> None:
        if metrics is not None and not hasattr(metrics, "items"):
            raise TypeError("metrics must map names to metrics, as in {'accuracy': accuracy}.")
        self.functions: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}
        self.whole_sets: dict[str, WholeSet] = {}
        self.derived: dict[str, Derived] = {}
        for name, metric in () if metrics is None else metrics.items():
            is_object = all(hasattr(metric, method) for method in ("update", "compute", "reset"))
            if isinstance(metric, Derived):
                self.derived[name] = metric
            elif isinstance(metric, WholeSet):
                self.whole_sets[name] = metric
            elif isinstance(metric, type) or not (is_object or callable(metric)):
                raise TypeError(
                    f"Metric {name!r} must be fn(output, target), or an object with update, "
                    f"compute and reset, not {metric!r}."
                )
            else:
                (self.objects if is_object else self.functions)[name] = metric
        self.needs_scores = any(isinstance(each, TopK) for each in self.functions.values())
        self._is_checked = False
        self.relay: Relay | None = None

    @property
    def names(self) -> list[str]:
        """The names of the metrics that look at batches."""
        return [*self.functions, *self.objects, *self.whole_sets]

    @property
    def reads_outputs(self) -> bool:
        """Whether any of them may read more than the logits that the loss has scored."""
        return not all(isinstance(self.functions.get(name), TopK) for name in self.names)

    def reset(self, device: torch.device, ranks: Ranks | None = None) -> None:
        """Start again on `device`. With `ranks`, the metrics are those of all their batches."""
        self._device, self._ranks = device, ranks
        is_shared = ranks is not None and ranks.size > 1
        self._relayed = [m for m in self.objects.values() if is_shared and not _joins_itself(m)]
        self._local = [m for m in self.objects.values() if not is_shared or _joins_itself(m)]
        self._kept: dict[str, list[tuple[int, Any, Any]]] = {name: [] for name in self.whole_sets}
        is_needed = self._relayed or self.whole_sets
        self.relay = Relay(ranks or Ranks(), self._receive) if is_needed else None
        for metric in self.objects.values():
            metric.reset()
            if isinstance(metric, nn.Module):
                metric.to(device)

    def update(
        self, output: Any, target: Any, scored: Sequence[Scored], observes: bool
    ) -> dict[str, Any]:
        """Show one batch to the metric objects, and return what the functions make of it.

        With `observes`, a function's mean comes with the divisor that a trace sees.
        """
        output, values = _as_logits(output), {}
        for name, function in self.functions.items():
            if isinstance(function, TopK):
                values[name] = function.counted(output, target, scored)
            elif observes:
                values[name] = _with_count(function, output, target)
            else:
                values[name] = function(output, target)
        for metric in self._local:
            metric.update(output, target)
        if not self._is_checked:
            _check_scalars(values)
            self._is_checked = True
        return values

    def send(self, output: Any, target: Any, size: int, predicted: Mapping[Any, Any]) -> None:
        """Put a batch on the `relay`. `predicted` has the result of each `WholeSet.predict`."""
        assert self.relay is not None
        output, pairs = _as_logits(output), {}
        for name, metric in self.whole_sets.items():
            pair = output if metric.predict is None else predicted[metric.predict], target
            pair = pair if metric.keep is None else metric.keep(*pair)
            if not isinstance(pair, tuple) or len(pair) != 2:
                raise TypeError(f"The keep function of {name!r} must return (output, target).")
            pairs[name] = outputs.host_copy(pair)
        whole = outputs.host_copy((output, _attached(output), target)) if self._relayed else None
        self.relay.send((size, pairs, whole))

    def _receive(self, item: tuple[int, dict[str, Any], Any]) -> None:
        size, pairs, whole = item
        if self._ranks is None or self._ranks.is_main:
            for name, (kept, target) in pairs.items():
                self._kept[name].append((size, kept, target))
        if whole is not None:
            output, attached, target = map_batch(whole, lambda part: part.to(self._device))
            for key, value in attached.items():
                setattr(output, key, value)
            for metric in self._relayed:
                metric.update(output, target)

    def compute(self) -> dict[str, Any]:
        """Return the results by key: ``name``, ``name/key`` or ``name/0``. A matrix stays whole."""
        values: dict[str, Any] = {}
        for name, metric in self.objects.items():
            with _joined_over(self._ranks, metric):
                values |= _flattened(name, metric.compute())
        for name in self.whole_sets:
            compute = functools.partial(self._of_whole_set, name)
            values |= (self._ranks or Ranks()).on_main(f"metric {name!r}", compute)
        return values

    def _of_whole_set(self, name: str) -> dict[str, Any]:
        if not self._kept[name]:
            return {}
        sizes, *columns = zip(*self._kept[name], strict=True)
        self._kept[name] = []
        whole = map_batch([outputs.joined(column, sizes) for column in columns], _for_numpy)
        return _flattened(name, self.whole_sets[name].fn(*whole))

    def shape_empty_states(self, ranks: Ranks) -> None:
        """Give a rank with no batch empty tensors like the others', for torchmetrics to join."""
        modules = (m for m in self._local if isinstance(m, nn.Module))
        for part in (part for metric in modules for part in metric.modules()):
            for state in getattr(part, "metric_state", {}).values():
                if isinstance(state, list):
                    own = [torch.atleast_1d(first)[:0].cpu().clone() for first in state[:1]]
                    like = next(filter(None, ranks.exchange("a metric's state", own)), [])
                    state += [] if state else [empty.to(part.device) for empty in like]


def _syncing_parts(metric: Any) -> list[Any]:
    parts = metric.modules() if isinstance(metric, nn.Module) else [metric]
    return [part for part in parts if hasattr(part, "sync")]


def _joins_itself(metric: Any) -> bool:
    """Return whether a metric joins the states of the ranks itself, as torchmetrics does."""
    parts = _syncing_parts(metric)
    return bool(parts) and all(getattr(part, "sync_on_compute", True) for part in parts)


@contextlib.contextmanager
def _joined_over(ranks: Ranks | None, metric: Any) -> Iterator[None]:
    """Keep torchmetrics to the ranks that share an evaluation. By itself it joins all processes."""
    with contextlib.ExitStack() as stack:
        if ranks is not None and dist.is_initialized() and ranks.size < dist.get_world_size():
            name, value = "distributed_available_fn", lambda: False
            if ranks.size > 1:
                name, value = "process_group", ranks.group  # type: ignore[assignment]
            for part in (part for part in _syncing_parts(metric) if hasattr(part, name)):
                stack.callback(setattr, part, name, getattr(part, name))
                setattr(part, name, value)
        yield


def _attached(output: Any) -> dict[str, Any]:
    """Return the fields that `_as_logits` has attached, without objects such as a cache."""
    fields = vars(output) if isinstance(output, Tensor) else {}
    return {k: v for k, v in fields.items() if isinstance(v, Tensor | tuple | list | dict)}


def _for_numpy(part: Any) -> Any:
    """Widen bfloat16, which numpy lacks. scikit-learn reads a tensor through numpy."""
    return part.float() if getattr(part, "dtype", None) is torch.bfloat16 else part


def _with_count(function: Any, output: Any, target: Any) -> Any:
    with dynamo.eagerly(), Trace() as trace:
        value = function(output, target)
    return value if (count := trace.count_of(value)) is None else (value, on_host(count))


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
        value = value if isinstance(value, Tensor) else np.asarray(value)
        if value.reshape(-1).shape[0] == 1:
            value = value.reshape(())
        elif sum(length > 1 for length in value.shape) < 2:
            value = list(value)
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        parts = (_flattened(f"{name}/{key}", item) for key, item in items if item is not None)
        return {key: item for part in parts for key, item in part.items()}
    if not (isinstance(value, str) or hasattr(value, "__float__")):
        raise TypeError(
            f"Metric {name!r} gave a {type(value).__name__}. Return a number, an array or a text, "
            "or a mapping of those."
        )
    return {name: value}
