"""Start passes over any loader, and learn from it how many samples each batch holds."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from ppx_hooks._support.internals import data_loader
from ppx_hooks._support.rng import State
from ppx_hooks.data import shield
from ppx_hooks.data.failures import Forgiving, Tolerance, forgive
from ppx_hooks.data.loaders import has_state, is_data_loader, is_map_style, is_ready_made, length_of
from ppx_hooks.data.workers import Briefing, CountingCollate, Parcel


class _CountingSampler:
    """A batch sampler that notes how many indices it last gave."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.size: int | None = None

    def __iter__(self) -> Iterator[Any]:
        return map(self._count, self._sampler)

    def _count(self, indices: Any) -> Any:
        self.size = length_of(indices)
        return indices


class Reader:
    """Reads a loader without changing it: a DataLoader is run as a copy with workers of its own.

    Attributes:
        size: The samples that were collated into the last batch, if that can be known.
        worker_random: By worker, the random state that came with its last report.
        worker_checksum: The checksum of the attributes that worker 0 last reported.
        num_workers: The workers of the open pass.
        hidden: The DataLoaders inside the loader, whose workers send no reports.
        is_started: Whether the next pass will use persistent workers that are running.
        tolerance: The errors for which a pass gives a `Failure`, and goes on.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._is_data_loader = is_data_loader(loader)
        self.hidden = shield.HiddenLoaders(Briefing())
        self._running: Any = None
        self._fetcher: Any = None  # One that forgives refers to itself, and so is collected late.
        self._with_workers: Iterator[Any] | None = None
        self._counter: CountingCollate | _CountingSampler | None = None
        self.size: int | None = None
        self.tolerance: Tolerance | None = None
        # A batch may be handed out a few fetches later, so its samples are found by its identity.
        self._samples: collections.deque[tuple[int, Any]] = collections.deque(maxlen=4)
        self.restart(Briefing())

    def restart(self, briefing: Briefing, num_workers: int | None = None, **options: Any) -> None:
        """Have the next pass begin with new workers, on a loader with these `options` changed."""
        self.close()
        self.worker_random: dict[int, State] = {}
        self.worker_checksum: int | None = None
        self._briefing = self.hidden.briefing = briefing
        self.num_workers = self.wanted_workers if num_workers is None else num_workers
        self._options = options

    @property
    def wanted_workers(self) -> int:
        """The workers that the script asks for."""
        return self._loader.num_workers if self._is_data_loader else 0

    @property
    def is_persistent(self) -> bool:
        """Whether the loader is a DataLoader whose workers last from pass to pass."""
        return bool(self.num_workers and self._loader.persistent_workers)

    def start(self) -> Iterator[Any]:
        """Begin a pass."""
        loader: Iterable[Any] = self._loader
        if not (self.num_workers or is_ready_made(loader) or is_map_style(loader)):
            self.hidden.watch()  # A stream may read a DataLoader of its own.
        if not self._is_data_loader:
            if self.tolerance is None:
                return iter(loader)
            rest = iter(loader)
            fetch = Forgiving(lambda _: next(rest), self.tolerance, None, is_stream=True)
            return map(fetch, itertools.repeat(None))
        if self._running is None or not self.is_persistent:
            # A loader with a state of its own is run itself, since the script may ask it for that.
            self._running = loader if has_state(loader) else data_loader.copy_with(self._loader)
        running, options = self._running, self._settings()
        with data_loader.swapped(running, **options):
            briefing = dataclasses.replace(self._briefing, parcels=True, tolerance=self.tolerance)
            batches = shield.start(running, briefing, lambda: iter(running))
        self.is_started = self.is_persistent
        if self.num_workers:
            self._with_workers = batches
            return self._unpacked(batches)
        if self.tolerance is not None:
            is_stream = not is_map_style(loader)
            self._fetcher = data_loader.fetcher_of(batches)
            forgiving = forgive(self._fetcher, self.tolerance, is_stream)
            batches = batches if is_stream else self._with_samples(batches, forgiving)
        return batches if self._counter is None else self._counted(batches, self._counter)

    def _settings(self) -> dict[str, Any]:
        loader, options = self._loader, {**self._options, "num_workers": self.num_workers}
        if self.num_workers:
            # A place in the data is a number of batches, which means nothing in a racing order.
            return options | {"prefetch_factor": loader.prefetch_factor or 2, "in_order": True}
        options |= {"timeout": 0, "persistent_workers": False}
        self._counter = self.size = None
        sampler = options.get("batch_sampler", loader.batch_sampler)
        if sampler is not None and is_map_style(loader) and not has_state(loader):
            options["batch_sampler"] = self._counter = _CountingSampler(sampler)
        elif sampler is not None:
            options["collate_fn"] = self._counter = CountingCollate(loader.collate_fn)
        return options

    def _counted(self, batches: Iterator[Any], counter: Any) -> Iterator[Any]:
        for batch in batches:
            self.size = counter.size
            yield batch

    def _with_samples(self, batches: Iterator[Any], forgiving: Forgiving) -> Iterator[Any]:
        for batch in batches:
            self._samples.appendleft((id(batch), forgiving.index))
            yield batch

    def samples_of(self, batch: Any) -> Any:
        """Return the indices of one of the latest batches, if there is a `tolerance`."""
        for identity, samples in self._samples:
            if identity == id(batch):
                return samples
        return None

    def _unpacked(self, parcels: Iterator[Any]) -> Iterator[Any]:
        for parcel in parcels:
            if not isinstance(parcel, Parcel):  # The script itself had started these workers.
                parcel = Parcel(parcel, None, 0)
            if parcel.random:  # A new dict, because marks hold the old one.
                self.worker_random = {**self.worker_random, parcel.worker: parcel.random}
            if parcel.checksum is not None and parcel.worker == 0:
                self.worker_checksum = parcel.checksum
            if parcel.samples is not None:
                self._samples.appendleft((id(parcel.batch), parcel.samples))
            if not parcel.empty:
                self.size = parcel.size
                yield parcel.batch

    def detach(self) -> None:
        """Keep the workers, but let go of the script's loader, so that it can be collected."""
        self._loader = self._running

    def close(self) -> None:
        """Let go of the workers."""
        self.hidden.stop()
        if self._running is not None and self.num_workers:
            data_loader.drop_workers(self._running)
        data_loader.end_workers(self._with_workers)
        if self._fetcher is not None:
            data_loader.end_stream(self._fetcher)
        self._running = self._with_workers = self._fetcher = None
        self.is_started = False
