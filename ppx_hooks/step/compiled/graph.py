"""One graph for a loss with what follows it, or for an optimizer step alone.

Dynamo reads the forward pass and guards the Python state that it depends on. The back end here
has a `Tracer` add the rest, and Inductor compiles the whole.
"""

import hashlib
import operator
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, fx, nn

from ppx_hooks._support.garbage import collecting_rarely
from ppx_hooks._support.internals import compiler
from ppx_hooks._support.internals.ppe_core import reporting
from ppx_hooks._support.internals.reporters import reports_apart
from ppx_hooks.step.compiled.accelerators import HostAndDevice
from ppx_hooks.step.compiled.optimizers import MissingStateError, OptimizerInputs, described
from ppx_hooks.step.compiled.progress import CompileProgress
from ppx_hooks.step.compiled.tracer import Scope, Slot, Tracer
from ppx_hooks.step.counting.terms import Scored, Seen, declared_count
from ppx_hooks.step.forward import loss_in
from ppx_hooks.step.stepper import clip_and_step


class OtherParametersError(Exception):
    """A graph was given other parameters than it was traced with, and has done nothing."""


class _PreparedError(Exception):
    """Ends a call at the moment when its graph would run."""


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _mark_loss(loss: Tensor, count: Any) -> Tensor:
    """Show the back end which node of a graph is the loss, and which is its declared count."""
    return loss.detach()


