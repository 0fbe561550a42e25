"""Read the batches of any loader, one pass at a time."""

import contextlib
import dataclasses
import multiprocessing
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ppx_hooks._support.internals import data_loader
from ppx_hooks._support.rng import HeldGenerators, State
from ppx_hooks.data import loaders, outline, shield
from ppx_hooks.data.anchors import Anchor
from ppx_hooks.data.cursor import Loaded
from ppx_hooks.data.failures import Forgiving, Tolerance
from ppx_hooks.data.fetcher import Fetcher
from ppx_hooks.data.workers import Shared, WorkerConfig, WorkerResult


class _Indices:
    """A sampler whose indices can be replaced, since persistent workers keep their first one."""

    source: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source)


class Reader:
    """Reads a loader without changing it: a DataLoader is run as a copy with workers of its own.

    Attributes:
        tolerance: The errors for which a pass gives a `Failure`, and goes on.
        fetching: Whether the loader is running, so that a signal handler may raise into it.
        num_workers: The workers of the open pass.
        has_workers: Whether the next pass will use persistent workers that are running.
        inner_loaders: The DataLoaders inside the loader. Their workers report nothing.
        worker_random, made, anchors: By worker, what it last reported. Places hold these dicts, so
            they are replaced and never changed.
        reread: What the workers have reported at their ends of the pass.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self._is_data_loader = loader, loaders.is_data_loader(loader)
        self.tolerance: Tolerance | None = None
        self.fetching = self.has_workers = False
        self.inner_loaders: list[Any] = []
        self._indices = _Indices()
        self._running: Any = None
        self._iterator: Any = None
        self._fetcher: data_loader.TorchFetcher | None = None
        self._shared: Any = None
        self._waited = 0.0
        self.configure(WorkerConfig())

    def configure(
        self, config: WorkerConfig, num_workers: int | None = None, rank: int = 0
    ) -> None:
        """Have the next pass begin with new workers, by default as many as the script asks for."""
        self._end_own_workers()
        self._config, self._rank = config, rank
        self.num_workers = self.wanted_workers if num_workers is None else num_workers
        self.worker_random: dict[int, State] = {}

    def tell_rank(self, rank: int) -> None:
        """Give the workers a rank, for the `reseeds` that they have not come to yet."""
        self._rank = self._shared.rank = rank

    @property
    def wanted_workers(self) -> int:
        """The workers that the script asks for."""
        return self._loader.num_workers if self._is_data_loader else 0

    @property
    def all_workers(self) -> int:
        """The workers of the open pass, or else those of the loaders inside it."""
        return self.num_workers or sum(loader.num_workers for loader in self.inner_loaders)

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
        in_workers = self._shared.seconds / (self.all_workers or 1) if self._shared else 0.0
        return max(self._waited, in_workers)

    def start(
        self, generators: HeldGenerators, indices: Iterable[Any] | None = None, **options: Any
    ) -> None:
        """Begin a pass. `indices` replace a DataLoader's sampler, and `options` its attributes."""
        self._end_stream()
        self.made: dict[int, int] = {}
        self.anchors: dict[int, Anchor] = {}
        self.reread: outline.Reread | None = None
        self.inner_loaders = [] if self.num_workers else loaders.inner_loaders(self._loader)
        if self.all_workers:
            self._shared = self._shared or multiprocessing.RawValue(Shared)
            self.tell_rank(self._rank)
        if indices is not None:
            self._indices.source = indices
            options[loaders.sampler_attribute(self._loader)] = self._indices
        with self._starting():
            self._is_first = True
            self._iterator = (
                self._run(generators, options) if self._is_data_loader else self._iter()
            )

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        """Run the loader in a block in which those inside it may start their workers."""
        config = WorkerConfig({}, self._config.reseeds, sends_results=False, shared=self._shared)
        self.fetching = True
        try:
            with shield.shielded(self.inner_loaders, config):
                yield
        finally:
            self.fetching = False

    def _iter(self) -> Iterator[Loaded]:
        batches = iter(self._loader)
        if self.tolerance is None:
            return map(Loaded, batches)
        forgiving = Forgiving(lambda _: next(batches), self.tolerance, None, is_stream=True)
        return iter(lambda: Loaded(forgiving(None)), None)

    def _run(self, generators: HeldGenerators, options: dict[str, Any]) -> Iterator[Any]:
        loader, options["num_workers"] = self._loader, self.num_workers
        if not self.has_workers:
            # A loader with a state of its own is run itself, since the script may ask it for that.
            self._running = loader if loaders.has_state(loader) else data_loader.copy_with(loader)
        if self.num_workers:
            # A place in the data is a number of batches, which means nothing in a racing order.
            options |= {"prefetch_factor": loader.prefetch_factor or 2, "in_order": True}
            config = dataclasses.replace(
                self._config, tolerance=self.tolerance, shared=self._shared
            )
            with data_loader.swapped(self._running, **options):
                results = shield.start(self._running, config)
            self.has_workers = self.is_persistent
            return results
        with data_loader.swapped(self._running, **options, timeout=0, persistent_workers=False):
            iterator: Iterator[Any] = iter(self._running)
        self._fetcher = data_loader.fetcher_of(iterator)
        self._fetcher.answer_with(Fetcher(self._fetcher, self.tolerance, generators))
        return iterator

    def fetch(self) -> Loaded | None:
        """Return the next batch, or None at the end of the pass."""
        began, self.fetching = time.perf_counter(), True
        try:
            if not self._is_first:
                return self._next()
            self._is_first = False
            with self._starting():  # A generator runs its first line only now.
                return self._next()
        finally:
            self.fetching = False
            self._waited += time.perf_counter() - began

    def _next(self) -> Loaded | None:
        if not self.num_workers:
            return next(self._iterator, None)
        while (result := self._receive()) is not None and result.loaded is None:
            pass
        return result and result.loaded

    def _receive(self) -> WorkerResult | None:
        try:
            result = next(self._iterator)
        except StopIteration:
            return None
        if not isinstance(result, WorkerResult):  # The script had started these workers itself.
            return WorkerResult(Loaded(result))
        self.made = self.made | {result.worker: result.made}
        self.reread = outline.longest(self.reread, result.reread)
        if result.random:
            self.worker_random = self.worker_random | {result.worker: result.random}
        if result.anchor:
            self.anchors = self.anchors | {result.worker: result.anchor}
        return result

    def await_workers(self) -> None:
        """Take the first answer of each worker, which must be idle. It raises what they have."""
        for _ in range(self.num_workers):
            self._receive()

    def detach(self) -> None:
        """Keep the workers, but let go of the script's loader, so that it can be collected."""
        self._loader, self._indices.source = self._running, ()

    def _end_stream(self) -> None:
        # The fetcher refers to itself, so its stream would wait for the garbage collector.
        if self._fetcher is not None:
            self._fetcher.end_stream()
        self._fetcher = self._iterator = None

    def _end_own_workers(self) -> None:
        if self._running is not None and self.num_workers:
            data_loader.drop_workers(self._running)
            data_loader.end_workers(self._iterator)
        self._end_stream()
        self._running, self.has_workers, self._indices.source = None, False, ()

    def close(self) -> None:
        """End the pass and the workers."""
        self._end_own_workers()
        # The garbage collector would close their queues first, and then await each for 5 seconds.
        for inner in self.inner_loaders:
            if inner.persistent_workers:
                data_loader.drop_workers(inner)
