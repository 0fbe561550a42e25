"""Judges each update between its backward pass and its step, and asks older weights about it."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support.internals import dynamo
from ppx_hooks._support.internals.reporters import reports_apart
from ppx_hooks._support.models import modules
from ppx_hooks._support.models.buffers import BufferBackup
from ppx_hooks._support.models.sandbox import Sandbox
from ppx_hooks.batches.splitting import CannotSplitError
from ppx_hooks.batches.structure import leaves
from ppx_hooks.checkpoints import finite
from ppx_hooks.checkpoints.finite import Reading, fault_of
from ppx_hooks.extensions.base import extensions_of
from ppx_hooks.extensions.recovery import memory
from ppx_hooks.extensions.recovery.ledger import Finding, Ledger
from ppx_hooks.extensions.recovery.narrator import Narrator
from ppx_hooks.extensions.training.guard import LOWEST_SCALE
from ppx_hooks.extensions.training.script_schedulers import ScriptSchedulers
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.step import gradients
from ppx_hooks.step.accumulation import Passes, UpdateLoss
from ppx_hooks.step.sandbox import WatchingSandbox
from ppx_hooks.step.updater import MakePasses


@dataclasses.dataclass
class Iteration:
    """The batches of the iteration under way, and what has been found in its updates.

    Attributes:
        updates: The optimizers of each update that the Handler has begun, by the update's name.
        has_stepped: Whether one of them has been stepped.
        refused: Why an update was not made.
        regretted: Why one that was made should not have been.
        undo: Closed after the step function, to take back what it did for a refused update.
    """

    batches: Sequence[Any] = ()
    sizes: Sequence[Any] = ()
    updates: dict[str, Sequence[Optimizer]] = dataclasses.field(default_factory=dict)
    has_stepped: bool = False
    refused: Finding | None = None
    regretted: Finding | None = None
    undo: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)


class UpdateGate:
    """The Handler's `gate` under `Recover`. All ranks call each method together."""

    def __init__(
        self, manager: ExtensionsManager, ledger: Ledger, narrator: Narrator, skips_spikes: bool
    ) -> None:
        self._manager, self._ledger, self._narrator = manager, ledger, narrator
        self._ranks, self._handler = manager.ranks, manager.trainer.handler
        self._models, self._skips_spikes = list(manager.raw_models.values()), skips_spikes
        others = (getattr(self._handler, "loss_fn", None), *manager.state_objects.values())
        self.holders = self._models + [each for each in others if isinstance(each, nn.Module)]
        self._buffers, self._sandbox = BufferBackup(self.holders), Sandbox(self.holders)
        layers = finite.normalising_layers(self.holders)
        self._norms = [layer for layer in layers if not fault_of(layer.running_var)]
        is_fp16 = getattr(self._handler, "precision", None) == "fp16"
        self._scaler = manager.scalers["main"] if is_fp16 else None
        self._wrappers: dict[tuple[Optimizer, ...], Any] = {}
        self._short: list[int] = []  # The ranks that ran out of memory last.
        self.iteration, self.allows_one_graph = Iteration(), True

    # What the Handler calls.

    def begin(
        self, make_passes: MakePasses, optimizers: Sequence[Optimizer], trial: Callable[[], Passes]
    ) -> None:
        """Name the update after its optimizers, and ask older weights about it if that is due."""
        name = self._name_of(optimizers)
        while name in self.iteration.updates:
            name += "'"
        self.iteration.updates[name], self._name = optimizers, name
        self._older_loss: float | None = None
        if self.needs_answer(name):
            passes, unsynchronised = trial(), gradients.unsynchronised(self._models)
            # A forward pass may write in place to a codebook, a momentum encoder or its batch.
            watched = WatchingSandbox(self.holders).watched()
            too_large = contextlib.suppress(CannotSplitError)  # The update will meet that too.
            with self.asking(optimizers), unsynchronised, watched, dynamo.eagerly(), too_large:
                self._older_loss = self._fit(make_passes, passes, ())[2].value
            gradients.resume_buffer_broadcasts(self._models)

    def attempt(self, make_passes: MakePasses, passes: Passes) -> tuple[UpdateLoss, bool]:
        """Make the passes of the update. Return their result, and whether to step."""
        iteration, scale = self.iteration, self._scaler.get_scale() if self._scaler else 1
        try:
            done, own, reading = self._fit(make_passes, passes, passes.optimizers)
            reading = reading._replace(norm=reading.norm / scale)
            # An overflow is how a gradient scaler finds its scale.
            may_overflow = self._scaler is not None and scale >= LOWEST_SCALE
            finding = self.judge(self._name, own, reading, self._older_loss, may_overflow)
        except CannotSplitError as error:
            done = UpdateLoss(torch.tensor(math.nan), 0, 0, {})
            text = f"memory has run out, and the batch cannot be split: {error}"
            finding = Finding("out_of_memory", text, self._one_of(self._short))
        if finding is None:
            iteration.has_stepped = True
            return done, True
        self._buffers.restore()
        iteration.refused = iteration.refused or finding
        made = self._manager.iteration - self._ledger.record.totals.get("skipped", 0)
        hold_schedulers(iteration.undo, self._manager, passes.optimizers, made)
        return done, False

    def review(self, optimizers: Sequence[Optimizer], loss: Any, count: Any) -> None:
        """Judge the update, whose step the Handler has made already."""
        is_of_all = len(optimizers) == len(self._manager.optimizers)
        # Gradients that have been clipped no longer show their norm, but the Handler reports it.
        key = "train/grad_norm" if is_of_all else f"train/grad_norm/{self._name_of(optimizers)}"
        norm, iteration = self._manager.observation.get(key), self.iteration
        tensors = gradients_of(optimizers) if norm is None else [torch.as_tensor(norm)]
        finding = self.judge(self._name, *self.read(loss, count, tensors), self._older_loss)
        iteration.has_stepped, iteration.regretted = True, iteration.regretted or finding

    def _name_of(self, optimizers: Sequence[Optimizer]) -> str:
        return "+".join(name for name, o in self._manager.optimizers.items() if o in optimizers)

    # Making passes that fit into memory.

    def _fit(
        self, make_passes: MakePasses, passes: Passes, measured: Sequence[Optimizer]
    ) -> tuple[UpdateLoss, Reading, Reading]:
        """Make the passes in pieces that fit, and `read` them with the gradients of `measured`."""
        ranks, known = self._ranks, self._ledger.record.sizes.get("train")
        most = known
        self._buffers.take()
        while True:
            try:
                done = self._make_passes(make_passes, passes, most)
                # At the latest, other ranks hear of a failure in the message of this reading.
                own, reading = self.read(done.loss, done.count, gradients_of(measured))
                break
            except Exception as error:
                if most and ranks.size == 1 and "than 1 value per channel" in str(error):
                    raise CannotSplitError("BatchNorm refuses a piece of one sample") from error
                self._short = memory.short_ranks(error, ranks, self._models)
                if not self._short:
                    raise
            memory.restart_replicas(self._models, ranks)
            self._buffers.restore()
            memory.free_memory(self._manager)
            if not (most := memory.halved(self._handler.cutter.largest, ranks, range(ranks.size))):
                raise CannotSplitError("one sample is too large")
        if most and most != known:
            self._narrator.split("train", most, self._short)
        return done, own, reading

    def _make_passes(self, make_passes: MakePasses, passes: Passes, most: int | None) -> UpdateLoss:
        if self._ranks.size == 1:
            return make_passes(passes, most)
        if (key := tuple(passes.optimizers)) not in self._wrappers:
            self._wrappers[key] = memory.regular_wrapper(passes)
        return memory.make_passes_on_ranks(
            make_passes, passes, most, self._ranks, self._wrappers[key]
        )

    # Asking older weights.

    def needs_answer(self, name: str) -> bool:
        """Return whether older weights are to be asked about this iteration's update of a name."""
        rise = self._ledger.record.history(name).rise
        return rise is not None and rise.needs_answer and self._ledger.older.can_answer

    @contextlib.contextmanager
    def asking(self, optimizers: Sequence[Optimizer]) -> Iterator[dict[str, Any]]:
        """Run a block with older weights, and yield its reports. It leaves no trace."""
        older = self._ledger.older
        with older.lent_to(optimizers), self._sandbox.undone(), reports_apart() as reports:
            yield reports

    # Judging.

    def read(self, loss: Any, count: Any, tensors: Any = ()) -> tuple[Reading, Reading]:
        """Return the readings of this rank and of all. A variance that has overflowed is NaN."""
        loss = unless_overflowed(loss, self._norms, self._manager.device)
        own = finite.read(loss, count, tensors)
        return own, own.joined(self._ranks)

    def judge(
        self, name: str, own: Reading, reading: Reading, older_loss: Any, may_overflow: bool = False
    ) -> Finding | None:
        """Note the `reading` of all ranks in an update's history. Return what is wrong with it."""
        history, (loss, items, norm), finding = self._ledger.record.history(name), reading, None
        if not Reading(loss, items, 0.0 if may_overflow else norm).is_sound:
            finding = self._non_finite(own, reading)
        elif self._skips_spikes and items and (spike := history.spike_in(loss, norm)):
            losses = self._ranks.exchange("a bad loss", own.value)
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
            history = self._ledger.record.history(name)
            history.add(self._manager.iteration + 1, loss, norm, older_loss)

    def _non_finite(self, own: Reading, reading: Reading) -> Finding:
        is_in_data = any(map(_holds_non_finite, self.iteration.batches))
        has_overflowed = any(fault_of(layer.running_var) == "inf" for layer in self._norms)
        signs = fault_of(own.value), is_in_data, has_overflowed
        everyone = self._ranks.exchange("a bad loss", signs)
        bad_losses, in_data, overflows = zip(*everyone, strict=True)
        if any(overflows):
            text = "a running variance has overflowed"
        elif fault := fault_of(reading.value):
            text = f"the loss is {fault}"
        else:
            text = f"the gradient is {fault_of(reading.norm) or 'too large'}"
        if any(in_data):
            text += ", and the batch holds a value that is not finite"
        suspects = [n for n, is_bad in enumerate(in_data if any(in_data) else bad_losses) if is_bad]
        return Finding("non_finite", text, self._one_of(suspects), any(in_data))

    def _one_of(self, ranks: list[int]) -> int | None:
        return 0 if self._ranks.size == 1 else ranks[0] if len(ranks) == 1 else None