def _forward(compute: Callable[[Any], Any], batch: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise compiler.NotCompiledError
    result = compute(batch)
    loss = loss_in(result)
    count = declared_count(loss)
    _mark_loss(loss, count if count is None or torch.is_tensor(count) else torch.tensor(count))
    return result


class LossGraph:
    """A loss with its terms, and as much of the update as `scope` says, as one graph.

    Attributes:
        norm: That of the gradients in the latest call, if the graph clips.
    """

    def __init__(
        self, models: Collection[nn.Module], scope: Scope, progress: CompileProgress
    ) -> None:
        self._models, self._scope, self._progress = models, scope, progress
        self._guarded = compiler.Guarded(_forward, self._backend, whole=True)
        self._passes_gradients = scope.has_backward and scope.optimizers is None
        self._latest: Any = None
        self._only_prepares = False
        self.norm: Tensor | None = None

    def prepare(self, compute: Callable[[Any], Any], batch: Any) -> None:
        """Compile the graph for a batch, if there is none, and do not run it."""
        self._only_prepares = True
        try:
            with reports_apart(), suppress(_PreparedError):
                self._guarded.compiling(compute, batch)
        finally:
            self._only_prepares = False

    def __call__(self, compute: Callable[[Any], Any], batch: Any, may_compile: bool = True) -> Seen:
        """Run the graph. Without optimizers, the loss's backward pass hands out the gradients."""
        with reports_apart() as reported:  # Dynamo would guard on what has been reported.
            result = (self._guarded.compiling if may_compile else self._guarded)(compute, batch)
        (where, inputs, values), self._latest = self._latest, None
        loss, counts = values[0], {}
        if self._passes_gradients:
            gradients = [values[slot] for slot in where.gradients.values()]
            sources = (inputs[position] for position in where.gradients)
            loss = _Differentiated.apply(loss, gradients, *sources)  # type: ignore[no-untyped-call]

        def filled(value: Any) -> Any:
            return values[value] if type(value) is Slot else value

        if reported:
            reporting.report(reported)
            by_id = {id(values[slot]): count for slot, count in where.counts.items()}
            counts = {k: filled(by_id[id(v)]) for k, v in reported.items() if id(v) in by_id}
        addends = {key: addend.with_each(filled) for key, addend in where.addends.items()}
        scored = [Scored(values[a], values[b], ignored) for a, b, ignored in where.scored]
        self.norm = filled(where.norm)
        return Seen(result, loss, filled(where.declared), addends, counts, scored, where.ignored)

    def _backend(self, forward: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        (mark,) = forward.graph.find_nodes(op="call_function", target=_mark_loss)
        output: Any = forward.graph.output_node()
        output.args = ((*mark.args, *output.args[0]),)
        forward.graph.erase_node(mark)
        forward.recompile()
        optimizers = self._scope.optimizers
        tracer = Tracer(forward, examples, self._scope)
        inputs = [*compiler.inputs_of(forward), *(optimizers.tensors if optimizers else ())]
        kept = self._kept(examples, len(inputs))
        try:
            compiled = _compile(tracer, inputs, self._progress, optimizers, kept)
        except MissingStateError:
            return _refuse
        tracer.finish()
        return self._runner(compiled, tracer, optimizers)

    def _kept(self, examples: Sequence[Any], inputs: int) -> set[int] | None:
        """Return the inputs of a whole update that are the same tensors in every call."""
        if self._scope.optimizers is None:
            return None
        held = [t for model in self._models for t in (*model.parameters(), *model.buffers())]
        known = set(map(id, [*held, *self._scope.optimizers.parameters]))
        own = {position for position, example in enumerate(examples) if id(example) in known}
        return own | set(range(len(examples), inputs))

    def _runner(
        self, compiled: Any, where: Tracer, optimizers: OptimizerInputs | None
    ) -> Callable[..., Any]:
        parameters = optimizers.parameters if optimizers else []
        slots = [where.gradients.get(where.trained.get(n, -1)) for n in range(len(parameters))]
        positions, read = list(where.read), list(where.read.values())
        del where.read

        def is_for(inputs: Sequence[Any]) -> bool:
            # Dynamo guards the form of a parameter, but its optimizer state is its own.
            now = optimizers.parameters if optimizers else parameters
            if now is not parameters and not all(map(operator.is_, now, parameters)):
                return False
            return all(map(operator.is_, map(inputs.__getitem__, positions), read))

        def run(*inputs: Any) -> Any:
            if optimizers is not None and not is_for(inputs):
                raise OtherParametersError
            if self._only_prepares:
                raise _PreparedError
            if optimizers is None:
                values = compiled(*inputs)
            else:
                for parameter in parameters:  # Their memory is free for the new ones.
                    parameter.grad = None
                values = compiled(*inputs, *optimizers.tensors)
                for parameter, slot in zip(parameters, slots, strict=True):
                    if slot is not None:
                        parameter.grad = values[slot]
            self._latest = where, inputs, values
            return [values[slot] if type(slot) is Slot else slot for slot in where.outputs]

        return run


def _refuse(*_: Any) -> None:
    raise MissingStateError


class _Differentiated(torch.autograd.Function):
    """A loss whose gradients are known. Autograd then weights, adds and exchanges them as ever."""

    @staticmethod
    def forward(context: Any, loss: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        context.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(context: Any, *weights: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return None, None, *(gradient * weights[0] for gradient in gradients)


class StepGraph:
    """Clipping and the optimizers' step as one graph, for gradients that are there already.

    Args:
        stepped: The positions of the parameters that have a gradient.
    """

    def __init__(
        self,
        optimizers: OptimizerInputs,
        clip_norm: float | None,
        stepped: Sequence[int],
        progress: CompileProgress,
    ) -> None:
        self._optimizers, self._stepped = optimizers, stepped

        def step(given: list[Any]) -> list[Any]:
            size = len(stepped)
            for parameter, gradient in zip(given[:size], given[size:], strict=False):
                parameter.grad = gradient
            parameters = dict(zip(stepped, given, strict=False))
            with optimizers.twins(parameters, given[2 * size :]) as twins:
                norm = clip_and_step(twins, clip_norm)
            return [] if norm is None else [norm]

        self._compiled = _compile(step, self._inputs(), progress, optimizers)

    def _inputs(self) -> list[Any]:
        parameters = [self._optimizers.parameters[number] for number in self._stepped]
        return [*parameters, *(p.grad for p in parameters), *self._optimizers.tensors]

    def __call__(self) -> Tensor | None:
        """Step, and return the norm of the gradients if they were clipped."""
        results = self._compiled(*self._inputs())
        return results[0] if results else None


def _compile(
    function: Callable[[list[Any]], list[Any]],
    inputs: list[Any],
    progress: CompileProgress,
    optimizers: OptimizerInputs | None,
    kept: set[int] | None = None,
) -> Any:
    """Trace and compile. The optimizers' tensors come last, and `HostAndDevice` explains `kept`."""
    with compiler.faking() as fake, collecting_rarely():
        fakes = list(map(fake, inputs))
        graph = compiler.trace(lambda given: function(given), fakes)

        def build() -> Any:
            if optimizers is None or optimizers.parameters[0].is_cpu:
                return compiler.compile_graph(graph, fakes)
            theirs = range(len(inputs) - len(optimizers.tensors), len(inputs))
            return HostAndDevice(graph, fakes, [n for n in theirs if inputs[n].is_cpu], kept)

        return progress.compiled(digest_of(graph, fakes), graph, build)


def digest_of(graph: fx.GraphModule, inputs: Sequence[Any]) -> str:
    """Return a name for a graph and its constants, which another process would also give it."""
    parts = [str(described(value)) for value in inputs]
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            parts += [module.code, *compiler.constants_of(module)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]
