"""How a run starts, and how it ends, well or badly."""

import contextlib
import traceback
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any

import torch

from ppx_hooks._support import codec, modes, modules, states
from ppx_hooks._support.console import say
from ppx_hooks._support.states import load_optimizer
from ppx_hooks.data.feed import Feed, check_loader
from ppx_hooks.manager.ballot import Ballot
from ppx_hooks.manager.loop import Loop
from ppx_hooks.manager.state import StateKeeper


class Lifecycle(Loop):
    """The events that happen once in a process."""

    def __init__(self, *run: Any) -> None:
        super().__init__(*run)
        self.started = self.device_given = False
        self._finalized = self._busy = False
        self._loader: Any = None
        self._own_step = True
        self._keeper = StateKeeper(self)

    def use_data(
        self, loader: Any, epoch_length: int | None, accumulate: int = 1, own_step: bool = True
    ) -> None:
        """Take charge of the training loader. `own_step`: the user's code makes the updates."""
        check_loader("The training loader", loader)
        if self._sealed or self._loader is not None:
            raise RuntimeError("A run has one training loader, given before the run starts.")
        self._loader, self._epoch_length, self._accumulate = loader, epoch_length, accumulate
        self._own_step = own_step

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
        kept = {n: codec.map_tensors(states.plain_state(m), torch.clone) for n, m in loaded.items()}
        home = modules.device_of(self.raw_models.values())
        self.device = self.device if self.device_given else home
        self.emit("before_init")
        if self.device_given or self.device != home:
            for model in self.raw_models.values():
                model.to(self.device)
            for optimizer in self.optimizers.values():
                if optimizer.state:  # Loading puts each value where its parameter is.
                    load_optimizer(optimizer, optimizer.state_dict())
        modes.prepare_models(self.raw_models.values(), self.optimizers.values())
        self.emit("after_init")
        for name, model in self.models.items():
            self.reporter.add_observer(name, model)
            self.reporter.add_observers(name, modules.unwrap(model).named_modules())
            if name in kept:
                states.load_plain_state(model, kept[name])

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
            self._ballot = Ballot(self, self.ranks, entries, self._own_step)
            self._listen(entries, self._ballot.asker)
        self.started = True
        self._clock_zero = perf_counter() - self._elapsed
        self.emit("before_train")
        for entry in entries:
            if entry.call_before_training and entry.call is not None and not self.resumed:
                entry.call(self)
        self.note_reported()
        over = self.stop_reason or self.limits.reached(self)
        self._keeper.arrive(going_on=over is None)
        if self.resumed:  # Finding the place again is no training time.
            self._clock_zero = perf_counter() - self._elapsed
        self._plan()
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

    def finish(self) -> None:
        """Emit `after_train`, and finalize the extensions."""
        if self._finalized:
            return
        if self._ballot is not None:
            self._ballot.count()
        last = self.observation
        self.observation = self.reporter.observation = {}
        self.emit("after_train")
        self.note_reported()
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
