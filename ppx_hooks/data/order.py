"""The order of a map-style loader's indices: recorded, replayed, and dealt to ranks."""

import collections
import contextlib
import copy
import itertools
import pickle
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ppx_hooks import plain
from ppx_hooks.collectives import Ranks
from ppx_hooks.data.sources import is_stock, samplers_of
from ppx_hooks.random_state import State, Streams

_DATA = (int, float, list, dict, set, collections.deque, np.ndarray, torch.Tensor)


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


def _may_change(sampler: Any) -> bool:
    """Return whether a sampler has data that it, or the script, may change."""
    return not is_stock(sampler) or isinstance(sampler, WeightedRandomSampler | SubsetRandomSampler)


class Memory:
    """What samplers remember: a counter, a list shuffled in place, weights that a run adjusts."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset: object = loader.dataset
        self._samplers = list(filter(_may_change, samplers_of(loader)))
        self._at_first = self._checksums()
        self._first = self._copies(self._at_first)

    def _checksums(self) -> dict[tuple[int, str], int]:
        checksums = {}
        for n, sampler in enumerate(self._samplers):
            for name, value in getattr(sampler, "__dict__", {}).items():
                if isinstance(value, _DATA) and value is not self._dataset:
                    with contextlib.suppress(TypeError, AttributeError, pickle.PicklingError):
                        checksums[n, name] = zlib.crc32(pickle.dumps(value))
        return checksums

    def _changed(self) -> list[tuple[int, str]]:
        return [at for at, now in self._checksums().items() if now != self._at_first.get(at)]

    def _copies(self, places: Iterable[tuple[int, str]]) -> dict[tuple[int, str], Any]:
        copies = {}
        for n, name in places:
            # What cannot be saved is left to the check of the replayed order.
            with contextlib.suppress(TypeError):
                saved = plain.encode(getattr(self._samplers[n], name))
                copies[n, name] = plain.map_tensors(saved, torch.clone)
        return copies

    def capture(self) -> list[Any]:
        """Return the attributes that have changed since the script built the samplers."""
        return [[*at, value] for at, value in self._copies(self._changed()).items()]

    def restore(self, changed: list[Any]) -> None:
        """Make the attributes what they were, in place: the script may hold them too."""
        values = {at: self._first[at] for at in self._changed() if at in self._first}
        values |= {(n, name): value for n, name, value in changed if n < len(self._samplers)}
        for (n, name), saved in values.items():
            value = plain.decode(plain.map_tensors(saved, torch.clone))
            own: Any = getattr(self._samplers[n], name, None)
            is_array = isinstance(own, np.ndarray | torch.Tensor) and own.ndim > 0
            if isinstance(own, list) or (is_array and own.shape == value.shape):
                own[:] = value
            else:
                setattr(self._samplers[n], name, value)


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
