"""The sums of one evaluation: its loss term by term, its metrics, and what its steps report."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ppx_hooks._support.console.messages import say
from ppx_hooks.batches.outputs import host_copy
from ppx_hooks.batches.splitting import CannotSplitError
from ppx_hooks.batches.structure import batch_size, map_batch, shallow_copy
from ppx_hooks.data.evaluation import Sized
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.evaluation.calls import own_function
from ppx_hooks.evaluation.loop import for_each_batch, reporter_of
from ppx_hooks.evaluation.metric_set import MetricSet
from ppx_hooks.evaluation.trimmed import TrimmedLoss
from ppx_hooks.manager.evaluation import Evaluation
from ppx_hooks.reporting.summaries import Summary, means
from ppx_hooks.step import whole_batch
from ppx_hooks.step.counting.counter import LossCounter, Setting
from ppx_hooks.step.counting.knowledge import Knowledge
from ppx_hooks.step.counting.terms import Measured, Piece, declared_count, detached
from ppx_hooks.step.counting.terms import on_host as as_count
from ppx_hooks.step.forward import Computation, Outputs
from ppx_hooks.step.function import StepCounter
from ppx_hooks.step.handler import Handler
from ppx_hooks.step.trimming.planner import Job

_HOST = torch.device("cpu")
# The batches that the experiment on the loss may choose from.
_FIRST_BATCHES = 4


class Measurement:
    """Measures one batch after another, and gives what one joined batch would have given.

    Args:
        handler: A Handler, or a function of the batch that returns a mapping of scalars.
        shown: The run's evaluation, which gets each batch with its events.
        knowledge: What the evaluator has learned of the loss.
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
        knowledge: Knowledge,
    ) -> None:
        self._metrics, self._ranks, self._device = metrics, ranks, device
        self._shown = shown if shown is not None and shown.has_batch_listeners else None
        # Each rank learns formulas for itself, and a checkpoint holds only the first rank's.
        knowledge.formulas = None
        setting = Setting(
            list(models.values()), device, say, knowledge, False, metrics.needs_scores
        )
        # A step of the script may keep what it sees, so no experiment may run it.
        self._is_step = not isinstance(handler, Handler) or handler.overrides("eval_step")
        self._count: Callable[[Any], Any] = batch_size
        if isinstance(handler, Handler):
            handler.place(device)
            self._computation, self._count = handler.evaluating(models), handler.count
            setting.say, setting.counts_given = handler.say_once, handler.counts_given
            if handler.compiled is not None and handler.compiled.is_available:
                self._counter = handler.compiled.evaluation(f"the evaluation {prefix!r}", setting)
            else:
                self._counter = (StepCounter if self._is_step else LossCounter)(setting)
        else:
            self._computation, self._counter = Computation(handler), StepCounter(setting)
        self._counts_given = setting.counts_given
        self._trimmed: TrimmedLoss | None = None
        if isinstance(handler, Handler) and handler.trimming is not None and not self._is_step:
            of_piece = None if self._shown or metrics.reads_outputs else self._metrics_of
            count = handler.count if handler.counts_given else None
            job = Job(setting.models, ranks, handler.say_once, count, self._computation.owners)
            self._trimmed = TrimmedLoss(
                handler.trimming, job, self._counter, self._computation, of_piece
            )
        elif isinstance(handler, Handler) and handler.trimming is not None:
            handler.trimming.say_unbounded(handler.say_once, "an eval_step of your own")
        self._reporter = reporter_of(models)
        self._values, self._terms = Summary(), Summary()
        self._batches, self._samples = 0, 0.0
        self._sums: set[str] = set()
        self._outputs: list[whole_batch.Part] = []
        metrics.reset(device, ranks)
        wanted = (metric.predict for metric in metrics.whole_sets.values())
        self._predictors = {fn: own_function(fn, handler, models, ranks) for fn in wanted if fn}

    def measure(self, batches: Iterable[Sized], wrapped: Collection[nn.Module]) -> None:
        """Add this rank's batches. `wrapped` has the models with their parallel wrappers."""
        with self._reporter:
            rest = iter(batches)
            batches = itertools.chain([] if self._is_step else self._look_at_loss(rest), rest)
            relay = self._metrics.relay
            for_each_batch(batches, self._add, self._fill_in, wrapped, self._ranks, relay)

    @torch.no_grad()
    def _look_at_loss(self, batches: Iterator[Sized]) -> list[Sized]:
        """Find out what the loss is a mean over, if that is not known. Return the batches read."""
        first: list[Sized] = []
        counter, ranks = self._counter, self._ranks
        if counter.may_examine(self._computation):
            few = itertools.islice(batches, _FIRST_BATCHES)
            ranks.on_each("the first batches", lambda: first.extend(few))
        pieces = [self._piece(map_batch(b, lambda x: x.to(self._device)), b, n) for b, n in first]
        if self._trimmed is None:
            counter.prepare(self._computation, pieces, ranks, len(first) != 1 or ranks.size > 1)
        else:
            self._trimmed.prepare(pieces, ranks)
        return first

    def _piece(self, batch: Any, on_host: Any, size: int | None) -> Piece:
        count = self._count(on_host) if size is None or self._counts_given else size
        return Piece(batch, count, shallow_copy(on_host), size is not None)

    def _fill_in(self, batch: Any) -> None:
        """Run the models as `_add` would, and measure nothing."""
        if self._trimmed is None:
            self._computation.compute(batch)
        else:
            self._trimmed(self._piece(batch, batch, None))
        for predict in self._predictors.values():
            predict(batch)

    def _add(self, batch: Any, on_host: Any, size: int | None) -> None:
        self._batches += 1
        piece, shown, trimmed = self._piece(batch, on_host, size), self._shown, self._trimmed
        self._reporter.observation = observation = dict[str, Any]()
        if shown:
            shown.batch, shown.count, shown.outputs = batch, piece.samples, None
            shown.emit("before_test_iter")
            if trimmed:  # A listener may have edited the batch, but not its copy on the host.
                piece = piece._replace(on_host=None)
        measured = trimmed(piece) if trimmed else self._counter.measure(self._computation, piece)
        result, loss = measured.result, measured.loss
        items, counts = measured.items, measured.counts
        if isinstance(result, Outputs):
            self._keep(result, piece.samples)
            if self._metrics.names and not (trimmed and trimmed.metrics):
                observation.update(self._metrics_of(measured))
            if self._metrics.relay is not None:
                predicted = {fn: predict(batch) for fn, predict in self._predictors.items()}
                self._metrics.send(*result[:2], size or batch_size(batch), predicted)
            if type(loss) is tuple:
                observation["loss"] = loss
        elif result is not None:
            observation.update(result)
            if "count" in result and "loss" in result:
                items, counts, loss = as_count(observation.pop("count")), {}, None
        if shown:
            shown.count = items
            if shown.outputs is None:  # A step function may have set it.
                shown.outputs = result
            shown.emit("after_test_iter")
        if loss is not None and type(loss) is not tuple:
            observation.pop("loss", None)
            self._samples += 0 if self._counts_given else piece.samples
            for key, (value, own, times) in measured.terms.items():
                self._terms.add_one(key, value / times if times else value, own)
                self._sums.update([key] if times else [])
        self._values.observe(observation, items, counts)

    def _metrics_of(self, measured: Measured) -> dict[str, Any]:
        output, target, loss = measured.result
        observes = not self._counts_given and declared_count(loss) is None
        return self._metrics.update(output, target, measured.scored, observes)

    def _keep(self, result: Outputs, samples: Any) -> None:
        """Keep a batch's output and target, if the loss is a function of all of them."""
        verdict = self._counter.verdict
        if verdict is not None and verdict.most_joined:
            self._outputs.append((detached(result[:2], _HOST), samples))
            if self._samples + samples > verdict.most_joined:
                self._outputs.clear()

    def _loss_of_whole_set(self, samples: float, ranks: Ranks) -> dict[str, float]:
        """Return the loss of all outputs joined, if it is a function of the whole batch."""
        verdict = self._counter.verdict
        if verdict is None or not verdict.most_joined:
            return {}
        why = f"it has over {verdict.most_joined:,} samples, as this evaluation has"
        if samples <= verdict.most_joined:
            parts = list(itertools.chain(*ranks.exchange("the joined outputs", self._outputs)))
            try:
                whole_batch.check_alike(parts)
            except CannotSplitError:
                why = whole_batch.UNLIKE
            else:
                pair = whole_batch.joined(parts, self._device)
                with torch.no_grad(), self._reporter.scope({}):
                    return {"loss": float(self._computation.score(*pair).loss)}
        self._counter.say_once(whole_batch.apart_line(why))
        return {}

    def results(self, ranks: Ranks, topic: str) -> dict[str, Any]:
        """Join the sums of all ranks, and return each key's value."""
        own = self._batches, self._samples, self._sums, self._terms.sums(), self._values.sums()
        batches, samples, sums, terms, others = zip(*ranks.exchange(topic, own), strict=True)
        if not any(batches):
            raise ValueError("The validation loader is empty: it gave no batch.")
        # Each term is a mean, and a sum is the samples times a mean.
        times = dict.fromkeys(set().union(*sums), sum(samples))
        parts = [mean * times.get(key, 1) for key, mean in means(terms).items()]
        values: dict[str, Any] = ({"loss": sum(parts)} if parts else {}) | means(others)
        values |= self._loss_of_whole_set(sum(samples), ranks)
        if not all(batches):
            self._metrics.shape_empty_states(ranks)
        for name, value in self._metrics.compute().items():
            is_whole = getattr(value, "ndim", 0) or isinstance(value, str)  # A matrix, or a report.
            values[name] = host_copy(value) if is_whole else float(value)
        for name, derived in self._metrics.derived.items():
            values[name] = float(derived.function(values))
        return values
