"""Evaluate or predict each batch in trimmed pieces, with the results of the whole batch.

Each call of `run` or `predict` makes its own checks, so nothing of them has to be saved.
"""

import abc
import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ppx_hooks._support.internals.ppe_core import reporting
from ppx_hooks._support.internals.process_groups import collectives_started
from ppx_hooks._support.internals.reporters import reports_apart
from ppx_hooks._support.models import modules
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.reporting.summaries import Summary
from ppx_hooks.step.counting.counter import LossCounter
from ppx_hooks.step.counting.terms import MAIN, Measured, Piece, Term
from ppx_hooks.step.forward import Computation, Outputs
from ppx_hooks.step.trimming.checks import Trial
from ppx_hooks.step.trimming.planner import Job, Plan, Planner
from ppx_hooks.step.trimming.restoring import Restorer
from ppx_hooks.step.trimming.state import Trimming

_READER = "the evaluation"


class _Trimmed(Planner):
    """Plans one batch at a time. Only the ranks of a sharded model plan together."""

    def __init__(self, trimming: Trimming, job: Job, reader: str | None) -> None:
        is_apart = job.ranks.size > 1 and not modules.sharded_units(job.models)
        super().__init__(trimming, job._replace(ranks=Ranks()) if is_apart else job, {}, reader)
        self._may_cut = None if is_apart else True

    def __call__(self, given: Piece) -> Any:
        """Compute a batch.

        A loss may gather its negatives from the other ranks, which then need equal passes. So on
        ranks the first batch goes whole if it fits, to show whether it sends messages.
        """
        if self._may_cut:
            return self._run(self.plan([given]))
        ((whole,),) = self._as_loaded([given])
        if self._may_cut is None and whole.size > self._max_tokens:
            self._may_cut = True
            return self(given)
        if self._trimming is not None and whole.size > self._max_tokens:
            self._trimming.say_unbounded(self._job.say, "an evaluation that talks to other ranks")
        sent = collectives_started(dist.group.WORLD)
        result = self._run(Plan([given], given.batch, Restorer([whole], whole, {})))
        if self._may_cut is None:
            self._may_cut = collectives_started(dist.group.WORLD) == sent
        return result

    @abc.abstractmethod
    def _run(self, plan: Plan) -> Any: ...


def _output_of(plan: Plan, forward: Callable[[Any], Any]) -> Any:
    assert plan.restorer is not None
    for index, piece in enumerate(plan.pieces):
        plan.restorer.add(index, forward(piece.batch))
    return plan.restorer.result()


class TrimmedForward(_Trimmed):
    """Gives the model's output for a batch, as `forward` does."""

    def __init__(self, trimming: Trimming, job: Job, forward: Callable[[Any], Any]) -> None:
        super().__init__(trimming, job, _READER)
        self._forward = forward

    def _run(self, plan: Plan) -> Any:
        return _output_of(plan, self._forward)

    def _trial(self, plan: Plan) -> Trial:
        self._run(plan)
        return Trial()


class TrimmedLoss(_Trimmed):
    """Measures a batch as `LossCounter.measure` does.

    Attributes:
        metrics: Gives the metrics of a piece, if they need no more than its scored logits. Their
            means are then reported, and the batch's result has no output. With None it has one.
    """

    def __init__(
        self,
        trimming: Trimming,
        job: Job,
        counter: LossCounter,
        computation: Computation,
        metrics: Callable[[Measured], Mapping[str, Any]] | None,
    ) -> None:
        super().__init__(trimming, job, None if metrics else _READER)
        self._counter, self._computation = counter, trimming.hook.around(computation)
        self.metrics, self._is_of_whole_batch = metrics, False

    def prepare(self, first: Sequence[Piece], ranks: Ranks) -> None:
        """Look at the loss on a few rows of the first batches, or on all if a few cannot tell."""
        counter = self._counter
        loaded = [self._as_loaded([piece])[0][0] for piece in first]
        few = [self._rows_for_loss(cut.table).whole if cut.widths else cut for cut in loaded]
        counter.prepare(self._computation, list(map(self._piece, few)), ranks, is_joined=True)
        if counter.verdict and counter.verdict.is_open and not self._is_bounded:
            counter.setting.knowledge.wait = 0
            counter.prepare(self._computation, first, ranks, is_joined=True)
        if counter.verdict and counter.verdict.most_joined:
            self._is_of_whole_batch, self._reader, self.metrics = True, _READER, None

    def _run(self, plan: Plan, counter: LossCounter | None = None) -> Measured:
        """Measure the pieces, and report the means of their reports. A trial gives a `counter`."""
        computation, target = self._computation, self._computation.target_of(plan.batch)
        if self._is_of_whole_batch:
            output = _output_of(plan, lambda batch: computation.predict(batch)[0])
            result, samples = computation.score(output, target), sum(p.samples for p in plan.pieces)
            return Measured(result, result.loss, {MAIN: Term(result.loss, samples)}, samples)
        values, parts, reports = Summary(), [], dict[str, Any]()
        for index, piece in enumerate(plan.pieces):
            with reports_apart() as reported:
                measured = (counter or self._counter).measure(computation, piece)
            if index < len(plan.pieces) - plan.fillers:
                reported |= self.metrics(measured) if self.metrics else {}
                values.observe(reported, measured.items, measured.counts)
                reports |= reported
                if plan.restorer is not None:
                    plan.restorer.add(index, measured.result.output, measured.terms[MAIN].count)
                scored = measured.scored if self._reader or counter else ()
                parts.append(measured._replace(result=None, scored=scored))
            del measured  # Its logits would wait in memory through the next pass.
        pairs, whole = values.pairs(), parts[0] if len(parts) == 1 else _joined(parts)
        reporting.report(reports | {key: mean for key, (mean, _) in pairs.items()})
        result = Outputs(plan.restorer and plan.restorer.result(), target, whole.loss)
        return whole._replace(result=result, counts={key: n for key, (_, n) in pairs.items()})

    def _trial(self, plan: Plan) -> Trial:
        counter = self._counter.apart()
        counter.setting.keep_scores = True
        measured = self._run(plan, counter)
        return Trial(measured.loss, [measured], counter.verdict)


def _joined(parts: Sequence[Measured]) -> Measured:
    """Join the terms of the pieces as an evaluation joins those of its batches."""
    means, samples = Summary(), collections.defaultdict[str, float](float)
    for key, term in (item for part in parts for item in part.terms.items()):
        means.add_one(key, term.value / (term.times or 1), term.count)
        samples[key] += term.times
    pairs = means.pairs().items()
    terms = {key: Term(mean * (samples[key] or 1), n, samples[key]) for key, (mean, n) in pairs}
    loss = torch.as_tensor(sum((term.value for term in terms.values()), 0.0))
    scored = [each for part in parts for each in part.scored]
    return Measured(None, loss, terms, sum(part.items for part in parts), scored)
