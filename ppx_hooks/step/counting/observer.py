"""Computes a loss and finds its terms, at the least cost that still shows them."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppx_hooks._support.internals.autograd import denominator_of, ignored_class_of
from ppx_hooks._support.internals.ppe_core import reporting
from ppx_hooks._support.models import modes, modules
from ppx_hooks.batches.structure import leaves
from ppx_hooks.reporting.summaries import NO_COUNTS
from ppx_hooks.step.counting.terms import (
    FEW_LABELS,
    IGNORED,
    Count,
    Expression,
    Kind,
    Scored,
    Term,
    declared_count,
    on_host,
    scored_weight,
)
from ppx_hooks.step.counting.trace import Trace
from ppx_hooks.step.forward import Outputs, logits_of, loss_in

_CPU = torch.device("cpu")
# Builds a named tuple without a Python call. On a small model each call shows.
_make = tuple.__new__


class Measured(NamedTuple):
    """One batch's loss, and what it is made of.

    Attributes:
        result: What the function that computed the loss returned.
        items: The weight of the batch's other values: its declared count, or else its samples.
        scored: What each cross-entropy compared, if that was asked for.
        counts: By key, what the values that were reported or returned beside it are means over.
    """

    result: Any
    loss: Any
    terms: dict[str, Term]
    items: Count
    scored: Sequence[Scored] = ()
    counts: Mapping[str, Count] = NO_COUNTS


class Computation(NamedTuple):
    """How the loss of a batch is computed.

    Attributes:
        compute: Gives a batch's `Outputs`, its loss, or a mapping of scalars.
        has_loss_fn: Whether ``compute(batch, watch)`` calls its loss function through `watch`.
        is_torch_loss: Whether that function is torch's own, and so does the same for every batch.
        replica: If the model is a DDP wrapper: that, and `compute` for the model inside it.
    """

    compute: Callable[..., Any]
    has_loss_fn: bool = False
    is_torch_loss: bool = False
    replica: tuple[Any, Callable[..., Any]] | None = None


class Observer:
    """Finds the terms of one loss, batch after batch.

    A `Trace` shows any loss, but costs time on every operation. So only the loss function is
    traced unless the model makes a part of the loss, and nothing is traced while the loss declares
    its count or is one mean whose autograd node holds it. When a batch needs a closer look than it
    got, its forward pass is repeated, with the same random numbers.

    Args:
        keep_scores: Whether metrics need to know what the cross-entropies compared.
        compiles: Whether some batches run compiled and some do not. All are then traced alike.
    """

    def __init__(
        self,
        models: Collection[nn.Module],
        device: torch.device,
        keep_scores: bool = False,
        compiles: bool = False,
    ) -> None:
        self._models, self._device = models, device
        self._model_makes_terms, self.keep_scores, self._compiles = compiles, keep_scores, compiles
        self.sees_every_batch = keep_scores or compiles
        # Every rank takes part in the forward pass of a sharded model, so none can repeat it alone.
        self._may_skip_trace = not compiles and not modules.sharded_units(models)
        self._untraced_key: str | None = None
        self._class_options: tuple[Tensor | None, int] | None = None
        self._missed_reports = False
        self._loops: set[Hashable] = set()

    def measure(self, computation: Computation, batch: Any, samples: float) -> Measured:
        """Compute the loss of a batch, and return it with its terms."""
        key = self._untraced_key
        if self._class_options is not None:
            result = output, target, loss = computation.compute(batch)
            weight, ignored = self._class_options
            count = on_host(scored_weight(loss, target, weight, ignored))
            scored: Sequence[Scored] = (_make(Scored, (logits_of(output), target, ignored)),)
            terms = {key: _make(Term, (loss, count, Kind.MEAN, None, ()))}
            return _make(Measured, (result, loss, terms, samples, scored, NO_COUNTS))
        if key is None and (self._model_makes_terms or not computation.has_loss_fn):
            return self._traced(computation, batch, samples)
        # Without gradients nothing depends on which random numbers a second pass gets. And one of
        # torch's own losses needs no second pass over class numbers, if its node told the count.
        is_settled = key is not None and computation.is_torch_loss and _ends_with_classes(batch)
        random = None if is_settled or not torch.is_grad_enabled() else random_state(self._device)
        if key is None:
            measured = self._traced(computation, batch, samples)
            is_unseen = any(term.kind is Kind.UNSEEN for term in measured.terms.values())
            if not is_unseen and not self._missed_reports:
                return measured
        else:
            result = computation.compute(batch)
            loss = result[2] if type(result) is Outputs else result
            loss = loss if type(loss) is Tensor else loss_in(result)
            if (found := declared_count(loss)) is not None:
                samples = found = on_host(found)  # type: ignore[assignment]
            elif isinstance(loss, Tensor):
                found = denominator_of(loss)
            if found is not None:
                terms = {key: _make(Term, (loss, on_host(found), Kind.MEAN, None, ()))}
                scored = _scored_by_node(result) if self.keep_scores else ()
                return _make(Measured, (result, loss, terms, samples, scored, NO_COUNTS))
            self._may_skip_trace = False
        self._untraced_key, self._model_makes_terms = None, key is None or self._model_makes_terms
        with repeating(self._models, self._device, random):
            return self.measure(computation, batch, samples)

    def _traced(self, computation: Computation, batch: Any, samples: float) -> Measured:
        observation = reporting.get_current_reporter().observation
        earlier = dict(observation)
        if computation.has_loss_fn and not self._model_makes_terms:
            trace = Trace((), self.keep_scores)
            result = computation.compute(batch, trace.watch)
        else:
            trace = Trace(leaves(batch), self.keep_scores, by_site=not self._compiles)
            with trace:
                result = computation.compute(batch)
        loss = loss_in(result)
        expression = Expression(trace, samples, self._loops, self._models, batch)
        terms, declared = expression.terms_of(loss), declared_count(loss)
        beside = {key: v for key, v in observation.items() if earlier.get(key) is not v}
        beside |= result if type(result) is dict else {}
        counts, needs_trace = NO_COUNTS, trace.compiled  # It would be compiled anew without it.
        if beside and declared is None:
            counts = expression.counts_of(beside)
            if not self._compiles:  # Otherwise every batch shows its counts.
                counts = unlike_samples(counts, batch, samples)
            if may_be_padded(batch):
                scalars = (v for v in beside.values() if isinstance(v, Tensor) and not v.ndim)
                self._missed_reports = any(expression.made_as(v) is None for v in scalars)
                needs_trace = True
        # Only torch's own losses are known to score the output and the target as they are.
        needs_trace |= self.keep_scores and not computation.is_torch_loss
        if self._may_skip_trace and len(terms) == 1 and not needs_trace:
            ((key, term),) = terms.items()
            node_tells = not expression.recounts and _node_agrees(term)
            if (declared is not None and type(result) is not dict) or node_tells:
                self._untraced_key = key
        # No option of a loss changes during an evaluation, which has no autograd node to read.
        if (
            computation.is_torch_loss
            and expression.class_options
            and not (beside or trace.compiled or torch.is_grad_enabled())
        ):
            (self._untraced_key,), self._class_options = terms, expression.class_options
        items = samples if declared is None else on_host(declared)
        return Measured(result, loss, terms, items, expression.scored, counts)


def given(observer: Observer, computation: Computation, batch: Any, count: Count) -> Measured:
    """Return the loss of a batch as one mean over a count that the script has given."""
    if observer.sees_every_batch:
        return as_given(observer.measure(computation, batch, 1), count)
    result = computation.compute(batch)
    return as_given(Measured(result, loss_in(result), {}, count), count)


def as_given(measured: Measured, count: Count) -> Measured:
    """Return a loss as one mean over `count`, whatever was observed of it."""
    terms = {"given": Term(measured.loss, count)}
    return Measured(measured.result, measured.loss, terms, count, measured.scored)


def _scored_by_node(outputs: Outputs) -> Sequence[Scored]:
    """Return what one of torch's own losses has compared, without a trace."""
    output, target, loss = outputs
    ignored = None if loss is None else ignored_class_of(loss)
    return () if ignored is None else (_make(Scored, (logits_of(output), target, ignored)),)


