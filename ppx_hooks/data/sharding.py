"""Find out whether the ranks hold the same data, which needs dividing, or shards of their own."""

from typing import Any

from ppx_hooks._support.console.messages import say
from ppx_hooks.data import digests
from ppx_hooks.data.fingerprints import Fingerprint, difference
from ppx_hooks.data.loaders import batch_size_of, distributed_sampler, is_map_style
from ppx_hooks.distributed.topology import Ranks


def stated_need(loader: Any, ranks: Ranks) -> bool | None:
    """Return whether the script has said that a loader needs dividing, or None if it has not."""
    sampler = distributed_sampler(loader) if is_map_style(loader) else None
    if sampler is not None:
        return False
    return None if ranks.shard is None else bool(ranks.shard)


def are_alike(loader: Any, own: Fingerprint, ranks: Ranks) -> bool | None:
    """Return whether all ranks read the same samples, or None if their fingerprints cannot tell."""
    first, *others = every = ranks.exchange("a look at the data", own)
    if is_map_style(loader):
        # A sampler whose choice of samples is unknown may keep to a shard.
        is_known = all(each["repeatable"] or each["order"] is not None for each in every)
        return is_known and not any(difference(first, other) for other in others)
    if not all(each["items"] for each in every):
        return None
    return all(
        other["repeatable"]
        and not difference(first, other)
        and digests.same_items(first["own_seeds"], other["own_seeds"])
        for other in every
    )


def begin_alike(first: Any, ranks: Ranks) -> bool:
    """Return whether all ranks have read the same first batches."""
    every = ranks.exchange("a look at the data", [digests.digest(batch) for batch in first])
    return not any(
        len(other) != len(every[0]) or digests.differing_fields(every[0], other) for other in every
    )


def batch_sizes_differ(loader: Any, ranks: Ranks) -> bool:
    """Return whether the ranks' loaders state different batch sizes."""
    size = batch_size_of(loader) or 0
    total, squares = ranks.tally("the batch size", [size, size**2]).result()
    return total**2 != ranks.size * squares


def refuse_unequal_batches(loader: Any, ranks: Ranks) -> None:
    """Refuse data whose batches go round the ranks, if each rank would cut it differently."""
    if batch_sizes_differ(loader, ranks):
        raise ValueError(
            "The ranks read the same stream with different batch sizes, so taking turns would "
            "repeat some samples and leave out others. Give every rank the same batch size, or "
            "a shard of its own."
        )


def say_left_alone(ranks: Ranks) -> None:
    """Tell the user that the ranks' data was taken to be divided already."""
    if ranks.is_main and ranks.peers.is_main:
        say(
            "The ranks read different data, so it is taken to be sharded already. If it is the "
            "same data in another order, seed it alike on every rank and it will be divided."
        )
