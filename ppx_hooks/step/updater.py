"""The update: from micro-batches and a way to compute their loss, to new weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.internals.backward import backward_quickly
from ppx_hooks._support.internals.ppe_core import report
from ppx_hooks._support.models import modules
from ppx_hooks.manager import ExtensionsManager, StepResult
from ppx_hooks.reporting.summaries import NO_ADDENDS
from ppx_hooks.step import gradients
from ppx_hooks.step.accumulation import Accumulated, Passes, accumulate
from ppx_hooks.step.counting.observer import (
    Computation,
    Measured,
    Observer,
    as_given,
    given,
    refuse_unjoinable,
)
from ppx_hooks.step.counting.terms import (
    SUMS,
    Count,
    Kind,
    Scored,
    declared_count,
    is_zero,
)
from ppx_hooks.step.forward import Outputs
from ppx_hooks.step.function import train_values
from ppx_hooks.step.joining import Counts, lone_batch, noted_addends
from ppx_hooks.step.own_backward import already_weighted
from ppx_hooks.step.stepper import Precision, clip_and_step, needs_closure

if TYPE_CHECKING:
    from ppx_hooks.step.compiled.forms import Compiled, CompiledUpdate


class MicroBatch(NamedTuple):
    """One training batch just after its forward pass, as a Handler's `listeners` get it.

    Attributes:
        number: Its place in the update. A second sweep starts with 0 again.
        outputs: None if a step function has not set ``manager.outputs``.
        items: The weight of its values, which is 0 for a filler.
        scored: What its cross-entropies compared, if a listener has ``needs_scores``.
    """

    number: int
    batch: Any
    outputs: Outputs | None
    items: Count
    scored: Sequence[Scored]


#: Makes the passes over an iteration's batches, or over these (batch, size) pairs in their place.
Accumulate = Callable[[Passes, Sequence[tuple[Any, Any]] | None], Accumulated]


class Gate(Protocol):
    """Stands between an update's backward passes and its step. `key` tells updates apart."""

    #: Whether a compiled update may be one graph, whose step cannot be held back.
    allows_one_graph: bool

    def attempt(self, accumulate: Accumulate, passes: Passes, key: Any) -> tuple[Accumulated, bool]:
        """Make the passes. Return their result, and whether to step."""

    def review(self, key: Any, optimizers: Sequence[Optimizer], loss: Any, count: Any) -> None:
        """Hear of an update that has been stepped without an `attempt`."""


class _Handler(Protocol):
    gate: Gate | None
    accumulate: int
    clip_norm: float | None
    compiled: "Compiled | None"
    listeners: list[Callable[[MicroBatch], None]]
    counts_given: bool

    @property
    def may_look(self) -> bool: ...
    def overrides(self, method: str) -> bool: ...
    def backward(self, loss: Tensor) -> None: ...
    def step(self, optimizers: Any) -> None: ...