def _ends_with_classes(batch: Any) -> bool:
    return type(batch) in (list, tuple) and getattr(batch[-1], "dtype", None) is torch.int64


def _node_agrees(term: Term) -> bool:
    if term.kind is not Kind.MEAN or not isinstance(term.value, Tensor):
        return False
    count = denominator_of(term.value)
    return count is not None and (isinstance(term.count, Tensor) or on_host(count) == term.count)


def random_state(device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Return the state of torch's generators on the host and on `device`, at a step's low cost."""
    state = torch.default_generator.get_state()
    if device == _CPU:
        return state, None
    return state, torch.get_device_module(device).get_rng_state(device)


@contextlib.contextmanager
def repeating(models: Collection[nn.Module], device: torch.device, random: Any) -> Iterator[None]:
    """Repeat forward passes from a `random_state`, with no second change to the buffers."""
    if random is not None:
        torch.default_generator.set_state(random[0])
        if random[1] is not None:
            torch.get_device_module(device).set_rng_state(random[1], device)
    with modes.buffers_kept(models), modules.kept_local(models):
        yield


def refuse_unjoinable(measured: Measured, batch: Any) -> None:
    """Raise if a loss that is joined with others may be a mean over an unknown count."""
    kinds = {term.kind for term in measured.terms.values()}
    if Kind.UNSEEN in kinds and may_be_padded(batch):
        cause = "is computed where operations cannot be seen, as in TorchScript or compiled code"
    elif kinds == {Kind.NONLINEAR} and any(map(_shows_padding, leaves(batch))):
        cause = "is no sum of means, as far as its operations show"
    else:
        return
    raise ValueError(
        f"The loss {cause}, and the batch may hold padding. To join the losses of several batches, "
        "the Handler must know what each is a mean over. Have the loss return (mean, count), or "
        "give Handler(count=lambda batch: ...)."
    )


def unlike_samples(counts: Mapping[Any, Count], batch: Any, samples: float) -> Mapping[Any, Count]:
    """Leave out the counts that say no more than the samples, by which untraced batches go."""
    if _has_sequences(batch):
        return counts
    return {key: n for key, n in counts.items() if isinstance(n, Tensor) or not n or n % samples}


def may_be_padded(batch: Any) -> bool:
    """Return whether a batch holds sequences, masks or ignored labels."""
    if type(batch) is Tensor and batch.dtype is torch.int64 and batch.is_cpu and batch.ndim == 1:
        if batch.shape[0] <= FEW_LABELS:  # The usual target takes a short cut.
            return IGNORED in batch.tolist()
    vectors = (part for part in leaves(batch) if getattr(part, "ndim", None) == 1)
    return _has_sequences(batch) or any(map(_shows_padding, vectors))


def _has_sequences(batch: Any) -> bool:
    return any(
        part.ndim == 3
        or part.dtype is torch.bool
        or (part.ndim > 1 and not part.is_floating_point())
        for part in leaves(batch)
        if isinstance(part, Tensor)
    )


def _shows_padding(part: Any) -> bool:
    if not isinstance(part, Tensor) or not part.is_cpu or part.layout != torch.strided:
        return False
    if part.dtype is torch.bool:
        return not part.all()
    if part.is_floating_point():
        return bool(part.isnan().any())
    return part.dtype.is_signed and bool((part == IGNORED).any())
