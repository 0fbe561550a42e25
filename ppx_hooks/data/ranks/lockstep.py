"""Keep several ranks on the same batch: a pass ends, and a fetch fails, on all of them at once."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from ppx_hooks.batches.structure import map_batch
from ppx_hooks.data import digests
from ppx_hooks.data.cursor import Cursor, Loaded
from ppx_hooks.distributed.topology import Ranks

T = TypeVar("T", bound=tuple[Any, ...])


def fetch_together(cursor: Cursor, ranks: Ranks) -> Loaded | None:
    """Fetch on every rank, and vote before the batch is handed out.

    A rank that has run out borrows another's batch as a filler, with a size of 0.
    """
    loaded, error = None, None
    try:
        loaded = cursor.fetch()
    except BaseException as raised:
        error = raised
    is_real = loaded is not None and loaded.size != 0
    has_failed = loaded is not None and loaded.has_failed
    vote = [error is not None, is_real, loaded is None, has_failed]
    errors, real, lacking, failed = ranks.tally("a batch", vote).result()
    if errors:
        causes = ranks.exchange("a failed fetch", error and repr(error))
        rank, cause = next((rank, cause) for rank, cause in enumerate(causes) if cause)
        raise error or RuntimeError(f"Stopping because rank {rank} failed to load a batch: {cause}")
    if not real:
        return None
    if not failed:
        return _borrow(loaded, ranks) if lacking else loaded
    own = loaded.batch if loaded and has_failed and is_real else None
    every = ranks.exchange("a batch that failed", (own, is_real and not has_failed))
    failures = {rank: failure for rank, (failure, _) in enumerate(every)}
    if not any(has_batch for _, has_batch in every):
        return Loaded(None, 0, failures=failures)
    loaded = _borrow(None if has_failed else loaded, ranks)
    return loaded._replace(failures={rank: own for rank, own in failures.items() if own})


def _borrow(loaded: Loaded | None, ranks: Ranks) -> Loaded:
    """Give a filler to the ranks that have no batch of their own."""
    lend = loaded and functools.partial(map_batch, loaded.batch, lambda part: part.to("cpu"))
    lent = ranks.from_first("a filler", lend or None)
    return loaded or Loaded(lent, 0)


def same_on_peers(batches: Iterable[T], peers: Ranks, together: Ranks) -> Iterator[T]:
    """Yield the batches that each tensor peer loads for itself, and compare 1, 2, 4 and so on.

    Args:
        batches: Tuples that begin as a `Loaded` does.
        together: The ranks that all raise if one fails. They must fetch equally often.
    """
    iterator = iter(batches)
    fetched: list[T] = []

    def fetch() -> None:
        fetched[:] = itertools.islice(iterator, 1)

    for number in itertools.count(1):
        together.on_each("loading a batch", fetch)
        failed = any(Loaded(*item).has_failed for item in fetched)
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
