"""Keep tensor peers, which compute one batch together, on the same batches."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from ppx_hooks.data import digests
from ppx_hooks.data.failures import FailedRound, Failure
from ppx_hooks.distributed.topology import Ranks

T = TypeVar("T", bound=tuple[Any, ...])


def alike(batches: Iterable[T], peers: Ranks, together: Ranks) -> Iterator[T]:
    """Yield the batches, which each peer loads for itself. Batches 1, 2, 4 and so on are compared.

    Args:
        batches: Tuples that begin with a batch.
        together: The ranks that all raise if one fails. They must fetch equally often.
    """
    iterator = iter(batches)
    fetched: list[T] = []

    def fetch() -> None:
        fetched[:] = itertools.islice(iterator, 1)

    for number in itertools.count(1):
        together.on_each("loading a batch", fetch)
        failed = any(isinstance(item[0], Failure | FailedRound) for item in fetched)
        counts = peers.tally("the peers' batches", [len(fetched), failed]).result()
        differs = any(0 < count < peers.size for count in counts)
        if not (number & (number - 1) or counts[1]):
            own = [digests.digest(item[0]) for item in fetched]
            first = peers.from_main("the peers' batches", own)
            differs = differs or bool(digests.differing_fields(first, own))
        together.on_each("comparing the peers' batches", functools.partial(_refuse, differs))
        if not fetched:
            return
        yield fetched.pop()


def _refuse(differs: bool) -> None:
    if differs:
        raise ValueError(
            "Tensor peers have loaded different batches, and they must compute the same one. Give "
            "every rank the whole data, without a DistributedSampler or a split by rank, and it "
            "is divided for you. Seed every generator that it draws from alike on all ranks."
        )