def gradients_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """List the gradients that these optimizers would step with."""
    found = (p.grad for optimizer in optimizers for p in modules.parameters_of(optimizer))
    return [gradient for gradient in found if gradient is not None]


def unless_overflowed(loss: Any, layers: Sequence[Any], device: torch.device) -> Any:
    """Return the loss, or NaN if a layer's running variance is not finite. This takes no wait."""
    variances = [layer.running_var for layer in layers if layer.training]
    known = [v.to(device) for v in variances if v is not None and not nn.parameter.is_lazy(v)]
    return loss + 0 * torch.cat([v.flatten() for v in known]).max() if known else loss


def hold_schedulers(
    stack: contextlib.ExitStack, manager: ExtensionsManager, optimizers: Any, updates: int
) -> None:
    """Have `stack` take back the coming step of the schedulers that the script steps itself."""
    for schedulers in extensions_of(manager, ScriptSchedulers):
        stack.callback(schedulers.held_still(optimizers, updates))


def _holds_non_finite(batch: Any) -> bool:
    """Return whether a batch holds NaN or +inf. A mask may hold -inf by design."""
    tensors = (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor) and fault_of(leaf))
    parts = (part for tensor in tensors for part in finite.floats_in(tensor))
    return any((part.isnan() | part.isposinf()).any() for part in parts)
