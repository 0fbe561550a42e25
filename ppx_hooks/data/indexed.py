"""Resume a plain map-style DataLoader without reading the samples that are skipped."""

import itertools
import math
import pickle
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from ppx_hooks._support.generators import State
from ppx_hooks.data import workers
from ppx_hooks.data.loaders import is_map_style, length_of, set_epoch
from ppx_hooks.data.order import Order, fewest, undivided, with_order
from ppx_hooks.data.sources import Source
from ppx_hooks.distributed.topology import Ranks


def is_plain(loader: Any) -> bool:
    """Return whether `loader` is map-style and iterates as torch's DataLoader does."""
    return is_map_style(loader) and type(loader).__iter__ is DataLoader.__iter__


class IndexedSource(Source):
    """Runs a copy of the loader with a recording sampler. The user's loader is not changed."""

    kind = "indexed"

    def __init__(self, loader: DataLoader[Any], ranks: Ranks, divide: bool) -> None:
        super().__init__(loader)
        self._ranks = ranks
        self._order = Order(loader, self.streams, ranks, divide)
        self._twin: DataLoader[Any] | None = None
        self._workers: dict[int, bytes] = {}

    def length(self) -> int | None:
        batches, size = length_of(self.loader), self._ranks.size
        if batches is None or not self._order.divide:
            return batches
        if not self._order.spread:
            return batches // size
        rounds, sampler = math.ceil(batches / size), self._order.sampler
        if type(sampler) is BatchSampler and rounds > 1:
            left = len(sampler.sampler) - (rounds - 1) * size * sampler.batch_size  # type: ignore[arg-type]
            rounds -= left < fewest(size, sampler.batch_size)
        return rounds

    def certain(self) -> int:
        return 0 if self.rearranged() else super().certain()

    def rearranged(self) -> bool:
        return self._order.offset > 0

    def open(self, epoch: int) -> Iterator[Any]:
        self.set_epoch(epoch)
        self._order.begin()
        if self._twin is None or not self.loader.persistent_workers:
            self._order.seeding, self._workers = None, {}
            self._build(fillers=0)
        return self._start_pass(fillers=0)

    def state(self, position: int) -> State:
        return {
            **self._order.state(position),
            "read": position,
            "seeding": self._order.seeding,
            "workers": {worker: pickle.loads(state) for worker, state in self._workers.items()},
            "num_workers": self.loader.num_workers,
        }

    def rest(self) -> State:
        return {**self.state(0), "origin": {}, "ahead": []}

    def memory(self) -> Any:
        return self._order.memory.capture()

    def recall(self, memory: Any) -> None:
        self._order.memory.restore(memory)

    def reopen(self, epoch: int, state: State) -> Iterator[Any]:
        self.set_epoch(epoch)
        indices, same = self._order.replay(state)
        if not same:
            self.doubt = (
                f"{type(self._order.sampler).__name__} gave other indices when it was replayed",
                "Have it draw the whole order before its first index, or give it a seeded "
                "generator of its own as an attribute.",
            )
        # Batch n must reach worker n % num_workers, and a new loader starts with worker 0. So the
        # workers before it get a filler: a copy of the next index, whose result is dropped.
        fillers = state["read"] % (self.loader.num_workers or 1)
        head = list(itertools.islice(indices, 1)) if fillers else []
        indices = itertools.chain(head * (fillers + 1), indices)
        return self._revive(epoch, state, indices, fillers if head else 0)

    def prepare(self, epoch: int, state: State) -> None:
        if self.loader.persistent_workers:
            self._revive(epoch, state, iter(()), fillers=0)

    def resized(self, state: State, before: int) -> State | None:
        was_whole = state["dealt"] or before == 1
        is_whole = self._order.divide or self._ranks.size == 1
        if not (was_whole and is_whole) and undivided(self.loader) is None:
            return None
        return {
            **state,
            **{"offset": state["offset"] + state["read"] * before, "read": 0, "drawn": 0},
            **{"ended": False, "checksum": 0, "ahead": [], "seeding": None, "workers": {}},
        }

    def close(self) -> None:
        self._twin = None

    def _revive(
        self, epoch: int, state: State, indices: Iterator[Any], fillers: int
    ) -> Iterator[Any]:
        """Start workers as they were, on the given indices."""
        if state["num_workers"] != self.loader.num_workers:
            self.doubt = (
                f"num_workers was {state['num_workers']} and is {self.loader.num_workers}",
                "The order of the samples is kept; put it back to keep their augmentation too.",
            )
        self._order.seeding, self._order.prepared = state["seeding"], indices
        self._workers = {worker: pickle.dumps(saved) for worker, saved in state["workers"].items()}
        self._build(fillers)
        if self.loader.persistent_workers:  # They keep the dataset as it was in the first epoch.
            set_epoch(self.loader.dataset, 0)
        batches = self._start_pass(fillers)
        if self.loader.persistent_workers:
            set_epoch(self.loader.dataset, epoch)
        self._order.prepared = None
        return batches

    def _build(self, fillers: int) -> None:
        self._twin = twin = with_order(self.loader, self._order)
        if twin.num_workers:
            states = {worker: pickle.loads(state) for worker, state in self._workers.items()}
            rank = self._ranks.rank if self._order.divide and twin.generator is not None else 0
            courier = workers.Courier(twin.collate_fn, twin.worker_init_fn, states, rank, fillers)
            twin.collate_fn, twin.worker_init_fn = courier, courier.enter

    def _start_pass(self, fillers: int) -> Iterator[Any]:
        assert self._twin is not None
        iterator = workers.start(self._twin)
        if not self._twin.num_workers:
            return iterator
        for _ in range(fillers):
            next(iterator)
        return self._unpack(iterator)

    def _unpack(self, parcels: Iterator[workers.Parcel]) -> Iterator[Any]:
        for batch, worker, state in parcels:
            if state is not None:
                self._workers[worker] = state
            yield batch
