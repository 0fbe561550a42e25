"""ExtensionsManager: what extensions and a hand-written loop see of a run."""

import contextlib
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from fractions import Fraction
from pathlib import Path
from types import TracebackType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ppx_hooks._support import arguments, plugins
from ppx_hooks._support.assignments import check_assignment
from ppx_hooks._support.config import Config, as_config
from ppx_hooks._support.console.messages import say
from ppx_hooks._support.console.secrets import masked
from ppx_hooks._support.internals.ppe_core import reporting, writing
from ppx_hooks._support.models import modes
from ppx_hooks.batches.structure import batch_size
from ppx_hooks.data.failures import Origin, Tolerance
from ppx_hooks.data.loaders import length_of
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager.components import Components, Transform
from ppx_hooks.manager.entries import PHASES, Call, Entry, describe
from ppx_hooks.manager.evaluation import Evaluation
from ppx_hooks.manager.folder import RunFolder
from ppx_hooks.manager.lifecycle import Lifecycle
from ppx_hooks.manager.limits import Limits, StopTrigger
from ppx_hooks.manager.own_loop import OwnLoop
from ppx_hooks.manager.parts import Parts
from ppx_hooks.manager.progress import Stage
from ppx_hooks.manager.registry import Registry
from ppx_hooks.manager.side_draws import SideDraws
from ppx_hooks.manager.snapshot import settings
from ppx_hooks.manager.totals import Totals
from ppx_hooks.manager.training_data import TrainingData
from ppx_hooks.manager.update import RunStep
from ppx_hooks.manager.view import view
from ppx_hooks.reporting.reports import Reports
from ppx_hooks.reporting.windows import Window, Windows
from ppx_hooks.storage import Location, PathOrUrl
from ppx_hooks.triggers import TriggerLike
from ppx_hooks.triggers.counted import epochs_done