class Updater:
    """Makes the updates of one run for a Handler, and owns the iteration under way.

    Attributes:
        optimizers: All of the run's.
        outputs, skipped: The iteration's latest `Outputs`, and the optimizers that it has left out.
    """

    def __init__(self, handler: _Handler, manager: ExtensionsManager, precision: Precision) -> None:
        self._handler, self.manager, self._precision = handler, manager, precision
        self._models, self._ranks = list(manager.raw_models.values()), manager.ranks.data
        self._device = manager.device
        self.optimizers: list[Optimizer] = list(manager.optimizers.values())
        self._with_closure = set(filter(needs_closure, self.optimizers))
        if precision.name == "fp16":
            if self._with_closure:
                raise ValueError("An optimizer that needs a closure cannot use fp16. Use bf16.")
            scaler = torch.amp.GradScaler(self._device.type)
            precision.scaler = manager.scalers.setdefault("main", scaler)
        self._prepared: dict[Any, tuple[Passes, CompiledUpdate | None]] = {}
        self._compiled = (
            handler.compiled if handler.compiled and handler.compiled.is_available else None
        )
        self._accumulate = accumulate if self._ranks.size == 1 else _accumulate_on_ranks
        self._step: Callable[[Any], None] = self._eager_step
        if self._compiled or precision.scaler or handler.overrides("step"):
            self._step = handler.step
        self._has_named_nonlinear = False
        # Logits can be a third of the peak memory, and a backward pass does not need them.
        self._keeps_output = handler.may_look or any(e.may_read_outputs for e in manager.entries)
        self._sizes: list[Any] = []
        self._totals: tuple[float, Count] | None = None
        self.begin((), ())

    def begin(self, batches: Sequence[Any], sizes: Sequence[Any]) -> None:
        """Start an iteration."""
        self._batches, self._sizes[:] = batches, sizes
        self._items: Any = None
        self._counts: dict[str, Count] = {}
        self.outputs: Outputs | None = None
        self.skipped: tuple[Optimizer, ...] = ()

    def run(self, computation: Computation) -> StepResult:
        """Make the iteration one update of all optimizers, and end it."""
        loss, count = self.update(self.optimizers, computation, None)
        if self._precision.scaler is not None:
            self._precision.end_iteration()
        self._counts["train/loss"] = count
        result = {"train/loss": loss}, self._counts, self._items, self.outputs, self.skipped
        samples = None if self._handler.counts_given else sum(self._sizes)
        addends = {"train/loss": own} if (own := noted_addends(loss)) else NO_ADDENDS
        # This spares the named tuple's own constructor, which is written in Python.
        return tuple.__new__(StepResult, (*result, samples, self._totals, addends))

    def _note_joined(self, joined: Counts) -> None:
        if not self._handler.counts_given:  # The ranks then tell each other only those counts.
            self._totals = joined.samples, joined.of(next(iter(joined.by_key), ""))

    def end(self, values: Mapping[str, Any] | None) -> StepResult:
        """End the iteration, for which the step has returned `values`."""
        if self._items is None and len(self._batches) > 1:
            raise RuntimeError(
                "With accumulate, a step function must call handler.update(optimizer, loss_of): "
                "its own batch is only the last of the micro-batches."
            )
        self._precision.end_iteration()
        reported, counts = {} if values is None else train_values(values), self._counts
        for key, value in reported.items():
            if (count := declared_count(value)) is not None:
                counts[key] = count
        items = self._sizes[0] if self._items is None else self._items
        if self._handler.counts_given:
            counts.setdefault("train/loss", items)
        samples = None if self._handler.counts_given else sum(self._sizes)
        addends = {key: own for key, value in reported.items() if (own := noted_addends(value))}
        return StepResult(
            reported, counts, items, self.outputs, self.skipped, samples, addends=addends
        )

    def resolve(self, optimizers: Any) -> list[Optimizer]:
        """Return an optimizer, its name, or a sequence of those, as a list of optimizers."""
        known = self.manager.optimizers
        return [
            known[arguments.one_of("An optimizer's name", o, known)] if isinstance(o, str) else o
            for o in (optimizers if isinstance(optimizers, list | tuple) else [optimizers])
        ]

    def update(
        self, optimizers: list[Optimizer], computation: Computation, key: Any
    ) -> tuple[Tensor, Count]:
        """Make a whole update, and return its mean loss and what that is a mean over.

        `key` tells this loss from the others of a step function.
        """
        passes, compiled = self._prepared.get(key) or self._prepare(optimizers, computation, key)
        self._computation, step, gate = computation, self._step, self._handler.gate
        if (
            compiled is not None
            and (gate is None or gate.allows_one_graph)
            and not is_zero(self._sizes[0])
            and compiled.is_one_graph()
        ):
            if (done := self._as_one_graph(compiled, optimizers)) is not None:
                if gate is not None:
                    gate.review(key, optimizers, *done)
                return done
            step = self._eager_step  # A rare update, such as the first, is not worth a graph.
        if self._with_closure and not self._with_closure.isdisjoint(optimizers):
            loss, count, self._items, counts = self._step_with_closure(passes)
            if gate is not None:
                gate.review(key, optimizers, loss, count)
        elif gate is None:
            loss, count, self._items, counts = self._accumulate(passes)
            step(optimizers)
        else:
            (loss, count, self._items, counts), is_sound = gate.attempt(self._over, passes, key)
            if is_sound:
                step(optimizers)
            else:
                self.skipped += tuple(optimizers)
        if counts:
            self._counts.update(counts)
        return loss, count

    def _over(self, passes: Passes, pieces: Sequence[tuple[Any, Any]] | None) -> Accumulated:
        if pieces is None:
            return self._accumulate(passes)
        whole = self._batches, list(self._sizes)
        self._batches, self._sizes[:] = zip(*pieces, strict=True)
        try:
            return self._accumulate(passes)
        finally:
            self._batches, self._sizes[:] = whole

    def step(self, optimizers: list[Optimizer]) -> None:
        """Unscale, clip and step, or note the optimizers as skipped after an overflow."""
        if self._precision.scaler is not None and not self._precision.unscale(optimizers):
            self.skipped += tuple(optimizers)
        elif self._compiled is None:
            self._eager_step(optimizers)
        else:
            step = self._compiled.step(f"the step{self._of(optimizers)}", optimizers)
            if (norm := step(self._handler.clip_norm)) is not None:
                self._report_norm(optimizers, norm)

    def _eager_step(self, optimizers: list[Optimizer]) -> None:
        if (norm := clip_and_step(optimizers, self._handler.clip_norm, eager=True)) is not None:
            self._report_norm(optimizers, norm)

    def _as_one_graph(
        self, compiled: "CompiledUpdate", optimizers: list[Optimizer]
    ) -> tuple[Tensor, Count] | None:
        handler, size = self._handler, self._sizes[0]
        shown_before = self.manager.outputs if handler.listeners else None
        samples = 1 if handler.counts_given else size
        compute, batch = self._computation.compute, self._batches[0]
        done = compiled.as_one_graph(compute, batch, samples, handler.clip_norm)
        if done is None:
            return None
        measured, norm = done
        if handler.counts_given:
            measured = as_given(measured, size)
        self._show(measured, 0, shown_before)
        if norm is not None:
            self._report_norm(optimizers, norm)
        self._items = measured.items
        if measured.counts:
            self._counts.update(measured.counts)
        return lone_batch(measured.loss, measured.terms, measured.items)

    def _prepare(
        self, optimizers: list[Optimizer], computation: Computation, key: Any
    ) -> tuple[Passes, "CompiledUpdate | None"]:
        handler, compiler, compiled = self._handler, self._compiled, None
        keep_scores = any(getattr(each, "needs_scores", False) for each in handler.listeners)
        place = self._models, self._device, keep_scores
        if compiler is None:
            observer = Observer(*place)
        else:
            of, obstacles = self._of(optimizers), self._obstacles(optimizers, computation)
            step = compiler.step(f"the step{of}", optimizers)
            compiled = compiler.update(f"the update{of}", step, obstacles, *place)
            observer = compiled.observer
        forward = functools.partial(self._forward, observer)
        if "token" in self.manager.totals.units:
            forward = functools.partial(_with_tokens, forward)
        is_usual = self._precision.scaler is None and not handler.overrides("backward")
        backward = backward_quickly if is_usual else handler.backward
        how = forward, backward, self._sizes, handler.counts_given
        passes = Passes(
            *how, self._models, optimizers, self._ranks, self._device, self._note_joined
        )
        self._prepared[key] = passes, compiled
        return passes, compiled

    def _obstacles(
        self, optimizers: list[Optimizer], computation: Computation
    ) -> tuple[str | None, str | None]:
        """Say why the passes cannot be one graph, and why the step cannot join them."""
        handler, on_ranks = self._handler, self.manager.ranks.size > 1
        of_passes = {
            "the model is sharded": bool(modules.sharded_units(self._models)),
            "the script calls a model that DDP wraps": on_ranks and computation.replica is None,
            "in fp16 the loss is scaled between the passes": self._precision.scaler is not None,
            "backward is overridden": handler.overrides("backward"),
        }
        of_step = {
            "the ranks exchange gradients before the step": on_ranks,
            "it accumulates the gradients of several batches": handler.accumulate > 1,
            "step is overridden": handler.overrides("step"),
            "an optimizer has its own zero_grad": not all(map(gradients.is_cleared, optimizers)),
        }
        return _first_true(of_passes), _first_true(of_step)

    def _names(self, optimizers: Sequence[Optimizer]) -> str:
        """Return the names of some optimizers, or nothing if they are all of the run's."""
        known = self.manager.optimizers
        own = [name for name, optimizer in known.items() if optimizer in optimizers]
        return "+".join(own) if len(own) < len(known) else ""

    def _of(self, optimizers: Sequence[Optimizer]) -> str:
        return f" of {names}" if (names := self._names(optimizers)) else ""

    def _forward(self, observer: Observer, index: int) -> Measured:
        handler, batch, size = self._handler, self._batches[index], self._sizes[index]
        shown_before = self.manager.outputs if handler.listeners else None
        if handler.counts_given:
            measured = given(observer, self._computation, batch, size)
        else:
            measured = observer.measure(self._computation, batch, size or 1)
            if len(self._batches) > 1 or self._ranks.size > 1:
                for term in measured.terms.values():
                    if term.kind is not Kind.MEAN:
                        self._check_joinable(measured, batch, term.kind)
        self._show(measured, index, shown_before)
        return measured

    def _show(self, measured: Measured, index: int, shown_before: Any) -> None:
        """Keep a micro-batch's outputs, and give them to the listeners."""
        handler = self._handler
        outputs = measured.result if type(measured.result) is Outputs else None
        if outputs is not None:
            kept = outputs if self._keeps_output else (None, outputs[1], outputs[2])
            self.outputs = tuple.__new__(Outputs, kept)
        if handler.listeners:
            shown = self.manager.outputs
            if outputs is None and shown is not shown_before and isinstance(shown, Outputs):
                outputs = shown
            batch = self._batches[index]
            items = 0 if is_zero(self._sizes[index]) else measured.items
            for listener in handler.listeners:
                listener(MicroBatch(index, batch, outputs, items, measured.scored))

    def _check_joinable(self, measured: Measured, batch: Any, kind: Kind) -> None:
        refuse_unjoinable(measured, batch)
        if kind is Kind.NONLINEAR and not self._has_named_nonlinear:
            self._has_named_nonlinear = True
            self.manager.say(
                "Part of the loss is a function of the whole batch, such as the root of a mean. "
                "Like BatchNorm, it is computed for each micro-batch and rank on its own."
            )

    def _report_norm(self, optimizers: Sequence[Optimizer], norm: Tensor) -> None:
        names = self._names(optimizers)
        report({f"train/grad_norm/{names}" if names else "train/grad_norm": norm})

    def _step_with_closure(self, passes: Passes) -> Accumulated:
        optimizers, clip_norm = passes.optimizers, self._handler.clip_norm
        if len(optimizers) > 1:
            raise ValueError("An optimizer that needs a closure must be stepped on its own.")
        results: list[Accumulated] = []

        def closure() -> Any:
            results.append(self._accumulate(passes))
            if clip_norm is not None:
                self._report_norm(optimizers, gradients.clip(optimizers, clip_norm))
            loss, count, _, _ = results[-1]
            if self._ranks.size == 1:
                return loss
            # A line search must see one loss on all ranks.
            own = [float(loss) * float(count) if count else 0, float(count)]
            total, count = self._ranks.tally("a closure's loss", own).result()
            return torch.tensor(total / (count or 1))

        optimizers[0].step(closure)
        return results[0]


def _accumulate_on_ranks(passes: Passes) -> Accumulated:
    with already_weighted():
        return accumulate(passes)


def _with_tokens(forward: Callable[[int], Measured], index: int) -> Measured:
    """Refuse a loss whose tokens would be taken for its samples."""
    measured = forward(index)
    key, term = next(iter(measured.terms.items()))
    if key == SUMS or term.kind is Kind.UNSEEN:
        raise ValueError(
            "The run counts in tokens, which are what its loss is a mean over, but this loss shows "
            "no such count. Make it a mean, or have it return (mean, count)."
        )
    return measured


def _first_true(statements: Mapping[str, bool]) -> str | None:
    return next((statement for statement, holds in statements.items() if holds), None)
