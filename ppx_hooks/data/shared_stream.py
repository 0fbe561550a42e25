"""A stream or a list on several ranks."""

import collections
import math
from typing import Any

import torch

from ppx_hooks._support.rng import GLOBAL, GlobalGenerators, State
from ppx_hooks.data import division, loaders, sharding
from ppx_hooks.data.cursor import Cursor, Loaded
from ppx_hooks.data.failures import Failure
from ppx_hooks.data.lockstep import Lockstep
from ppx_hooks.data.replayed import ReplayCursor
from ppx_hooks.distributed.topology import Ranks


class SharedStream(Lockstep):
    """If all ranks see the same data, each reads all of it and keeps every n-th batch.

    With a global batch it keeps its rows of every batch instead. A stream draws from private
    generators, so that it stays alike on all ranks where it must.

    Args:
        is_whole: Whether every rank has all of the data. If None, the first batch shows that.
        is_part: Whether the stream has been divided at its source.
    """

    def __init__(
        self, inner: Cursor, loader: object, ranks: Ranks, is_whole: bool | None, is_part: bool
    ) -> None:
        super().__init__(inner, ranks, votes=True, cuts_rows=ranks.global_batch)
        self._loader, self._is_whole, self._is_part = loader, is_whole, is_part
        self._stream = inner if isinstance(inner, ReplayCursor) else None
        self._first: collections.deque[Loaded | None] = collections.deque()
        self._by_chance = is_whole is None and sharding.differ_only_by_chance(loader, ranks)
        self._length: int | None = None
        if inner.guaranteed() and is_whole is not None:
            longest = max(ranks.exchange("the length of the data", inner.guaranteed()))
            self._length = math.ceil(longest / self._width)

    @property
    def _width(self) -> int:
        """The batches that each rank reads for one step."""
        return self._ranks.size if self._is_whole and not self._ranks.global_batch else 1

    def length(self) -> int | None:
        return self.inner.length() if self._ranks.global_batch else self._length

    def guaranteed(self) -> int:
        return 0

    def sees_all(self) -> bool:
        return self._is_part or bool(self._is_whole)

    def open(self, epoch: int) -> None:
        stream, ranks = self._stream, self._ranks
        if self._is_whole:
            sharding.refuse_unequal_batches(self._loader, ranks)
        if stream is not None:
            if self._is_whole:
                owned = stream.passes.owned
                owned.restore(ranks.from_main("a stream's generators", owned.capture()))
            stream.private = self._private_state(stream)
            stream.rank = ranks.rank if self._is_whole is False else 0
            # A script may shuffle all of its data alike on every rank, and then take a slice. So
            # only the generators that its stream draws from for each batch become the rank's own.
            stream.reseeds = {0: list(GLOBAL)} if self._is_part else {self._common_batches(): None}
        self.inner.open(epoch)

    def _common_batches(self) -> int:
        """Return the batches that the stream, or each worker, makes with all ranks' numbers."""
        loader: Any = self._loader
        if self._is_whole is None and loaders.is_data_loader(loader) and loader.num_workers:
            # They may be asked for all but the last of these before the ranks have been compared.
            return int(loader.prefetch_factor + loader.num_workers + 1)
        return 2

    def _private_state(self, stream: ReplayCursor) -> State:
        ranks, last = self._ranks, stream.passes.current
        if not ranks.global_batch:
            seed = ranks.from_main("a stream's seed", int(torch.randint(2**62, ())))
            return GlobalGenerators().seeded_state(seed)
        # The model's draws depend on the number of ranks, so they must not move the data's.
        going_on = last is not None and GLOBAL.keys() <= last.private.keys()
        own = last.private if last and going_on else GlobalGenerators().capture()
        return ranks.from_main("a stream's generators", own)

    def fetch(self) -> Loaded | None:
        if self._is_whole is None:
            self._decide()
        return super().fetch()

    def _decide(self) -> None:
        """Compare the ranks' first batches, which they then train on."""
        ranks, stream = self._ranks, self._stream
        ranks.on_each("a first batch", lambda: self._first.append(self.inner.fetch()))
        first = self._first[0]
        if ranks.any("a first batch", first is not None and type(first.batch) is Failure):
            return  # The next batch decides.
        batches = first and [first.batch]
        self._is_whole = sharding.begin_alike(self._loader, batches, self._by_chance, ranks)
        if self._is_whole:
            division.say_if_divisible(self._loader, ranks)
            return
        sharding.leave_alone(ranks)
        if stream is not None:
            stream.set_rank(ranks.rank)

    def _fetch_own(self) -> Loaded | None:
        own, turn = None, self._ranks.rank % self._width
        for number in range(self._width):
            loaded = self._first.popleft() if self._first else self.inner.fetch()
            own = loaded if number == turn else own
        return own

    def state(self, place: object) -> State:
        return self.inner.state(place) | {"is_whole": self._is_whole}

    def seek(self, state: State | None, midway: bool) -> None:
        self._first.clear()
        self.inner.seek(state, midway)
        if state is not None and self._is_whole is None:
            self._is_whole = state.get("is_whole") if "is_whole" in state else midway or None

    def resume(self) -> None:
        if self._stream is not None:  # One process may have begun this pass.
            self._stream.make_private(
                self._ranks.from_main("a stream's seed", torch.initial_seed())
            )

    def resized(self, state: State, ranks_before: int) -> tuple[State, int] | None:
        if self._is_whole is False or Cursor.resized(self, state, ranks_before) is None:
            return None
        return state, state["read"] // (1 if self._ranks.global_batch else self._ranks.size)
