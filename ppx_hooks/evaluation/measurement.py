"""The sums of one evaluation: its loss term by term, its metrics, and what its steps report."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ppx_hooks.batches.outputs import host_copy
from ppx_hooks.batches.structure import batch_size
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.evaluation.calls import own_function
from ppx_hooks.evaluation.loop import reporter_of
from ppx_hooks.evaluation.metric_set import MetricSet
from ppx_hooks.manager.evaluation import Evaluation
from ppx_hooks.metrics import TopK
from ppx_hooks.reporting.summaries import Summary, means
from ppx_hooks.step.counting.observer import (
    Computation,
    Measured,
    Observer,
    given,
    refuse_unjoinable,
)
from ppx_hooks.step.counting.terms import SUMS, Kind, declared_count, on_host
from ppx_hooks.step.forward import Outputs
from ppx_hooks.step.handler import Handler


class Measurement:
    """Measures one batch after another, and gives what one joined batch would have given.

    Args:
        handler: A Handler, or a function of the batch that returns a mapping of scalars.
        shown: The run's evaluation, which gets each batch with its events.
    """

    def __init__(
        self,
        handler: Handler | Callable[[Any], Any],
        models: Mapping[str, nn.Module],
        metrics: MetricSet,
        device: torch.device,
        shown: Evaluation | None,
        prefix: str,
        ranks: Ranks,
    ) -> None:
        self._metrics, self._has_metrics = metrics, bool(metrics.names)
        self._has_functions = any(not isinstance(f, TopK) for f in metrics.functions.values())
        self._shown = shown if shown is not None and shown.has_batch_listeners else None
        self._counts_given, self._count = False, batch_size
        if isinstance(handler, Handler):
            handler.place(device)
            self.computation = handler.evaluating(models)
            self._counts_given, self._count = handler.counts_given, handler.count  # type: ignore[assignment]
        else:
            self.computation = Computation(handler)
        observer = Observer(models.values(), device, metrics.needs_scores)
        compiled = handler.compiled if isinstance(handler, Handler) else None
        if compiled is not None and compiled.is_available:
            subject = f"the evaluation {prefix!r}"
            observer = compiled.evaluation(subject, models.values(), device, metrics.needs_scores)
        self._measure: Callable[..., Measured] = (
            functools.partial(given, observer) if self._counts_given else observer.measure
        )
        self.reporter = reporter_of(models)
        self.values, self._terms = Summary(), Summary()
        self._batches, self._has_several_terms = 0, False
        metrics.reset(device, ranks)
        self.relay = metrics.relay
        self._size: int | None = None
        wanted = (metric.predict for metric in metrics.whole_sets.values())
        self._predictors = {fn: own_function(fn, handler, models, ranks) for fn in wanted if fn}

    def fill_in(self, batch: Any) -> None:
        """Run the models as `add` would, and measure nothing."""
        self.computation.compute(batch)
        for predict in self._predictors.values():
            predict(batch)

    def count(self, batch: Any, size: int | None) -> Any:
        """Return a batch's size, or what the Handler's `count` gives for it."""
        self._size = size
        return self._count(batch) if size is None or self._counts_given else size

    def add(self, batch: Any, count: Any) -> None:
        """Measure a batch that is on the device. `reporter` must be the current one."""
        self._batches += 1
        shown, observation = self._shown, {}  # type: ignore[var-annotated]
        self.reporter.observation = observation
        if shown:
            shown.batch, shown.count, shown.outputs = batch, count, None
            shown.emit("before_test_iter")
        measured = self._measure(self.computation, batch, count)
        result, loss, terms, items, scored, counts = measured
        if isinstance(result, Outputs):
            if self._has_metrics:
                observes = (
                    not self._counts_given and declared_count(loss) is None
                    if self._has_functions
                    else False
                )
                observation.update(self._metrics.update(result[0], result[1], scored, observes))
                if self.relay is not None:
                    predicted = {fn: predict(batch) for fn, predict in self._predictors.items()}
                    size = self._size or batch_size(batch)
                    self._metrics.send(result[0], result[1], size, predicted)
            if type(loss) is tuple:
                observation["loss"] = loss
        elif result is not None:
            observation.update(result)
            if "count" in result and "loss" in result:
                items, counts, loss = on_host(observation.pop("count")), {}, None
        if shown:
            shown.count = items
            if shown.outputs is None:  # A step function may have set it.
                shown.outputs = result
            shown.emit("after_test_iter")
        if loss is not None and type(loss) is not tuple:
            observation.pop("loss", None)
            self._has_several_terms |= len(terms) > 1
            for key, (value, count, kind, _, _) in terms.items():
                self._terms.add_one(key, value, 1 if count is None else count)
                if kind is not Kind.MEAN:
                    refuse_unjoinable(measured, batch)
        for key, value in observation.items():
            self.values.add_one(key, value, counts.get(key, items))

    def results(self, ranks: Ranks, topic: str) -> dict[str, Any]:
        """Join the sums of all ranks, and return each key's value."""
        own = self._batches, self._has_several_terms, self._terms.sums(), self.values.sums()
        batches, several, terms, sums = zip(*ranks.exchange(topic, own), strict=True)
        if not any(batches):
            raise ValueError("The validation loader is empty: it gave no batch.")
        values: dict[str, Any] = _joined_loss(terms, any(several)) | means(sums)
        if not all(batches):
            self._metrics.shape_empty_states(ranks)
        for name, value in self._metrics.compute().items():
            is_whole = getattr(value, "ndim", 0) or isinstance(value, str)  # A matrix, or a report.
            values[name] = host_copy(value) if is_whole else float(value)
        for name, derived in self._metrics.derived.items():
            values[name] = float(derived.function(values))
        return values


def _joined_loss(parts: tuple[Any, ...], has_several_terms: bool) -> dict[str, float]:
    """Add up the terms' own means. Losses of one term are one mean, wherever each was computed."""
    joined = Summary()
    for sums in parts:
        for key, pair in sums.items():
            joined.merge({key if has_several_terms or key == SUMS else "only": pair})
    terms = joined.sums().items()
    values = [total if key == SUMS else total / count for key, (total, count) in terms if count]
    return {"loss": sum(values)} if values else {}
