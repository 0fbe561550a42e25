"""The update: from micro-batches and a way to compute their loss, to new weights."""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.internals.ppe_core import report
from ppx_hooks._support.models import devices, modules
from ppx_hooks.manager import ExtensionsManager, StepResult
from ppx_hooks.step import gradients
from ppx_hooks.step.accumulation import Passes, UpdateLoss, make_passes
from ppx_hooks.step.counting.counter import LossCounter, Setting
from ppx_hooks.step.counting.knowledge import Knowledge
from ppx_hooks.step.counting.terms import (
    MAIN,
    Count,
    Measured,
    Piece,
    Scored,
    declared_count,
    is_zero,
)
from ppx_hooks.step.forward import Computation, Outputs
from ppx_hooks.step.function import train_values
from ppx_hooks.step.joining import Counts
from ppx_hooks.step.stepper import Precision, clip_and_step, needs_closure
from ppx_hooks.step.trimming.head import with_all_labels
from ppx_hooks.step.trimming.planner import Job
from ppx_hooks.step.trimming.state import Trimming
from ppx_hooks.step.trimming.updates import Cutter
from ppx_hooks.step.whole_batch import WholeBatch

if TYPE_CHECKING:
    from ppx_hooks.step.compiled.forms import Compiled, CompiledUpdate


class MicroBatch(NamedTuple):
    """One training batch just after its forward pass, as a Handler's `listeners` get it.

    Attributes:
        number: Its place in the update. A second attempt starts with 0 again.
        outputs: None if a step function has not set ``manager.outputs``.
        items: The weight of its values, which is 0 for a filler.
        scored: What its cross-entropies compared, if a listener has ``needs_scores``.
    """

    number: int
    batch: Any
    outputs: Outputs | None
    items: Count
    scored: Sequence[Scored]


#: Makes an iteration's passes. With a bound, no piece is larger than that, in the `Cutter`'s unit.
MakePasses = Callable[[Passes, int | None], UpdateLoss]


class StepGate(Protocol):
    """Stands between an update's backward passes and its step."""

    #: Whether a compiled update may be one graph, whose step cannot be held back.
    allows_one_graph: bool

    def begin(
        self, make_passes: MakePasses, optimizers: Sequence[Optimizer], trial: Callable[[], Passes]
    ) -> None:
        """Hear that an update begins. `trial` gives eager forward passes that only yield a loss."""

    def attempt(self, make_passes: MakePasses, passes: Passes) -> tuple[UpdateLoss, bool]:
        """Make the passes. Return their result, and whether to step."""

    def review(self, optimizers: Sequence[Optimizer], loss: Any, count: Any) -> None:
        """Hear of an update that has been stepped without an `attempt`."""


class _UpdateSettings(Protocol):
    gate: StepGate | None
    accumulate: int
    clip_norm: float | None
    compiled: "Compiled | None"
    listeners: list[Callable[[MicroBatch], None]]
    counts_given: bool
    knowledge: dict[str, Knowledge]
    trimming: Trimming | None

    @property
    def may_look(self) -> bool: ...
    @property
    def has_own_step(self) -> bool: ...
    def overrides(self, method: str) -> bool: ...
    def count(self, batch: Any) -> Count: ...
    def say_once(self, text: str) -> None: ...
    def backward(self, loss: Tensor) -> None: ...
    def step(self, optimizers: Any) -> None: ...


