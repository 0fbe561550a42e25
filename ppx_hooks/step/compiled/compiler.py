"""Runs each loss and each step in the most compiled form that a check finds right."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.optim import Optimizer

from ppx_hooks._support.internals import compiler, steps
from ppx_hooks._support.models.sandbox import Sandbox
from ppx_hooks._support.rng import GlobalGenerators
from ppx_hooks.step.compiled.check import Check, Made, Mismatch, generators_in_globals
from ppx_hooks.step.compiled.graph import LossGraph, OtherParametersError, StepGraph, digest_of
from ppx_hooks.step.compiled.optimizers import MissingStateError, OptimizerInputs, why_not_traceable
from ppx_hooks.step.compiled.plan import CompilePlan, Varying
from ppx_hooks.step.compiled.progress import CompileProgress
from ppx_hooks.step.compiled.tracer import Scope
from ppx_hooks.step.counting.terms import Seen
from ppx_hooks.step.forward import Computation
from ppx_hooks.step.sandbox import CannotCheckError
from ppx_hooks.step.stepper import clip_and_step

_IN_PARTS = "is compiled in parts, not as one graph"
_EAGER = "runs without the compiler"
_UNCHECKED = "cannot be checked against eager code"
_ODD_SHAPES = "is compiled only for the shapes of its first batch"


class Compiler:
    """Everything that one Handler compiles, by a name that is the same in every process."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.say = say
        self.plans: dict[str, CompilePlan] = {}
        self._losses: dict[str, CompiledLoss] = {}
        self._steps: dict[str, CompiledStep] = {}

    @functools.cached_property
    def is_available(self) -> bool:
        """Whether this machine can compile."""
        if lacking := compiler.lacks_cpp_compiler():
            self.say("Everything runs without the compiler: it needs a C++ compiler, such as g++.")
        return not lacking

    def loss(self, subject: str, models: Collection[nn.Module]) -> "CompiledLoss":
        """Return the compiled form of the loss that the user knows as `subject`."""
        if subject not in self._losses:
            self._losses[subject] = CompiledLoss(self, subject)
        self._losses[subject].models = models
        return self._losses[subject]

    def step(self, subject: str, optimizers: Sequence[Optimizer]) -> "CompiledStep":
        """Return the compiled form of the optimizers' step."""
        if subject not in self._steps or self._steps[subject].optimizers != list(optimizers):
            self._steps[subject] = CompiledStep(self, subject, list(optimizers))
        return self._steps[subject]

    def plan(self, subject: str) -> CompilePlan:
        """Return the plan of a subject, as the latest checkpoint or the run has left it."""
        return self.plans.get(subject) or self.plans.setdefault(subject, CompilePlan())

    def state_dict(self) -> dict[str, Any]:
        """Return the plans."""
        return {subject: plan.state_dict() for subject, plan in self.plans.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue the plans that `state_dict` gave."""
        self.plans = {subject: CompilePlan(**fields) for subject, fields in state.items()}


class _Call:
    """One call of compiled code, which its plan hears of at the end."""

    def __init__(self, plan: CompilePlan, progress: CompileProgress) -> None:
        self._plan, self._progress, self._was_checked = plan, progress, False

    def __enter__(self) -> "_Call":
        return self

    def __exit__(self, *_: object) -> None:
        self._plan.note(self._progress.traced, self._was_checked)
        self._progress.traced = []

    def mismatch(self, check: Callable[[], Mismatch | None]) -> Mismatch | None:
        """Make the check if one is due, and return what it has found."""
        if not self._plan.needs_check(self._progress.traced):
            return None
        try:
            found = check()
        except CannotCheckError as error:
            found = None
            self._progress.fall_back(_UNCHECKED, str(error))
        self._was_checked = found is None
        return found


class CompiledStep:
    """The step of some optimizers, for gradients that a separate backward pass has left.

    Attributes:
        untraceable: Why no graph can hold this step, or None.
    """

    def __init__(self, owner: Compiler, subject: str, optimizers: list[Optimizer]) -> None:
        self._owner, self._subject, self.optimizers = owner, subject, optimizers
        self._progress = CompileProgress(subject, owner.say)
        self.untraceable = why_not_traceable(optimizers)
        self._graphs: dict[Any, StepGraph] = {}

    @functools.cached_property
    def inputs(self) -> OptimizerInputs:
        """The optimizers as inputs of a graph."""
        return OptimizerInputs(self.optimizers)

    def __call__(self, clip_norm: float | None) -> Tensor | None:
        """Do what `clip_and_step` does."""
        plan = self._owner.plan(self._subject)
        why = self.untraceable or plan.not_compiled
        if not why and any(map(steps.has_hooks_before_step, self.optimizers)):
            why = "a hook must run before it"
        if why:
            self._progress.fall_back(_EAGER, why)
            return clip_and_step(self.optimizers, clip_norm)
        with _Call(plan, self._progress) as call:
            graph = self._graph(plan, clip_norm)
            if graph and (found := call.mismatch(lambda: self._check(graph, clip_norm))):
                plan.not_compiled, graph = found.why, None
        if graph is None:
            return clip_and_step(self.optimizers, clip_norm)
        norm = graph()
        self.inputs.after_step()
        return norm

    def _check(self, graph: Any, clip_norm: float | None) -> Mismatch | None:
        return Check((), self.optimizers, clip_norm).of_step(graph)

    def _graph(self, plan: CompilePlan, clip_norm: float | None) -> StepGraph | None:
        inputs = self.inputs
        inputs.refresh()
        stepped = [(n, p, p.grad) for n, p in enumerate(inputs.parameters) if p.grad is not None]
        if any(gradient.layout != torch.strided for _, _, gradient in stepped):
            plan.not_compiled = "a gradient is sparse"
            return None
        forms = [(n, p.shape, p.stride(), g.stride(), g.dtype, g.is_cpu) for n, p, g in stepped]
        key = inputs.layout, clip_norm, *forms
        if key not in self._graphs and stepped and not inputs.lack_state:
            numbers = [number for number, _, _ in stepped]
            try:
                with GlobalGenerators().preserved():
                    graph = StepGraph(inputs, clip_norm, numbers, self._progress)
                self._graphs[key] = graph
            except MissingStateError:
                pass
            except Exception as error:  # Tracing raises whatever the optimizer's code runs into.
                plan.not_compiled = compiler.cause_of(error)
        return self._graphs.get(key)


def _passes(compute: Callable[[Any], Any], batch: Any) -> Any:
    return compute(batch)


class CompiledLoss:
    """One loss: as one graph, in parts, or eagerly.

    Attributes:
        latest: The graph that has run last.
    """

    models: Collection[nn.Module]
    latest: LossGraph

    def __init__(self, owner: Compiler, subject: str) -> None:
        self._owner, self._subject = owner, subject
        self.progress = CompileProgress(subject, owner.say)
        self._graphs: dict[Any, LossGraph] = {}
        self._in_parts: dict[Any, compiler.Guarded] = {}

    @property
    def plan(self) -> CompilePlan:
        """What has happened to this loss so far."""
        return self._owner.plan(self._subject)

    def is_one_graph(self, obstacle: str | None) -> bool:
        """Return whether to use `as_one_graph` and not `in_parts`. If not, say why."""
        plan = self.plan
        why = obstacle or plan.not_whole
        if why and not plan.not_compiled:
            self.progress.fall_back(_IN_PARTS, why)
        return not why and not plan.not_compiled

    def as_one_graph(self, computation: Computation, batch: Any, scope: Scope) -> Seen | None:
        """Run one graph. If that returns None, it has done nothing, and the caller must."""
        plan, optimizers = self.plan, scope.optimizers
        varying = plan.place(batch)
        if varying != () and (varying := self._if_possible(plan, varying)) is None:
            return None
        key = varying, scope, optimizers and optimizers.layout, compiler.global_hooks()
        if key not in self._graphs:
            if optimizers is not None and optimizers.lack_state:
                return None
            self.progress.begin()
            self._graphs[key] = LossGraph(self.models, scope, self.progress)
        self.latest, compute = self._graphs[key], computation.compute
        copy = functools.partial(plan.copy_of, batch, varying)
        given = copy() if varying else batch
        with _Call(plan, self.progress) as call:
            try:
                if not plan.checks:
                    try:
                        return self.latest(compute, given, may_compile=False)
                    except (compiler.NotCompiledError, OtherParametersError):
                        pass  # No graph fits, and nothing has been done.
                # Dynamo makes the draws of Python's generators before it calls the graph.
                with Sandbox(self._owners(computation)).generators.preserved():
                    self._prepare(key, compute, copy(), scope)
                found = call.mismatch(lambda: self._check_graph(computation, copy, scope))
                if found is None:
                    return self.latest(compute, given)
            except MissingStateError:
                return None
            except compiler.ERRORS as error:
                found = Mismatch(compiler.cause_of(error), False)
            if found.is_of_the_step and optimizers is not None:
                plan.give_up("not_joined", found.why)
            else:
                plan.give_up("not_varying" if varying else "not_whole", found.why)
        return None

    def _prepare(self, key: Any, compute: Callable[[Any], Any], batch: Any, scope: Scope) -> None:
        """Have `latest` hold a compiled graph for the batch."""
        try:
            self.latest.prepare(compute, batch)
        except OtherParametersError:
            self.latest = self._graphs[key] = LossGraph(self.models, scope, self.progress)
            self.latest.prepare(compute, batch)

    def _check_graph(
        self, computation: Computation, batch: Callable[[], Any], scope: Scope
    ) -> Mismatch | None:
        def eager() -> Any:
            return computation.compute(batch())

        def compiled() -> Made:
            seen = self.latest(computation.compute, batch())
            return Made(seen.result, seen.loss, self.latest.norm)

        owners = self._owners(computation)
        if scope.optimizers is None:
            check = Check(owners)
            found = check.of_passes(eager, compiled, scope.has_backward)
        else:
            check = Check(owners, scope.optimizers.optimizers, scope.clip_norm)
            found = check.of_update(eager, compiled)
        # A graph with a backward pass loses such an assignment. The values do not show that while
        # it changes nothing, as with a bound on a norm that has not been reached yet.
        if found is None and scope.has_backward and check.assigns_to_weights:
            return Mismatch("it assigns to the data of a parameter", False)
        return found

    def _owners(self, computation: Computation) -> list[Any]:
        owners = [*self.models, *computation.owners, computation.compute]
        return [*owners, *generators_in_globals(owners)]

    def say_why_eager(self) -> None:
        """Say once why this loss is not compiled, if the plan rules that out."""
        if self.plan.not_compiled:
            self.progress.fall_back(_EAGER, self.plan.not_compiled)

    def in_parts(self, computation: Computation, batch: Any) -> Any:
        """Return what the computation gives, with a backward pass that is compiled too."""
        plan, compute = self.plan, computation.compute
        self.say_why_eager()
        varying = None if plan.not_compiled else self._if_possible(plan, plan.place(batch))
        if varying is None:
            return compute(batch)
        if (key := (varying, compiler.global_hooks())) not in self._in_parts:
            self.progress.begin()
            # Sizes stop varying at a graph break. The compile would fail on that in the middle of
            # a pass, which has drawn numbers, written buffers and sent messages by then.
            self._in_parts[key] = compiler.Guarded(_passes, self._backend, whole=bool(varying))
        run = functools.partial(self._in_parts[key].compiling, compute)
        copy = functools.partial(plan.copy_of, batch, varying)

        def check() -> Mismatch | None:
            return Check(self._owners(computation)).of_passes(
                lambda: compute(copy()), lambda: Made.of(run(copy())), torch.is_grad_enabled()
            )

        with _Call(plan, self.progress) as call:
            try:
                if (found := call.mismatch(check)) is None:
                    return run(copy() if varying else batch)
            except compiler.ERRORS as error:
                found = Mismatch(compiler.cause_of(error), False)
            plan.give_up("not_varying" if varying else "not_compiled", found.why)
        return compute(batch)  # An error of the script's own shows here as it would eagerly.

    def _if_possible(self, plan: CompilePlan, varying: Varying | None) -> Varying | None:
        """Return `varying` if sizes can vary, and otherwise say why not."""
        if varying and not compiler.CAN_VARY:
            plan.not_varying, varying = "sizes that vary need a later version of torch", None
        if plan.not_varying:
            self.progress.fall_back(_ODD_SHAPES, plan.not_varying)
        return varying

    def _backend(self, graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        # Without a typical size, code would be tuned for whatever this process saw first.
        if compiler.has_untuned_sizes(graph):
            return graph.forward
        digest = digest_of(graph, compiler.inputs_of(graph))
        build = functools.partial(compiler.compile_passes, graph, examples)
        return self.progress.compiled(digest, graph, build, reuse=False)
