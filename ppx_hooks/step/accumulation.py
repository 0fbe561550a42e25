"""The gradient of the joined batch, from a forward and a backward pass of each micro-batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support.internals.ppe_core import reporting
from ppx_hooks._support.models import modes
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.reporting.summaries import Summary
from ppx_hooks.step import gradients
from ppx_hooks.step.counting.observer import Measured, random_state, repeating
from ppx_hooks.step.counting.terms import Count, Term, is_zero
from ppx_hooks.step.joining import Counts, MeanLoss, backward_of_terms, lone_batch


class Passes(NamedTuple):
    """What an update is computed with.

    Attributes:
        forward: Computes the loss of the micro-batch with that number.
        sizes: The samples of each micro-batch, or what the Handler's `count` gave for it.
        counts_given: Whether `sizes` are known to be what the losses are means over.
        note_joined: Gets the counts of all ranks together, if there are several.
    """

    forward: Callable[[int], Measured]
    backward: Callable[[Tensor], None]
    sizes: Sequence[Any]
    counts_given: bool
    models: Sequence[nn.Module]
    optimizers: Sequence[Optimizer]
    ranks: Ranks
    device: torch.device
    note_joined: Callable[[Counts], None] = lambda joined: None


#: An update's loss, what that is a mean over, the weight of its other values, and by key the
#: counts of those that have their own.
Accumulated = tuple[Tensor, Count, Count, Mapping[str, Count]]


def accumulate(passes: Passes) -> Accumulated:
    """Leave the gradient of the joined batch in the optimizers' parameters."""
    gradients.clear(passes.optimizers)
    sizes = passes.sizes
    if len(sizes) == 1 and (type(sizes[0]) is Tensor or sizes[0]):
        if passes.ranks.size == 1:  # The batch is the joined batch, so every weight is 1.
            _, loss, terms, items, _, counts = passes.forward(0)
            backward_of_terms(passes.backward, loss, terms)
            return *lone_batch(loss.detach(), terms, items), items, counts
        if len(passes.models) == 1 and not passes.counts_given:
            return _one_batch_on_ranks(passes)
    random = random_state(passes.device)
    first = _Sweep(passes, None)
    if first.run():
        return first.finish()
    gradients.clear(passes.optimizers)
    with repeating(passes.models, passes.device, random):
        second = _Sweep(passes, first.joined)
        second.run()
    return second.finish()


def _one_batch_on_ranks(passes: Passes) -> Accumulated:
    """Do what a sweep would, which has no estimate to correct and no reports to join here."""
    _, _, terms, items, _, counts = passes.forward(0)
    own, loss = Counts(), MeanLoss()
    own.add(terms, passes.sizes[0])
    joined = own.over(passes.ranks, passes.device)
    joined.backward(passes.backward, terms, passes.ranks.size)
    loss.add(terms)
    passes.note_joined(joined)
    return *loss.result(own, joined), items, counts


class _Sweep:
    """One run through the micro-batches.

    A micro-batch's weight is its count over the total, which is known only after the last forward
    pass. Until then the total is estimated from the first micro-batch, and the gradients so far
    are corrected before the last backward pass. If the terms of a loss need different corrections,
    the sweep only yields the totals, and a second one uses them.

    Attributes:
        joined: The totals over all micro-batches and ranks, estimated or true.
    """

    def __init__(self, passes: Passes, totals: Counts | None) -> None:
        self._passes, self._last = passes, len(passes.sizes) - 1
        self._own, self._loss, self._reports = Counts(), MeanLoss(), Summary()
        self._reporter = reporting.get_current_reporter()
        self._observation: dict[str, Any] = {}
        self._items: Any = 0.0
        self._only_counting = self._has_failed = False
        self._is_final = totals is not None or passes.counts_given
        if totals is None:
            totals = Counts()
            if passes.counts_given:
                totals.add({"given": Term(None, sum(passes.sizes))}, 1)
                totals = totals.over(passes.ranks, passes.device)
        self.joined = totals

    def run(self) -> bool:
        """Make the passes, and return whether the gradients are right."""
        passes = self._passes
        trained, unstepped = gradients.by_role(passes.models, passes.optimizers, passes.ranks)
        is_local = passes.ranks.size == 1 and not any(hasattr(m, "no_sync") for m in passes.models)
        for index, size in enumerate(passes.sizes):
            is_empty = is_zero(size)
            if is_empty and passes.ranks.size == 1:
                self._update_totals(index, {})
                continue
            if is_local:
                self._micro_batch(index)
                continue
            # The ranks exchange gradients once, in the last backward pass.
            exchanges = index == self._last and not self._only_counting
            with gradients.unsynchronised(unstepped if exchanges else trained + unstepped):
                if is_empty:
                    self._fill_in(index)
                else:
                    self._micro_batch(index)
        if unstepped:
            gradients.resume_buffer_broadcasts(unstepped)
        return not self._has_failed

    def _micro_batch(self, index: int) -> None:
        passes, reporter = self._passes, self._reporter
        outer, reporter.observation = reporter.observation, {}
        try:
            _, _, terms, items, _, counts = passes.forward(index)
        finally:
            observation, reporter.observation = reporter.observation, outer
        if observation:
            self._observation.update(observation)
            self._reports.observe(observation, items, counts)
        self._items = self._items + items
        self._loss.add(terms)
        self._own.add(terms, 1 if passes.counts_given else passes.sizes[index])
        self._update_totals(index, terms)
        if not self._only_counting:
            self.joined.backward(passes.backward, terms, passes.ranks.size)

    def _fill_in(self, index: int) -> None:
        """Take part in the ranks' messages, and add nothing to gradients, reports or buffers."""
        with reporting.report_scope({}), modes.buffers_kept(self._passes.models):
            loss = self._passes.forward(index).loss
            self._update_totals(index, {})
            if not self._only_counting:
                backward_of_terms(self._passes.backward, loss, {})

    def _update_totals(self, index: int, terms: Mapping[str, Term]) -> None:
        passes = self._passes
        if self._is_final or 0 < index < self._last:
            return
        if index < self._last:
            estimate = Counts()
            if terms:
                estimate.add(terms, passes.sizes[0], sum(passes.sizes))
            self.joined = estimate.over(passes.ranks, passes.device)
            # The corrections would most likely differ, so the backward passes would be wasted.
            self._only_counting = self.joined.several and self.joined.padded
            return
        estimate, self.joined = self.joined, self._own.over(passes.ranks, passes.device)
        if index:
            factor = None if self._only_counting else estimate.correction(self.joined)
            if factor is None:
                self._has_failed = True
            else:
                gradients.rescale(passes.optimizers, factor)

    def finish(self) -> Accumulated:
        """Report the means of what the micro-batches reported, and return the joined loss."""
        counts = {}
        if self._observation:
            pairs = self._reports.pairs()
            reporting.report(self._observation | {key: mean for key, (mean, _) in pairs.items()})
            counts = {key: count for key, (_, count) in pairs.items()}
        loss, count = self._loss.result(self._own, self.joined)
        if self._passes.ranks.size > 1:
            self._passes.note_joined(self.joined)
        return loss, count, self._items, counts
