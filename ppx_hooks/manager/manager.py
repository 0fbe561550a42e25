"""The life of a run: its start, the end of each iteration, and its end."""

import contextlib
import math
import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any

import torch
from pytorch_pfn_extras import writing
from pytorch_pfn_extras.training.extension import make_extension
from torch import nn
from torch.optim import Optimizer

from ppx_hooks import arguments, modules, plain
from ppx_hooks.console import say
from ppx_hooks.data.batches import batch_size
from ppx_hooks.data.feed import Feed, check_loader
from ppx_hooks.data.sources import length_of
from ppx_hooks.events import TICK
from ppx_hooks.manager import settings
from ppx_hooks.manager.ballot import Ballot
from ppx_hooks.manager.entries import Call
from ppx_hooks.manager.limits import Limits
from ppx_hooks.manager.run import NO_COUNTS, RunState
from ppx_hooks.manager.schedule import Schedule
from ppx_hooks.manager.state import StateKeeper, load_optimizer
from ppx_hooks.triggers import TriggerLike

_clock = time.perf_counter


class ExtensionsManager(RunState):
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
        batch, outputs, count: The current batch, what the handler made of it, and its items.
        skipped: The optimizers whose update the gradient scaler skipped in this iteration.
        evaluator: The evaluator at work, during the events of an evaluation.
        evaluation_contexts: Functions that give a context for each evaluation to run in.
        cut_wrappers: Functions that each action of `at_cut` passes through, to time it, say.
        resumed: Whether this process continues a saved run.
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
        if iters_per_epoch is not None:
            self._epoch_length = arguments.whole("iters_per_epoch", iters_per_epoch)
        self.device_given = device is not None
        self.device = self.device if device is None else torch.device(device)
        self.stopped = False
        self.started = False
        self._finalized = self._busy = self._epoch_begun = False
        self._loader: Any = None
        self._keeper = StateKeeper(self)
        self._ballot: Ballot | None = None
        self._cuts: list[Callable[[Any], None]] = []
        self.cut_wrappers: list[Callable[[Call], Call]] = []
        self._last_cuts: list[Callable[[Any], None]] = []
        self._opening: dict[str, Any] | None = None
        self._deadline = 0.0
        self._limit_check: float = 0
        self._epoch_end: float = math.inf
        self._before_iter = self.listeners["before_train_iter"]
        self._after_iter = self.listeners["after_train_iter"]
        if limits.trigger is not None:
            stop = make_extension(priority=-(10**6))(lambda _: self.stop("its stop trigger fired"))
            self.extend(stop, "stop_trigger", limits.trigger)
        for extension in extensions or ():
            self.extend(extension)

    # What extensions call.

    def stop(self, reason: str = "manager.stop() was called") -> None:
        """End the run after this iteration. It stays ended until a limit is raised."""
        if self.ranks.size == 1:
            self.stop_reason = self.stop_reason or reason
        else:
            self._stop_wish = self._stop_wish or reason
        self._limit_check = self._wake = 0

    def at_cut(self, action: Callable[[Any], None]) -> None:
        """Call ``action(manager)`` at the next cut, where the state is whole. Any thread may."""
        for wrapper in self.cut_wrappers:
            action = wrapper(action)
        self._cuts.append(action)
        self._wake = 0

    def at_last_cut(self, action: Callable[[Any], None]) -> None:
        """Call ``action(manager)`` at the cut of the run's last iteration."""
        self._last_cuts.append(action)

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

    # What a hand-written loop calls.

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
        return self.stopped

    def resumable(self, loader: Iterable[Any]) -> Iterable[Any]:
        """Return `loader` as an iterable that a resumed run continues at the right batch.

        Each ``for`` over it gives the rest of one pass, and ends early when the run is over.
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
            self.begin_epoch()
            self.begin_iteration(self.batch)
            for optimizer in optimizers:
                optimizer.zero_grad()
            yield
            for optimizer in optimizers:
                optimizer.step()
            self._wake = 0  # The loop may ask for the state after any iteration.
            self.end_iteration()
            if self.stopped:
                self.finish()

    def finalize(self) -> None:
        """End the run now, and release its files and signal handlers. A limit does this itself."""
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

    # The steps of a run, which the Trainer and `run_iteration` put together.

    def use_data(self, loader: Any, epoch_length: int | None, accumulate: int = 1) -> None:
        """Take charge of the training loader."""
        check_loader("The training loader", loader)
        if self._sealed or self._loader is not None:
            raise RuntimeError("A run has one training loader, given before the run starts.")
        self._loader, self._epoch_length, self._accumulate = loader, epoch_length, accumulate

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Take reports, and on any error tell the extensions and finalize them."""
        busy, self._busy = self._busy, True
        try:
            with self.reporter:
                yield
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            self._busy = busy

    def start(self) -> None:
        """Run everything that comes before the first iteration. Later calls do nothing."""
        if self._sealed:
            return
        if self._loader is None and self._epoch_length is None:
            raise ValueError("Give iters_per_epoch, or wrap the loader with manager.resumable().")
        with self.guard():
            self._attach()
            self._initialize()
            self._restore()
            self._begin_training()

    def _initialize(self) -> None:
        # Weights that were loaded before the run outlast hooks that initialise the models.
        hooks = self.listeners["before_init"] or self.listeners["after_init"]
        loaded = self.models if self._keeper.is_loaded and hooks else {}
        kept = {
            n: plain.map_tensors(modules.plain_state(m), torch.clone) for n, m in loaded.items()
        }
        home = modules.device_of(self.raw_models.values())
        self.device = self.device if self.device_given else home
        self.emit("before_init")
        if self.device_given or self.device != home:
            for model in self.raw_models.values():
                model.to(self.device)
            for optimizer in self.optimizers.values():
                if optimizer.state:  # Loading puts each value where its parameter is.
                    load_optimizer(optimizer, optimizer.state_dict())
        for model in self.raw_models.values():
            trained = any(modules.trains(o, model) for o in self.optimizers.values())
            if trained and not any(part.training for part in modules.unwrap(model).modules()):
                model.train()
        self.emit("after_init")
        for name, model in self.models.items():
            self.reporter.add_observer(name, model)
            self.reporter.add_observers(name, modules.unwrap(model).named_modules())
            if name in kept:
                modules.load_plain_state(model, kept[name])

    def _restore(self) -> None:
        if self._loader is not None:
            self.feed = Feed(self._loader, self.ranks)
        self.limits.check(self)
        if self._writer is not None:
            self._writer.initialize(self.out)
        self._keeper.note_start()
        self._keeper.check_data()
        bound = set()
        for entry in self.entries:
            for number, leaf in enumerate(entry.trigger.leaves()):
                if leaf not in bound:
                    bound.add(leaf)
                    leaf.bind(self, f"{entry.name}/trigger/{number}")
            entry.optional("initialize", self)
        self._keeper.load_members()
        self.emit("restore")

    def _begin_training(self) -> None:
        entries = self.entries
        if self.ranks.size > 1:
            self._ballot = Ballot(self, self.ranks, entries)
            self._listen(entries, self._ballot.asker)
        self.started = True
        self._clock_zero = _clock() - self._elapsed
        self.emit("before_train")
        for entry in entries:
            if entry.call_before_training and entry.call is not None and not self.resumed:
                entry.call(self)
        self._reported.update(self.observation)
        over = self.stop_reason or self.limits.reached(self)
        self._keeper.arrive(going_on=over is None)
        if self.resumed:  # Finding the place again is no training time.
            self._clock_zero = _clock() - self._elapsed
        self._epoch_end = self.epoch_start + (self._epoch_length or math.inf)
        self._epoch_begun = self.iteration > self.epoch_start
        slots = [
            (e, self._ballot.asker(e) if self._ballot else e.trigger, self._wrapped(e, e.call))
            for e in entries
            if e.call is not None and TICK in e.trigger.events
        ]
        self._schedule = Schedule(self, slots, self._wake_up)
        if over is None:
            self._vote(stop_granted=False)
            self._cut()  # What was reported so far belongs to no iteration, and is not recorded.
        else:
            self.say_why_over()
            self.stopped, self._clock_zero = True, None
            self._required.clear()
        if self.stopped:
            self.finish()

    def say_why_over(self) -> None:
        """Tell the user why a run that is started again makes no update."""
        why = self.stop_reason or self.limits.reached(self) or "it has been finalized"
        self.say(f"Nothing to do at iteration {self.iteration}: {why}. Raise the limit to go on.")

    def _wake_up(self) -> None:
        self._wake = 0

    def begin_epoch(self) -> None:
        """Emit `before_train_epoch`, unless this epoch has had it."""
        if not self._epoch_begun:
            self._epoch_begun = True
            if self.listeners["before_train_epoch"]:
                # What it reports goes into the epoch's first iteration.
                self.observation = self.reporter.observation = {}
                self.emit("before_train_epoch")
                self._opening = self.observation or None

    def begin_iteration(self, batch: Any) -> None:
        """Open a new observation, and emit `before_train_iter`."""
        self.batch = batch
        if self.observation is not self._opening:
            self.observation = self.reporter.observation = {}
        if self._before_iter:
            self.emit("before_train_iter")

    def end_iteration(self) -> bool:
        """Count the update, and run the tick and the cut if anything is due.

        Returns whether the epoch or the run has ended.
        """
        self.iteration = iteration = self.iteration + 1
        observation = self.observation
        if observation:
            self._weigh_update(observation)
        if self._after_iter:
            self.emit("after_train_iter")
        due = iteration >= self._wake or (self._deadline and _clock() >= self._deadline)
        if observation and not due:
            due = not self._schedule.watched.keys().isdisjoint(observation)
        epoch_over = iteration >= self._epoch_end
        feed = self.feed
        if feed is not None and feed.position >= feed.certain:
            data_over = feed.has_ended(savable=bool(due or epoch_over))
            epoch_over = epoch_over or (data_over and self._epoch_length is None)
        if due or epoch_over:
            self._tick(epoch_over)
            return epoch_over or self.stopped
        if observation:
            self._record()
        return False

    def _weigh_update(self, observation: dict[str, Any]) -> None:
        count, self.count = self.count, None
        if count is None:
            count = 1 if self.batch is None else batch_size(self.batch)
        self.counts = dict.fromkeys(observation, count)

    def _record(self) -> None:
        self._reported.update(self.observation)
        self.windows.record()
        self.counts, self._opening = NO_COUNTS, None

    def _tick(self, epoch_over: bool) -> None:
        self._wake = math.inf  # From here on, a call from another thread is not lost.
        if epoch_over:
            self.epoch += 1
            self.last_epoch_start, self.epoch_start = self.epoch_start, self.iteration
            self._epoch_end = self.iteration + (self._epoch_length or math.inf)
            self._epoch_begun = False
            self._limit_check = 0
            self.emit("after_train_epoch")
        stop_granted = self._ballot is not None and self._ballot.count()
        eventful = self._schedule.tick()
        self._record()
        if self._ballot is not None:
            self._vote(stop_granted)
        self._cut()
        if self._required and (eventful or epoch_over):
            self._check_required(epoch_done=self.epoch > 0, run_done=False)

    def _vote(self, stop_granted: bool) -> None:
        if self._ballot and (stop_granted or self._ballot.cast(self._stop_wish is not None)):
            self.stop_reason = next(filter(None, self.ranks.exchange("a stop", self._stop_wish)))
            self._stop_wish, self._limit_check = None, 0

    def _cut(self, last: bool = False) -> None:
        if self.iteration >= self._limit_check or last:
            self._limit_check = self.limits.next_iteration(self)
            if last or self.stop_reason or self.limits.reached(self):
                self.stopped = True
                self._elapsed, self._clock_zero = self.elapsed_time, None
                self._cuts += self._last_cuts
                self._last_cuts = []
        while self._cuts:
            self._cuts.pop(0)(self)
        schedule = self._schedule
        seconds = schedule.next_seconds
        self._deadline = 0 if seconds == math.inf else (self._clock_zero or 0) + seconds
        self._wake = self._limit_check
        # Read after the write above, so that a call from another thread is never lost.
        if self._ballot or self._cuts or not self._limit_check:
            self._wake = 0
        elif (first := schedule.next_iteration) < self._wake:
            self._wake = first

    def finish(self) -> None:
        """Emit `after_train`, and finalize the extensions."""
        if self._finalized:
            return
        if self._ballot is not None:
            self._ballot.count()
        last = self.observation
        self.observation = self.reporter.observation = {}
        self.emit("after_train")
        self._reported.update(self.observation)
        self.observation = last | self.observation
        self._check_required(epoch_done=True, run_done=self.iteration > 0)
        errors = self._finalize()
        if errors:
            _mention(errors[1:])
            raise errors[0]

    def _fail(self, error: BaseException) -> None:
        if self._finalized:
            return
        self.error, self.event, self.answers = error, "on_exception", {}
        calls = [lambda call=call: call(self) for call in self.listeners["on_exception"]]
        if isinstance(error, Exception):  # ppe's on_error expects no Ctrl-C.
            arguments_ = self, error, error.__traceback__
            calls += [lambda e=e: e.optional("on_error", *arguments_) for e in self.entries]
        _mention(_call_all(calls) + self._finalize())

    def _finalize(self) -> list[BaseException]:
        self._finalized = self.stopped = True
        self._elapsed, self._clock_zero = self.elapsed_time, None
        calls: list[Any] = [lambda e=e: e.optional("finalize", self) for e in self.entries]
        for holder, method in (
            (self.feed, "close"),
            (self._writer, "finalize"),
            (self._lock, "release"),
        ):
            if holder is not None:
                calls.append(getattr(holder, method))
        return _call_all(calls)


#: Functions ``(manager, state) -> state`` that turn another trainer's state into ours.
UPGRADES: list[Callable[[ExtensionsManager, Mapping[str, Any]], Mapping[str, Any]]] = []


def _call_all(calls: Iterable[Callable[[], Any]]) -> list[BaseException]:
    errors = []
    for call in calls:
        try:
            call()
        except BaseException as error:
            errors.append(error)
    return errors


def _mention(errors: list[BaseException]) -> None:
    for error in errors:
        say(f"While closing the run: {traceback.format_exception_only(error)[-1].strip()}")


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
                manager.begin_epoch()
                manager.batch = manager.feed.take()
            yield manager.batch
            with manager.guard():
                if not manager.stopped and manager.feed.has_ended(savable=True):
                    return
