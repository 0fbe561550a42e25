"""Judges each update between its backward pass and its step, and splits one that does not fit."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support.models.buffers import BufferBackup
from ppx_hooks.batches.splitting import CannotSplitError
from ppx_hooks.batches.structure import known_size, leaves
from ppx_hooks.checkpoints.finite import fault_of, normalising_layers
from ppx_hooks.extensions.recovery import memory
from ppx_hooks.extensions.recovery.history import Drift, History, Reading
from ppx_hooks.extensions.recovery.ledger import Excuse, Finding, Record
from ppx_hooks.extensions.recovery.readings import Reader, joined, reading_of, unless_overflowed
from ppx_hooks.extensions.training.guard import LOWEST_SCALE
from ppx_hooks.extensions.training.script_schedulers import ScriptSchedulers
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.update import RunStep
from ppx_hooks.step.accumulation import Accumulated, Passes
from ppx_hooks.step.updater import Accumulate

_LARGEST_NORM = 1e19  # Beyond it a square overflows in float32, which ruins Adam's state.
_INFINITY = math.inf
_BY_HAND = ("by hand",)  # The key of the steps that a script makes without ``handler.update``.


@dataclasses.dataclass(slots=True)
class _Update:
    """One loss with its optimizers, and its passes as they are made on several ranks."""

    name: str
    norm_key: str
    optimizers: Sequence[Optimizer]
    reader: Reader
    on_ranks: Passes | None = None


class Gate:
    """The Handler's `gate` under `Recover`.

    Attributes:
        batches, sizes: Those of the current iteration.
        unloaded: How many more it would have had, if the loader had not failed.
        allows_one_graph: Whether a compiled update may step before it has been judged.
        excuse: What lets a spike pass in this iteration.
        loss: That of the latest update that was judged.
        has_judged: Whether any update of this iteration has been.
        refused: Why an update of this iteration was not made.
        regretted: Why one that was made should not have been.
        drift: How a loss has risen, if one has.
        judges_drift: Whether that is looked for.
        undo: What to call after the step, to take back what it did for a refused update.
    """

    def __init__(
        self,
        manager: ExtensionsManager,
        record: Record,
        judges_spikes: bool,
        on_split: Callable[[str, int, list[int], int], None],
        is_unharmed: Callable[[], bool],
    ) -> None:
        self._manager, self._ranks, self.record = manager, manager.ranks, record
        self._judges_spikes, self._on_split = judges_spikes, on_split
        self._handler, self._is_unharmed = manager.trainer.handler, is_unharmed
        self._models = list(manager.raw_models.values())
        loss = getattr(self._handler, "loss_fn", None)
        held = (loss, *manager.state_objects.values())
        holders = self._models + [each for each in held if isinstance(each, nn.Module)]
        self._buffers, self._earlier_buffers = BufferBackup(holders), BufferBackup(holders)
        self._norms = [n for n in normalising_layers(holders) if not fault_of(n.running_var)]
        self._clips = getattr(self._handler, "clip_norm", None) is not None
        self._is_alone, self._passed = self._ranks.size == 1, 0
        self._updates: dict[Any, _Update] = {}
        is_fp16 = getattr(self._handler, "precision", None) == "fp16"
        self._scaler = manager.scalers["main"] if is_fp16 else None
        self._is_plain = self._is_alone and self._scaler is None
        # Where several players have a loss, one rises as another falls.
        self.judges_drift = judges_spikes and len(manager.optimizers) == 1
        self.batches: Sequence[Any] = ()
        self.sizes: Sequence[Any] = ()
        self.unloaded = 0
        self.allows_one_graph, self.has_judged = True, False
        self.excuse: Excuse | None = None
        self.loss = math.nan
        self.refused: Finding | None = None
        self.regretted: Finding | None = None
        self.drift: Drift | None = None
        self.undo: list[Callable[[], None]] = []

    def around_script(self, run: RunStep, batches: Sequence[Any], sizes: Sequence[Any]) -> Any:
        """Call a step function, which may run its models outside of its updates too."""
        self._earlier_buffers.take()
        passed = self._passed
        result = run(batches, sizes)
        if self.refused and self._passed == passed:
            self._earlier_buffers.restore()
        if self.has_judged:
            known = [update.optimizers for key, update in self._updates.items() if key != _BY_HAND]
            optimizers = self._manager.optimizers.values()
            if by_hand := [o for o in optimizers if not any(o in each for each in known)]:
                self.review_script(by_hand, 0.0, 0)
        return result

    def attempt(self, accumulate: Accumulate, passes: Passes, key: Any) -> tuple[Accumulated, bool]:
        """Make the passes of an update. Return their result, and whether to step."""
        self.has_judged = True
        update = self._updates.get(key)
        if update is None or update.optimizers is not passes.optimizers:  # One may be replaced.
            update = self._note_update(key, passes.optimizers)
        self._buffers.take()
        if self._is_plain and "train" not in self.record.sizes:  # A small model feels each call.
            try:
                done = accumulate(passes, None)
            except Exception as error:
                if not memory.is_out_of_memory(error):
                    raise
                done = None
            if done is None:  # The error's frames no longer hold their memory here.
                done, finding = self._fit(accumulate, passes, update, short=[0])
            else:
                loss = self._checked(done[0]) if self._norms else done[0]
                reading = update.reader.read(loss, done[1])
                finding = self._judge(update, reading, reading)
        else:
            done, finding = self._fit(accumulate, passes, update, short=[])
        if finding is None:
            self._passed += 1
            return done, True
        self._buffers.restore()
        self.refused = self.refused or finding
        made = self._manager.iteration - self.record.totals.get("skipped", 0)
        for entry in self._manager.entries:
            if isinstance(entry.extension, ScriptSchedulers):
                self.undo.append(entry.extension.held_still(passes.optimizers, made))
        return done, False

    def review(self, key: Any, optimizers: Sequence[Optimizer], loss: Any, count: Any) -> None:
        """Judge an update whose step the Handler has made already."""
        self.has_judged = True
        self._passed += 1
        loss, update = self._checked(loss), self._updates.get(key)
        if update is None or update.optimizers != optimizers:
            update = self._note_update(key, optimizers)
        # Gradients that have been clipped no longer show their norm, but the Handler reports it.
        if self._clips and (norm := self._manager.observation.get(update.norm_key)) is not None:
            own = reading_of(loss, count, [norm])
        else:
            own = update.reader.read(loss, count)
        reading = own if self._is_alone else joined(own, self._ranks, False)[0]
        if finding := self._judge(update, own, reading):
            self.regretted = self.regretted or finding

    def review_script(self, optimizers: Sequence[Optimizer], loss: float, count: Any) -> None:
        """Judge the steps that a script has made itself.

        Their gradients may be scaled, or left from an update that the script has skipped, so they
        count only if the weights show the same.
        """
        update = self._updates.get(_BY_HAND)
        if update is None or update.optimizers != optimizers:
            update = self._note_update(_BY_HAND, optimizers)
        own = update.reader.read(self._checked(loss), count)
        if not own.norm:  # The script has cleared them.
            own = own._replace(norm=update.reader.norm_of_weights())
        reading = own if self._is_alone else joined(own, self._ranks, False)[0]
        if reading.norm < _LARGEST_NORM or self._is_unharmed():
            reading = reading._replace(norm=1.0)
        if finding := self._judge(update, own, reading):
            self.regretted = self.regretted or finding

    def _note_update(self, key: Any, optimizers: Sequence[Optimizer]) -> "_Update":
        """Name an update by its optimizers and its loss's line, alike in every process."""
        known = self._manager.optimizers
        names = [name for name, optimizer in known.items() if optimizer in optimizers]
        norm_key = "train/grad_norm" + (f"/{'+'.join(names)}" if len(names) < len(known) else "")
        line = getattr(key and key[-1], "co_firstlineno", 0)
        self._updates[key] = _Update(
            f"{'+'.join(names)}:{line}", norm_key, optimizers, Reader(optimizers)
        )
        return self._updates[key]

    # Memory.

    def _fit(
        self, accumulate: Accumulate, passes: Passes, update: _Update, short: list[int]
    ) -> tuple[Accumulated, Finding | None]:
        """Make the passes in pieces that fit, and judge them. `short` ranks have failed already."""
        known = most = self.record.sizes.get("train")
        try:
            most = self._smaller(most) if short else most
            while isinstance(outcome := self._try(accumulate, passes, update, most), list):
                short, most = outcome, self._smaller(most)
        except CannotSplitError as error:
            text = f"memory has run out, and the batch cannot be split: {error}"
            nothing: Accumulated = torch.tensor(math.nan), 0, 0, {}
            return nothing, Finding("out_of_memory", text, self._one_of(short))
        done, own, reading = outcome
        if most != known:
            self._on_split("train", most or 1, short, len(self.batches) + self.unloaded)
        return done, self._judge(update, own, reading)

    def _try(
        self, accumulate: Accumulate, passes: Passes, update: "_Update", most: int | None
    ) -> tuple[Accumulated, Reading, Reading] | list[int]:
        """Return the passes with this rank's reading and the joint one, or who lacks memory."""
        ranks, pieces = self._ranks, None if most is None else self._pieces(most)
        if not self._is_alone:
            passes = update.on_ranks = update.on_ranks or memory.reaching_others(passes, ranks)
        try:
            done = accumulate(passes, pieces)
        except Exception as error:
            if pieces and self._is_alone and memory.is_lone_sample(error, pieces, self.sizes):
                raise CannotSplitError("BatchNorm refuses a piece of one sample") from error
            if not (short := memory.short_ranks(error, ranks, self._models)):
                raise
            return short
        own = update.reader.read(self._checked(done[0]), done[1])
        if self._scaler is not None:
            own = own._replace(norm=own.norm / self._scaler.get_scale())
        if self._is_alone:
            return done, own, own
        backward = passes.backward
        has_failed = isinstance(backward, memory.SurvivingBackward) and backward.take_failure()
        reading, is_short = joined(own, ranks, has_failed)
        if is_short:
            everyone = ranks.exchange("the memory", has_failed)
            return [rank for rank, failed in enumerate(everyone) if failed]
        return done, own, reading

    def _samples(self) -> list[int]:
        """Return the samples in each batch. The sizes may be what the Handler's `count` gave."""
        if not self._handler.counts_given:
            return list(self.sizes)
        pairs = zip(self.batches, self.sizes, strict=True)
        return [(known_size(b) or 1) if isinstance(n, Tensor) or n else 0 for b, n in pairs]

    def _pieces(self, most: int) -> list[tuple[Any, Any]]:
        pieces = memory.pieces(self.batches, self._samples(), most, self._ranks)
        if not self._handler.counts_given:
            return pieces
        return [(piece, size and self._handler.count(piece)) for piece, size in pieces]

    def _smaller(self, most: int | None) -> int:
        """Take back a failed attempt, and return the size to try next."""
        memory.restart_replicas(self._models, self._ranks)
        self._buffers.restore()
        memory.clean_up(self._models, self._manager.device)
        own = max(math.ceil(n / math.ceil(n / (most or n))) if n else 0 for n in self._samples())
        failed = max(self._ranks.exchange("the size of a batch", own))
        if failed <= 1:
            raise CannotSplitError("one sample is too large")
        return math.ceil(failed / 2)

    # Values.

    def _checked(self, loss: Any) -> Any:
        return unless_overflowed(loss, self._norms, self._manager.device) if self._norms else loss

    def _judge(self, update: "_Update", own: Reading, reading: Reading) -> Finding | None:
        histories = self.record.histories
        history = histories.get(update.name) or histories.setdefault(update.name, History())
        loss, items, norm = reading
        self.loss = loss
        loss_limit, norm_limit = history.limits
        if not (-_INFINITY < loss < loss_limit and norm < norm_limit and norm < _LARGEST_NORM):
            if finding := self._finding(history, update, own, reading):
                return finding
            if not norm < _LARGEST_NORM:  # The scaler will skip this overflow.
                return None
        if items and history.add(loss, items, norm):
            history.close_block(self._manager.iteration + 1, _rate(update.optimizers))
            if self.judges_drift:
                self.drift = self.drift or history.drift()
        return None

    def _finding(
        self, history: History, update: _Update, own: Reading, reading: Reading
    ) -> Finding | None:
        loss, items, norm = reading
        # An overflow is how a scaler finds its scale.
        scaler = None if update is self._updates.get(_BY_HAND) else self._scaler
        may_overflow = scaler is not None and scaler.get_scale() >= LOWEST_SCALE
        if not math.isfinite(loss):
            kind, text = "non_finite", f"the loss is {fault_of(float(loss))}"
        elif not norm < _LARGEST_NORM and not may_overflow:
            kind, text = "non_finite", f"the gradient is {'NaN' if norm != norm else 'infinite'}"
        elif not (self._judges_spikes and items):
            return None
        else:
            judged = reading if norm < _LARGEST_NORM else reading._replace(norm=0.0)
            if (spike := history.spike_in(judged, _rate(update.optimizers))) is None:
                return None
            if self.excuse and loss <= self.excuse.loss and not judged.norm > self.excuse.norm:
                return None
            kind, text = "spike", spike
        is_in_data = kind == "non_finite" and any(map(_holds_non_finite, self.batches))
        has_overflowed = any(fault_of(layer.running_var) == "inf" for layer in self._norms)
        everyone = self._ranks.exchange("a bad loss", (own.loss, is_in_data, has_overflowed))
        losses, in_data, overflows = zip(*everyone, strict=True)
        if any(overflows):
            text = "a running variance has overflowed"
        suspects = [rank for rank, found in enumerate(in_data) if found]
        if not suspects:
            limit = history.loss_limit() if kind == "spike" else math.inf
            suspects = [rank for rank, value in enumerate(losses) if not -math.inf < value < limit]
        if any(in_data):
            text += ", and the batch holds a value that is not finite"
        is_tolerable = kind == "spike" and loss <= history.tolerable_loss
        values = {"loss": loss, "grad_norm": norm}
        return Finding(kind, text, self._one_of(suspects), any(in_data), is_tolerable, values)

    def _one_of(self, ranks: list[int]) -> int | None:
        return 0 if self._ranks.size == 1 else ranks[0] if len(ranks) == 1 else None


def _rate(optimizers: Sequence[Optimizer]) -> float:
    return sum(float(g.get("lr") or 0) for o in optimizers for g in o.param_groups)


def _holds_non_finite(batch: Any) -> bool:
    """A mask may hold minus infinity by design."""
    tensors = (part for part in leaves(batch) if isinstance(part, Tensor))
    return any(
        fault == "NaN" or (fault == "inf" and bool(tensor.isposinf().any()))
        for tensor in tensors
        if (fault := fault_of(tensor))
    )
