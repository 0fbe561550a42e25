"""Divide a loader among ranks, unless it is divided already."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from ppx_hooks._support.console import say
from ppx_hooks._support.generators import State, Streams, owned_generators, reseed
from ppx_hooks.data import workers
from ppx_hooks.data.batches import fingerprint
from ppx_hooks.data.indexed import is_plain
from ppx_hooks.data.loaders import length_of, samplers_of
from ppx_hooks.data.order import index_sampler, undivided, with_order
from ppx_hooks.data.sources import Source
from ppx_hooks.distributed.topology import Ranks


def is_dealable(loader: Any) -> bool:
    """Return whether a loader's indices can be listed, and so dealt to the ranks."""
    return is_plain(loader) and length_of(loader) is not None


def needs_dividing(loader: DataLoader[Any], ranks: Ranks) -> bool:
    """Return whether all ranks would read the same samples, given the same random state."""
    if any(hasattr(sampler, "num_replicas") for sampler in samplers_of(loader)):
        return False
    if ranks.shard is not None:
        return ranks.shard
    streams = Streams(owned_generators(loader))
    with streams.preserved():
        streams.restore(ranks.from_main("a look at the data", streams.capture()))
        # A copy, since a sampler may count its passes.
        sampler = copy.deepcopy(index_sampler(loader), {id(loader.dataset): loader.dataset})
        head = list(itertools.islice(sampler, 1))
        indices = head if loader.batch_sampler is None else [i for b in head for i in b][:4]
        return _alike(ranks, [len(loader), head, [loader.dataset[index] for index in indices]])


def _alike(ranks: Ranks, first: Any) -> bool:
    return len(set(ranks.exchange("a look at the data", fingerprint(first)))) == 1


def say_left_alone(ranks: Ranks) -> None:
    """Tell the user that the ranks' data was taken to be divided already."""
    if ranks.is_main and ranks.shard is None:
        say(
            "The ranks read different data, so it is taken to be sharded already. If it is the "
            "same data in another order, seed it alike on every rank and it will be divided."
        )


class SharedStream(Source):
    """A stream on several ranks, which all end a pass at the same batch.

    If the ranks see the same stream, each keeps every n-th batch. If not, the shortest ends the
    pass. The stream draws from a random state of its own, which starts alike on all ranks.
    """

    def __init__(self, inner: Source, ranks: Ranks) -> None:
        self._inner, self._ranks = inner, ranks
        self.loader, self.streams, self.kind = inner.loader, inner.streams, inner.kind
        self._globals = Streams()
        self._private: State = {}
        self._place: State = {}
        self._split = ranks.shard
        self._length: int | None = None
        if isinstance(self.loader, Sequence):
            lengths = ranks.exchange("the length of the data", len(self.loader))
            split = self._decide([len(self.loader), self.loader[:1]])
            self._length = min(lengths) // (ranks.size if split else 1)

    def length(self) -> int | None:
        return self._length

    def certain(self) -> int:
        return 0

    def open(self, epoch: int) -> Iterator[Any]:
        seed = self._ranks.from_main("a stream's seed", int(torch.randint(2**62, ())))
        with torch.random.fork_rng(), self._globals.preserved():
            reseed(seed)
            self._private = self._globals.capture()
        with self._own_random():
            return self._batches(self._inner.open(epoch), 0)

    def state(self, position: int) -> State:
        return {**self._place, "split": self._split}

    def rest(self) -> State:
        return {**self._inner.rest(), "split": self._split}

    def reopen(self, epoch: int, state: State) -> Iterator[Any]:
        iterator = self._inner.reopen(epoch, state)
        self.doubt = self._inner.doubt
        self._private = state.get("private") or self._globals.capture()
        self._split = state.get("split", self._split)
        self._place = state
        return self._batches(iterator, state["read"])

    def prepare(self, epoch: int, state: State) -> None:
        self._inner.prepare(epoch, state)
        self.doubt = self._inner.doubt

    def resized(self, state: State, before: int) -> State | None:
        return None if self._split is False else super().resized(state, before)

    def _decide(self, first: Any) -> bool:
        if self._split is None:
            self._split = _alike(self._ranks, first)
            if not self._split:
                say_left_alone(self._ranks)
        return self._split

    @contextlib.contextmanager
    def _own_random(self) -> Iterator[None]:
        with self._globals.preserved():
            self._globals.restore(self._private)
            yield
            self._private = self._globals.capture()

    def _batches(self, iterator: Iterator[Any], read: int) -> Iterator[Any]:
        # One round is read ahead, so the vote on whether all ranks have it overlaps a step.
        def fetch() -> list[Any]:
            with self._own_random():
                batches = list(itertools.islice(iterator, 1))
                if self._decide(batches):
                    batches += itertools.islice(iterator, self._ranks.size - 1)
            return batches

        batches = fetch()
        width, own = (self._ranks.size, self._ranks.rank) if self._split else (1, 0)
        vote = self._ranks.tally("the end of a stream", [len(batches) < width])
        while not vote.result()[0]:
            batch, read = batches[own], read + width
            self._place = {**self._inner.state(read), "private": self._private}
            batches = fetch()
            vote = self._ranks.tally("the end of a stream", [len(batches) < width])
            yield batch


def evaluation_share(
    loader: Any, ranks: Ranks, limit: int | None
) -> Iterable[tuple[Any, int | None]]:
    """Return this rank's batches, each with its number of samples if the loader tells it."""
    return ((batch, None) for batch in _share(loader, ranks, limit))


def _share(loader: Any, ranks: Ranks, limit: int | None) -> Iterable[Any]:
    """Return this rank's batches, so that each sample is met once over all ranks.

    `limit` counts the batches of the undivided loader. The caller restores the random state.
    """
    if ranks.size == 1:
        return itertools.islice(workers.start(loader), limit)
    streams = Streams(owned_generators(loader))
    streams.restore(ranks.from_main("the validation order", Streams().capture()))
    if is_dealable(loader):
        whole = undivided(loader)
        if whole is None and needs_dividing(loader, ranks):
            streams.restore(ranks.from_main("the validation order", streams.capture()))
            whole = index_sampler(loader)
            torch.empty((), dtype=torch.int64).random_(
                generator=loader.generator
            )  # As iter() does.
        if whole is not None:
            share = list(itertools.islice(whole, ranks.rank, limit, ranks.size))
            return workers.start(with_order(loader, share))
        if any(getattr(s, "total_size", 0) > len(loader.dataset) for s in samplers_of(loader)):
            raise ValueError(
                "The validation loader's sampler pads the data, so some samples would count twice. "
                "Leave the sampler out: the loader is divided among the ranks for you."
            )
        return itertools.islice(workers.start(loader), limit)
    batches = workers.start(loader)
    head = list(itertools.islice(batches, 1))
    split = _alike(ranks, head) if ranks.shard is None else ranks.shard
    first, step = (ranks.rank, ranks.size) if split else (0, 1)
    return itertools.islice(itertools.chain(head, batches), first, limit, step)
