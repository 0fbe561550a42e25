"""Keep several ranks on the same batch: a pass ends, and a fetch fails, on all of them at once."""

import contextlib
import copy
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ppx_hooks._support.rng import (
    GLOBAL,
    Apart,
    Generators,
    GlobalGenerators,
    State,
    owned_generators,
)
from ppx_hooks.batches.structure import map_batch
from ppx_hooks.data import sharding
from ppx_hooks.data.failures import FailedRound, Failure
from ppx_hooks.data.fingerprints import fingerprint_data
from ppx_hooks.data.indexed import IndexedSource
from ppx_hooks.data.loaders import is_ready_made
from ppx_hooks.data.sources import END, Source
from ppx_hooks.data.streams import StreamSource
from ppx_hooks.data.workers import diverge
from ppx_hooks.distributed.topology import Ranks, Tally

_DIGIT = 2**17  # A vote is one number, with a digit of this base for each thing that it counts.


class _Round(NamedTuple):
    """What one rank has fetched for one step, and the vote on it."""

    batch: Any
    size: int | None
    place: Any
    error: BaseException | None
    vote: Tally | None


class Lockstep(Source):
    """Runs another source on several ranks, with a vote before each batch is handed out.

    Where that changes no random number, the next batch is fetched early, so that its vote travels
    during the step.

    Attributes:
        votes: Whether there are votes. Data of a known length needs them only to share failures.
    """

    def __init__(self, inner: Source, ranks: Ranks, votes: bool, reads_ahead: bool) -> None:
        super().__init__(inner.loader)
        self.inner, self._ranks, self.kind = inner, ranks, inner.kind
        self.votes, self._reads_ahead = votes, reads_ahead
        self._place: Any = None
        self._is_ahead = False

    def length(self) -> int | None:
        return self.inner.length()

    def guaranteed(self) -> int:
        return self.inner.guaranteed()

    def sees_all(self) -> bool:
        return self.inner.sees_all()

    def open(self, epoch: int) -> Iterator[Any]:
        self._is_ahead, self.inner.fingerprint = False, self.fingerprint
        batches = self.inner.open(epoch)
        return self._agreed(lambda: self._fetch(batches))

    def rest_of_pass(self) -> Iterator[Any]:
        batches = self.inner.rest_of_pass()
        return self._agreed(lambda: self._fetch(batches))

    def _fetch(self, batches: Iterator[Any]) -> tuple[Any, int | None]:
        return next(batches, END), self.inner.size

    def _inner_place(self, will_save: bool = False) -> Any:
        return self.inner.place(0, will_save)

    def _attempt(self, fetch: Callable[[], tuple[Any, int | None]]) -> _Round:
        if not self.votes:
            return _Round(*fetch(), None, None, None)
        batch, size, place, error = END, None, None, None
        try:
            batch, size = fetch()
            place = self._inner_place() if self._reads_ahead else None
        except BaseException as raised:
            error = raised
        is_real = batch is not END and size != 0
        number = is_real + _DIGIT * (batch is END) + _DIGIT**2 * (error is not None)
        vote = self._ranks.tally("a batch", [number, type(batch) is Failure])
        return tuple.__new__(_Round, (batch, size, place, error, vote))  # It spares a call.

    def _agreed(self, fetch: Callable[[], tuple[Any, int | None]]) -> Iterator[Any]:
        upcoming = None
        while True:
            current, upcoming = upcoming or self._attempt(fetch), None
            batch, size = current.batch, current.size
            real, lacking, unreadable = batch is not END, False, 0.0
            if current.vote is not None:
                number, unreadable = current.vote.result()
                failed, rest = divmod(int(number), _DIGIT**2)
                if failed:
                    self._raise(current.error)
                lacking, real = map(bool, divmod(rest, _DIGIT))
            self._is_ahead = real and self.votes and self._reads_ahead
            if not real:
                return
            if unreadable:
                batch, size = self._share_failures(batch, size)
            elif lacking:
                batch, size = self._borrow(batch, size)
            if self._is_ahead:
                self._place, upcoming = current.place, self._attempt(fetch)
            self.size = size
            yield batch

    def _raise(self, error: BaseException | None) -> None:
        causes = self._ranks.exchange("a failed fetch", error and repr(error))
        if error is not None:
            raise error
        rank, cause = next((rank, cause) for rank, cause in enumerate(causes) if cause)
        raise RuntimeError(f"Stopping because rank {rank} failed to load a batch: {cause}")

    def _share_failures(self, batch: Any, size: int | None) -> tuple[FailedRound, int | None]:
        """Tell all ranks of the batches that have failed to load, and lend fillers for those."""
        has_failed, is_real = type(batch) is Failure, batch is not END and size != 0
        own = batch if has_failed and is_real else None, is_real and not has_failed
        causes, loaded = zip(*self._ranks.exchange("a batch that failed", own), strict=True)
        if not any(loaded):
            return FailedRound(None, dict(enumerate(causes))), 0
        batch, size = self._borrow(END if has_failed else batch, size)
        return FailedRound(batch, {n: cause for n, cause in enumerate(causes) if cause}), size

    def _borrow(self, batch: Any, size: int | None) -> tuple[Any, int | None]:
        """Give a filler to the ranks that have no batch of their own."""
        lend = functools.partial(map_batch, batch, lambda part: part.to("cpu"))
        lent = self._ranks.from_first("a filler", None if batch is END else lend)
        return (lent, 0) if batch is END else (batch, size)

    def place(self, position: int, will_save: bool = False) -> Any:
        return self._place if self._is_ahead else self._inner_place(will_save)

    def state(self, place: Any, next_batch: Any = END) -> State:
        return self.inner.state(place)

    def seek(self, state: State | None, midway: bool) -> None:
        self._is_ahead = False
        self.inner.fingerprint = self.fingerprint
        self.inner.seek(state, midway)

    def resized(self, state: State, before: int) -> tuple[State, int] | None:
        return self.inner.resized(state, before)

    def close(self) -> None:
        self.inner.close()


