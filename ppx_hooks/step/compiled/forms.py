"""The forms in which an update or an evaluation runs, from the most compiled one down.

1. One graph for the forward pass, the backward pass, clipping and the step.
2. One graph for both passes and one for the step, so that gradients can be joined between them.
3. What ``torch.compile`` makes of the passes, with graph breaks, and one graph for the step.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks._support.internals import calls, dynamo, steps
from ppx_hooks._support.models import modules
from ppx_hooks.step.compiled.compiler import CompiledLoss, CompiledStep, Compiler
from ppx_hooks.step.compiled.tracer import Scope
from ppx_hooks.step.counting.observer import Computation, Measured, Observer
from ppx_hooks.step.counting.terms import Expression, Term
from ppx_hooks.step.counting.trace import Trace

# The second form holds a batch's gradients beside the accumulated ones, and sends none before the
# last is done. Beyond this many trained numbers that costs more than one graph saves.
_MOST_TRAINED = 30_000_000


class _AsInParts(Trace):
    """Records of eager code only what shows in compiled code."""

    def __init__(self) -> None:
        super().__init__(None, by_site=False)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.note_compiled(getattr(func, "__name__", ""), args, kwargs or {}, result)
        return result


dynamo.compile_only_inlined(_AsInParts.__torch_function__)


def _counts_of(terms: dict[str, Term]) -> list[Any]:
    return [(key, term.kind, float(term.count or 0)) for key, term in terms.items()]


class CompiledObserver(Observer):
    """Measures each batch by one graph where that is possible, and otherwise in parts.

    Args:
        obstacle: Why the run's settings do not allow one graph, if that is so.

    Attributes:
        is_eager: Set it to measure a batch without the compiler.
    """

    def __init__(
        self,
        loss: CompiledLoss,
        scope: Scope,
        obstacle: str | None,
        models: Collection[nn.Module],
        device: torch.device,
    ) -> None:
        super().__init__(models, device, scope.keep_scores, compiles=True)
        self.loss, self.obstacle, self._scope = loss, obstacle, scope
        self.is_eager = False

    def measure(self, computation: Computation, batch: Any, samples: float) -> Measured:
        measured = None
        if self.is_eager:
            self.is_eager = False
        elif computation.replica is not None:
            return self._within_wrapper(computation, batch, samples)
        elif self.loss.is_one_graph(self.obstacle):
            measured = self.loss.as_one_graph(computation.compute, batch, samples, self._scope)
        elif not self.loss.plan.has_seen_terms:
            return self._checking_terms(computation, batch, samples)
        else:
            computation = Computation(functools.partial(self.loss.in_parts, computation.compute))
        return measured or super().measure(computation, batch, samples)

    def _checking_terms(self, computation: Computation, batch: Any, samples: float) -> Measured:
        """Measure eagerly, and stay eager if compiled parts would show other terms."""
        plan, trace = self.loss.plan, _AsInParts()
        with trace:
            measured = super().measure(computation, batch, samples)
        terms = Expression(trace, samples, set(), self._models, batch).terms_of(measured.loss)
        plan.has_seen_terms = True
        if _counts_of(terms) != _counts_of(measured.terms):
            plan.not_compiled = (
                "compiled parts would not show what its loss is a mean over. Have the loss return "
                "(mean, count)"
            )
        return measured

    def _within_wrapper(self, computation: Computation, batch: Any, samples: float) -> Measured:
        """Run the graph in place of the model that DDP calls, so that DDP works as ever."""
        assert computation.replica is not None
        (wrapper, compute), found = computation.replica, []
        earlier = calls.redirection(wrapper.module)

        def in_place_of_model() -> Any:
            calls.redirect(wrapper.module, None)
            found.append(self.measure(Computation(compute), batch, samples))
            return found[0].loss, [term.value for term in found[0].terms.values()]

        calls.redirect(wrapper.module, in_place_of_model)
        try:
            loss, values = wrapper()
        finally:
            calls.redirect(wrapper.module, earlier)
        measured: Measured = found[0]
        pairs = zip(measured.terms.items(), values, strict=True)
        return measured._replace(loss=loss, terms={k: t._replace(value=v) for (k, t), v in pairs})


class CompiledUpdate:
    """One loss with the step of its optimizers.

    Args:
        between: What the run's settings put between the backward pass and the step, if anything.
    """

    def __init__(self, observer: CompiledObserver, step: CompiledStep, between: str | None) -> None:
        self.observer, self._loss, self._step = observer, observer.loss, step
        self._between = between or step.untraceable

    def is_one_graph(self) -> bool:
        """Return whether the whole update can be one graph now. If not, say why."""
        if not self._loss.is_one_graph(self.observer.obstacle):
            return False
        if not (why := self._between or self._loss.plan.not_joined):
            inputs = self._step.inputs
            inputs.refresh()
            if steps.have_gradient_hooks(inputs.parameters):
                why = "a parameter has a hook on its gradient"
            elif any(map(steps.has_hooks_before_step, inputs.optimizers)):
                why = "a hook must run before the optimizer's step"
            else:
                return True
        self._loss.progress.fall_back("has one graph for its passes, apart from its step", why)
        return False

    def as_one_graph(
        self, compute: Callable[[Any], Any], batch: Any, samples: Any, clip_norm: float | None
    ) -> tuple[Measured, Tensor | None] | None:
        """Make the update, and return it with the gradients' norm. If not, it must be eager."""
        inputs = self._step.inputs
        scope = tuple.__new__(Scope, (True, inputs, clip_norm, self.observer.keep_scores))
        measured = self._loss.as_one_graph(compute, batch, samples, scope)
        if measured is None:
            self.observer.is_eager = True
            return None
        inputs.after_step()
        return measured, self._loss.latest.norm


class Compiled(Compiler):
    """What a Handler with ``compile=True`` holds."""

    def update(
        self,
        subject: str,
        step: CompiledStep,
        obstacles: tuple[str | None, str | None],
        models: Collection[nn.Module],
        device: torch.device,
        keep_scores: bool,
    ) -> CompiledUpdate:
        """Return the compiled form of an update.

        `obstacles` say why its passes cannot be one graph, and why its step cannot join them.
        """
        obstacle, between = obstacles
        trained = (p for o in step.optimizers for p in modules.parameters_of(o) if p.requires_grad)
        if between and sum(parameter.numel() for parameter in trained) > _MOST_TRAINED:
            obstacle = obstacle or f"{between}, and the model is large"
        scope = Scope(True, None, None, keep_scores)
        observer = CompiledObserver(self.loss(subject, models), scope, obstacle, models, device)
        return CompiledUpdate(observer, step, between)

    def evaluation(
        self, subject: str, models: Collection[nn.Module], device: torch.device, keep_scores: bool
    ) -> Observer:
        """Return what measures the batches of an evaluation."""
        obstacle = "the model is sharded" if modules.sharded_units(models) else None
        scope = Scope(False, None, None, keep_scores)
        return CompiledObserver(self.loss(subject, models), scope, obstacle, models, device)
