"""The order of a map-style loader's indices: recorded, replayed, and dealt to ranks."""

import collections
import contextlib
import copy
import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
)

from ppx_hooks._support.generators import State, Streams
from ppx_hooks.data.loaders import is_stock, samplers_of
from ppx_hooks.data.memory import Memory
from ppx_hooks.distributed.topology import Ranks


def index_sampler(loader: DataLoader[Any]) -> Any:
    """Return the sampler whose items become batches."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def with_order(loader: DataLoader[Any], order: Iterable[Any]) -> DataLoader[Any]:
    """Return a copy of `loader` that takes its indices from `order`."""
    twin = copy.copy(loader)
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(twin).update({name: order, "_iterator": None})  # DataLoader forbids setting a sampler.
    return twin


def undivided(loader: DataLoader[Any]) -> Any | None:
    """Return the order of all ranks together, without padding, for a DistributedSampler."""
    sampler = index_sampler(loader)
    batched = type(sampler) is BatchSampler
    inner = sampler.sampler if batched else sampler
    if getattr(type(inner), "__iter__", None) is not DistributedSampler.__iter__:
        return None
    whole: Any = DistributedSampler(inner.dataset, 1, 0, inner.shuffle, inner.seed)
    whole.set_epoch(inner.epoch)
    return BatchSampler(whole, sampler.batch_size, sampler.drop_last) if batched else whole


def fewest(ranks: int, batch_size: int) -> int:
    """Return the fewest samples that make a round of their own. BatchNorm needs two a rank."""
    return ranks * min(batch_size, 2)


def deal(batches: list[Any], ranks: Ranks, spread: bool) -> list[Any]:
    """Return this rank's share: the batches go round, and every rank gets as many.

    With `spread`, the samples of the last round are shared out evenly, and join the round before
    if there are too few of them. Without, an incomplete last round is left out.
    """
    rank, size = ranks.rank, ranks.size
    if not spread or not batches:
        return batches[rank : len(batches) - len(batches) % size : size]
    last = (len(batches) - 1) // size * size
    if last and sum(map(len, batches[last:])) < fewest(size, len(batches[0])):
        last -= size
    rest = [index for batch in batches[last:] for index in batch]
    share = rest[rank * len(rest) // size : (rank + 1) * len(rest) // size]
    # Only data with fewer samples than ranks leaves a rank none. It cannot sit a step out.
    return [*batches[rank:last:size], share or rest[:1]]


class Order:
    """Stands in for a loader's sampler, and can draw the indices of a pass a second time.

    Attributes:
        divide: Whether the sampler gives the order of all ranks together.
        offset: In a pass that began on another number of ranks, the batches that those took.
        seeding: The random state from which the loader drew its workers' seed.
    """

    def __init__(
        self, loader: DataLoader[Any], streams: Streams, ranks: Ranks, divide: bool
    ) -> None:
        self._loader, self._streams, self._ranks, self.divide = loader, streams, ranks, divide
        self.sampler = index_sampler(loader)
        self.memory = Memory(loader)
        self._custom = not all(map(is_stock, samplers_of(loader))) or isinstance(self.sampler, list)
        self._prefetched = loader.num_workers * (loader.prefetch_factor or 0)
        self.seeding: State | None = None
        self.prepared: Iterator[Any] | None = None
        self.begin()

    def begin(self, offset: int = 0) -> None:
        """Forget the last pass."""
        self.offset = offset
        self._origin: State = {}
        self._drawn = self._checksum = 0
        self._ended = False
        self._recent: collections.deque[Any] = collections.deque(maxlen=self._prefetched)

    @property
    def dealt(self) -> bool:
        """Whether this pass takes a share of the order of all ranks."""
        return self.divide or self.offset > 0

    @property
    def spread(self) -> bool:
        """Whether the last round of a dealt pass is shared out, not left out."""
        drop_last = getattr(self.sampler, "drop_last", False) and not self.offset
        return self._loader.batch_sampler is not None and not drop_last

    def __iter__(self) -> Iterator[Any]:
        # A loader with workers calls this twice, and draws their seed in between. A sampler may
        # draw random numbers here or at its first index, so both moments are recorded.
        if self.prepared is not None:
            self._streams.restore(self.seeding or {})
            return self.prepared
        if self.divide:
            indices = self._record(self._share())
        else:
            self._origin = self._snapshot()
            indices = self._record(self._first_draw(iter(self.sampler)))
        if self.seeding is None and self._loader.num_workers:
            self.seeding = self._streams.capture()
        return indices

    def _snapshot(self) -> State:
        return {"random": self._streams.capture(), "memory": self.memory.capture()}

    def _first_draw(self, indices: Iterator[Any]) -> Iterator[Any]:
        self._origin["first"] = self._streams.capture()
        yield from indices

    def _share(self) -> Iterator[Any]:
        self._origin = self._ranks.from_main("the order of the data", self._snapshot())
        # Rank 0 spends its random numbers as a single process would.
        with contextlib.nullcontext() if self._ranks.is_main else self._streams.preserved():
            share = self._again()
        yield from share

    def _again(self) -> Iterator[Any]:
        """Draw the pass from its origin."""
        self.memory.restore(self._origin["memory"])
        self._streams.restore(self._origin["random"])
        whole = undivided(self._loader) if self.offset else None
        indices: Iterator[Any] = iter(self.sampler if whole is None else whole)
        self._streams.restore(self._origin.get("first", {}))
        if not self.dealt:
            return indices
        return iter(deal(list(indices)[self.offset :], self._ranks, self.spread))

    def _record(self, indices: Iterator[Any]) -> Iterator[Any]:
        remember = self._recent.append
        for index in indices:
            self._drawn += 1
            remember(index)
            if self._custom:
                self._checksum = zlib.crc32(ascii(index).encode(), self._checksum)
            yield index
        self._ended = True

    def state(self, position: int) -> State:
        """Return the place after `position` batches. Workers hold the indices of some more."""
        ahead = self._drawn - position
        return {
            "origin": self._origin,
            "offset": self.offset,
            "dealt": self.dealt,
            "drawn": self._drawn,
            "ended": self._ended,
            "checksum": self._checksum,
            "ahead": list(self._recent)[-ahead:] if ahead > 0 else [],
        }

    def replay(self, state: State) -> tuple[Iterator[Any], bool]:
        """Bring the sampler to a saved place without reading a sample.

        Returns the rest of the pass, and whether the skipped indices were the same as before.
        """
        self.begin(state["offset"])
        self._origin = state["origin"]
        indices = self._record(self._again())
        collections.deque(itertools.islice(indices, state["drawn"] + state["ended"]), maxlen=0)
        same = self._checksum == state["checksum"]
        self._checksum = state["checksum"]
        self._recent.extend(state["ahead"])
        return itertools.chain(state["ahead"], indices), same
