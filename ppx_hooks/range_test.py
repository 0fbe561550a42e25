"""find_lr: a short trial at ever higher learning rates, after which the run is put back."""

import contextlib
import copy
import dataclasses
import gc
import importlib.util
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks._support.internals.data_loader import copy_with
from ppx_hooks._support.internals.optimizers import takes_load_hooks
from ppx_hooks._support.models import buffers, modes, modules
from ppx_hooks._support.models.optimizers import set_hyperparameter
from ppx_hooks._support.models.sandbox import Sandbox, contents_kept
from ppx_hooks._support.objects.variables import declares_state, is_installed, variables_below
from ppx_hooks._support.objects.walk import reachable
from ppx_hooks._support.rng import GlobalGenerators, owned_generators
from ppx_hooks._support.serialization import codec, members
from ppx_hooks._support.serialization.digests import digest
from ppx_hooks.checkpoints.resuming import StartFrom
from ppx_hooks.data.loaders import check_loader, is_map_style, is_single_pass
from ppx_hooks.extensions import Distribute, ProgressBar
from ppx_hooks.extensions.logs.curves import picture_in
from ppx_hooks.extensions.training.script_schedulers import find_schedulers
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.step.handler import Handler
from ppx_hooks.storage import PathOrUrl
from ppx_hooks.storage.diversion import temporary_folder
from ppx_hooks.trainer import Trainer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FUNCTIONS = "loss_fn", "compute_loss", "step_function"  # The script's code in a Handler.
_SMOOTHING = 0.05  # The share of the trial, on either side of a rate, that its loss is a mean over.
_MARGIN = 10  # A rate that is best for a few updates is about this much too high for a whole run.


