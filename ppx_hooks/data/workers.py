"""What runs inside a DataLoader's worker processes."""

import ctypes
import dataclasses
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from ppx_hooks._support.internals import hugging_face
from ppx_hooks._support.internals.data_loader import TorchFetcher, wrap_fetchers
from ppx_hooks._support.rng import GlobalGenerators, HeldGenerators, State, drawn_between
from ppx_hooks._support.serialization.as_bytes import from_bytes
from ppx_hooks.data.anchors import Anchor, AnchorTaker, read_on
from ppx_hooks.data.cursor import Loaded
from ppx_hooks.data.failures import Tolerance
from ppx_hooks.data.fetcher import Fetcher
from ppx_hooks.data.outline import MemoryWatch, Reread

#: By the number of batches that have been made, the global generators that then get this rank's own
#: seed. None stands for those that the last of these batches drew from.
Reseeds = dict[int, Collection[str] | None]


class Shared(ctypes.Structure):
    """The run's rank, which it may tell late, and the seconds that its workers have loaded."""

    _fields_ = [("rank", ctypes.c_int), ("seconds", ctypes.c_double)]


class WorkerStart(NamedTuple):
    """Where a worker begins a pass.

    Attributes:
        random: The state of the generators that it has drawn from.
        made: The batches that the run has had from it. With an `anchor`, it reads on to there.
        idle: The requests that it answers with nothing, so that the batches keep their order.
    """

    random: State = {}  # noqa: RUF012
    made: int = 0
    idle: int = 0
    anchor: Anchor | None = None


class WorkerResult(NamedTuple):
    """What a worker sends for one request.

    Attributes:
        loaded: None if it only reports.
        made: The batches that it has made in this pass.
        random: Its generators, as far as it has drawn from them.
        reread: At the end of a pass, how much of that has changed the stream's attributes.
    """

    loaded: Loaded | None
    worker: int = 0
    made: int = 0
    random: State | None = None
    anchor: Anchor | None = None
    reread: Reread | None = None


@dataclasses.dataclass(frozen=True)
class WorkerConfig:
    """What the workers of one loader do besides loading.

    Attributes:
        starts: By pass of the workers and by worker, where that pass begins.
        reseeds: How these workers come to differ from those of rank 0.
        watches: Whether a pass over a stream ends with a report of what it has changed.
        repeats: Whether every pass begins with the random state of the first.
        sends_results: False if the batches go to code that expects nothing else.
        task: A function of the dataset, whose result takes the place of each batch.
    """

    starts: dict[int, dict[int, WorkerStart]] = dataclasses.field(default_factory=dict)
    reseeds: Reseeds = dataclasses.field(default_factory=dict)
    watches: bool = False
    sends_anchors: bool = False
    repeats: bool = False
    sends_results: bool = True
    task: Callable[[Any], Any] | None = None
    tolerance: Tolerance | None = None
    shared: Any = None


class LoaderWorker:
    """Has this process follow `config`. Make it before the script's ``worker_init_fn`` runs."""

    def __init__(self, config: WorkerConfig) -> None:
        info = get_worker_info()
        assert info is not None
        self._config, self._number, self._seed = config, info.id, info.seed
        self._dataset: Any = info.dataset
        self._passes = self._made = 0
        self._reseed(before={})
        wrap_fetchers(self._begin_pass)

    def _reseed(self, before: State) -> None:
        """Give generators this rank's own seed, if that is due. `before` is their state earlier."""
        config, generators = self._config, GlobalGenerators()
        if self._made in config.reseeds and config.shared.rank and self._passes <= 1:
            if (names := config.reseeds[self._made]) is None:
                names = drawn_between(before, generators.capture())
            generators.only(names).seed(self._seed, config.shared.rank, *filter(None, [self._made]))

    def _begin_pass(self, collate: Any, make_fetcher: Callable[[], TorchFetcher]) -> TorchFetcher:
        config, dataset = self._config, self._dataset
        start = config.starts.get(self._passes, {}).get(self._number, WorkerStart())
        self._generators = HeldGenerators({"dataset": dataset, "collate_fn": collate})
        if not self._passes:
            self._at_first = self._generators.all.capture()
        self._generators.restore(self._at_first if config.repeats else start.random)
        self._passes += 1
        self._start, self._made, self._idle = start, start.made, start.idle
        self._is_first, self._has_ended = True, False
        self._taker = AnchorTaker(dataset, lambda: {"random": self._drawn()}, witnesses=1)
        skip = [dataset] if config.sends_anchors else []
        self._watch = MemoryWatch(dataset, skip) if config.watches else None
        if start.anchor is not None and "own" in start.anchor:
            dataset.load_state_dict(from_bytes(start.anchor["own"]))
        inner = make_fetcher()
        self._fetcher = Fetcher(inner, config.tolerance, self._generators)
        inner.answer_with(self._answer)
        return inner

    def _answer(self, index: Any) -> Any:
        config, start = self._config, self._start
        if config.task is not None:
            return config.task(self._dataset)
        if start.anchor is not None:
            self._made, self._start = start.anchor["index"], WorkerStart()
            read_on(start.anchor, start.made, lambda _: self._load(index))
        if self._idle:
            self._idle -= 1
            return WorkerResult(None, self._number, self._made)
        if config.sends_anchors:
            loaded, anchor = self._taker.around(self._made, lambda: self._load(index))
        else:
            loaded, anchor = self._load(index), None
        if loaded is None:
            return self._report_end()
        if not config.sends_results:
            return loaded.batch
        return WorkerResult(loaded, self._number, self._made, self._drawn(), anchor)

    def _report_end(self) -> WorkerResult:
        watch, self._watch = self._watch, None
        if watch is None:
            raise StopIteration
        return WorkerResult(
            None, self._number, self._made, self._drawn(), None, watch.look("whole")
        )

    def _load(self, index: Any) -> Loaded | None:
        config, began = self._config, time.perf_counter()
        before = GlobalGenerators().capture() if self._made + 1 in config.reseeds else {}
        try:
            loaded = None if self._has_ended else self._fetcher(index)
        except StopIteration:
            loaded = None
        if self._is_first:
            self._is_first = False
            self._generators.find()
            if isinstance(self._dataset, IterableDataset):
                hugging_face.forget_loaded_states([self._dataset])
            if self._watch is not None:
                self._watch.look("first")
        self._has_ended = loaded is None
        if loaded is not None:
            self._made += 1
            self._reseed(before)
        config.shared.seconds += time.perf_counter() - began
        return loaded

    def _drawn(self) -> State:
        """Return the generators that are no longer as the worker's seed had made them."""
        return drawn_between(self._at_first, self._generators.all.capture())
