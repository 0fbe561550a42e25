"""What runs inside a DataLoader's worker processes."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from ppx_hooks._support.internals.data_loader import end_stream, wrap_fetchers
from ppx_hooks._support.rng import GlobalGenerators, State, owned_generators
from ppx_hooks.data import attributes
from ppx_hooks.data.failures import Tolerance, forgive
from ppx_hooks.data.loaders import has_state, length_of


class Parcel(NamedTuple):
    """A batch on its way from a worker. One that is `empty` only carries the worker's state."""

    batch: Any
    size: int | None
    worker: int
    random: State | None = None
    checksum: int | None = None
    empty: bool = False
    samples: Any = None


class CountingCollate:
    """A ``collate_fn`` that notes how many samples it was last given."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self._collate = collate
        self.size: int | None = None

    def __call__(self, samples: Any) -> Any:
        self.size = len(samples) if isinstance(samples, list) else None
        return self._collate(samples)


def diverge(entropy: tuple[int, ...], shared: Collection[str]) -> None:
    """Give this rank random numbers of its own, except from the global generators in `shared`."""
    GlobalGenerators().seed(*entropy, leave=shared)


@dataclasses.dataclass
class Briefing:
    """What the workers of one loader are to do besides loading. It is their ``worker_init_fn``.

    Attributes:
        parcels: Whether to send each batch in a `Parcel`.
        report_random: Whether each parcel carries the generators that have been drawn from.
        report_passes: Whether a stream's first and last parcels describe the worker's state.
        random: By pass of the workers and by worker, the random state to begin that pass with.
        skips: By pass, how many workers answer their first request with an empty parcel.
        rank: Not 0 if other ranks' workers have the same seeds, from which these must differ.
        shared: The generators that must stay alike on all ranks up to a stream's first batch, and
            those that must stay alike throughout.
        repeat: Whether every pass begins as the first did, like that of a new worker.
        task: A function of the dataset and ``collate_fn``, whose result replaces the batches.
        tolerance: If given, such errors give a `Failure`, and parcels name their samples.
        init: The loader's own ``worker_init_fn``.
    """

    parcels: bool = False
    report_random: bool = False
    report_passes: bool = False
    random: dict[int, dict[int, State]] = dataclasses.field(default_factory=dict)
    skips: dict[int, int] = dataclasses.field(default_factory=dict)
    rank: int = 0
    shared: tuple[Collection[str], Collection[str]] = ((), ())
    repeat: bool = False
    task: Callable[[Any, Any], Any] | None = None
    tolerance: Tolerance | None = None
    init: Callable[[int], None] | None = None

    def __call__(self, number: int) -> None:
        worker = _Worker(self)
        wrap_fetchers(worker.begin_pass)
        if self.rank:
            diverge((worker.seed, self.rank), self.shared[0] if worker.is_stream else ())
        if self.init is not None:
            self.init(number)


class _Worker:
    """Carries out a briefing. It takes the place of torch's fetcher, which it calls."""

    def __init__(self, briefing: Briefing) -> None:
        info = get_worker_info()
        assert info is not None
        self._briefing, self._number, self._dataset = briefing, info.id, info.dataset
        self.seed, self.is_stream = info.seed, isinstance(info.dataset, IterableDataset)
        self._pass = -1

    def begin_pass(self, make_fetcher: Callable[[], Any], collate: Any, is_batched: bool) -> Any:
        briefing = self._briefing
        if briefing.task is not None:
            return _Task(briefing.task, self._dataset, collate)
        self._pass += 1
        if not self._pass:
            self._collate = collate
            self._find_generators()
            self._at_first = self._generators.snapshot()
            self._undo = self._new_undo() if briefing.repeat else None
        elif self._undo is not None:
            end_stream(self._fetcher)
            self._undo()
            self._generators.restore(self._at_first)
        saved = briefing.random.get(self._pass, {}).get(self._number, {})
        if saved.keys() - self._generators.names:
            attributes.make_generators(self._dataset, collate, is_batched)
            self._find_generators()
        self._generators.restore(saved)
        self._skip = self._number < briefing.skips.get(self._pass, 0)
        self._batches, self._ended = 0, False
        # torchdata reads the fetcher's attributes, so the fetcher stays and its method is replaced.
        self._fetcher: Any = make_fetcher()
        fetcher = self._fetcher
        self._counter = CountingCollate(collate)
        if self.is_stream and is_batched:
            fetcher.collate_fn = self._counter
        if briefing.tolerance is not None:
            forgive(fetcher, briefing.tolerance, self.is_stream)
        self._fetch, fetcher.fetch = fetcher.fetch, self._next
        self._is_batched = is_batched
        return fetcher

    def _find_generators(self) -> None:
        self._generators = GlobalGenerators(owned_generators([self._dataset, self._collate]))

    def _new_undo(self) -> Callable[[], Any]:
        # A map-style dataset may fill a cache, which is a reason to have workers that persist.
        if self.is_stream or has_state(self._dataset):
            return attributes.Undo([self._dataset, self._collate], shared=False)
        return attributes.NewGenerators(self._dataset, self._collate)

    def _next(self, index: Any) -> Any:
        briefing = self._briefing
        if self._skip:
            self._skip = False
            return Parcel(None, None, self._number, empty=True)
        if self._ended:
            raise StopIteration
        try:
            batch = self._fetch(index)
        except StopIteration:
            if not briefing.report_passes:
                raise
            self._ended = True
            report = self._drawn_from(), attributes.checksum(self._dataset)
            return Parcel(None, None, self._number, *report, empty=True)
        self._batches += 1
        is_first = self._batches == 1
        if is_first and not briefing.repeat:  # The first batch may have made generators.
            self._find_generators()
        if is_first and briefing.rank and self.is_stream and not self._pass:
            diverge((self.seed, briefing.rank, 1), briefing.shared[1])
        if not briefing.parcels:
            return batch
        size = self._counter.size if self.is_stream or not self._is_batched else length_of(index)
        random = self._drawn_from() if briefing.report_random else None
        describe = briefing.report_passes and is_first
        checksum = attributes.checksum(self._dataset) if describe else None
        samples = None if briefing.tolerance is None or self.is_stream else index
        return Parcel(batch, size, self._number, random, checksum, samples=samples)

    def _drawn_from(self) -> State:
        """Return the generators that are no longer as the worker's seed had made them."""
        now = self._generators.snapshot().items()
        return {n: s for n, s in now if type(s) is not bytes or s != self._at_first.get(n)}


class _Task:
    """A fetcher that gives the result of one function, and then ends."""

    def __init__(self, task: Callable[[Any, Any], Any], dataset: Any, collate: Any) -> None:
        self._results = (task(dataset, collate) for _ in range(1))

    def fetch(self, index: Any) -> Any:
        return next(self._results)