@dataclasses.dataclass(frozen=True, repr=False)
class RangeTest:
    """What `find_lr` has found. A notebook shows it as its plot.

    Attributes:
        rates: The learning rate of each update. With several groups, that of the highest.
        losses: The loss of each update's batch.
        smoothed: The losses as means over neighbouring updates.
        suggestion: A tenth of the highest rate at which the smoothed loss is still at its lowest,
            within its noise. None if the loss rose from the start.
    """

    rates: list[float]
    losses: list[float]
    smoothed: list[float]
    suggestion: float | None

    def plot(self, path: PathOrUrl | None = None) -> "Figure":
        """Draw the loss over the rate. Return the figure, and save it if there is a `path`."""
        if importlib.util.find_spec("matplotlib") is None:
            raise ImportError("The plot needs matplotlib: pip install matplotlib.")
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6.4, 4), layout="constrained")
        axes = figure.subplots()
        axes.set(xscale="log", xlabel="learning rate", ylabel="loss")
        axes.plot(self.rates, self.losses, color="C0", alpha=0.3, label="each update")
        axes.plot(self.rates[: len(self.smoothed)], self.smoothed, color="C0", label="smoothed")
        if self.suggestion is not None:
            label = f"suggestion: {self.suggestion:.2g}"
            axes.axvline(self.suggestion, color="C1", linestyle="--", label=label)
        if finite := [loss for loss in self.losses if math.isfinite(loss)]:
            # The last losses are huge, and would flatten all that comes before them.
            lowest, usual = min(finite), max(finite[: len(finite) // 2 + 1])
            span = usual - lowest or abs(usual) or 1
            axes.set_ylim(lowest - 0.05 * span, usual + 0.5 * span)
        axes.grid(alpha=0.3)
        axes.legend()
        if path is not None:
            target = storage.output(path)
            target.write_bytes(picture_in(PurePosixPath(target.name).suffix[1:] or "png", figure))
            target.wait()
        return figure

    def _repr_png_(self) -> bytes | None:
        return picture_in("png", self.plot()) if importlib.util.find_spec("matplotlib") else None

    def __repr__(self) -> str:
        tried = f"{len(self.rates)} rates from {self.rates[0]:.2g} to {self.rates[-1]:.2g}"
        found = None if self.suggestion is None else f"{self.suggestion:.2g}"
        return f"RangeTest(suggestion={found}, {tried})"


def find_lr(
    trainer: Trainer,
    loader: Iterable[Any],
    *,
    start: float = 1e-7,
    end: float = 10,
    iterations: int = 100,
    key: str = "train/loss",
) -> RangeTest:
    """Train for a moment at a rising learning rate, and then put the run back::

        found = find_lr(trainer, train_loader)
        found.plot("lr.png")
        optimizer.param_groups[0]["lr"] = found.suggestion

    The updates are the trainer's own, with its precision, accumulation and ranks, but without its
    other extensions. The models and all that a checkpoint would hold go back, so the run that
    follows is the same, bit for bit, as without the trial. The script's other variables are never
    written to, and any that its own code has changed meanwhile are named.

    Args:
        loader: A DataLoader over a dataset with indices, or a list of batches.
        start, end: The first and the last rate. Groups keep the ratios of their rates.
        iterations: The most updates. The trial ends sooner when the loss diverges.
        key: The reported value to follow.
    """
    low, high = float(arguments.exact("start", start)), float(arguments.exact("end", end))
    if low >= high:
        raise ValueError(f"start must be below end, but they are {start!r} and {end!r}.")
    rates = np.geomspace(low, high, arguments.whole("iterations", iterations, least=2)).tolist()
    _check(trainer, loader)
    sweep = _Sweep(rates, key, trainer.manager)
    is_blank = any(map(modules.is_blank, trainer.models.values()))
    variables = _variables(trainer, loader)
    with _outside_kept(trainer, loader), temporary_folder() as folder:
        trial = _trial(trainer, sweep, str(folder))
        try:
            # A loader keeps its workers and perhaps its place, so the trial reads through a copy.
            trial.run(copy_with(loader) if isinstance(loader, DataLoader) else loader)
        finally:
            if sweep.saved is not None:
                trial.manager.load_state_dict(sweep.saved, consume=True)
    if is_blank:  # The run would have drawn the first weights, which the trial has done for it.
        GlobalGenerators(device=trial.manager.device).restore(sweep.first_random)
    found = _judged(rates[: len(sweep.losses)], sweep.losses, _SMOOTHING * len(rates))
    trial.manager.say(
        f"The loss rose from the first rate on. Try a start below {low:g}."
        if found.suggestion is None
        else f"The range test suggests a learning rate of {found.suggestion:.2g}."
    )
    _name_changed(variables, _variables(trainer, loader), trial.manager)
    if trial.manager.ranks.size > 1:
        del trial
        gc.collect()  # A DDP wrapper keeps its buckets and its hooks until it is collected.
    return found


def _check(trainer: Trainer, loader: Any) -> None:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"find_lr needs a Trainer, not a {type(trainer).__name__}.")
    if trainer.manager.stage not in ("new", "ended"):
        raise RuntimeError("The run is under way. Call find_lr before trainer.run().")
    check_loader("The loader", loader)
    if not _has_indices(loader):
        raise TypeError(
            "The loader is a stream, so the run might miss what find_lr reads. Give find_lr a list "
            "of batches, such as list(itertools.islice(another_stream, 100))."
        )
    if any(g.get("lr") is None for o in trainer.optimizers.values() for g in o.param_groups):
        raise ValueError("An optimizer has lr=None, and so chooses its own rates. Give it a rate.")
    if any(modules.is_lazy(part) for model in trainer.models.values() for part in model.modules()):
        raise ValueError("The model has lazy layers. Call it on one batch before find_lr.")


def _has_indices(loader: Any) -> bool:
    if is_map_style(loader):
        samplers = loader.sampler, loader.batch_sampler
        return not any(map(is_single_pass, samplers))
    return isinstance(loader, Sequence) or not isinstance(loader, Iterable)


def _trial(trainer: Trainer, sweep: "_Sweep", folder: str) -> Trainer:
    """Return a Trainer for the same models and updates, which writes nothing."""
    manager = trainer.manager
    extensions: list[Any] = [sweep, ProgressBar()]
    for entry in manager.entries:
        if isinstance(entry.extension, Distribute):
            extensions.append(copy.copy(entry.extension))
        elif manager.stage == "new" and entry.methods.keys() & {"before_init", "after_init"}:
            manager.say(f"The range test goes without what {entry.name} does to the models.")
    return Trainer(
        trainer.handler,
        models=dict(trainer.models),
        optimizers=dict(trainer.optimizers),
        max_iterations=len(sweep.rates),
        out_dir=folder,
        device=manager.device if manager.device_given else None,
        extensions=extensions,
        state_objects=manager.state_objects,
    )


@contextlib.contextmanager
def _outside_kept(trainer: Trainer, loader: Any) -> Iterator[None]:
    """Put back what a run changes and no checkpoint holds, or holds only for the next start."""
    handler = trainer.handler
    generators = GlobalGenerators(owned_generators(loader), trainer.manager.device)
    with contextlib.ExitStack() as stack:
        stack.enter_context(generators.preserved())
        stack.enter_context(modes.in_mode(trainer.models.values(), None))
        for owner in _with_own_state(trainer, loader):
            stack.callback(_load_if_changed, owner, copy.deepcopy(members.state_of(owner)))
        if isinstance(handler, Handler):
            stack.enter_context(contents_kept([vars(handler)]))
            # Compiling takes longer than the trial, and the listeners belong to the run.
            handler.compiled, handler.listeners = None, []
        yield


def _with_own_state(trainer: Trainer, loader: Any) -> list[Any]:
    """List the script's schedulers, and the parts of the loader that have a ``state_dict``."""
    parts = (part for _, part in reachable(loader) if not isinstance(part, DataLoader | nn.Module))
    return [*find_schedulers(trainer.optimizers), *filter(declares_state, parts)]


def _load_if_changed(owner: Any, state: Any) -> None:
    """Load a state only if it differs, since a sampler may skip ahead after any load."""
    if digest(members.state_of(owner)) != digest(state):
        members.load(owner, state)


def _variables(trainer: Trainer, loader: Any) -> dict[str, str]:
    """Return the script's variables that the update or the loader can reach, as texts."""
    models, handler = trainer.models, trainer.handler
    roots: list[tuple[str, Any]] = [
        ("model" if name == "main" else name, model) for name, model in models.items()
    ]
    roots += [(name, getattr(handler, name, None)) for name in _FUNCTIONS]
    roots += [("handler", handler), ("loader", loader if is_map_style(loader) else None)]
    restored = [*trainer.optimizers.values(), *trainer.manager.state_objects.values()]
    restored += [t for model in models.values() for t in (*model.parameters(), *model.buffers())]
    return {
        name: text
        for name, _, text in variables_below(roots, restored, is_installed)
        if not (name.startswith("loader.") and name.endswith("epoch"))  # The run sets it again.
    }


def _name_changed(before: dict[str, str], after: dict[str, str], run: ExtensionsManager) -> None:
    if changed := [name for name, text in before.items() if after.get(name, text) != text]:
        more = f" and {len(changed) - 5} more" if len(changed) > 5 else ""
        run.say(
            f"The range test has changed {', '.join(changed[:5])}{more}, which the run does not "
            "save. If training depends on that, build it anew, or pass its owner in state_objects=."
        )


class _Sweep:
    """Raises the rate after each update, notes the loss, and stops when that diverges.

    Attributes:
        saved: The state from before the first update, on the host.
        first_random: Rank 0's random state at that moment.
    """

    name = "find_lr"
    needs_all_ranks = same_on_all_ranks = True

    def __init__(self, rates: list[float], key: str, run: ExtensionsManager) -> None:
        self.rates, self._key = rates, key
        self.losses: list[float] = []
        self.saved: dict[str, Any] | None = None
        self.first_random: dict[str, Any] = {}
        self._lowest = math.inf
        self._kept = contextlib.ExitStack()
        starts = (getattr(entry.extension, "resume", None) for entry in run.entries)
        is_new = run.stage == "new" and not run.resumed
        self._starts = [start for start in starts if is_new and isinstance(start, StartFrom)]

    def initialize(self, manager: ExtensionsManager) -> None:
        self.saved = codec.map_tensors(manager.state_dict(), buffers.on_host)
        generators = GlobalGenerators(device=manager.device)  # Only now is the device chosen.
        self.first_random = manager.ranks.from_main("the random state", generators.capture())
        self._kept.enter_context(Sandbox(manager.raw_models.values()).undone())
        for start in self._starts:
            start.load_weights(manager, start.find_weights())
        self._window = manager.window("find_lr", [self._key])
        groups = [group for o in manager.optimizers.values() for group in o.param_groups]
        # A scheduler that starts with a warm-up has set the rate to 0.
        own = [float(group.get("initial_lr", group["lr"])) for group in groups]
        shares = [rate / max(own) if max(own) else 1 for rate in own]
        self._shares = list(zip(groups, shares, strict=True))
        self._set_rate()
        # A step function may set the rate by a schedule of its own.
        for optimizer in filter(takes_load_hooks, manager.optimizers.values()):
            self._kept.callback(optimizer.register_step_pre_hook(self._set_rate).remove)

    def _set_rate(self, *_: object) -> None:
        for group, share in self._shares:
            set_hyperparameter(group, "lr", self.rates[len(self.losses)] * share)

    def __call__(self, manager: ExtensionsManager) -> None:
        loss = self._window.take().get(self._key)
        if loss is None and self._key not in manager.observation:
            raise ValueError(
                f"The update does not report {self._key!r}. Give find_lr the key to follow, "
                f"which is one of {sorted(manager.observation)}."
            )
        self.losses.append(loss := (self.losses or [math.nan])[-1] if loss is None else loss)
        recent = float(np.mean(self.losses[-5:]))
        self._lowest = min(self._lowest, recent)
        scale = max(abs(self._lowest), abs(self.losses[0]))
        if not recent <= self._lowest + 3 * scale:
            manager.stop("the loss has diverged", agreed=True)
        elif len(self.losses) < len(self.rates):
            self._set_rate()

    def finalize(self, manager: ExtensionsManager) -> None:
        self._kept.close()

    # Before Distribute takes its hooks off the models, which the sandbox would put back.
    after_train = on_exception = finalize


def _judged(rates: list[float], losses: list[float], reach: float) -> RangeTest:
    """Smooth the losses without a lag, and choose a rate."""
    values = np.array(losses)
    values = values[: np.append(np.isfinite(values), False).argmin()]
    if len(values) < 3:
        return RangeTest(rates, losses, values.tolist(), None)
    half = max(round(reach), 1)
    smoothed = np.array(
        [values[max(n - half, 0) : n + half + 1].mean() for n in range(len(values))]
    )
    # Neighbours differ mostly by their batches, and the median ignores the steep stretches.
    noise = np.median(np.abs(np.diff(values))) / math.sqrt(2 * half + 1)
    last = int(np.flatnonzero(smoothed <= smoothed.min() + 2 * noise)[-1])
    suggestion = rates[last] / _MARGIN if last > half else None
    return RangeTest(rates, losses, smoothed.tolist(), suggestion)
