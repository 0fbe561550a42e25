"""The forms in which an update or an evaluation runs, from the most compiled one down.

1. One graph for the forward pass, the backward pass, clipping and the step.
2. One graph for both passes and one for the step, so that gradients can be joined between them.
3. What ``torch.compile`` makes of the passes, with graph breaks, and one graph for the step.
"""

import functools

from torch import Tensor

from ppx_hooks._support.internals import calls, steps
from ppx_hooks._support.models import modules
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step.compiled.compiler import CompiledLoss, CompiledStep, Compiler
from ppx_hooks.step.compiled.tracer import Scope
from ppx_hooks.step.counting import watcher
from ppx_hooks.step.counting.counter import LossCounter, Setting
from ppx_hooks.step.counting.terms import Measured, Piece, Seen
from ppx_hooks.step.forward import Computation

# The second form holds a batch's gradients beside the accumulated ones, and sends none before the
# last is done. Beyond this many trained numbers that costs more than one graph saves.
_MOST_TRAINED = 30_000_000


class CompiledCounter(LossCounter):
    """Makes each forward pass by one graph where that is possible, and otherwise in parts.

    One graph gives out what a trace would see. Compiled parts hide it, as a script's own do.

    Args:
        obstacle: Why the run's settings do not allow one graph, if that is so.

    Attributes:
        is_eager: Set it to make the next pass without the compiler.
    """

    def __init__(
        self, setting: Setting, loss: CompiledLoss, scope: Scope, obstacle: str | None
    ) -> None:
        super().__init__(setting)
        self.loss, self.obstacle, self._scope = loss, obstacle, scope
        self.is_eager = False

    @property
    def _may_be_hidden(self) -> bool:
        return True

    @property
    def _is_hidden(self) -> bool:
        plan = self.loss.plan
        is_in_parts = bool(self.obstacle or plan.not_whole)
        return super()._is_hidden or (not plan.not_compiled and (is_in_parts or self._has_weights))

    @property
    def _has_weights(self) -> bool:
        """Whether the terms are weighted one by one. A graph gives only their sum's gradient."""
        return self._has_several_counts and self._scope.has_backward

    def see(self, computation: Computation, piece: Piece) -> Seen:
        if self.is_eager or (self._has_weights and not self._has_one_weight):
            self.is_eager = False
            return super().see(computation, piece)
        if computation.replica is not None:
            return self._within_wrapper(computation, piece)
        if self.loss.is_one_graph(self.obstacle):
            seen = self.loss.as_one_graph(computation, piece.batch, self._scope)
            return seen or super().see(computation, piece)
        if self.needs_trace(piece):
            if self.loss.plan.not_compiled:
                self.loss.say_why_eager()
            return super().see(computation, piece)
        in_parts = functools.partial(self.loss.in_parts, computation)
        return watcher.unwatched(in_parts, piece.batch)

    def _within_wrapper(self, computation: Computation, piece: Piece) -> Seen:
        """Run the graph in place of the model that DDP calls, so that DDP works as ever."""
        assert computation.replica is not None
        (wrapper, compute), found = computation.replica, []
        inner = computation._replace(compute=compute, predict=None, replica=None)
        earlier = calls.redirection(wrapper.module)

        def in_place_of_model() -> Tensor:
            calls.redirect(wrapper.module, None)
            found.append(self.see(inner, piece))
            loss: Tensor = found[0].loss
            return loss

        calls.redirect(wrapper.module, in_place_of_model)
        try:
            loss = wrapper()
        finally:
            calls.redirect(wrapper.module, earlier)
        seen: Seen = found[0]
        return seen._replace(loss=loss)


class CompiledUpdate:
    """One loss with the step of its optimizers.

    Args:
        between: What the run's settings put between the backward pass and the step, if anything.
    """

    def __init__(self, counter: CompiledCounter, step: CompiledStep, between: str | None) -> None:
        self.counter, self._loss, self._step = counter, counter.loss, step
        self._between, self._alone = between or step.untraceable, Ranks()

    def is_one_graph(self) -> bool:
        """Return whether the whole update can be one graph now. If not, say why."""
        if not self._loss.is_one_graph(self.counter.obstacle):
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
        self, computation: Computation, piece: Piece, clip_norm: float | None
    ) -> tuple[Measured, Tensor | None] | None:
        """Make the update, and return it with the gradients' norm. If not, it must be eager."""
        inputs, counter = self._step.inputs, self.counter
        counter.prepare(computation, [piece], self._alone, is_joined=False)
        scope = Scope(True, inputs, clip_norm, counter.setting.keep_scores)
        if (seen := self._loss.as_one_graph(computation, piece.batch, scope)) is None:
            counter.is_eager = True
            return None
        inputs.after_step()
        return counter.weigh(seen, piece), self._loss.latest.norm


class Compiled(Compiler):
    """What a Handler with ``compile=True`` holds."""

    def update(
        self,
        subject: str,
        step: CompiledStep,
        obstacles: tuple[str | None, str | None],
        setting: Setting,
    ) -> CompiledUpdate:
        """Return the compiled form of an update.

        `obstacles` say why its passes cannot be one graph, and why its step cannot join them.
        """
        obstacle, between = obstacles
        trained = (p for o in step.optimizers for p in modules.parameters_of(o) if p.requires_grad)
        if between and sum(parameter.numel() for parameter in trained) > _MOST_TRAINED:
            obstacle = obstacle or f"{between}, and the model is large"
        loss = self.loss(subject, setting.models)
        scope = Scope(True, None, None, setting.keep_scores)
        return CompiledUpdate(CompiledCounter(setting, loss, scope, obstacle), step, between)

    def evaluation(self, subject: str, setting: Setting) -> LossCounter:
        """Return what makes the forward passes of an evaluation."""
        obstacle = "the model is sharded" if modules.sharded_units(setting.models) else None
        scope = Scope(False, None, None, setting.keep_scores)
        return CompiledCounter(setting, self.loss(subject, setting.models), scope, obstacle)
