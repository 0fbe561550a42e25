"""Judges each update between its backward pass and its step, and asks older weights about it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support.internals.reporters import reports_apart
from ppx_hooks._support.models.buffers import BufferBackup
from ppx_hooks._support.rng import GlobalGenerators, owned_generators
from ppx_hooks.batches.splitting import CannotSplitError
from ppx_hooks.batches.structure import leaves
from ppx_hooks.checkpoints.finite import fault_of, floats_in, normalising_layers
from ppx_hooks.extensions.recovery import memory, readings
from ppx_hooks.extensions.recovery.copies import RecentCopy
from ppx_hooks.extensions.recovery.history import LossHistory
from ppx_hooks.extensions.recovery.ledger import Finding, Record
from ppx_hooks.extensions.recovery.readings import UpdateReading
from ppx_hooks.extensions.recovery.thresholds import LARGEST_NORM
from ppx_hooks.extensions.training.guard import LOWEST_SCALE
from ppx_hooks.extensions.training.script_schedulers import ScriptSchedulers
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.step import gradients
from ppx_hooks.step.accumulation import Accumulated, Passes
from ppx_hooks.step.updater import Accumulate


@dataclasses.dataclass
class Iteration:
    """The batches of the iteration under way, and what has been found in its updates.

    Attributes:
        updates: The optimizers of each update that the Handler has begun, by the update's name.
        has_stepped: Whether one of them has been stepped.
        refused: Why an update was not made.
        regretted: Why one that was made should not have been.
        undo: What to call after the step function, to take back what it did for a refused update.
    """

    batches: Sequence[Any] = ()
    sizes: Sequence[Any] = ()
    updates: dict[str, Sequence[Optimizer]] = dataclasses.field(default_factory=dict)
    has_stepped: bool = False
    refused: Finding | None = None
    regretted: Finding | None = None
    undo: list[Callable[[], None]] = dataclasses.field(default_factory=list)


class UpdateGate:
    """The Handler's `gate` under `Recover`. All ranks call each method together."""

    def __init__(
        self,
        manager: ExtensionsManager,
        record: Record,
        older: RecentCopy,
        skips_spikes: bool,
        on_split: memory.OnSplit,
    ) -> None:
        self._manager, self._ranks, self._record = manager, manager.ranks, record
        self._older, self._skips_spikes = older, skips_spikes
        self._handler, self._models = manager.trainer.handler, list(manager.raw_models.values())
        others = (getattr(self._handler, "loss_fn", None), *manager.state_objects.values())
        self.holders = self._models + [each for each in others if isinstance(each, nn.Module)]
        self._buffers = BufferBackup(self.holders)
        self._norms = [n for n in normalising_layers(self.holders) if not fault_of(n.running_var)]
        self._fitter = memory.Fitter(manager, record, self._buffers, on_split)
        is_fp16 = getattr(self._handler, "precision", None) == "fp16"
        self._scaler = manager.scalers["main"] if is_fp16 else None
        self.iteration, self.allows_one_graph = Iteration(), True
        # Of the update that has begun.
        self._name = ""
        self._older_loss: float | None = None

    # What the Handler calls.

    def begin(
        self, accumulate: Accumulate, optimizers: Sequence[Optimizer], trial: Callable[[], Passes]
    ) -> None:
        """Name the update after its optimizers, and ask older weights about it if that is due."""
        name = "+".join(self._names_of(optimizers))
        while name in self.iteration.updates:
            name += "'"
        self.iteration.updates[name], self._name = optimizers, name
        self._older_loss = self._ask(accumulate, trial()) if self.needs_answer(name) else None

    def attempt(self, accumulate: Accumulate, passes: Passes) -> tuple[Accumulated, bool]:
        """Make the passes of the update. Return their result, and whether to step."""
        iteration, optimizers = self.iteration, passes.optimizers

        def read(done: Accumulated) -> tuple[Accumulated, UpdateReading, UpdateReading]:
            own = self.read(done[0], done[1], readings.gradients_of(optimizers))
            if self._scaler is not None:
                own = own._replace(norm=own.norm / self._scaler.get_scale())
            return done, own, readings.joined(own, self._ranks)

        self._buffers.take()
        try:
            done, own, reading = self._fitter.fit(accumulate, passes, read)
            finding = self.judge(self._name, own, reading, self._older_loss, self._may_overflow())
        except CannotSplitError as error:
            done = torch.tensor(math.nan), 0, 0, {}
            text = f"memory has run out, and the batch cannot be split: {error}"
            finding = Finding("out_of_memory", text, self._one_of(self._fitter.short_ranks))
        if finding is None:
            iteration.has_stepped = True
            return done, True
        self._buffers.restore()
        iteration.refused = iteration.refused or finding
        made = self._manager.iteration - self._record.totals.get("skipped", 0)
        iteration.undo += hold_schedulers(self._manager, optimizers, made)
        return done, False

    def review(self, optimizers: Sequence[Optimizer], loss: Any, count: Any) -> None:
        """Judge the update, whose step the Handler has made already."""
        names, tensors = self._names_of(optimizers), readings.gradients_of(optimizers)
        own_key = f"/{'+'.join(names)}" if len(names) < len(self._manager.optimizers) else ""
        # Gradients that have been clipped no longer show their norm, but the Handler reports it.
        if (norm := self._manager.observation.get(f"train/grad_norm{own_key}")) is not None:
            tensors = [torch.as_tensor(norm)]
        own, iteration = self.read(loss, count, tensors), self.iteration
        finding = self.judge(self._name, own, readings.joined(own, self._ranks), self._older_loss)
        iteration.has_stepped, iteration.regretted = True, iteration.regretted or finding

    def _names_of(self, optimizers: Sequence[Optimizer]) -> list[str]:
        return [name for name, each in self._manager.optimizers.items() if each in optimizers]

    def _may_overflow(self) -> bool:
        """An overflow is how a gradient scaler finds its scale."""
        return self._scaler is not None and self._scaler.get_scale() >= LOWEST_SCALE

    # Asking older weights.

    def needs_answer(self, name: str) -> bool:
        """Return whether older weights are to be asked about this iteration's update of a name."""
        rise = self._history(name).rise
        return rise is not None and rise.needs_answer and self._older.can_answer

    @contextlib.contextmanager
    def asking(self, optimizers: Sequence[Optimizer]) -> Iterator[dict[str, Any]]:
        """Run a block with older weights, and yield its reports. The update draws the same."""
        generators = GlobalGenerators(owned_generators(self.holders), self._manager.device)
        with self._older.lent_to(optimizers), generators.preserved(), reports_apart() as reports:
            yield reports

    def _ask(self, accumulate: Accumulate, passes: Passes) -> float | None:
        def read(done: Accumulated) -> float:
            return readings.joined(self.read(done[0], done[1], ()), self._ranks).loss

        self._buffers.take()
        with self.asking(passes.optimizers), contextlib.ExitStack() as stack:
            stack.callback(self._buffers.restore)
            stack.callback(gradients.resume_buffer_broadcasts, self._models)
            stack.enter_context(gradients.unsynchronised(self._models))
            with contextlib.suppress(CannotSplitError):  # The update itself will meet that too.
                return self._fitter.fit(accumulate, passes, read)
        return None

    # Judging.

    def read(self, loss: Any, count: Any, tensors: Sequence[Tensor]) -> UpdateReading:
        """Return this rank's reading, in which a running variance that has overflowed is NaN."""
        loss = readings.unless_overflowed(loss, self._norms, self._manager.device)
        return readings.read(loss, count, tensors)

    def judge(
        self,
        name: str,
        own: UpdateReading,
        reading: UpdateReading,
        older_loss: float | None,
        may_overflow: bool = False,
    ) -> Finding | None:
        """Note the `reading` of all ranks in an update's history. Return what is wrong with it."""
        history, (loss, items, norm), finding = self._history(name), reading, None
        if not math.isfinite(loss):
            finding = self._non_finite(f"the loss is {fault_of(loss)}", own)
        elif not (norm < LARGEST_NORM or may_overflow):
            finding = self._non_finite(f"the gradient is {fault_of(norm) or 'too large'}", own)
        elif self._skips_spikes and items and (spike := history.spike_in(loss, norm)):
            losses = self._ranks.exchange("a bad loss", own.loss)
            highest = [rank for rank, value in enumerate(losses) if history.spike_in(value, 0)]
            finding = Finding("spike", spike, self._one_of(highest))
        if finding is not None:
            finding.values = {"loss": loss, "grad_norm": norm}
            self.note(name, finding, older_loss)
        elif items:
            history.add(self._manager.iteration + 1, loss, norm, older_loss)
        return finding

    def note(self, name: str, finding: Finding, older_loss: float | None) -> None:
        """Add a bad update to a history, unless its batch explains it."""
        if not finding.is_in_data:
            loss, norm = finding.values.values() if finding.kind == "spike" else (math.inf,) * 2
            self._history(name).add(self._manager.iteration + 1, loss, norm, older_loss)

    def _history(self, name: str) -> LossHistory:
        return self._record.histories.setdefault(name, LossHistory())

    def _non_finite(self, text: str, own: UpdateReading) -> Finding:
        is_in_data = any(map(_holds_non_finite, self.iteration.batches))
        has_overflowed = any(fault_of(layer.running_var) == "inf" for layer in self._norms)
        signs = not math.isfinite(own.loss), is_in_data, has_overflowed
        bad_losses, in_data, overflows = zip(
            *self._ranks.exchange("a bad loss", signs), strict=True
        )
        if any(overflows):
            text = "a running variance has overflowed"
        if any(in_data):
            text += ", and the batch holds a value that is not finite"
        suspects = [n for n, is_bad in enumerate(in_data if any(in_data) else bad_losses) if is_bad]
        return Finding("non_finite", text, self._one_of(suspects), any(in_data))

    def _one_of(self, ranks: list[int]) -> int | None:
        return 0 if self._ranks.size == 1 else ranks[0] if len(ranks) == 1 else None


def hold_schedulers(
    manager: ExtensionsManager, optimizers: Sequence[Optimizer], updates: int
) -> list[Callable[[], None]]:
    """Return what takes back the coming step of the schedulers that the script steps itself."""
    found = (entry.extension for entry in manager.entries)
    return [e.held_still(optimizers, updates) for e in found if isinstance(e, ScriptSchedulers)]


def _holds_non_finite(batch: Any) -> bool:
    """A mask may hold minus infinity by design."""
    tensors = (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and fault_of(leaf))
    return any((part.isnan() | part.isposinf()).any() for t in tensors for part in floats_in(t))
