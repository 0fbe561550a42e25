"""One graph for a whole update, for an optimizer step alone, or for a batch of an evaluation.

Dynamo reads the forward pass and guards the Python state that it depends on. The back end here
then runs the eager update's own functions on fake tensors, and Inductor compiles what they did.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from pytorch_pfn_extras import reporting
from torch import Tensor, fx, nn

from ppx_hooks._support.internals import compiler
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.reporting.summaries import NO_COUNTS
from ppx_hooks.step.accumulation import Passes, accumulate
from ppx_hooks.step.compiled.optimizers import MissingStateError, OptimizerInputs, described
from ppx_hooks.step.compiled.progress import Progress
from ppx_hooks.step.counting.observer import Measured
from ppx_hooks.step.counting.terms import Expression, Samples, Scored, Term, declared_count, on_host
from ppx_hooks.step.counting.trace import Trace
from ppx_hooks.step.forward import loss_in
from ppx_hooks.step.stepper import clip_and_step


class Stepping(NamedTuple):
    """What follows the forward pass in an update."""

    inputs: OptimizerInputs
    clip_norm: float | None


class _Slot(int):
    """The position of a value among a graph's results."""


@torch.compiler.allow_in_graph
def _mark_loss(loss: Tensor, count: Any) -> Tensor:
    """Show the back end which node of a graph is the loss, and which is its declared count."""
    return loss.detach()