class ExtensionsManager:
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
        config: The script's settings, for the record: a mapping, a dataclass or a namespace.
        writer, transform_model: As in ppe.
    """

    def __init__(
        self,
        models: nn.Module | Mapping[str, nn.Module],
        optimizers: Optimizer | Mapping[str, Optimizer] | None,
        max_epochs: float | None = None,
        *,
        iters_per_epoch: int | None = None,
        extensions: Iterable[Any] | None = None,
        out_dir: PathOrUrl = "result",
        stop_trigger: TriggerLike | None = None,
        max_iterations: int | None = None,
        writer: writing.Writer | None = None,
        transform_model: Transform | None = None,
        state_objects: Mapping[str, Any] | None = None,
        device: torch.device | str | int | None = None,
        config: Any = None,
    ) -> None:
        if iters_per_epoch is not None:
            iters_per_epoch = arguments.whole("iters_per_epoch", iters_per_epoch)
        self._parts: Parts = Parts(
            manager=self,
            limits=Limits(max_epochs, max_iterations, stop_trigger),
            components=Components(models, optimizers, state_objects, transform_model, device),
            data=TrainingData(iters_per_epoch),
            folder=RunFolder(out_dir, writer),
            registry=Registry(self),
            config=as_config(config),
            reports=Reports(lambda: self._parts.ranks),
        )
        self._progress = self._parts.progress
        self._lifecycle = Lifecycle(self._parts)
        self._own_loop = OwnLoop(self._lifecycle)
        self._evaluation: Evaluation | None = None
        self._max_epochs, self._side_draws = max_epochs, SideDraws(self._parts)
        self.trainer: Any = None
        if self._parts.limits.trigger is not None:
            self.extend(StopTrigger(), "stop_trigger", self._parts.limits.trigger)
        plugins.load()
        for set_up in plugins.manager_setups:
            set_up(self)
        for extension in extensions or ():
            self.extend(extension)

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is ExtensionsManager:  # A subclass has its own uses for attributes.
            check_assignment(self, name)
        super().__setattr__(name, value)

    # Where the run is.

    epoch_start: int = view("progress.epoch_start", "The iterations done when this epoch began.")
    last_epoch_start: int = view("progress.last_epoch_start", "The same, for the epoch before.")
    iters_per_epoch: int | None = view("data.iters_per_epoch", "An epoch's length, if known.")
    elapsed_time: float = view("progress.elapsed_time", "Seconds of training, over all resumes.")
    stage: Stage = view("progress.stage", "new, starting, training, ending or ended.")
    stopped: bool = view("progress.stopped", "Whether the run makes no further iteration.")
    stop_reason: str | None = view("progress.stop_reason", "Why `stop` ended the run.")
    error: BaseException | None = view("progress.error", "The error that has ended the run.")
    resumed: bool = view("progress.resumed", "Whether the run continues a saved state.")
    resumed_in_place: bool = view("progress.resumed_in_place", "Whether that is `out_dir`'s own.")
    changed: str = view("progress.changed", "What the restore does about changed settings.")
    event: str = view("registry.event", "The event that is being emitted, or 'tick'.")
    answers: dict[int, tuple[int, bool]] = view("registry.answers", "What triggers have just said.")

    @property
    def iteration(self) -> int:
        """The updates attempted. Before the run, a script may set it."""
        if self._progress.stage == "new":
            self._lifecycle.preload()
        return self._progress.iteration

    @iteration.setter
    def iteration(self, iteration: int) -> None:
        self._lifecycle.go_to(arguments.whole("iteration", iteration, least=0))

    @property
    def epoch(self) -> int:
        """The epochs made."""
        if self._progress.stage == "new":
            self._lifecycle.preload()
        return self._progress.epoch

    @property
    def epoch_detail(self) -> float:
        """The epochs made, with the fraction of the current one if its length is known."""
        return float(epochs_done(self))

    totals: Totals = view("totals", "The samples and the tokens, for what counts in them.")

    @property
    def samples(self) -> int:
        """The samples of all updates, over all ranks."""
        self._lifecycle.preload()
        return self.totals.now("sample")

    @property
    def tokens(self) -> int:
        """The targets that the loss has scored in all updates, over all ranks."""
        self._lifecycle.preload()
        return self.totals.now("token")

    @property
    def max_epochs(self) -> float | None:
        """The limit in epochs that the script gave."""
        return self._max_epochs

    @property
    def total_iterations(self) -> int | None:
        """The iteration at which the limits will end the run, if that is known."""
        return self._parts.limits.total_iterations(self)

    @property
    def is_before_training(self) -> bool:
        """Whether no iteration has been made."""
        return self.iteration == 0

    # What it is made of.

    optimizers: dict[str, Optimizer] = view("components.optimizers", "The optimizers by name.")
    config: Config = view("config", "The script's settings as JSON values, with secrets masked.")
    state_objects: dict[str, Any] = view("components.state_objects", "What else is saved, by name.")
    scalers: dict[str, torch.amp.GradScaler] = view("components.scalers", "The gradient scalers.")
    device: torch.device = view(
        "components.device", "Where it trains. Set it in `before_init`.", True
    )
    device_given: bool = view("components.device_given", "Whether the script chose the device.")
    ranks: Ranks = view("ranks", "The processes of the run. Set it in `before_init`.", True)
    loader: Any = view("data.loader", "The training loader, if the run has been given it.")
    out_dir: Path | Location = view("folder.path", "The run's folder. For a URL, a `Location`.")
    evaluation_contexts: list[Callable[[], AbstractContextManager[Any]]] = view(
        "components.evaluation_contexts", "Functions that give a context for `evaluating`."
    )

    @property
    def models(self) -> dict[str, nn.Module]:
        """The models by name, without the data-parallel wrappers that `raw_models` has."""
        self._lifecycle.preload()
        return self._parts.components.models

    @property
    def raw_models(self) -> dict[str, nn.Module]:
        """The models by name, with any wrappers. Replace one in `after_init` to wrap it."""
        self._lifecycle.preload()
        return self._parts.components.raw_models

    @property
    def hyperparameters(self) -> dict[str, list[dict[str, Any]]]:
        """By optimizer, the settings of each group as the script gave them, before any restore."""
        return self._lifecycle.snapshot.script_hyperparameters()

    def claim_out_dir(self) -> Path | Location:
        """Create `out_dir`, keep other runs out of it until this one ends, and return it."""
        if self.ranks.is_main:
            self._parts.folder.claim()
        return self.out_dir

    # The current iteration, or the current batch of an evaluation.

    counts: Mapping[str, Any] = view("reports.counts", "What the update's keys are means over.")
    batch_size: int | None = view("update.size", "The samples in `batch`, if the loader knows.")

    @property
    def observation(self) -> dict[str, Any]:
        """This iteration's reports. An assignment replaces them."""
        return self._parts.reports.observation

    @observation.setter
    def observation(self, values: Mapping[str, Any]) -> None:
        self._parts.reports.replace(values)

    @property
    def skipped(self) -> Collection[Optimizer]:
        """The optimizers whose step was left out."""
        update = self._parts.update
        return (update.under_way or update).skipped

    @property
    def batch(self) -> Any:
        """The current batch. With accumulation, the last of the update."""
        return (self._evaluation or self._parts.update).batch

    @batch.setter
    def batch(self, batch: Any) -> None:
        (self._evaluation or self._parts.update).batch = batch

    @property
    def outputs(self) -> Any:
        """What the handler made of `batch`. A step function may set it."""
        update = self._parts.update
        made = update.under_way and not self._evaluation and update.under_way.outputs
        return made or (self._evaluation or update).outputs

    @outputs.setter
    def outputs(self, outputs: Any) -> None:
        update = self._parts.update
        (self._evaluation or update).outputs = outputs
        if update.under_way and not self._evaluation:  # The script's own take their place.
            update.under_way.outputs = None

    @property
    def count(self) -> float:
        """The items of the update, or of the evaluation's batch."""
        current = self._evaluation or self._parts.update
        return batch_size(current.batch) if current.count is None else current.count

    # Reports.

    reported: set[str] = view("reports.keys", "Every key that the run has reported.")
    windows: Windows = view("reports.windows", "It has the `latest` means, and the `gauges`.")

    def window(self, name: str, keys: Collection[str] | None = None) -> Window:
        """Return a window that collects what is reported from now on, and is saved by `name`."""
        return self.windows.open(name, keys)

    def require(self, key: str, watcher: str) -> None:
        """Make it an error, as early as is safe to tell, that `key` is never reported."""
        self._lifecycle.loop.watched.missing.setdefault(key, watcher)

    def basis_of(self, key: str) -> str | None:
        """Return a token for the data that `key` is measured on. Compare only values of one."""
        bases = dict(filter(None, (entry.optional("validation_basis") for entry in self.entries)))
        fitting = [prefix for prefix in bases if not prefix or key.startswith(f"{prefix}/")]
        return bases[max(fitting, key=len)] if fitting else None

    def say(self, text: str) -> None:
        """Tell the user something, once for all ranks."""
        if self.ranks.is_main:
            say(text)

    # Extensions.

    entries: list[Entry] = view("registry.entries", "The entries, in the order that they run.")

    def extend(
        self,
        extension: Any,
        name: str | None = None,
        trigger: TriggerLike | None = None,
        priority: int | None = None,
        *,
        phase: str | None = None,
        call_before_training: bool | None = None,
    ) -> None:
        """Register a function of the manager, an extension, or an object with event methods.

        Args:
            name: Finds the extension's state in a checkpoint. One that is taken gets a number.
            trigger: When to call it. The default is its ``trigger``, else every iteration.
            priority: High runs first. The default is its ``priority``, else 100.
            phase: "first" or "last" puts it before or after every priority of the "main" phase.
            call_before_training: Also call it before the first iteration of a new run.
        """
        registry = self._parts.registry
        number = len(registry.by_name)
        registry.add(Entry(extension, number, name, trigger, priority, phase, call_before_training))

    def entry_of(self, extension: Any) -> Entry:
        """Return the entry under which an extension is registered."""
        return self._parts.registry.entry_of(extension)

    def get_extension(self, name: str) -> Any:
        """Return the extension of that name."""
        entries = self._parts.registry.by_name
        if name not in entries:
            raise ValueError(f"No extension is named {name!r}. There are: {list(entries)}.")
        return entries[name].given

    def describe(self) -> str:
        """Return a table of what runs at each event, in order."""
        return describe(self.entries)

    def wrap_calls(self, wrapper: Callable[[Entry | None, Call], Call]) -> None:
        """Pass each call through ``wrapper(entry, call)``, to time it, say.

        The entry is None for an action of `at_cut`. Use it from `after_hook_is_attached`.
        """
        self._parts.registry.wrappers.append(wrapper)
        self._parts.cuts.wrappers.append(lambda action: wrapper(None, action))

    def wrap_step(self, wrapper: Callable[[RunStep], RunStep]) -> None:
        """Have a Trainer call ``wrapper(run)(batches, sizes)`` for each update, in place of `run`.

        Use it from `after_hook_is_attached`.
        """
        self._parts.registry.step_wrappers.append(wrapper)

    def tolerate(self, errors: Sequence[type[Exception]] | None = None) -> Sequence[Origin]:
        """Have these errors of the training loader give a filler of size 0, and not end the run.

        None stands for all but those that are typical of bugs. Use it from `initialize`, with a
        `wrap_step` that leaves out what no rank has loaded. The list that is returned always holds
        the place, the samples and the failures of the current iteration's batches.
        """
        data = self._parts.data
        assert data.feed is not None
        tolerance = Tolerance(None if errors is None else tuple(errors))
        return data.feed.tolerate(tolerance)

    # Requests.

    def at_cut(self, action: Call, *, phase: str = "main") -> None:
        """Call ``action(manager)`` at the next cut, where the state is whole. Any thread may."""
        self._parts.cuts.add(action, arguments.one_of("phase", phase, PHASES))

    def at_last_cut(self, action: Call, *, phase: str = "main") -> None:
        """Call ``action(manager)`` at the cut of the run's last iteration."""
        self._parts.cuts.add_to_last(action, arguments.one_of("phase", phase, PHASES))

    def at_interruption(self, action: Call) -> None:
        """Call ``action(manager)``, on all ranks, before an error that has left the state whole."""
        self._parts.interruption.savers.append(action)

    def interrupt(self, error: BaseException, *, stalled: bool = False) -> None:
        """Raise `error` as soon as the state is whole. A signal handler may call this.

        That is at the next cut, or between two batches of an evaluation. If nothing has asked to
        save with `at_interruption`, or the run is not training, it is at once. With `stalled`,
        it is also at once if the run is waiting for a loader, or for a script that has failed.
        """
        self._lifecycle.interrupt(error, stalled, self._evaluation)

    def stop(
        self,
        reason: str = "manager.stop() was called",
        *,
        by: str | None = None,
        agreed: bool = False,
    ) -> None:
        """End the run after this iteration.

        It stays ended until a limit is raised, or the extension that is named `by` is removed or
        has a ``still_stops()`` that returns False. `agreed` promises that all ranks call this now,
        and spares a vote.
        """
        self._progress.ask_to_stop(masked(reason), by, agreed or self.ranks.size == 1)

    # Evaluations.

    @property
    def evaluator(self) -> Any:
        """The evaluator at work, during the events of an evaluation. Otherwise None."""
        return self._evaluation and self._evaluation.evaluator

    @contextlib.contextmanager
    def evaluating(self, *, training: bool = False) -> Iterator[None]:
        """Show the models as evaluations see them: their weights, in eval mode, with no gradients.

        Modes, weights and buffers are put back afterwards. `training` keeps the train mode. Between
        the updates of a run, the block's random draws leave those of training alone.
        """
        components = self._parts.components
        models, optimizers = components.raw_models.values(), components.grouped_optimizers.values()
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._side_draws.in_use())
            stack.enter_context(modes.evaluating(models, optimizers, training))
            for context in components.evaluation_contexts:
                stack.enter_context(context())
            stack.enter_context(torch.no_grad())
            yield

    @contextlib.contextmanager
    def evaluation(self, evaluator: Any) -> Iterator[Evaluation]:
        """Make the block an evaluation of the run, with its own batch, outputs and events."""
        outer, self._evaluation = self._evaluation, Evaluation(self._parts, evaluator)
        try:
            yield self._evaluation
        except BaseException:
            self._evaluation.undo()
            raise
        finally:
            self._evaluation = outer

    # The state.

    def state_dict(self, *, all_ranks: bool = False) -> dict[str, Any]:
        """Return the state of the run, which ``torch.load(weights_only=True)`` can read back.

        Its tensors are the live ones, as in torch. With `all_ranks`, the ranks call this together,
        and rank 0's state holds each one's random streams, buffers and place in the data.
        """
        self._lifecycle.preload()
        return self._lifecycle.snapshot.capture(all_ranks)

    def load_state_dict(
        self,
        to_load: Mapping[str, Any],
        *,
        changed: str = "raise",
        in_place: bool = False,
        consume: bool = False,
    ) -> None:
        """Continue from a saved state. At a cut of a live run, that rolls the run back.

        Args:
            changed: What to do if the script's settings are no longer those of the saved run:
                "raise" an error, "keep" the saved hyperparameters, or "adopt" the script's.
                "report" keeps the saved hyperparameters, adopts the data, and says what differs.
            in_place: Whether it is the newest checkpoint of this very `out_dir`. Logs then drop
                their later rows, which they would otherwise set aside.
            consume: Whether the run may keep the state's tensors and change them, which spares a
                copy. Nothing else may use them afterwards.
        """
        changed = arguments.one_of("changed", changed, settings.CHOICES)
        self._lifecycle.preload()  # What the script loads must come second, so that it holds.
        for convert in plugins.state_converters:
            to_load = convert(self, to_load)
        self._lifecycle.load(to_load, changed, in_place, consume)

    # A hand-written loop.

    def start(self) -> None:
        """Run everything that comes before the first iteration. Later calls do nothing."""
        self._own_loop.start()

    @property
    def stop_trigger(self) -> bool:
        """Whether the run is over. The first look starts the run, and so restores a checkpoint."""
        return self._own_loop.is_over()

    def resumable(self, loader: Iterable[Any]) -> Iterable[Any]:
        """Return `loader` as an iterable that a resumed run continues at the right batch.

        Each ``for`` over it gives the rest of one pass, and ends early when the run is over.
        Checkpoints wait until the loop asks for its next batch, or after a pass until it looks at
        `stop_trigger`, so they include what it does after `run_iteration` and after the ``for``.
        """
        length = self._parts.data.epoch_length
        # The loader knows its own length best, because ranks may divide it.
        self._lifecycle.use_data(loader, None if length == length_of(loader) else length)
        return self._own_loop

    def run_iteration(
        self, *, step_optimizers: Sequence[str] | None = None, count: float | None = None
    ) -> AbstractContextManager[None]:
        """Make the block one iteration.

        Args:
            step_optimizers: The names of optimizers to zero before the block and step after it.
            count: The items that the block's reports are means over. With `resumable`, the
                default is the samples of the batch.
        """
        optimizers = []
        for name in step_optimizers or ():
            known = self.optimizers
            optimizers.append(known[arguments.one_of("An optimizer's name", name, known)])
        return self._own_loop.iteration(optimizers, count)

    def finalize(self) -> None:
        """End the run now, and release its files and signal handlers. A limit does this itself."""
        self._own_loop.finalize()

    def __enter__(self) -> "ExtensionsManager":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if error is None:
            self.finalize()
        else:
            self._own_loop.fail(error)

    # The rest of what ppe's extensions and triggers read.

    reporter: reporting.Reporter = view("reports.reporter", "ppe's reporter of this run.")

    @property
    def out(self) -> str:
        """`out_dir` as text. The folder exists."""
        return self._parts.folder.as_text()

    @property
    def writer(self) -> writing.Writer:
        """The writer that ppe's extensions save through."""
        return self._parts.folder.writer()

    @property
    def updater(self) -> "ExtensionsManager":
        """The manager itself. File names of ppe's snapshots say ``{.updater.epoch}``."""
        return self

    @property
    def _stop_trigger(self) -> Any:
        return self._parts.limits.as_trigger(self)

    @property
    def _iters_per_epoch(self) -> Any:
        # ppe's triggers fire where the iteration is a multiple of this. If epochs differ in
        # length, their mean length at an epoch's end makes that come out right.
        length = self.iters_per_epoch
        if length is not None and self.epoch_start == self.epoch * length:
            return length
        at_end = self.iteration == self.epoch_start and self.epoch
        return Fraction(self.iteration, self.epoch) if at_end else sys.maxsize


def lifecycle_of(manager: ExtensionsManager) -> Lifecycle:
    """Return what the Trainer drives a manager's run through. Extensions have no use for it."""
    return manager._lifecycle
