"""What runs inside a DataLoader's worker processes."""

import dataclasses
import functools
import pickle
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from ppx_hooks._support.internals import hugging_face
from ppx_hooks._support.internals.data_loader import wrap_fetchers
from ppx_hooks._support.rng import GLOBAL, GlobalGenerators, State, owned_generators, same_state
from ppx_hooks.data.cursor import Loaded
from ppx_hooks.data.failures import Failure, Tolerance
from ppx_hooks.data.fetcher import Fetcher, StatePace
from ppx_hooks.data.outline import MemoryWatch, Reread

#: By the number of batches that have been made, the global generators that then get this rank's own
#: seed. None stands for those that the last of these batches drew from.
Reseeds = dict[int, Collection[str] | None]
_COLLATOR = ".1"  # The start of the paths of its generators, which follow those of the dataset.


class WorkerStart(NamedTuple):
    """Where a worker begins a pass.

    Attributes:
        random: The state of the generators that it has drawn from.
        own: The pickled state of its stream, after `made` batches.
        idle: The requests that it answers with nothing, so that the batches keep their order.
        is_done: Whether the run has had all of its batches.
    """

    random: State = {}  # noqa: RUF012
    own: bytes | None = None
    made: int = 0
    idle: int = 0
    is_done: bool = False


class WorkerResult(NamedTuple):
    """What a worker sends for one request.

    Attributes:
        loaded: None if it only reports.
        made: The batches that it has made in this pass.
        random: Its generators after the batch, as far as it has drawn from them.
        anchor: Its stream's pickled state and its generators before the batch.
        reread: At the end of a pass, how much of that has changed the stream's attributes.
    """

    loaded: Loaded | None
    worker: int = 0
    made: int = 0
    random: State | None = None
    anchor: tuple[bytes, State] | None = None
    reread: Reread | None = None


@dataclasses.dataclass(frozen=True)
class WorkerConfig:
    """What the workers of one loader do besides loading.

    Attributes:
        starts: By pass of the workers and by worker, where that pass begins.
        rank, reseeds: How these workers come to differ from those of other ranks.
        late_rank: A number in shared memory. Once the run sets it, it takes the place of `rank`.
        sends_results: False if the batches go to code that expects nothing else.
        reports_random: Whether every result has the worker's generators.
        reports_end: Whether a pass over a stream ends with a report.
        sends_anchors: Whether a result has the stream's own state now and then.
        repeats: Whether every pass begins with the random state of the first.
        task: A function of the dataset, whose result takes the place of each batch.
        clock: A number in shared memory, to which each worker adds its seconds of loading.
    """

    starts: dict[int, dict[int, WorkerStart]] = dataclasses.field(default_factory=dict)
    rank: int = 0
    reseeds: Reseeds = dataclasses.field(default_factory=dict)
    sends_results: bool = True
    reports_random: bool = False
    reports_end: bool = False
    sends_anchors: bool = False
    repeats: bool = False
    tolerance: Tolerance | None = None
    task: Callable[[Any], Any] | None = None
    clock: Any = None
    late_rank: Any = None


def set_up_worker(config: WorkerConfig) -> None:
    """Have this worker follow `config`. Call it before the script's ``worker_init_fn``."""
    worker = _Worker(config)
    worker.reseed(before={})
    wrap_fetchers(worker.begin_pass)


