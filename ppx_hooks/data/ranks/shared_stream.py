"""A stream or a list on several ranks."""

import math
from typing import Any

import torch

from ppx_hooks._support.rng import GLOBAL, GlobalGenerators, State
from ppx_hooks.data import loaders
from ppx_hooks.data.cursor import Cursor, Loaded, Place
from ppx_hooks.data.ranks import dealing, division, sharding
from ppx_hooks.data.replayed import ReplayCursor
from ppx_hooks.distributed.topology import Ranks

_TOPIC = "a stream's generators"


class SharedStream(Cursor):
    """If all ranks see the same data, each reads all of it and keeps every n-th batch.

    With a global batch it keeps its rows of every batch instead. A stream draws from private
    generators, so that it stays alike on all ranks where it must.

    Args:
        inner: The cursor that reads `loader`.
        is_whole: Whether every rank has all of the data. If None, the first batch shows that.
        parts: If it is more than 1, `loader` is this rank's part of a stream.
    """

    def __init__(
        self, inner: Cursor, loader: Any, ranks: Ranks, is_whole: bool | None, parts: int = 1
    ) -> None:
        self.inner, self._loader, self._ranks, self._is_whole = inner, loader, ranks, is_whole
        self.reader, self.parts = inner.reader, parts
        self._by_chance = is_whole is None and sharding.differ_only_by_chance(loader, ranks)
        self._length: int | None = None
        if inner.guaranteed() and is_whole is not None:
            longest = max(ranks.exchange("the length of the data", inner.guaranteed()))
            self._length = math.ceil(longest / self._width)

    @property
    def _width(self) -> int:
        """The batches that each rank reads for one step."""
        return self._ranks.size if self._is_whole and not self._ranks.global_batch else 1

    @property
    def sees_all(self) -> bool:  # type: ignore[override]
        return self.parts > 1 or bool(self._is_whole)

    def length(self) -> int | None:
        return self.inner.length() if self._ranks.global_batch else self._length

    def open(self, epoch: int) -> None:
        stream, ranks = self.inner, self._ranks
        if self._is_whole:
            sharding.refuse_unequal_batches(self._loader, ranks)
        if not isinstance(stream, ReplayCursor):
            return stream.open(epoch)
        if self._is_whole:
            stream.generators.restore(ranks.from_main(_TOPIC, stream.generators.capture()))
        if ranks.global_batch:  # The model's draws depend on the ranks, and the data's must not.
            private = ranks.from_main(_TOPIC, stream.next_private())
        else:
            seed = ranks.from_main(_TOPIC, int(torch.randint(2**62, ())))
            private = GlobalGenerators().seeded_state(seed)
        stream.rank = ranks.rank if self._is_whole is False else 0
        # A script may shuffle all of its data alike on every rank, and then take a slice. So only
        # the generators that its stream draws from for each batch become the rank's own.
        stream.reseeds = {0: list(GLOBAL)} if self.parts > 1 else {self._common_batches(): None}
        return stream.open(epoch, private)

    def _common_batches(self) -> int:
        """Return the batches that the stream, or each worker, makes with all ranks' numbers."""
        loader = self._loader
        if self._is_whole is None and loaders.is_data_loader(loader) and loader.num_workers:
            # They may be asked for all but the last of these before the ranks have been compared.
            return int(loader.prefetch_factor + loader.num_workers + 1)
        return 2

    def fetch(self) -> Loaded | None:
        read = [self._decide() if self._is_whole is None else self.inner.fetch()]
        read += [self.inner.fetch() for _ in range(self._width - 1)]
        own = read[self._ranks.rank % len(read)]
        return dealing.own_rows(own, self._ranks) if own and self._ranks.global_batch else own

    def _decide(self) -> Loaded | None:
        """Compare the ranks' first batches, and return this one's, which is then trained on."""
        ranks, loader = self._ranks, self._loader
        first, self._is_whole = sharding.read_first(
            loader, self.inner.fetch, self._by_chance, ranks
        )
        if self._is_whole:
            division.say_if_divisible(loader, ranks)
        elif self._is_whole is False:
            sharding.leave_alone(ranks)
            if isinstance(self.inner, ReplayCursor):
                self.inner.set_rank(ranks.rank)
        return first

    def place(self, will_save: bool) -> Place:
        place, is_whole = self.inner.place(will_save), self._is_whole
        return lambda: place() | {"is_whole": is_whole}

    def seek(self, state: State | None, midway: bool) -> None:
        self.inner.seek(state, midway)
        if state is not None and self._is_whole is None:
            self._is_whole = state.get("is_whole", midway or None)

    def resume(self) -> None:
        if isinstance(self.inner, ReplayCursor):  # One process may have begun this pass.
            self.inner.make_private(self._ranks.from_main(_TOPIC, torch.initial_seed()))

    def resized(self, state: State, ranks_before: int) -> tuple[State, int] | None:
        if self._is_whole is False or super().resized(state, ranks_before) is None:
            return None
        return state, state["read"] // (1 if self._ranks.global_batch else self._ranks.size)

    def close(self) -> None:
        self.inner.close()