class Updater:
    """Makes the updates of one run for a Handler, and owns the iteration under way.

    Attributes:
        optimizers: All of the run's.
        outputs, skipped: The iteration's latest `Outputs`, and the optimizers that it has left out.
        cutter: What has cut the latest update into pieces.
    """

    def __init__(
        self, handler: _UpdateSettings, manager: ExtensionsManager, precision: Precision
    ) -> None:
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
        self._prepared: dict[Any, tuple[Passes, CompiledUpdate | None, Cutter]] = {}
        self._compiled = (
            handler.compiled if handler.compiled and handler.compiled.is_available else None
        )
        self._step: Callable[[Any], None] = self._eager_step
        if self._compiled or precision.scaler or handler.overrides("step"):
            self._step = handler.step
        # Logits can be a third of the peak memory, and a backward pass does not need them.
        self._keeps_output = handler.may_look or any(e.may_read_outputs for e in manager.entries)
        self._pieces: list[Piece] = []
        self._whole_batch: WholeBatch | None = None
        self._totals: tuple[float, Count] | None = None
        self.begin(())

    def begin(self, pieces: Sequence[Piece]) -> None:
        """Start an iteration."""
        self._pieces[:] = pieces
        self._items: Any = None
        self._counts: dict[str, Count] = {}
        self._made: list[tuple[UpdateLoss, Callable[[], float | None]]] = []
        self.outputs: Outputs | None = None
        self.skipped: tuple[Optimizer, ...] = ()

    def run(self, computation: Computation) -> StepResult:
        """Make the iteration one update of all optimizers, and end it."""
        done = self._update(self.optimizers, computation, None)
        self._made.append((done, done.loss.item))
        return self._result({"train/loss": done.loss}, self._totals)

    def _note_joined(self, joined: Counts) -> None:
        if not self._handler.counts_given:  # The ranks then tell each other only those counts.
            self._totals = joined.samples, joined.by_key[MAIN]

    def end(self, values: Mapping[str, Any] | None) -> StepResult:
        """End the iteration, for which the step has returned `values`."""
        if self._items is None and len(self._pieces) > 1:
            raise RuntimeError(
                "With accumulate, a step function must call handler.update(optimizer, loss_of): "
                "its own batch is only the last of the micro-batches."
            )
        if self._items is None and (trimming := self._handler.trimming) is not None:
            trimming.say_unbounded(
                self._handler.say_once, "a step that does without handler.update"
            )
        reported = {} if values is None else train_values(values)
        for key, value in reported.items():
            if (count := declared_count(value)) is not None:
                self._counts[key] = count
        return self._result(reported, None)

    def _result(self, values: dict[str, Any], totals: tuple[float, Count] | None) -> StepResult:
        self._precision.end_iteration()
        addends = {}
        for key, value in values.items():
            found = [done for done, _ in self._made if value is done.loss]
            for done in found or [d for d, read in self._made if _is_copy(value, d.loss, read)]:
                self._counts[key] = done.count
                addends.update({key: done.addends} if done.addends else {})
        items = self._pieces[0].samples if self._items is None else self._items
        samples = None
        if self._handler.counts_given:
            self._counts.setdefault("train/loss", items)
        else:
            samples = sum([piece.samples for piece in self._pieces])
        return StepResult(
            values, self._counts, items, self.outputs, self.skipped, samples, totals, addends
        )

    def resolve(self, optimizers: Any) -> list[Optimizer]:
        """Return an optimizer, its name, or a sequence of those, as a list of optimizers."""
        known = self.manager.optimizers
        return [
            known[arguments.one_of("An optimizer's name", o, known)] if isinstance(o, str) else o
            for o in (optimizers if isinstance(optimizers, list | tuple) else [optimizers])
        ]

    def update(self, optimizers: list[Optimizer], computation: Computation, key: Any) -> Tensor:
        """Make a whole update for a step function. If that returns the loss, logs get its count.

        `key` tells this loss from the function's others.
        """
        done = self._update(optimizers, computation, key)
        if devices.is_accelerator(self._device):  # The step may run the model again.
            done = UpdateLoss(*devices.lasting(tuple(done)))
            devices.make_lasting(self.manager.observation)
        self._made.append((done, devices.sent_to_host(done.loss)))
        return done.loss

    def _update(
        self, optimizers: list[Optimizer], computation: Computation, key: Any
    ) -> UpdateLoss:
        known = self._prepared.get(key) or self._prepare(optimizers, computation, key)
        passes, compiled, self.cutter = known
        self._computation, gate = computation, self._handler.gate
        if gate is not None:
            gate.begin(self._make_passes, optimizers, functools.partial(self._trial, passes))
        # One graph and a closure hold their own step, so a gate hears of them only afterwards.
        if compiled is not None and self._may_be_one_graph(compiled):
            if (done := self._as_one_graph(compiled, optimizers)) is None:
                # A rare update, such as the first, is not worth a graph for its step.
                return self._passes_then_step(passes, self._eager_step)
        elif self._with_closure.isdisjoint(optimizers):
            return self._passes_then_step(passes, self._step)
        else:
            done = self._noted(self._step_with_closure(passes))
        if gate is not None:
            gate.review(optimizers, done.loss, done.count)
        return done

    def _passes_then_step(self, passes: Passes, step: Callable[[Any], None]) -> UpdateLoss:
        """Make the usual update: the passes of each piece, and a step unless the gate objects."""
        if (gate := self._handler.gate) is None:
            done, is_sound = self._make_passes(passes), True
        else:
            done, is_sound = gate.attempt(self._make_passes, passes)
        if is_sound:
            step(passes.optimizers)
        else:
            self.skipped += tuple(passes.optimizers)
        return self._noted(done)

    def _noted(self, done: UpdateLoss) -> UpdateLoss:
        self._items = done.items
        self._counts.update(done.counts)
        return done

    def _may_be_one_graph(self, compiled: "CompiledUpdate") -> bool:
        gate, (first, *others) = self._handler.gate, self._pieces
        is_allowed = (gate is None or gate.allows_one_graph) and not is_zero(first.samples)
        return is_allowed and compiled.is_one_graph() and not others

    def _trial(self, passes: Passes) -> Passes:
        """Return passes that compile nothing, and leave what is known of the loss as it is."""
        counter = passes.counter.apart()
        # A backward pass would free any graph that a step function has built outside its loss.
        forward, backward = functools.partial(self._forward, counter), lambda loss: None
        return passes._replace(forward=forward, backward=backward, counter=counter)

    def _make_passes(self, passes: Passes, most: int | None = None) -> UpdateLoss:
        given, whole, cutter = list(self._pieces), self._computation, self.cutter
        try:
            cut = cutter.cut(given, most, whole, passes)
            self._pieces[:], self._computation, self._whole_batch = cut
            done = make_passes(passes)
        finally:
            self._pieces[:], self._computation, self._whole_batch = given, whole, None
        self.outputs = cutter.outputs(self.outputs, done.loss, whole.target_of)
        return done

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
        if (norm := clip_and_step(optimizers, self._handler.clip_norm)) is not None:
            self._report_norm(optimizers, norm)

    def _as_one_graph(
        self, compiled: "CompiledUpdate", optimizers: list[Optimizer]
    ) -> UpdateLoss | None:
        handler = self._handler
        shown_before = self.manager.outputs if handler.listeners else None
        done = compiled.as_one_graph(self._computation, self._pieces[0], handler.clip_norm)
        if done is None:
            return None
        measured, norm = done
        self._show(measured, 0, shown_before)
        if norm is not None:
            self._report_norm(optimizers, norm)
        return self._noted(UpdateLoss.of(measured))

    def _prepare(
        self, optimizers: list[Optimizer], computation: Computation, key: Any
    ) -> tuple[Passes, "CompiledUpdate | None", Cutter]:
        handler, compiler, compiled = self._handler, self._compiled, None
        name = MAIN if key is None else f"{self._names(optimizers)} {_name_of(key[-1])}"
        setting = Setting(
            self._models,
            self._device,
            handler.say_once,
            handler.knowledge.setdefault(name, Knowledge()),
            handler.counts_given,
            any(getattr(each, "needs_scores", False) for each in handler.listeners),
            self._may_edit_batches(),
        )
        if compiler is None:
            counter = LossCounter(setting)
        else:
            of, obstacles = self._of(optimizers), self._obstacles(optimizers, computation)
            step = compiler.step(f"the step{of}", optimizers)
            compiled = compiler.update(f"the update{of}", step, obstacles, setting)
            counter = compiled.counter
        passes = Passes(
            functools.partial(self._forward, counter),
            handler.backward,
            self._pieces,
            counter,
            self._models,
            optimizers,
            self._ranks,
            self._device,
            self._note_joined,
        )
        self._prepared[key] = passes, compiled, self._cutter_for(name, key is None, computation)
        return self._prepared[key]

    def _cutter_for(self, name: str, has_outputs: bool, computation: Computation) -> Cutter:
        handler, ranks, entries = self._handler, self.manager.ranks, self.manager.entries
        count = handler.count if handler.counts_given else None
        job = Job(self._models, ranks, handler.say_once, count, computation.owners)
        if handler.trimming is None:
            return Cutter(None, job, name, reader=None, may_be_edited=True)
        own = [entry.name for entry in entries if entry.may_read_outputs]
        own += ["the Handler"] if handler.listeners or (has_outputs and handler.may_look) else []
        # An extension may be registered on one rank only, and all must trim alike.
        reader = next(itertools.chain(*ranks.exchange("the readers of outputs", own)), None)
        return Cutter(handler.trimming, job, name, reader, self._may_edit_batches())

    def _may_edit_batches(self) -> bool:
        entries = self.manager.entries
        early = (e for e in entries if "before_train_iter" in (*e.methods, *e.trigger.events))
        return self._handler.has_own_step or any(entry.may_read_outputs for entry in early)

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
            "trim cuts its batch into pieces": handler.trimming is not None,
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

    def _forward(self, counter: LossCounter, index: int) -> Measured:
        shown_before = self.manager.outputs if self._handler.listeners else None
        if self._whole_batch is None:
            measured = counter.measure(self._computation, self._pieces[index])
        else:
            measured = self._whole_batch.measure(index)
        if not measured.shows_count and "token" in self.manager.totals.units:
            raise ValueError(
                "The run counts in tokens, which are what its loss is a mean over, but this loss "
                "shows no such count. Make it a mean, or have it return (mean, count)."
            )
        self.cutter.note(index, measured)
        self._show(measured, index, shown_before)
        return measured

    def _show(self, measured: Measured, index: int, shown_before: Any) -> None:
        """Keep a micro-batch's outputs, and give them to the listeners."""
        handler = self._handler
        outputs = measured.result if type(measured.result) is Outputs else None
        if outputs is not None:
            self.outputs = outputs if self._keeps_output else _without_graph(outputs)
        if handler.listeners:
            shown = self.manager.outputs
            if outputs is None and shown is not shown_before and isinstance(shown, Outputs):
                outputs = shown
            batch, samples, *_ = with_all_labels(self._pieces[index])
            items = 0 if is_zero(samples) else measured.items
            for listener in handler.listeners:
                listener(MicroBatch(index, batch, outputs, items, measured.scored))

    def _report_norm(self, optimizers: Sequence[Optimizer], norm: Tensor) -> None:
        names = self._names(optimizers)
        report({f"train/grad_norm/{names}" if names else "train/grad_norm": norm})

    def _step_with_closure(self, passes: Passes) -> UpdateLoss:
        optimizers, clip_norm = passes.optimizers, self._handler.clip_norm
        if len(optimizers) > 1:
            raise ValueError("An optimizer that needs a closure must be stepped on its own.")
        results: list[UpdateLoss] = []

        def closure() -> Any:
            results.append(self._make_passes(passes))
            if clip_norm is not None:
                self._report_norm(optimizers, gradients.clip(optimizers, clip_norm))
            loss, count = results[-1].loss, results[-1].count
            if self._ranks.size == 1:
                return loss
            # A line search must see one loss on all ranks.
            own = [float(loss) * float(count) if count else 0, float(count)]
            total, count = self._ranks.tally("a closure's loss", own).result()
            return torch.tensor(total / (count or 1))

        optimizers[0].step(closure)
        return results[0]


