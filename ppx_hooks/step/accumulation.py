"""The gradient of the joined batch, from a forward and a backward pass of each piece."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support.internals.ppe_core import reporting
from ppx_hooks._support.internals.reporters import reports_apart
from ppx_hooks._support.models import modules
from ppx_hooks._support.models.buffers import buffers_kept
from ppx_hooks._support.rng import GlobalGenerators
from ppx_hooks.batches.structure import shallow_copy
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.reporting.summaries import Summary
from ppx_hooks.step import gradients
from ppx_hooks.step.counting.counter import LossCounter
from ppx_hooks.step.counting.terms import MAIN, Count, Measured, Piece, Term, is_zero
from ppx_hooks.step.joining import Counts, JoinedLoss, backward_of_terms, counts_of, lone_batch


class Passes(NamedTuple):
    """What an update is computed with.

    Attributes:
        forward: Computes the loss of the piece with that number.
        pieces: Those of the update under way. The updater changes the list in place.
        counter: Knows what the loss is a mean over.
        note_joined: Gets the counts of all ranks together, if there are several.
    """

    forward: Callable[[int], Measured]
    backward: Callable[[Tensor], None]
    pieces: list[Piece]
    counter: LossCounter
    models: Sequence[nn.Module]
    optimizers: Sequence[Optimizer]
    ranks: Ranks
    device: torch.device
    note_joined: Callable[[Counts], None]

    @property
    def sizes(self) -> list[Any]:
        """The samples of each piece, or what the Handler's `count` gave for it."""
        return [piece.samples for piece in self.pieces]

    @property
    def counts_given(self) -> bool:
        """Whether `sizes` are known to be what the losses are means over."""
        return self.counter.setting.counts_given


#: An update's loss, what that is a mean over, the weight of its other values, and by key the
#: counts of those that have their own.
Accumulated = tuple[Tensor, Count, Count, Mapping[str, Count]]


def accumulate(passes: Passes) -> Accumulated:
    """Leave the gradient of the joined batch in the optimizers' parameters."""
    for optimizer in passes.optimizers:
        optimizer.zero_grad()
    pieces = passes.pieces
    if len(pieces) == passes.ranks.size == 1 and not is_zero(pieces[0].samples):
        _, loss, terms, items, _, counts, _ = passes.forward(0)  # Every weight is 1.
        backward_of_terms(passes.backward, loss, terms)
        return *lone_batch(loss, terms), items, counts
    generators = GlobalGenerators(device=passes.device)
    drawn_from = generators.capture() if len(pieces) > 1 else {}
    unused = [piece._replace(batch=shallow_copy(piece.batch)) for piece in pieces]
    sweep = _Sweep(passes, None)
    if not sweep.run():
        for optimizer in passes.optimizers:
            optimizer.zero_grad()
        generators.restore(drawn_from)
        sweep, pieces[:] = _Sweep(passes, sweep.joined), unused
        with passes.counter.sandbox.models_kept(), modules.kept_local(passes.models):
            sweep.run()
    if sweep.has_new_terms:
        passes.counter.examine_new_terms(unused, passes.ranks)
    return sweep.finish()


