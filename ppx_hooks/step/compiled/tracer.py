"""Runs the eager update's own functions on fake tensors, so that their operations are recorded."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ppx_hooks._support.internals import compiler
from ppx_hooks.step.compiled.optimizers import OptimizerInputs
from ppx_hooks.step.counting.terms import Term
from ppx_hooks.step.counting.trace import Trace
from ppx_hooks.step.joining import backward_of_terms
from ppx_hooks.step.stepper import clip_and_step


class Scope(NamedTuple):
    """What a graph holds beyond the forward pass.

    Attributes:
        optimizers: If given, it also clips and steps.
        keep_scores: Whether it gives out what the cross-entropies compared.
    """

    has_backward: bool
    optimizers: OptimizerInputs | None
    clip_norm: float | None
    keep_scores: bool


class Slot(int):
    """The position of a value among a graph's results."""


class Tracer:
    """Traces one graph, and notes where each value is among its results.

    Args:
        forward: Dynamo's graph, which gives the loss, its declared count, and then its own outputs.
        examples: The real inputs of that graph.

    Attributes:
        outputs, addends, declared, scored, norm: Those values, with slots in place of tensors.
        counts: By slot, what a scalar among the outputs is a mean over.
        gradients: By position among the inputs, the slot of that input's gradient.
        trained: By position among the optimizers' parameters, the position among the inputs.
        read: By position, the inputs that may be parameters of the optimizers.
    """

    def __init__(self, forward: fx.GraphModule, examples: Sequence[Any], scope: Scope) -> None:
        self._forward, self._scope = forward, scope
        positions = {id(example): position for position, example in enumerate(examples)}
        self._differentiated = [getattr(example, "requires_grad", False) for example in examples]
        self.trained: dict[int, int] = {}
        self.read = {n: x for n, x in enumerate(examples) if self._differentiated[n] and x.is_leaf}
        if scope.has_backward and compiler.has_checkpointing(forward):
            raise NotImplementedError("it uses gradient checkpointing")
        if scope.optimizers is not None:
            if any(getattr(example, "grad_fn", None) is not None for example in examples):
                raise NotImplementedError("part of it was computed outside the loss function")
            numbered = enumerate(scope.optimizers.parameters)
            self.trained = {n: positions[id(p)] for n, p in numbered if id(p) in positions}
        self._results: list[Any] = []
        self._slots: dict[int, tuple[Any, Slot]] = {}
        self.gradients: dict[int, Slot] = {}
        self.norm: Slot | None = None

    def __call__(self, inputs: list[Any]) -> list[Any]:
        """Return the results for the forward graph's inputs, followed by the optimizers'."""
        size, (has_backward, optimizers, clip_norm, _) = len(self._differentiated), self._scope
        if not has_backward:
            self._measure(inputs)
            return self._results
        given = [
            value.detach().requires_grad_() if is_differentiated else value
            for value, is_differentiated in zip(inputs, self._differentiated, strict=False)
        ]
        self._differentiate(given)
        wanted: Collection[int] = range(size)
        if optimizers is not None:
            wanted = self.trained.values()
            parameters = {number: given[position] for number, position in self.trained.items()}
            with optimizers.twins(parameters, inputs[size:]) as twins:
                self.norm = self._slot(clip_and_step(twins, clip_norm))
        found = ((position, getattr(given[position], "grad", None)) for position in wanted)
        self.gradients = {position: self._slot(g) for position, g in found if g is not None}
        return self._results

    def _differentiate(self, given: list[Any]) -> None:
        with torch.enable_grad():
            loss, terms = self._measure(given)
            backward_of_terms(Tensor.backward, loss, terms)
        # A masked mean over nothing may leave NaN anywhere, which an eager pass would not.
        (count, *others) = (term.count for term in terms.values())
        is_cross_entropy = any(addend.labels is not None for addend in self.addends.values())
        if isinstance(count, Tensor) and not others and not is_cross_entropy:
            for value in given:
                if getattr(value, "grad", None) is not None:
                    value.grad = value.grad.where(count != 0, 0)

    def _measure(self, given: list[Any]) -> tuple[Tensor, dict[str, Term]]:
        """Return the loss, and its terms with the divisors that may be 0."""
        slot = self._slot
        with Trace(self._scope.keep_scores) as trace:
            loss, declared, *outputs = self._forward(*given)
        slot(loss)  # It is always the first result.
        self.outputs, self.declared = list(map(slot, outputs)), slot(declared)
        addends, self.ignored = trace.addends_of(loss), trace.ignored
        self.addends = {key: addend.with_each(slot) for key, addend in addends.items()}
        # A result that is a view of an input would make each call go through slow wrappers.
        self.scored = [(slot(a), slot(b.clone()), ignored) for a, b, ignored in trace.scored]
        counts = {slot(v): trace.count_of(v) for v in outputs if isinstance(v, Tensor)}
        self.counts = {key: slot(n) for key, n in counts.items() if key and n is not None}
        if declared is not None:
            return loss, {"": Term(loss, declared)}
        divisors = {key: addend.divisor() for key, addend in addends.items()}
        counted = {key: n if isinstance(n, Tensor) else 1 for key, n in divisors.items()}
        return loss, {key: Term(addends[key].value, count) for key, count in counted.items()}

    def _slot(self, value: Any) -> Any:
        """Make a tensor or a varying size a result of the graph. Constants stay as they are."""
        if not isinstance(value, Tensor | torch.SymInt | torch.SymFloat):
            return value
        if id(value) not in self._slots:
            self._slots[id(value)] = value, Slot(len(self._results))
            self._results.append(value.detach() if isinstance(value, Tensor) else value)
        return self._slots[id(value)][1]

    def finish(self) -> None:
        """Let go of the fake tensors and the graphs."""
        del self._slots, self._results, self._forward
