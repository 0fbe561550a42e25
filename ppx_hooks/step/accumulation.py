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
from ppx_hooks.batches.structure import shallow_copy
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.reporting.summaries import Addends, Summary
from ppx_hooks.step import gradients
from ppx_hooks.step.counting.counter import LossCounter
from ppx_hooks.step.counting.terms import MAIN, Count, Measured, Piece, Term, counts_of, is_zero
from ppx_hooks.step.joining import Counts, addends_of, backward_of_terms, joined_loss


class Passes(NamedTuple):
    """How the forward and backward passes of an update are made.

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


class UpdateLoss(NamedTuple):
    """What the passes of an update give to the logs.

    Attributes:
        count: What the loss is a mean over.
        items, counts: As in `Measured`.
        addends: The means that the loss is the sum of, if there are several.
    """

    loss: Tensor
    count: Count  # type: ignore[assignment]
    items: Count
    counts: Mapping[str, Count]
    addends: Addends = ()

    @classmethod
    def of(cls, only: Measured) -> "UpdateLoss":
        """Return that for an update of one piece on one rank."""
        terms = only.terms
        return cls(
            only.loss.detach(), terms[MAIN].count, only.items, only.counts, addends_of(terms)
        )


def make_passes(passes: Passes) -> UpdateLoss:
    """Leave the gradient of the joined batch in the optimizers' parameters."""
    for optimizer in passes.optimizers:
        optimizer.zero_grad()
    pieces, counter = passes.pieces, passes.counter
    if len(pieces) == passes.ranks.size == 1 and not is_zero(pieces[0].samples):
        measured = _without_outputs(passes.forward(0))  # Every weight is 1.
        backward_of_terms(passes.backward, measured.loss, measured.terms)
        return UpdateLoss.of(measured)
    drawn_from = counter.sandbox.generators.capture() if len(pieces) > 1 else {}
    unused = [piece._replace(batch=shallow_copy(piece.batch)) for piece in pieces]
    attempt = _Attempt(passes, *counter.totals_ahead(pieces, passes.ranks))
    if not attempt.run():
        for optimizer in passes.optimizers:
            optimizer.zero_grad()
        counter.sandbox.generators.restore(drawn_from)
        attempt = _Attempt(passes, attempt.joined, is_final=True)
        pieces[:] = [piece._replace(batch=shallow_copy(piece.batch)) for piece in unused]
        with counter.sandbox.models_kept(), modules.kept_local(passes.models):
            attempt.run()
    if attempt.joined.has_new_terms:
        counter.examine_new_terms([unused[n] for n in attempt.with_new_terms], passes.ranks)
    return attempt.finish()


def _without_outputs(measured: Measured) -> Measured:
    """Let go of a model's outputs, since the backward pass needs their memory."""
    return measured._replace(result=None, scored=())


class _Attempt:
    """Makes the passes of each piece once.

    A piece's weight is its count over the total, which may be known only after the last forward
    pass. Until then the total is an estimate, and the gradients so far are corrected before the
    last backward pass. If the terms need different corrections, the attempt has failed, and a
    second one is made with the true totals.

    Args:
        joined: The totals over all pieces and ranks. With None, the first piece gives an estimate.
        is_final: Whether they are the true ones.

    Attributes:
        with_new_terms: The numbers of the pieces that have had a term which the verdict lacks.
    """

    def __init__(self, passes: Passes, joined: Counts | None, is_final: bool) -> None:
        self._passes, self._last = passes, len(passes.pieces) - 1
        self.joined, self._is_final, self._has_estimate = joined or Counts(), is_final, bool(joined)
        self._own, self._reports = Counts(), Summary()
        self._terms: list[tuple[str, Term]] = []
        self._observation: dict[str, Any] = {}
        self._items: Any = 0.0
        self._has_failed = False
        self.with_new_terms: list[int] = []

    def run(self) -> bool:
        """Make the passes, and return whether the gradients are right."""
        passes = self._passes
        trained, unstepped = gradients.by_role(passes.models, passes.optimizers, passes.ranks)
        for index, piece in enumerate(passes.pieces):
            # The ranks exchange gradients once, in the last backward pass.
            local = unstepped if index == self._last else trained + unstepped
            with gradients.unsynchronised(local):
                if not is_zero(piece.samples):
                    self._compute(index)
                elif passes.ranks.size > 1:
                    self._fill_in(index)
                else:
                    self._update_totals(index)
        gradients.resume_buffer_broadcasts(unstepped)
        return not self._has_failed

    def _compute(self, index: int) -> None:
        passes = self._passes
        with reports_apart() as observation:
            measured = _without_outputs(passes.forward(index))
        terms, has_samples = measured.terms, not passes.counter.setting.counts_given
        self._observation.update(observation)
        self._reports.observe(observation, measured.items, measured.counts)
        self._items = self._items + measured.items
        self._terms += [(key, t._replace(value=t.value.detach())) for key, t in terms.items()]
        self._own.add(counts_of(terms), passes.pieces[index].samples if has_samples else 1)
        self.with_new_terms += [index] * measured.has_new_terms
        self._update_totals(index)
        share = self.joined.share(measured.loss, terms, passes.ranks.size)
        backward_of_terms(passes.backward, share, terms)

    def _fill_in(self, index: int) -> None:
        """Take part in the ranks' messages, and add nothing to gradients, reports or buffers."""
        with reports_apart(), buffers_kept(self._passes.models):
            loss = self._passes.forward(index).loss
            self._update_totals(index)
            backward_of_terms(self._passes.backward, loss, {})

    def _update_totals(self, index: int) -> None:
        passes, own = self._passes, self._own
        if index == self._last and not self._is_final:
            own.has_new_terms = bool(self.with_new_terms)
            estimate, self.joined = self.joined, own.over(passes.ranks, passes.device)
            factor = estimate.correction(self.joined) if index else 1
            self._has_failed = factor is None
            gradients.rescale(passes.optimizers, 1 if factor is None else factor)
        elif index == 0 and not self._has_estimate:
            scale = (samples := sum(piece.samples for piece in passes.pieces)) / (own.samples or 1)
            estimate = Counts({key: n * scale for key, n in own.by_key.items()}, samples)
            self.joined = estimate.over(passes.ranks, passes.device)

    def finish(self) -> UpdateLoss:
        """Report the means of what the pieces reported, and return the joined loss."""
        pairs = self._reports.pairs()
        if self._observation:
            reporting.report(self._observation | {key: mean for key, (mean, _) in pairs.items()})
        if self._passes.ranks.size > 1:
            self._passes.note_joined(self.joined)
        loss, count, addends = joined_loss(self._terms, self._own, self.joined)
        counts = {key: own for key, (_, own) in pairs.items()}
        return UpdateLoss(loss, count, self._items, counts, addends)