def indexed_on_ranks(loader: Any, ranks: Ranks) -> Lockstep:
    """Return the source for a map-style loader with a length."""
    divide, fingerprint = sharding.stated_need(loader, ranks), None
    if divide is None:
        fingerprint = fingerprint_data(loader)
        divide = sharding.are_alike(loader, fingerprint, ranks)
        if not divide:
            sharding.say_left_alone(ranks)
    # Without workers, an early fetch would draw its augmentation before this step's dropout.
    reads_ahead = all(ranks.exchange("the workers", loader.num_workers))
    source = Lockstep(IndexedSource(loader, ranks, bool(divide)), ranks, False, reads_ahead)
    source.fingerprint = fingerprint
    return source


class SharedStream(Lockstep):
    """A stream or a list on several ranks.

    If all see the same, each reads all of it and keeps every n-th batch. A rank that has run out
    repeats a batch as a filler. The stream draws from a random state of its own, so that it stays
    alike on all ranks where it must, and so that it can be read ahead.
    """

    def __init__(self, inner: Source, ranks: Ranks, is_own_part: bool = False) -> None:
        super().__init__(inner, ranks, votes=True, reads_ahead=True)
        loader = inner.loader
        self.fingerprint = inner.fingerprint = fingerprint = fingerprint_data(loader, inner.copies)
        self._split = False if is_own_part else sharding.stated_need(loader, ranks)
        if self._split is None:
            self._decide(sharding.are_alike(loader, fingerprint, ranks))
        # A script may shuffle all of its data alike on every rank and then take a slice. So what a
        # stream draws before its first sample stays alike, and only later draws are the rank's own.
        setup, later = fingerprint["setup_draws"], fingerprint["later_draws"]
        self._shared = list(setup), [name for name in setup if name not in later]
        self._globals = GlobalGenerators()
        self._random = Apart({})
        self._own_random = contextlib.nullcontext() if is_ready_made(loader) else self._random
        self._read = self._seed = 0
        self._filler: Any = END
        self._last_place: Any = None
        self._is_spent = False  # Whether a loaded place lies after the end of this rank's data.
        self._length: int | None = None
        if inner.guaranteed():
            longest = max(ranks.exchange("the length of the data", inner.guaranteed()))
            self._length = math.ceil(longest / (ranks.size if self._split else 1))

    def _decide(self, split: bool | None) -> None:
        self._split = split
        if split is False:
            sharding.say_left_alone(self._ranks)

    def length(self) -> int | None:
        return self._length

    def guaranteed(self) -> int:
        return 0

    def sees_all(self) -> bool:
        return bool(self._split)

    def _reseed(self) -> None:
        ranks = self._ranks
        self._seed = ranks.from_main("a stream's seed", int(torch.randint(2**62, ())))
        # Workers diverge on their own, from a seed that is drawn here and is alike on all ranks.
        rank = ranks.rank if self._split is False else 0
        if isinstance(self.inner, StreamSource):
            # What the workers inside a wrapper draw has not been seen.
            shared = self._shared if self._has_own_workers else (list(GLOBAL), [])
            self.inner.passes.apart = rank, shared
        with self._globals.preserved():
            self._globals.seed(self._seed)
            if rank and not self._has_own_workers:
                diverge((self._seed, rank), self._shared[0])
            self._random.state = self._globals.snapshot()

    @property
    def _has_own_workers(self) -> bool:
        return isinstance(self.inner, StreamSource) and self.inner.passes.reader.wanted_workers > 0

    def open(self, epoch: int) -> Iterator[Any]:
        self._reseed()
        if self._split:
            sharding.refuse_unequal_batches(self.loader, self._ranks)
            owned = Generators(owned_generators(self.loader))
            owned.restore(self._ranks.from_main("a stream's generators", owned.snapshot()))
        self._read, self._filler, self._last_place = 0, END, None
        self._is_ahead = False
        with self._own_random:
            batches = self.inner.open(epoch)
        if self._split is None:
            batches = self._decide_by_first(batches)
        return self._agreed(lambda: self._fetch(batches))

    def _decide_by_first(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Compare the first batch itself, for data that cannot be read twice."""
        first: list[Any] = []
        with self._own_random:
            self._ranks.on_each("a first batch", lambda: first.extend(itertools.islice(batches, 1)))
        self._decide(sharding.begin_alike(first, self._ranks))
        return itertools.chain(first, batches)

    def _fetch(self, batches: Iterator[Any]) -> tuple[Any, int | None]:
        return self._fetch_in_turn(batches) if self._split else self._fetch_own(batches)

    def _fetch_own(self, batches: Iterator[Any]) -> tuple[Any, int | None]:
        with self._own_random:
            batch = next(batches, END)
            if not (self._read or self._ranks.is_main):
                diverge((self._seed, self._ranks.rank, 1), self._shared[1])
        if batch is not END:
            self._read, self._filler = self._read + 1, batch
            self._last_place = self.inner.place(self._read), self._random.state, False
            return batch, self.inner.size
        if self._filler is END:
            return END, 0
        # The step that may take the last batch apart is yet to come, since this fetch is early.
        self._filler = map_batch(self._filler, lambda part: part)
        return copy.deepcopy(self._filler), 0

    def _fetch_in_turn(self, batches: Iterator[Any]) -> tuple[Any, int | None]:
        width, own = self._ranks.size, self._ranks.rank
        with self._own_random:
            fetched = [(batch, self.inner.size) for batch in itertools.islice(batches, width)]
        self._read += len(fetched)
        self._last_place = None
        if len(fetched) == width:
            self._last_place = self.inner.place(self._read), self._random.state, False
        if len(fetched) > own:
            return fetched[own]
        return copy.deepcopy(fetched[0][0]) if fetched else END, 0

    def _inner_place(self, will_save: bool = False) -> Any:
        # While a rank gives fillers, its place stays at the last batch, of which they are copies.
        if self._last_place is not None:
            return self._last_place
        return self.inner.place(self._read), self._random.state, True

    def place(self, position: int, will_save: bool = False) -> Any:
        if self._is_ahead:
            return self._place
        return self.inner.place(self._read), self._random.state, True

    def state(self, place: Any, next_batch: Any = END) -> State:
        inner, private, is_spent = place
        own = {"split": self._split, "private": private, "spent": is_spent}
        return self.inner.state(inner) | own

    def seek(self, state: State | None, midway: bool) -> None:
        self._is_spent = state is not None and state.get("spent", False)
        super().seek(state, midway and not self._is_spent)
        self._read, self._filler, self._last_place = 0, END, None
        if state is not None:
            self._read, self._random.state = state["read"], state.get("private", {})
            if state.get("split") is not None:
                self._split = state["split"]

    def rest_of_pass(self) -> Iterator[Any]:
        if not self._random.state:  # One process began this pass.
            self._reseed()
        if self._split is None:
            self._split = True
        batches = iter(()) if self._is_spent else self.inner.rest_of_pass()
        if not self._is_spent:
            self._last_place = self.inner.place(self._read), self._random.state, False
            self._filler = END if self._split else self.inner.last
        self._place, self._is_ahead = self._inner_place(), True
        return self._agreed(lambda: self._fetch(batches))

    def resized(self, state: State, before: int) -> tuple[State, int] | None:
        found = None if self._split is False else Source.resized(self, state, before)
        return found and (state, state["read"] // self._ranks.size)