class _Sweep:
    """One run through the pieces.

    A piece's weight is its count over the total, which is known only after the last forward pass.
    Until then the total is an estimate, and the gradients so far are corrected before the last
    backward pass. If the terms of a loss need different corrections, the sweep only yields the
    totals, and a second one repeats the passes with them.

    Attributes:
        joined: The totals over all pieces and ranks, estimated or true.
        has_new_terms: Whether a piece of any rank has had a term that the verdict does not know.
    """

    def __init__(self, passes: Passes, totals: Counts | None) -> None:
        self._passes, self._last = passes, len(passes.pieces) - 1
        self._own, self._loss, self._reports = Counts(), JoinedLoss(), Summary()
        self._observation: dict[str, Any] = {}
        self._items: Any = 0.0
        self._only_counting = self._has_failed = False
        self.has_new_terms = totals is not None and totals.alert
        self._is_final = totals is not None or passes.counts_given
        if totals is None:
            totals = Counts()
            if passes.counts_given:
                totals.add({MAIN: sum(passes.sizes)}, 1)
                totals = totals.over(passes.ranks, passes.device)
        self.joined = totals

    def run(self) -> bool:
        """Make the passes, and return whether the gradients are right."""
        passes = self._passes
        trained, unstepped = gradients.by_role(passes.models, passes.optimizers, passes.ranks)
        for index, piece in enumerate(passes.pieces):
            # The ranks exchange gradients once, in the last backward pass.
            exchanges = index == self._last and not self._only_counting
            with gradients.unsynchronised(unstepped if exchanges else trained + unstepped):
                if not is_zero(piece.samples):
                    self._pass(index)
                elif passes.ranks.size > 1:
                    self._fill_in(index)
                else:
                    self._update_totals(index, {})
        if unstepped:
            gradients.resume_buffer_broadcasts(unstepped)
        return not self._has_failed

    def _pass(self, index: int) -> None:
        passes = self._passes
        with reports_apart() as observation:
            _, loss, terms, items, _, counts, _ = passes.forward(index)
        self._observation.update(observation)
        self._reports.observe(observation, items, counts)
        self._items = self._items + items
        self._loss.add(terms)
        self._own.add(counts_of(terms), 1 if passes.counts_given else passes.pieces[index].samples)
        self._update_totals(index, terms)
        if not self._only_counting:
            share = self.joined.share(loss, terms, passes.ranks.size)
            backward_of_terms(passes.backward, share, terms)

    def _fill_in(self, index: int) -> None:
        """Take part in the ranks' messages, and add nothing to gradients, reports or buffers."""
        with reports_apart(), buffers_kept(self._passes.models):
            loss = self._passes.forward(index).loss
            self._update_totals(index, {})
            if not self._only_counting:
                backward_of_terms(self._passes.backward, loss, {})

    def _update_totals(self, index: int, terms: Mapping[str, Term]) -> None:
        passes = self._passes
        if self._is_final or 0 < index < self._last:
            return
        if index < self._last:
            self.joined = self._estimate(terms).over(passes.ranks, passes.device)
            # The corrections would most likely differ, so the backward passes would be wasted.
            self._only_counting = self.joined.alert
            return
        self._own.alert = bool(passes.counter.with_new_terms)
        estimate, self.joined = self.joined, self._own.over(passes.ranks, passes.device)
        self.has_new_terms = self.joined.alert
        if index:
            factor = None if self._only_counting else estimate.correction(self.joined)
            if factor is None:
                self._has_failed = True
            else:
                gradients.rescale(passes.optimizers, factor)
        if self._only_counting:
            passes.counter.say_once(
                "Each micro-batch has a second forward pass, since the terms of the loss are means "
                "over different things that its batch does not show. To spare that, return (mean, "
                "count) from the loss, or give Handler(count=...)."
            )

    def _estimate(self, terms: Mapping[str, Term]) -> Counts:
        """Return the counts that this rank's pieces are expected to have, after the first."""
        passes, estimate = self._passes, Counts()
        pieces = [piece for piece in passes.pieces if not is_zero(piece.samples)]
        verdict = passes.counter.verdict
        has_several = len(terms) > 1 or (verdict is not None and verdict.has_several_counts)
        expected = [passes.counter.expected(piece) for piece in pieces] if has_several else [None]
        if None not in expected:
            for counts, piece in zip(expected, pieces, strict=True):
                estimate.add(counts or {}, piece.samples)
            return estimate
        samples = sum(piece.samples for piece in pieces)
        scale = samples / (passes.pieces[0].samples or 1)
        estimate.add({key: term.count * scale for key, term in terms.items()}, samples)
        estimate.alert = len(terms) > 1
        return estimate

    def finish(self) -> Accumulated:
        """Report the means of what the pieces reported, and return the joined loss."""
        pairs = self._reports.pairs()
        if self._observation:
            reporting.report(self._observation | {key: mean for key, (mean, _) in pairs.items()})
        loss, count = self._loss.result(self._own, self.joined)
        if self._passes.ranks.size > 1:
            self._passes.note_joined(self.joined)
        return loss, count, self._items, {key: count for key, (_, count) in pairs.items()}
