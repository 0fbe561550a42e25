"""How a run starts, how it ends, well or badly, and how it goes on after an interruption."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ppx_hooks._support.console.messages import say
from ppx_hooks._support.events import TICK
from ppx_hooks._support.models import devices, modes, modules, states
from ppx_hooks._support.serialization import codec
from ppx_hooks.data.loaders import length_of
from ppx_hooks.distributed.watcher import Watcher
from ppx_hooks.manager.entries import Entry
from ppx_hooks.manager.evaluation import Evaluation
from ppx_hooks.manager.loop import Loop
from ppx_hooks.manager.parts import Parts
from ppx_hooks.manager.snapshot import Snapshot


class Lifecycle:
    """Takes a run through its stages: new, starting, training, ending, ended.

    Attributes:
        busy: Whether the run's own code, or an extension that it called, is running.
        can_go_on: Whether a run that has ended can start again in this process.
        closers: Functions to call once, when the run has ended.
    """

    def __init__(self, parts: Parts) -> None:
        self.parts, self.loop, self.snapshot = parts, Loop(parts), Snapshot(parts)
        self._progress, self._registry = parts.progress, parts.registry
        self.busy = self.can_go_on = False
        self.closers: list[Callable[[], Any]] = []
        self._preloaded: set[Entry] = set()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Take reports, and on any error save what can be saved and end the run."""
        busy, self.busy = self.busy, True
        try:
            with self.parts.reports.reporter:
                try:
                    yield
                except BaseException as error:
                    self.fail(error)
                    raise
        finally:
            self.busy = busy

    # Before the start.

    def use_data(
        self, loader: Any, epoch_length: int | None, accumulate: int = 1, own_step: bool = True
    ) -> None:
        """Take the training loader. `own_step`: the script's code makes the updates."""
        is_first = self._progress.stage == "new" and self.parts.data.loader is None
        if not is_first and not self.can_go_on:
            raise RuntimeError("A run has one training loader, given before the run starts.")
        self.parts.data.use(loader, epoch_length, accumulate)
        self.parts.own_step = own_step

    def preload(self) -> None:
        """Let the extensions that resume a run do so now, because its script is looking at it."""
        if self._progress.stage == "new" and self.parts.manager.trainer is None:
            for entry in [e for e in self._registry.entries if e not in self._preloaded]:
                self._preloaded.add(entry)
                entry.optional("preload", self.parts.manager)

    def go_to(self, iteration: int) -> None:
        """Set the counters to an iteration, for a script that restores the rest itself."""
        self.preload()
        data, stage = self.parts.data, self._progress.stage
        if stage == "training" and not self._is_at_cut():
            raise RuntimeError("Set manager.iteration before the loop, or between two iterations.")
        self._progress.go_to(iteration, data.iters_per_epoch or length_of(data.loader))
        if stage == "training":
            self.loop.plan()

    # The start.

    def start(self) -> None:
        """Run everything that comes before the first iteration, unless that is done."""
        data, is_new = self.parts.data, self._progress.stage == "new"
        if not is_new and not self.can_go_on:
            return
        if data.loader is None and data.epoch_length is None:
            raise ValueError(
                "Give iters_per_epoch, or wrap the loader with manager.resumable() before the loop."
            )
        self._progress.stage = "starting"
        with self.guard():
            if is_new:
                self._registry.seal()
                self._set_up_models()
                self._contexts_at_start = list(self.parts.components.evaluation_contexts)
            else:
                self._reopen()
            self._initialize_entries()
            if is_new:
                self._registry.emit("restore")
            self._begin_training()

    def _set_up_models(self) -> None:
        components, listeners = self.parts.components, self._registry.listeners
        # Weights that were loaded before the run must outlast hooks that initialise the models.
        at_risk = self.snapshot.is_pending and (listeners["before_init"] or listeners["after_init"])
        loaded = {
            name: codec.map_tensors(states.plain_state(model), torch.clone)
            for name, model in (components.models.items() if at_risk else ())
            if not modules.is_blank(model)
        }
        home = components.home()
        if not components.device_given:
            components.device = home
        self._registry.emit("before_init")
        devices.make_current(components.device)
        if components.device_given or components.device != home:
            components.move_to_device()
        models, optimizers = components.raw_models.values(), components.grouped_optimizers.values()
        for line in modes.prepare_models(models, optimizers):
            self.parts.manager.say(line)
        self._registry.emit("after_init")
        reporter = self.parts.reports.reporter
        for name, model in components.models.items():
            # A script may ask for the meta device, or keep offloaded parts of a model there.
            if components.device_given != (components.device.type == "meta"):
                _refuse_blank(name, model)
            reporter.add_observer(name, model)
            reporter.add_observers(name, modules.unwrap(model).named_modules())
            if name in loaded:
                states.load_plain_state(model, loaded[name])

    def _switch_modes(self, switch: Callable[[Any, Any], None]) -> None:
        components = self.parts.components
        switch(components.raw_models.values(), components.grouped_optimizers.values())

    def _reopen(self) -> None:
        """Undo the end of the run, and what the entries' `initialize` will do again."""
        parts, progress = self.parts, self._progress
        self.can_go_on = progress.stopped = False
        progress.error = parts.interruption.savable = parts.interruption.requested = None
        self._registry.event = TICK
        parts.components.evaluation_contexts[:] = self._contexts_at_start
        parts.reports.windows.gauges.clear()
        parts.cuts.clear()

    def _initialize_entries(self) -> None:
        parts, manager = self.parts, self.parts.manager
        parts.data.open(parts.ranks, is_saved=bool(parts.interruption.savers))
        parts.limits.check(manager)
        parts.folder.open()
        self.snapshot.note_script()
        bound = set()
        for entry in self._registry.entries:
            for number, leaf in enumerate(entry.trigger.leaves()):
                if leaf not in bound:
                    bound.add(leaf)
                    leaf.bind(manager, f"{entry.name}/trigger/{number}")
            entry.optional("initialize", manager)
        self.snapshot.note_structure()
        self.snapshot.restore_members()

    def _begin_training(self) -> None:
        parts, progress, loop = self.parts, self._progress, self.loop
        loop.join_ranks()
        if parts.ranks.size > 1:
            components = parts.components
            # A script that makes its own updates may skip a step on one rank.
            optimizers = components.optimizers.values() if parts.own_step else ()
            watcher = Watcher(parts.ranks, components.raw_models.values(), optimizers)
            self.closers.append(watcher.close)
        self._switch_modes(modes.begin_training)
        elapsed = progress.elapsed_time
        progress.set_clock(elapsed, running=True)
        parts.reports.discard()
        self._registry.emit("before_train")
        for entry in self._registry.entries:
            if entry.call_before_training and entry.call is not None and not progress.resumed:
                entry.call(parts.manager)
        parts.reports.note_keys()
        self._review_stop()
        is_over = loop.why_over() is not None and not self.snapshot.has_unfinished_tick
        self.snapshot.restore_rng_and_data(seek=not is_over)
        if progress.resumed:  # The time to find the place in the data does not count as training.
            progress.set_clock(elapsed, running=True)
        loop.plan()
        progress.stage = "training"
        if is_over:
            self.say_why_over()
            parts.reports.replace(self.snapshot.final_observation | parts.reports.observation)
            progress.set_clock(elapsed, running=False)
            progress.halt()
            loop.watched.missing.clear()
        else:
            self._say_who_waits_for_an_epoch()
            loop.finish_iteration()
        if progress.stopped:
            self.finish()

    def _review_stop(self) -> None:
        """Let a resumed run go on, unless the extension that stopped it would still do so."""
        if (name := self._progress.stopped_by) is not None:
            entry = self._registry.by_name.get(name)
            if entry is None or entry.optional("still_stops") is False:
                self._progress.stop_reason = None

    def say_why_over(self) -> None:
        """Tell the user why a run that is started again makes no update."""
        why = self.loop.why_over() or "it has been finalized"
        self.parts.manager.say(
            f"Nothing to do at iteration {self._progress.iteration}: {why}. "
            "Raise the limit to go on."
        )

    def _say_who_waits_for_an_epoch(self) -> None:
        manager = self.parts.manager
        if manager.iters_per_epoch or manager.epoch or self.parts.limits.counts_epochs:
            return
        entries = (entry for entry in self._registry.entries if entry.call is not None)
        if names := [entry.name for entry in entries if entry.trigger.wait(manager).is_for_epoch]:
            manager.say(
                f"Waiting for the end of an epoch: {', '.join(names)}. The data has no length, and "
                "if it is endless that never comes. Give extend() a trigger such as "
                "(1000, 'iteration'), or give run() a train_len."
            )

    # Going back.

    def load(self, state: Mapping[str, Any], changed: str, in_place: bool, consume: bool) -> None:
        """Continue from a saved state: before the run, at a cut of it, or after it."""
        stage = self._progress.stage
        if stage == "ending" or (stage == "training" and not self._is_at_cut()):
            raise RuntimeError(
                "The run is within an iteration, where its state is not whole. Load at the cut: "
                "manager.at_cut(lambda manager: manager.load_state_dict(state))."
            )
        self.snapshot.restore(state, changed, in_place, consume)
        if stage == "ended":
            self.can_go_on = self.parts.ranks.size == 1
        elif stage == "training":
            with self.guard():
                self._roll_back()

    def _is_at_cut(self) -> bool:
        return not self.busy or self.parts.cuts.running

    def _roll_back(self) -> None:
        progress = self._progress
        self.parts.reports.discard()
        self.parts.cuts.clear()  # The iterations that asked for these actions are undone.
        self._switch_modes(modes.begin_training)
        self._registry.emit("after_rollback")
        self.snapshot.restore_rng_and_data(seek=True)
        progress.stopped = False
        progress.set_clock(progress.elapsed_time, running=True)
        self.loop.plan()
        self.loop.finish_iteration()

    # The end.

    def interrupt(self, error: BaseException, stalled: bool, evaluation: Evaluation | None) -> None:
        """Raise `error` now if waiting would save nothing, and otherwise at the next chance."""
        interruption, feed, progress = self.parts.interruption, self.parts.data.feed, self._progress
        if not interruption.savers or progress.stage in ("new", "starting", "ended"):
            raise error
        is_fetching = (evaluation and evaluation.fetching) or (feed and feed.fetching)
        if stalled and (is_fetching or (progress.error is not None and not self.busy)):
            interruption.requested = None
            raise error
        if not stalled:
            interruption.requested = interruption.requested or error

    def finish(self) -> None:
        """Emit `after_train`, and finalize the extensions."""
        parts, progress = self.parts, self._progress
        if progress.stage != "training":
            return
        progress.stage = "ending"
        self.loop.leave_ranks()
        last = parts.reports.observation
        parts.reports.discard()
        self._registry.emit("after_train")
        parts.cuts.run(parts.manager)
        parts.reports.note_keys()
        parts.reports.observation = last | parts.reports.observation
        self.loop.watched.check(self._registry.entries, run_done=progress.iteration > 0)
        parts.interruption.raise_requested()
        self._switch_modes(modes.end_training)
        if errors := self._finalize():
            _mention(errors[1:])
            raise errors[0]

    def fail(self, error: BaseException, notify: bool = True) -> None:
        """End the run after an error. It is saved first, if the error has left it whole."""
        progress, interruption = self._progress, self.parts.interruption
        if progress.stage == "ended":
            return
        training = progress.stage == "training"
        is_whole = training and interruption.savable is error
        progress.stage = "ending"
        failures = _call_all([self._save_interrupted] if is_whole and interruption.savers else [])
        # A failed save matters more than a request to exit, but less than an error that came first.
        if failures and not (isinstance(error, Exception) and isinstance(failures[0], Exception)):
            error = failures.pop()
        goes_on = is_whole or (training and isinstance(error, KeyboardInterrupt))
        if goes_on and self.parts.ranks.size == 1:
            self.can_go_on = not _call_all([self.snapshot.hold])
        _mention(failures + (self.notify(error) if notify else []) + self._finalize())
        if error is not interruption.savable and is_whole:
            raise error from None

    def _save_interrupted(self) -> None:
        self.parts.cuts.run(self.parts.manager)
        for save in self.parts.interruption.savers:
            save(self.parts.manager)

    def notify(self, error: BaseException) -> list[BaseException]:
        """Tell the extensions of an error, and return the errors that they raise in turn."""
        manager, registry = self.parts.manager, self._registry
        self._progress.error = error
        calls = [functools.partial(call, manager) for call in registry.listeners["on_exception"]]
        if isinstance(error, Exception):  # ppe's on_error expects no Ctrl-C.
            details = manager, error, error.__traceback__
            calls += [functools.partial(e.optional, "on_error", *details) for e in registry.entries]
        registry.event, registry.answers = "on_exception", {}
        errors = _call_all(calls)
        registry.event = TICK
        return errors

    def _finalize(self) -> list[BaseException]:
        parts = self.parts
        self._progress.stage = "ended"
        self._progress.halt()
        parts.reports.admit_other_threads(False)
        parts.update.is_running = False
        calls: list[Callable[[], Any]] = [
            functools.partial(entry.optional, "finalize", parts.manager)
            for entry in self._registry.entries
        ]
        calls, self.closers = calls + self.closers, []
        return _call_all([*calls, self.snapshot.close, parts.data.close, parts.folder.close])


def _refuse_blank(name: str, model: torch.nn.Module) -> None:
    if modules.is_blank(model):
        raise ValueError(
            f"Model {name!r} is on the meta device, and has no values. Add extensions.Distribute, "
            "which gives it some, also in a single process."
        )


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
