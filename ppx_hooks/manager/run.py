"""What a run is made of: models, optimizers, counters and the current iteration's values."""

import contextlib
import math
import os
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from fractions import Fraction
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from pytorch_pfn_extras import reporting, writing
from torch import nn
from torch.optim import Optimizer

from ppx_hooks._support import arguments, modules
from ppx_hooks._support.console import say
from ppx_hooks._support.generators import Generator, Saved
from ppx_hooks.data.feed import Feed
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager.dispatcher import Dispatcher
from ppx_hooks.manager.limits import Limits
from ppx_hooks.reporting.summaries import NO_COUNTS
from ppx_hooks.reporting.windows import Window, Windows
from ppx_hooks.storage.files import FolderLock
from ppx_hooks.triggers.counted import epochs_done


class RunState(Dispatcher):
    """The part of the manager that extensions read. `ExtensionsManager` lists the attributes."""

    def __init__(
        self,
        models: nn.Module | Mapping[str, nn.Module],
        optimizers: Optimizer | Mapping[str, Optimizer],
        limits: Limits,
        out_dir: str | os.PathLike[str],
        writer: writing.Writer | None,
        transform_model: Callable[[str, nn.Module], nn.Module],
        state_objects: Mapping[str, Any] | None,
    ) -> None:
        super().__init__()
        self.raw_models = arguments.named("models", models, "named_modules", "a torch.nn.Module")
        self.optimizers = arguments.named("optimizers", optimizers, "param_groups", "an optimizer")
        if isinstance(state_objects, Mapping):
            state_objects = {
                n: Saved(o) if isinstance(o, Generator) else o for n, o in state_objects.items()
            }
        self.state_objects: dict[str, Any] = arguments.named(
            "state_objects", state_objects or {}, "load_state_dict", "an object with a state_dict"
        )
        self.scalers: dict[str, torch.amp.GradScaler] = {}
        self.limits = limits
        self.out_dir = Path(getattr(writer, "out_dir", None) or out_dir).expanduser()
        self.device = modules.device_of(self.raw_models.values())
        self.ranks = Ranks()
        self.trainer: Any = None
        self.evaluator: Any = None
        self.evaluation_contexts: list[Callable[[], AbstractContextManager[Any]]] = []

        self.iteration = self.epoch = self.epoch_start = self.last_epoch_start = 0
        self.resumed = self.resumed_in_place = False
        self.changed = "raise"
        self.stop_reason: str | None = None
        self.error: BaseException | None = None

        self.batch: Any = None
        self.outputs: Any = None
        self.count: float | None = None
        self.loss_count: float | None = None
        self.counts = NO_COUNTS
        self.items: float = 0
        self.skipped: Collection[Optimizer] = ()
        self.reporter = reporting.Reporter()
        self.observation: dict[str, Any] = self.reporter.observation
        self.windows = Windows(self)
        self.feed: Feed | None = None

        self._transform_model = transform_model
        self._writer = writer
        self._lock: FolderLock | None = None
        self._epoch_length: int | None = None
        self._accumulate = 1
        self._stopped_by: str | None = None
        self._stop_wish: str | None = None
        self._elapsed = 0.0
        self._clock_zero: float | None = None

    @property
    def models(self) -> dict[str, nn.Module]:
        """The models by name, without data-parallel wrappers. `raw_models` has those."""
        return {name: self._transform_model(name, m) for name, m in self.raw_models.items()}

    @property
    def iters_per_epoch(self) -> int | None:
        """The length of an epoch in iterations. None if the data does not tell."""
        if self._epoch_length is not None or self.feed is None or self.feed.length is None:
            return self._epoch_length
        return math.ceil(self.feed.length / self._accumulate)

    @property
    def epoch_detail(self) -> float:
        """The epochs made, with the fraction of the current one if its length is known."""
        return float(epochs_done(self))

    @property
    def total_iterations(self) -> int | None:
        """The iteration at which the limits will end the run, if that is known."""
        return self.limits.total_iterations(self)

    @property
    def elapsed_time(self) -> float:
        """Seconds of training, over all the processes that this run has been resumed in."""
        return self._elapsed if self._clock_zero is None else perf_counter() - self._clock_zero

    @property
    def is_before_training(self) -> bool:
        """Whether no iteration has been made."""
        return self.iteration == 0

    def note_reported(self) -> None:
        """Add the observation's keys to `reported`."""
        for key in self.observation:
            if not isinstance(key, str):
                raise TypeError(
                    f"A value was reported under {key!r}. Keys must be text, as in 'class/{key}'."
                )
        self.reported.update(self.observation)

    def window(self, name: str, keys: Collection[str] | None = None) -> Window:
        """Return a window that collects what is reported from now on, and is saved by `name`."""
        return self.windows.open(name, keys)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Enter the `evaluation_contexts`: the models have the weights that evaluations see."""
        with contextlib.ExitStack() as stack:
            for context in self.evaluation_contexts:
                stack.enter_context(context())
            yield

    def say(self, text: str) -> None:
        """Tell the user something, once for all ranks."""
        if self.ranks.is_main:
            say(text)

    def claim_out_dir(self) -> Path:
        """Create `out_dir`, keep other runs out of it until this one ends, and return it."""
        if self._lock is None and self.ranks.is_main:
            self._lock = FolderLock(self.out_dir)
        return self.out_dir

    # The rest of ppe's ExtensionsManagerProtocol.

    @property
    def out(self) -> str:
        """`out_dir` as text. The folder exists."""
        self.out_dir.mkdir(parents=True, exist_ok=True)
        return str(self.out_dir)

    @property
    def writer(self) -> writing.Writer:
        """The writer that ppe's extensions save through."""
        if self._writer is None:
            self._writer = writing.SimpleWriter(out_dir=self.out)
            self._writer.initialize(self.out)
        return self._writer

    @property
    def _stop_trigger(self) -> Any:
        return self.limits.as_trigger(self)

    @property
    def _iters_per_epoch(self) -> Any:
        # ppe's triggers fire where the iteration is a multiple of this. If epochs differ in
        # length, their mean length at an epoch's end makes that come out right.
        length = self.iters_per_epoch
        if length is not None and self.epoch_start == self.epoch * length:
            return length
        at_end = self.iteration == self.epoch_start and self.epoch
        return Fraction(self.iteration, self.epoch) if at_end else sys.maxsize