def _forward(compute: Callable[[Any], Any], batch: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise compiler.NotCompiledError
    result = compute(batch)
    loss = loss_in(result)
    count = declared_count(loss)
    _mark_loss(loss, count if isinstance(count, Tensor | None) else torch.scalar_tensor(count))
    return result


class WholeGraph:
    """A loss with its terms, and with `stepping` the rest of the update, as one graph."""

    def __init__(
        self,
        models: Collection[nn.Module],
        stepping: Stepping | None,
        keep_scores: bool,
        progress: Progress,
    ) -> None:
        self._models, self._stepping, self._keep_scores = models, stepping, keep_scores
        self._progress = progress
        self._guarded = compiler.Guarded(_forward, self._backend, whole=True)

    def __call__(self, compute: Any, batch: Any, samples: float) -> tuple[Measured, Tensor | None]:
        """Run the graph, and return what it measured and the gradients' norm, if it clips."""
        self._samples = samples
        # Dynamo would guard on the keys that have been reported so far.
        reporter = reporting.get_current_reporter()
        outer, reporter.observation = reporter.observation, {}
        try:
            result = self._guarded(compute, batch)
        finally:
            reported, reporter.observation = reporter.observation, outer
        (terms, declared, scored, own_counts, norm), values = self._latest
        self._latest: Any = None
        counts = NO_COUNTS
        if reported:
            reporter.report(reported)
            by_id = {id(values[slot]): count for slot, count in own_counts.items()}
            known = ((key, by_id.get(id(value))) for key, value in reported.items())
            counts = {k: _count(n, values, samples) for k, n in known if n is not None}
        found = {}
        for key, (value, count, kind, _, _) in terms.items():
            value = values[value] if type(value) is _Slot else value
            found[key] = tuple.__new__(
                Term, (value, _count(count, values, samples), kind, None, ())
            )
        if scored:
            scored = [Scored(values[a], values[b], ignored) for a, b, ignored in scored]
        items = samples if declared is None else on_host(values[declared])
        measured = result, values[0], found, items, scored, counts
        return tuple.__new__(Measured, measured), None if norm is None else values[norm]

    def _backend(self, forward: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        stepping, own = self._stepping, compiler.inputs_of(forward)
        trained = _trained(forward, examples, stepping)
        (mark,) = forward.graph.find_nodes(op="call_function", target=_mark_loss)
        output = forward.graph.output_node()
        output.args = ((*mark.args, *output.args[0]),)  # type: ignore[misc]
        forward.graph.erase_node(mark)
        forward.recompile()
        tracer = _Tracer(forward, examples, trained, self._models, self._keep_scores)
        with compiler.faking() as fake:
            fakes = list(map(fake, [*own, *(stepping.inputs.tensors if stepping else ())]))
            try:
                graph = compiler.trace(lambda x: tracer.run(x, stepping, self._samples), fakes)
            except MissingStateError:
                return _refuse
            compiled = self._progress.compiled(
                digest_of(graph, fakes), graph, lambda: compiler.compile_graph(graph, fakes)
            )
        return self._runner(compiled, tracer.recipe, tracer.outputs, tracer.gradients)

    def _runner(self, compiled: Any, recipe: Any, outputs: Any, slots: dict[int, int]) -> Any:
        inputs = self._stepping and self._stepping.inputs
        gradients = [slots.get(n) for n in range(len(inputs.parameters))] if inputs else []

        def run(*live: Any) -> Any:
            if inputs is None:
                values = compiled(*live)
            else:
                for parameter in inputs.parameters:  # Their memory is free for the new ones.
                    parameter.grad = None
                values = compiled(*live, *inputs.tensors)
                for parameter, slot in zip(inputs.parameters, gradients, strict=True):
                    if slot is not None:
                        parameter.grad = values[slot]
            self._latest = recipe, values
            return [values[slot] if type(slot) is _Slot else slot for slot in outputs]

        return run


def _count(count: Any, values: Sequence[Any], samples: float) -> Any:
    if type(count) is _Slot:
        return on_host(values[count])
    return samples if type(count) is Samples else count


def _refuse(*_: Any) -> None:
    raise MissingStateError


def _trained(forward: Any, examples: Sequence[Any], stepping: Stepping | None) -> dict[int, int]:
    """Return the position among a graph's inputs of each trained parameter that it reads."""
    if stepping is None:
        return {}
    if compiler.has_checkpointing(forward):
        raise NotImplementedError("it uses gradient checkpointing")
    if any(getattr(example, "grad_fn", None) is not None for example in examples):
        raise NotImplementedError("it reads a tensor with a gradient that was computed outside it")
    positions = {id(example): position for position, example in enumerate(examples)}
    return {
        number: positions[id(parameter)]
        for number, parameter in enumerate(stepping.inputs.parameters)
        if parameter.requires_grad and id(parameter) in positions
    }


class _Tracer:
    """Runs an update on fake tensors, and notes where each result is among the graph's."""

    def __init__(
        self,
        forward: fx.GraphModule,
        examples: Sequence[Any],
        trained: dict[int, int],
        models: Collection[nn.Module],
        keep_scores: bool,
    ) -> None:
        self._forward, self._trained, self._models = forward, trained, models
        self._keep_scores = keep_scores
        held = {id(t) for model in models for t in (*model.parameters(), *model.buffers())}
        self._is_data = [id(example) not in held for example in examples]
        self._needs_gradient = [getattr(example, "requires_grad", False) for example in examples]
        self._results: list[Any] = []
        self._known: dict[int, tuple[Any, _Slot]] = {}
        self.gradients: dict[int, int] = {}

    def run(self, inputs: list[Any], stepping: Stepping | None, samples: float) -> list[Any]:
        size = len(self._is_data)
        given, norm = inputs[:size], None
        if stepping is None:
            self._measure(given, samples)
        else:
            given = [
                value.detach().requires_grad_() if needed else value
                for value, needed in zip(given, self._needs_gradient, strict=True)
            ]
            parameters = {number: given[position] for number, position in self._trained.items()}
            with stepping.inputs.twins(parameters, inputs[size:]) as twins, torch.enable_grad():
                how = lambda _: self._measure(given, samples), Tensor.backward, [1], False
                accumulate(Passes(*how, [], twins, Ranks(), torch.device("cpu")))
                norm = clip_and_step(twins, stepping.clip_norm)
            with_gradient = ((n, p.grad) for n, p in parameters.items() if p.grad is not None)
            self.gradients = {number: self._slot(gradient) for number, gradient in with_gradient}
        self.recipe = (*self.recipe, self._slot(norm))
        return self._results

    def _measure(self, given: list[Any], samples: float) -> Measured:
        data = [value for value, is_data in zip(given, self._is_data, strict=True) if is_data]
        with Trace(data, self._keep_scores, by_site=False) as trace:
            loss, declared, *outputs = self._forward(*given)
        expression = Expression(trace, Samples(samples), set(), self._models)
        terms = expression.terms_of(loss) if declared is None else {"given": Term(loss, declared)}
        slot = self._slot
        slot(loss)
        self.outputs = list(map(slot, outputs))
        slots = {
            key: t._replace(value=slot(t.value), count=slot(t.count)) for key, t in terms.items()
        }
        scored = [(slot(a), slot(b), ignored) for a, b, ignored in expression.scored]
        scalars = {slot(v): v for v in outputs if declared is None and isinstance(v, Tensor)}
        counts = {key: slot(count) for key, count in expression.counts_of(scalars).items()}
        self.recipe: tuple[Any, ...] = slots, slot(declared), scored, counts
        return Measured(None, loss, terms, 1)

    def _slot(self, value: Any) -> Any:
        """Make a tensor or a varying size a result of the graph. Constants stay as they are."""
        if not isinstance(value, Tensor | torch.SymInt | torch.SymFloat):
            return value

        if id(value) not in self._known:
            self._known[id(value)] = value, _Slot(len(self._results))
            self._results.append(value.detach() if isinstance(value, Tensor) else value)
        return self._known[id(value)][1]


class StepGraph:
    """Clipping and the optimizers' step as one graph, for gradients that are there already."""

    def __init__(self, stepping: Stepping, stepped: Sequence[int], progress: Progress) -> None:
        self._inputs, self._stepped = stepping.inputs, stepped

        def step(given: list[Any]) -> list[Any]:
            size = len(stepped)
            for parameter, gradient in zip(given[:size], given[size:], strict=False):
                parameter.grad = gradient
            parameters = dict(zip(stepped, given, strict=False))
            with stepping.inputs.twins(parameters, given[2 * size :]) as twins:
                norm = clip_and_step(twins, stepping.clip_norm)
            return [] if norm is None else [norm]

        with compiler.faking() as fake:
            fakes = list(map(fake, self._tensors()))
            graph = compiler.trace(step, fakes)
            self._compiled = progress.compiled(
                digest_of(graph, fakes), graph, lambda: compiler.compile_graph(graph, fakes)
            )

    def _tensors(self) -> list[Any]:
        parameters = [self._inputs.parameters[number] for number in self._stepped]
        return [*parameters, *(p.grad for p in parameters), *self._inputs.tensors]

    def __call__(self) -> Tensor | None:
        """Step, and return the norm of the gradients if they were clipped."""
        results = self._compiled(*self._tensors())
        return results[0] if results else None


def digest_of(graph: fx.GraphModule, inputs: Sequence[Any]) -> str:
    """Return a name for a graph that another process would also give it."""
    text = graph.code + repr(list(map(described, inputs)))
    return hashlib.sha256(text.encode()).hexdigest()[:16]
