"""Evaluate or predict each batch in trimmed pieces, with the results of the whole batch.

Each call of `run` or `predict` makes its own checks, so nothing of them has to be saved.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ppx_hooks._support.internals.ppe_core import reporting
from ppx_hooks._support.internals.process_groups import collectives_started
from ppx_hooks._support.internals.reporters import reports_apart
from ppx_hooks._support.models import modules
from ppx_hooks.batches.structure import mover
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.reporting.summaries import Summary
from ppx_hooks.step.counting.counter import LossCounter
from ppx_hooks.step.counting.terms import MAIN, Measured, Piece, Term
from ppx_hooks.step.forward import Computation, Outputs
from ppx_hooks.step.handler import Handler
from ppx_hooks.step.trimming import checks
from ppx_hooks.step.trimming.pieces import Planned, as_planned, on_device
from ppx_hooks.step.trimming.planner import Job, Plan, Planner
from ppx_hooks.step.trimming.restoring import Restorer, total_of


class _Trimmed:
    """Plans the batches of one call. Only the ranks of a sharded model plan together."""

    def __init__(self, handler: Handler, models: Collection[nn.Module], ranks: Ranks) -> None:
        assert handler.trimming is not None
        self._trimming, self._models, self._say = handler.trimming, list(models), handler.say_once
        self._move = mover(modules.device_of(models))
        self._together = ranks if ranks.size > 1 and modules.sharded_units(models) else Ranks()
        # A loss may gather its negatives from the other ranks, which then need equal passes.
        self._communicates: bool | None = None if ranks.size > self._together.size else False
        self._sent: int | None = None
        self._owners: Sequence[Any] = ()

    @property
    def _reads_outputs(self) -> bool:
        return True

    def _new_planner(self) -> Planner:
        reader = "the evaluation" if self._reads_outputs else None
        job = Job(self._models, self._together, reader, self._say, False, self._trial)
        job = job._replace(owners=self._owners)
        return Planner(job, self._trimming.max_tokens, self._trimming.hook, {})

    @functools.cached_property
    def _planner(self) -> Planner:
        """It is made at the first batch, when the look at the loss has shown what that reads."""
        return self._new_planner()

    def _plan(self, batch: Planned) -> Plan:
        """Return a batch's pieces. On ranks, the first batch shows whether any may be cut."""
        if self._communicates is None and not self._planner.exceeds_max_tokens(batch):
            self._sent = collectives_started(dist.group.WORLD)
            return Plan([batch])
        return Plan([batch]) if self._communicates else self._planner.plan([batch])

    def _note_messages(self) -> None:
        if self._communicates is None:
            self._communicates = self._sent not in (None, collectives_started(dist.group.WORLD))

    def _trial(self, pieces: Sequence[Planned]) -> checks.Trial:
        raise NotImplementedError


def _restorer(plan: Plan) -> Restorer | None:
    if plan.table is None or not any(piece.samples and not piece.given for piece in plan.pieces):
        return None
    return Restorer(plan.table, plan.verdict.layout, plan.table.size)


class TrimmedForward(_Trimmed):
    """Gives the model's output for a batch. `run` does that for a batch on the device."""

    def __init__(
        self,
        handler: Handler,
        models: Collection[nn.Module],
        ranks: Ranks,
        run: Callable[[Any], Any],
    ) -> None:
        super().__init__(handler, models, ranks)
        self._run = run

    def __call__(self, given: Piece) -> Any:
        plan = self._plan(as_planned(given))
        restorer, outputs = _restorer(plan), []
        for piece in plan.pieces:
            output = self._run(on_device(piece, self._move, None).batch)
            if restorer is None:
                outputs.append(output)
            elif piece.samples:
                restorer.add(piece, output)
        self._note_messages()
        return outputs[0] if restorer is None else restorer.result()

    def _trial(self, pieces: Sequence[Planned]) -> checks.Trial:
        with self._trimming.precisely(self._models):
            batches = (on_device(piece, self._move, None).batch for piece in pieces)
            return checks.Trial(outputs=list(map(self._run, batches)))


