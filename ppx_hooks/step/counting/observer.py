"""Computes a loss and finds its terms, at the least cost that still shows them."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppx_hooks._support import modes, modules
from ppx_hooks._support.internals.autograd import denominator_of
from ppx_hooks.data.batches import leaves
from ppx_hooks.reporting.summaries import NO_COUNTS
from ppx_hooks.step.counting.terms import (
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
        counts: For a result that maps names to scalars, what each is a mean over, if that was seen.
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
    """

    compute: Callable[..., Any]
    has_loss_fn: bool = False
    is_torch_loss: bool = False


class Observer:
    """Finds the terms of one loss, batch after batch.

    A `Trace` shows any loss, but costs time on every operation. So only the loss function is
    traced unless the model makes a part of the loss, and nothing is traced while the loss declares
    its count or is one mean whose autograd node holds it. When a batch needs a closer look than it
    got, its forward pass is repeated, with the same random numbers.

    Args:
        keep_scores: Whether metrics need to know what the cross-entropies compared.
    """

    def __init__(
        self,
        models: Collection[nn.Module],
        device: torch.device,
        keep_scores: bool = False,
    ) -> None:
        self._models, self._device = models, device
        self._model_makes_terms, self.keep_scores = False, keep_scores
        # Every rank takes part in the forward pass of a sharded model, so none can repeat it alone.
        self._may_skip_trace = not keep_scores and not modules.sharded_units(models)
        self._untraced_key: str | None = None
        self._class_options: tuple[Tensor | None, int] | None = None
        self._loops: set[Hashable] = set()

    def measure(self, computation: Computation, batch: Any, samples: float) -> Measured:
        """Compute the loss of a batch, and return it with its terms."""
        key = self._untraced_key
        if self._class_options is not None:
            result = output, target, loss = computation.compute(batch)
            weight, ignored = self._class_options
            count = on_host(scored_weight(loss, target, weight, ignored))
            scored = (_make(Scored, (logits_of(output), target, ignored)),)
            terms = {key: _make(Term, (loss, count, Kind.MEAN, None, ()))}
            return _make(Measured, (result, loss, terms, samples, scored, NO_COUNTS))
        if key is None and (self._model_makes_terms or not computation.has_loss_fn):
            return self._traced(computation, batch, samples)
        # Without gradients nothing depends on which random numbers a second pass gets.
        random = random_state(self._device) if torch.is_grad_enabled() else None
        if key is None:
            measured = self._traced(computation, batch, samples)
            if not any(term.kind is Kind.UNSEEN for term in measured.terms.values()):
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
                return _make(Measured, (result, loss, terms, samples, (), NO_COUNTS))
            self._may_skip_trace = False
        self._untraced_key, self._model_makes_terms = None, key is None or self._model_makes_terms
        with repeating(self._models, self._device, random):
            return self.measure(computation, batch, samples)

    def _traced(self, computation: Computation, batch: Any, samples: float) -> Measured:
        if computation.has_loss_fn and not self._model_makes_terms:
            trace = Trace((), self.keep_scores)
            result = computation.compute(batch, trace.watch)
        else:
            trace = Trace(leaves(batch), self.keep_scores)
            with trace:
                result = computation.compute(batch)
        loss = loss_in(result)
        expression = Expression(trace, samples, self._loops, self._models)
        terms, declared = expression.terms_of(loss), declared_count(loss)
        # Compiled code would be compiled anew if it ran without the trace.
        if self._may_skip_trace and len(terms) == 1 and not trace.compiled:
            ((key, term),) = terms.items()
            if (declared is not None and type(result) is not dict) or _node_agrees(term):
                self._untraced_key = key
        # No option of a loss changes during an evaluation, which has no autograd node to read.
        if computation.is_torch_loss and expression.class_options and not torch.is_grad_enabled():
            (self._untraced_key,), self._class_options = terms, expression.class_options
        items = samples if declared is None else on_host(declared)
        counts = expression.counts_of(result) if type(result) is dict else NO_COUNTS
        return Measured(result, loss, terms, items, expression.scored, counts)


def given(observer: Observer, computation: Computation, batch: Any, count: Count) -> Measured:
    """Return the loss of a batch as one mean over a count that the script has given."""
    if observer.keep_scores:
        result, loss, _, _, scored, _ = observer.measure(computation, batch, 1)
    else:
        result, scored = computation.compute(batch), ()
        loss = loss_in(result)
    return Measured(result, loss, {"given": Term(loss, count)}, count, scored)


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


def refuse_unseen(measured: Measured, batch: Any) -> None:
    """Raise if a loss that is joined with others may be a mean over an unknown count."""
    if not any(term.kind is Kind.UNSEEN for term in measured.terms.values()):
        return
    for part in leaves(batch):
        if isinstance(part, Tensor) and (
            part.ndim > 2
            or part.dtype is torch.bool
            or (not part.is_floating_point() and (part.ndim > 1 or _has_ignored(part)))
        ):
            raise ValueError(
                "The loss is computed where its operations cannot be seen, as in TorchScript or a "
                "C++ extension, and the batch may hold padding. To join the losses of several "
                "batches, the Handler must know what each is a mean over. Have the loss return "
                "(mean, count), or give Handler(count=lambda batch: ...)."
            )


def _has_ignored(labels: Tensor) -> bool:
    return labels.is_cpu and labels.dtype.is_signed and bool((labels == IGNORED).any())
