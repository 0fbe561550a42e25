"""Read the batches of any loader, one pass at a time."""

import dataclasses
import multiprocessing
import time
from collections.abc import Iterator
from typing import Any

from ppx_hooks._support.internals import data_loader
from ppx_hooks._support.rng import Generators, State, owned_generators
from ppx_hooks.data import loaders, shield
from ppx_hooks.data.cursor import Loaded
from ppx_hooks.data.failures import Forgiving, Tolerance
from ppx_hooks.data.fetcher import Fetcher
from ppx_hooks.data.workers import WorkerConfig, WorkerResult

_NOTHING: Any = object()


class Reader:
    """Reads a loader without changing it: a DataLoader is run as a copy with workers of its own.

    Attributes:
        tolerance: The errors for which a pass gives a `Failure`, and goes on.
        fetching: Whether the loader is running, so that a signal handler may raise into it.
        num_workers: The workers of the open pass.
        has_workers: Whether the next pass will use persistent workers that are running.
        inner_loaders: The DataLoaders inside the loader. Their workers report nothing.
        worker_random: By worker, the random state that it last reported.
        last: The result that came last from a worker.
        made: By worker, the batches that it has given in this pass.
        rereads: What the workers have reported at their ends of it.
        late: The saved state of generators that the loader has yet to make.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._is_data_loader = loaders.is_data_loader(loader)
        self.tolerance: Tolerance | None = None
        self.fetching = self.has_workers = False
        self.inner_loaders: list[Any] = []
        self.late: State = {}
        self._running: Any = None
        self._iterator: Iterator[Any] | None = None
        self._fetcher: Any = None
        self._clock: Any = None
        self._waited = 0.0
        self.configure(WorkerConfig())

    def configure(self, config: WorkerConfig, num_workers: int | None = None) -> None:
        """Have the next pass begin with new workers, by default as many as the script asks for."""
        self._end_own_workers()
        self._config = config
        self.num_workers = self.wanted_workers if num_workers is None else num_workers
        self.worker_random: dict[int, State] = {}

    @property
    def wanted_workers(self) -> int:
        """The workers that the script asks for."""
        return self._loader.num_workers if self._is_data_loader else 0

    @property
    def is_persistent(self) -> bool:
        """Whether the loader is a DataLoader whose workers last from pass to pass."""
        return bool(self.num_workers and self._loader.persistent_workers)

    @property
    def is_open(self) -> bool:
        """Whether a pass has begun, and can go on."""
        return self._iterator is not None

    @property
    def seconds(self) -> float:
        """About how long it would take to read again all that has been read."""
        workers = self.num_workers or sum(loader.num_workers for loader in self.inner_loaders)
        return max(self._waited, self._clock.value / workers if self._clock and workers else 0.0)

    def start(self, **options: Any) -> None:
        """Begin a pass. `options` replace attributes of a DataLoader, such as its sampler."""
        self._end_stream()
        self.inner_loaders = [] if self.num_workers else loaders.inner_loaders(self._loader)
        if (self.num_workers or self.inner_loaders) and self._clock is None:
            self._clock = multiprocessing.RawValue("d")
        self.made: dict[int, int] = {}
        self.rereads: set[str | None] = set()
        self._is_first, self.fetching = True, True
        try:
            with self._shielding_inner_workers():
                self._iterator = (
                    self._start_loader(options) if self._is_data_loader else self._iter()
                )
        finally:
            self.fetching = False

    def _shielding_inner_workers(self) -> Any:
        own = self._config
        config = WorkerConfig({}, own.rank, own.reseeds, sends_results=False, clock=self._clock)
        return shield.shielded(self.inner_loaders, config)

    def _iter(self) -> Iterator[Loaded]:
        batches = iter(self._loader)
        if self.tolerance is None:
            return map(Loaded, batches)
        forgiving = Forgiving(lambda _: next(batches), self.tolerance, None, is_stream=True)
        return iter(lambda: Loaded(forgiving(None)), None)

    def _start_loader(self, options: dict[str, Any]) -> Iterator[Any]:
        loader = self._loader
        if not self.has_workers:
            # A loader with a state of its own is run itself, since the script may ask it for that.
            self._running = loader if loaders.has_state(loader) else data_loader.copy_with(loader)
        options["num_workers"] = self.num_workers
        if self.num_workers:
            # A place in the data is a number of batches, which means nothing in a racing order.
            options |= {"prefetch_factor": loader.prefetch_factor or 2, "in_order": True}
            config = dataclasses.replace(self._config, tolerance=self.tolerance, clock=self._clock)
            with data_loader.swapped(self._running, **options):
                results = shield.start(self._running, config)
            self.has_workers = self.is_persistent
            return results
        with data_loader.swapped(self._running, **options, timeout=0, persistent_workers=False):
            iterator: Iterator[Any] = iter(self._running)
        self._fetcher = fetcher = data_loader.fetcher_of(iterator)
        fetcher.fetch = Fetcher(fetcher, self.tolerance, self._restore_late if self.late else None)
        return iterator

    def _restore_late(self) -> None:
        # A stream has drawn from its own by the time that its first batch is collated.
        prefix = "loader" if loaders.is_map_style(self._loader) else "loader.collate_fn"
        late = {name: state for name, state in self.late.items() if name.startswith(prefix)}
        Generators(owned_generators(self._loader, "loader")).restore(late)
        self.late = {}

    def fetch(self) -> Loaded | None:
        """Return the next batch, or None at the end of the pass."""
        began, self.fetching = time.perf_counter(), True
        try:
            if not self._is_first:
                return self._next()
            self._is_first = False
            with self._shielding_inner_workers():  # A generator starts them only now.
                return self._next()
        finally:
            self.fetching = False
            self._waited += time.perf_counter() - began

    def _next(self) -> Loaded | None:
        assert self._iterator is not None
        if not self.num_workers:
            return next(self._iterator, None)
        while (result := next(self._iterator, _NOTHING)) is not _NOTHING:
            if not isinstance(result, WorkerResult):  # The script had started these workers itself.
                result = WorkerResult(Loaded(result))
            self.last = result
            if result.random:  # It is a new dict, because places hold the old one.
                self.worker_random = {**self.worker_random, result.worker: result.random}
            if result.loaded is not None:
                self.made[result.worker] = result.made
                return result.loaded
            self.rereads.add(result.reread)
        return None

    def detach(self) -> None:
        """Keep the workers, but let go of the script's loader, so that it can be collected."""
        self._loader = self._running

    def _end_stream(self) -> None:
        # The fetcher refers to itself, so its stream would wait for the garbage collector.
        if self._fetcher is not None:
            data_loader.end_stream(self._fetcher)
        self._fetcher = self._iterator = None

    def _end_own_workers(self) -> None:
        if self._running is not None and self.num_workers:
            data_loader.drop_workers(self._running)
            data_loader.end_workers(self._iterator)
        self._end_stream()
        self._running, self.has_workers = None, False

    def close(self) -> None:
        """End the pass and the workers."""
        self._end_own_workers()
        # The garbage collector would close their queues first, and then await each for 5 seconds.
        for inner in self.inner_loaders:
            if inner.persistent_workers:
                data_loader.drop_workers(inner)