class TrimmedLoss(_Trimmed):
    """Measures a batch as `LossCounter.measure` does.

    Args:
        metrics: Gives the metrics of a piece, if they need no more than its scored logits. Their
            means are then reported, and the batch's result has no output. With None it has one.
    """

    def __init__(
        self,
        handler: Handler,
        counter: LossCounter,
        computation: Computation,
        ranks: Ranks,
        metrics: Callable[[Measured], Mapping[str, Any]] | None,
    ) -> None:
        super().__init__(handler, counter.setting.models, ranks)
        self._counter, self._computation = counter, self._trimming.hook.around(computation)
        self._count = handler.count if handler.counts_given else None
        self._given_metrics, self._owners = metrics, computation.owners

    @property
    def _is_of_whole_batch(self) -> bool:
        return self._counter.verdict is not None and bool(self._counter.verdict.most_joined)

    @property
    def _metrics(self) -> Callable[[Measured], Mapping[str, Any]] | None:
        return None if self._is_of_whole_batch else self._given_metrics

    @property
    def _reads_outputs(self) -> bool:
        return self._metrics is None

    def prepare(self, first: Sequence[Piece], ranks: Ranks) -> None:
        """Look at the loss on a few rows of the first batches, or on all if a few cannot tell."""
        planner, counter = self._new_planner(), self._counter
        batches = [as_planned(piece, self._count is not None) for piece in first]
        pieces = [self._moved(planner.sample_of(batch)) for batch in batches]
        counter.prepare(self._computation, pieces, ranks, is_joined=True)
        is_open = counter.verdict is not None and counter.verdict.is_open
        if is_open and self._trimming.max_tokens is None:
            counter.setting.knowledge.wait = 0
            counter.prepare(self._computation, first, ranks, is_joined=True)

    def measure(self, given: Piece) -> tuple[Measured, bool]:
        """Return the batch's loss, and whether its metrics have been reported."""
        plan = self._plan(as_planned(given, self._count is not None))
        if (restorer := _restorer(plan)) is None:
            measured = self._counter.measure(self._computation, given)
            self._fill_in(plan.pieces[1:])
            self._note_messages()
            return measured, False
        real = [piece for piece in plan.pieces if piece.samples]
        target = self._computation.target_of(given.batch)
        if self._is_of_whole_batch:
            for piece in real:
                restorer.add(piece, self._computation.predict(self._moved(piece).batch)[0])
            result = self._computation.score(restorer.result(), target)
            terms = {MAIN: Term(result.loss, given.samples)}
            measured = Measured(result, result.loss, terms, given.samples)
        else:
            keep = restorer.add if self._metrics is None else lambda *_: None
            measured = self._joined(self._counter, real, keep)
            output = restorer.result() if self._metrics is None else None
            measured = measured._replace(result=Outputs(output, target, measured.loss))
        self._fill_in(plan.pieces[len(real) :])
        self._note_messages()
        return measured, self._metrics is not None

    def fill_in(self, batch: Any) -> None:
        """Make the passes that the other ranks need of one that has run out of batches."""
        self._fill_in(self._plan(as_planned(Piece(batch, 0))).pieces)

    def _fill_in(self, fillers: Sequence[Planned]) -> None:
        for piece in fillers:
            with reports_apart():
                self._computation.compute(self._moved(piece).batch)

    def _moved(self, piece: Planned) -> Piece:
        return on_device(piece, self._move, self._count)

    def _joined(
        self,
        counter: LossCounter,
        pieces: Sequence[Planned],
        keep: Callable[..., None],
        is_trial: bool = False,
    ) -> Measured:
        """Measure the pieces, report the means of their reports, and join their terms."""
        values, parts = Summary(), []
        for piece in pieces:
            with reports_apart() as reported:
                measured = counter.measure(self._computation, self._moved(piece))
            keep(piece, measured.result.output, measured.terms[MAIN].count)
            metrics = {} if self._metrics is None else self._metrics(measured)
            values.observe({**reported, **metrics}, measured.items, measured.counts)
            scored = measured.scored if self._metrics is None or is_trial else ()
            parts.append(measured._replace(result=None, scored=scored))
        pairs = values.pairs()
        reporting.report({key: mean for key, (mean, _) in pairs.items()})
        terms = {key: _joined_term(key, parts) for part in parts for key in part.terms}
        loss, items = sum(term.value for term in terms.values()), sum(part.items for part in parts)
        scored = [each for part in parts for each in part.scored]
        return Measured(None, loss, terms, items, scored, {k: n for k, (_, n) in pairs.items()})

    def _trial(self, pieces: Sequence[Planned]) -> checks.Trial:
        if self._is_of_whole_batch:
            with self._trimming.precisely(self._models):
                pairs = [self._computation.predict(self._moved(piece).batch) for piece in pieces]
            return checks.Trial(outputs=[output for output, _ in pairs])
        counter, kept = self._counter.apart(), list[Any]()
        counter.setting.keep_scores = True
        with self._trimming.precisely(self._models), reports_apart() as reports:
            measured = self._joined(counter, pieces, lambda *noted: kept.append(noted), True)
        _, outputs, weights = zip(*kept, strict=True)
        read = outputs if self._metrics is None else ()
        counts, scores = checks.totals([measured]), checks.by_label(measured.scored)
        return checks.Trial([measured.loss], counts, reports, read, weights, scores=scores)


def _joined_term(key: str, parts: Sequence[Measured]) -> Term:
    """Return a term of the whole batch: the sum of the pieces' sums, or the mean of their means."""
    terms = [part.terms[key] for part in parts if key in part.terms]
    count, times = sum(term.count for term in terms), sum(term.times for term in terms)
    if times:
        return Term(sum(term.value for term in terms), count, times)
    return Term(torch.stack([total_of(t.value, t.count) for t in terms]).sum() / count, count)