class _Worker:
    def __init__(self, config: WorkerConfig) -> None:
        info = get_worker_info()
        assert info is not None
        self._config, self._number, self._seed = config, info.id, info.seed
        self._dataset: Any = info.dataset
        self._passes = self._made = 0

    def reseed(self, before: State) -> None:
        """Give generators this rank's own seed, if that is due. `before` is their state earlier."""
        config, generators = self._config, GlobalGenerators()
        rank = config.rank or (config.late_rank.value if config.late_rank is not None else 0)
        if not rank or self._made not in config.reseeds or self._passes > 1:
            return
        if (names := config.reseeds[self._made]) is None:
            now = generators.capture()
            names = [name for name in GLOBAL if not same_state(before[name], now[name])]
        generators.only(names).seed(self._seed, rank, *filter(None, [self._made]))

    def begin_pass(self, make_fetcher: Callable[[], Any], collate: Any) -> Any:
        config = self._config
        start = config.starts.get(self._passes, {}).get(self._number, WorkerStart())
        self._collate = collate
        self._find_generators()
        if not self._passes:
            self._at_first = self._generators.capture()
        self._generators.restore(self._at_first if config.repeats else start.random)
        self._passes += 1
        self._made, self._idle, self._is_done = start.made, start.idle, start.is_done
        self._is_first, self._has_ended, self._has_failed = True, False, False
        self._pace, self._watch = StatePace(), None
        if config.reports_end:
            self._watch = MemoryWatch(self._dataset, [self._dataset] * config.sends_anchors)
        if start.own is not None:
            self._dataset.load_state_dict(pickle.loads(start.own))
        late = {n: state for n, state in start.random.items() if n not in self._generators.names}
        if isinstance(self._dataset, IterableDataset):  # Its own generators are its own concern.
            late = {name: state for name, state in late.items() if name.startswith(_COLLATOR)}
        restore_late = functools.partial(self._restore_late, late) if late else None
        # torchdata reads the fetcher's attributes, so the fetcher stays and its method is replaced.
        fetcher = make_fetcher()
        self._fetcher = Fetcher(fetcher, config.tolerance, restore_late)
        fetcher.fetch = self._answer
        return fetcher

    def _find_generators(self) -> None:
        self._generators = GlobalGenerators(owned_generators([self._dataset, self._collate]))

    def _restore_late(self, state: State) -> None:
        self._find_generators()
        self._generators.restore(state)

    def _answer(self, index: Any) -> Any:
        config = self._config
        if config.task is not None:
            return config.task(self._dataset)
        if self._idle:
            self._idle -= 1
            return WorkerResult(None, self._number)
        if self._has_ended:
            raise StopIteration
        anchor = self._anchor()
        try:
            loaded = self._load(index)
            while self._is_done:  # The stream and the generators must get to the end of the pass.
                self._load(index)
        except StopIteration:
            if self._watch is None:
                raise
            self._has_ended = True
            reread = self._watch.look("whole")
            return WorkerResult(None, self._number, self._made, self._drawn(), reread=reread)
        if not config.sends_results:
            return loaded.batch
        # The run must learn of a generator that a batch has made, since it cannot be put back.
        is_reported = config.reports_random or (config.repeats and self._made == 1)
        random = self._drawn() if is_reported else None
        return WorkerResult(loaded, self._number, self._made, random, anchor)

    def _load(self, index: Any) -> Loaded:
        config, began = self._config, time.perf_counter()
        before = self._generators.capture() if self._made + 1 in config.reseeds else {}
        try:
            loaded = self._fetcher(index)
        finally:
            if self._is_first and isinstance(self._dataset, IterableDataset):
                hugging_face.forget_loaded_states([self._dataset])
        self._made, self._has_failed = self._made + 1, type(loaded.batch) is Failure
        if self._is_first:
            self._is_first = False
            self._find_generators()
            if self._watch is not None:
                self._watch.look("first")
        self.reseed(before)
        if config.clock is not None:
            config.clock.value += time.perf_counter() - began
        return loaded

    def _anchor(self) -> tuple[bytes, State] | None:
        # Before its first sample a stream may show its last pass. After a failure it has read on.
        if not self._config.sends_anchors or self._is_first or self._has_failed:
            return None
        own = self._pace.take(self._dataset, pickle.dumps) if self._pace.is_due() else None
        if own is None:
            return None
        self._pace.add_cost(3e-4 + 2e-9 * len(own))  # The run receives it, and digests the batch.
        return own, self._drawn()

    def _drawn(self) -> State:
        """Return the generators that are no longer as the worker's seed had made them."""
        now = self._generators.capture().items()
        return {
            name: state for name, state in now if not same_state(state, self._at_first.get(name))
        }