def _without_graph(outputs: Outputs) -> Outputs:
    """Keep the target and the loss's value. The graph would last through the next forward pass."""
    loss = outputs.loss
    return Outputs(None, outputs.target, loss.detach() if isinstance(loss, Tensor) else loss)


def _is_copy(value: Any, loss: Tensor, read: Callable[[], float | None]) -> bool:
    """Return whether a step's value is an update's loss in another form, such as ``loss.item()``.

    A script that has read the loss has waited for it. So one that `read` lacks has no copy.
    """
    if isinstance(value, Tensor):
        if type(value) is not Tensor or value.numel() != 1:
            return False
        if not value.is_cpu:
            return value.untyped_storage() is loss.untyped_storage()
    elif not isinstance(value, float):
        return False
    own, other = float(value), read()
    return other is not None and (own == other or (math.isnan(own) and math.isnan(other)))


def _name_of(code: Any) -> str:
    """Return a name for a function that a resumed run gives it too, wherever it stands.

    Two lambdas differ only in their code. An edited loss gets a new name, and so a new experiment.
    """
    if code is None:
        return ""
    return f"{code.co_name} {zlib.crc32(code.co_code + repr(code.co_names).encode()):08x}"


def _first_true(statements: Mapping[str, bool]) -> str | None:
    return next((statement for statement, holds in statements.items() if holds), None)
