"""ExtensionsManager: its arguments, its state, and its face to a hand-written loop."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any

import torch
from pytorch_pfn_extras import writing
from pytorch_pfn_extras.training.extension import make_extension
from torch import nn
from torch.optim import Optimizer

from ppx_hooks._support import arguments, modules
from ppx_hooks.data.loaders import length_of
from ppx_hooks.manager import settings
from ppx_hooks.manager.lifecycle import Lifecycle
from ppx_hooks.manager.limits import Limits
from ppx_hooks.triggers import TriggerLike


class ExtensionsManager(Lifecycle):
    """Runs extensions around a training loop, the Trainer's or your own::

        manager = ExtensionsManager(model, optimizer, 10, iters_per_epoch=len(loader))
        manager.extend(extensions.Checkpoint())
        loader = manager.resumable(loader)
        while not manager.stop_trigger:
            for x, y in loader:
                with manager.run_iteration(step_optimizers=["main"]):
                    F.cross_entropy(model(x), y).backward()

    Args:
        models, optimizers: One, which is named "main", or a mapping of names to them.
        max_epochs, max_iterations, stop_trigger: Limits. The first one reached ends the run.
        iters_per_epoch: The length of an epoch. None leaves it to the loader of `resumable`.
        state_objects: Further objects to save, by name. Each has a ``state_dict``.
        writer, transform_model: As in ppe.

    Attributes:
        iteration, epoch: How many are done.
        observation: What has been reported in this iteration.
        counts: The keys that the update reported, and the items that each is a mean over.
        items: The items of the update, while `counts` is set.
        loss_count: What ``train/loss`` is a mean over, if that is not the items.
        batch, outputs, count: The current batch, what the handler made of it, and its items.
        skipped: The optimizers whose update the gradient scaler skipped in this iteration.
        evaluator: The evaluator at work, during the events of an evaluation.
        evaluation_contexts: Functions that give a context for each evaluation to run in.
        cut_wrappers: Functions that each action of `at_cut` passes through, to time it, say.
        resumed: Whether this process continues a saved run.
        resumed_in_place: Whether that is from the newest checkpoint of this very `out_dir`.
        changed: What `load_state_dict` was told to do about settings that have changed.
        stopped: Whether the run is over.
        error: The exception, during `on_exception`.
        ranks, device, out_dir, trainer: Where and by what the run is made.
    """

    def __init__(
        self,
        models: nn.Module | Mapping[str, nn.Module],
        optimizers: Optimizer | Mapping[str, Optimizer],
        max_epochs: float | None = None,
        *,
        iters_per_epoch: int | None = None,
        extensions: Iterable[Any] | None = None,
        out_dir: str | os.PathLike[str] = "result",
        stop_trigger: TriggerLike | None = None,
        max_iterations: int | None = None,
        writer: writing.Writer | None = None,
        transform_model: Callable[[str, nn.Module], nn.Module] = modules.without_parallel,
        state_objects: Mapping[str, Any] | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        limits = Limits(max_epochs, max_iterations, stop_trigger)
        super().__init__(
            models, optimizers, limits, out_dir, writer, transform_model, state_objects
        )
        self.max_epochs = max_epochs
        self._between_passes = self._left_pass = False
        if iters_per_epoch is not None:
            self._epoch_length = arguments.whole("iters_per_epoch", iters_per_epoch)
        self.device_given = device is not None
        self.device = self.device if device is None else torch.device(device)
        if limits.trigger is not None:
            stop = make_extension(priority=-(10**6))(lambda _: self.stop("its stop trigger fired"))
            self.extend(stop, "stop_trigger", limits.trigger)
        for extension in extensions or ():
            self.extend(extension)

    def state_dict(self, *, all_ranks: bool = False) -> dict[str, Any]:
        """Return the state of the run, which ``torch.load(weights_only=True)`` can read back.

        Its tensors are the live ones, as in torch. With `all_ranks`, the ranks call this together,
        and the state holds each one's random streams, buffers and place in the data.
        """
        return self._keeper.save(all_ranks)

    def load_state_dict(self, to_load: Mapping[str, Any], *, changed: str = "raise") -> None:
        """Continue from a saved state. Call it before the first iteration.

        `changed` says what to do if the script's settings are no longer those of the saved run:
        "raise" an error, "keep" the saved hyperparameters, or "adopt" the script's.
        """
        if self.started:
            raise RuntimeError("The run has started. Call load_state_dict() before it does.")
        for upgrade in UPGRADES:
            to_load = upgrade(self, to_load)
        self._keeper.load(to_load, arguments.one_of("changed", changed, settings.CHOICES))

    @property
    def stop_trigger(self) -> bool:
        """Whether the run is over. The first look starts the run, and so restores a checkpoint."""
        if not self._sealed and not self._busy:
            self.start()
        if self._busy:
            return self.stop_reason is not None or self.limits.reached(self) is not None
        if not self.stopped and self.stop_reason is not None:  # stop() between two iterations.
            with self.guard():
                self._cut()
                self.finish()
        self._settle_left_pass()
        if self._between_passes and not self.stopped:
            with self.guard():
                self._release_cuts()
        return self.stopped

    def _release_cuts(self) -> None:
        """Make the cut that has waited for the loop's own code after `run_iteration`."""
        self._cuts_held = self._between_passes = False
        if self._cuts:
            self._cut()

    def _settle_left_pass(self) -> None:
        if self._left_pass and not self.stopped:
            with self.guard():
                self._end_skipped_pass()

    def _end_skipped_pass(self) -> None:
        """End the epoch if its pass is over, and the loop made no iteration of the last batch."""
        self._left_pass = False
        if self.feed and self.feed.claim_end(savable=True) and self._epoch_length is None:
            self.observation = self.reporter.observation = {}
            self.answers = {}
            self._cuts_held = self._between_passes = True
            self._tick(epoch_over=True, poll=False)
            if self.stopped:
                self.finish()

    def resumable(self, loader: Iterable[Any]) -> Iterable[Any]:
        """Return `loader` as an iterable that a resumed run continues at the right batch.

        Each ``for`` over it gives the rest of one pass, and ends early when the run is over.
        Checkpoints wait until the loop asks for its next batch, or after a pass until it looks at
        `stop_trigger`, so they include what it does after `run_iteration` and after the ``for``.
        """
        if self._epoch_length == length_of(loader):
            self._epoch_length = None  # The loader knows best: ranks may divide it.
        self.use_data(loader, self._epoch_length)
        return _Resumable(self)

    @contextlib.contextmanager
    def run_iteration(self, *, step_optimizers: Sequence[str] | None = None) -> Iterator[None]:
        """Make the block one iteration. Optimizers named are zeroed before and stepped after."""
        optimizers = [
            self.optimizers[arguments.one_of("An optimizer's name", name, self.optimizers)]
            for name in step_optimizers or ()
        ]
        if self.stop_trigger:
            raise RuntimeError("The run is over. Leave the loop when manager.stop_trigger is true.")
        with self.guard():
            self._release_cuts()
            self.begin_epoch()
            self.begin_iteration(self.batch)
            for optimizer in optimizers:
                optimizer.zero_grad()
            yield
            for optimizer in optimizers:
                optimizer.step()
            self._wake = 0  # The loop may ask for the state after any iteration.
            self._cuts_held = self.feed is not None
            self.end_iteration()
            if self.stopped:
                self.finish()

    def finalize(self) -> None:
        """End the run now, and release its files and signal handlers. A limit does this itself."""
        self._settle_left_pass()
        if self.started and not self._finalized:
            with self.guard():
                self._cut(last=not self.stopped)
                self.finish()

    def __enter__(self) -> "ExtensionsManager":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if error is None:
            self.finalize()
        elif self._sealed:
            self._fail(error)


#: Functions ``(manager, state) -> state`` that turn another trainer's state into ours.
UPGRADES: list[Callable[[ExtensionsManager, Mapping[str, Any]], Mapping[str, Any]]] = []


class _Resumable:
    """The training loader of a hand-written loop."""

    def __init__(self, manager: ExtensionsManager) -> None:
        self._manager = manager

    def __len__(self) -> int:
        manager = self._manager
        length = length_of(manager._loader) if manager.feed is None else manager.feed.length
        if length is None:
            raise TypeError("The loader has no length.")
        return length

    def __iter__(self) -> Iterator[Any]:
        manager = self._manager
        while not manager.stop_trigger:
            assert manager.feed is not None
            with manager.guard():
                manager._release_cuts()
                manager.begin_epoch()
                manager.batch = manager.feed.take()
            try:
                yield manager.batch
            except GeneratorExit:  # The loop has left its ``for``, perhaps on the last batch.
                manager._left_pass = True
                raise
            with manager.guard():
                if not manager.stopped and manager.feed.has_ended(savable=True):
                    manager._end_skipped_pass()
                    manager._between_passes = True
                    return
