"""Deal a map-style loader's batches of indices to the ranks, so that each sample is met once."""

import math
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ppx_hooks.batches.splitting import CannotSplitError, take_rows
from ppx_hooks.batches.structure import known_size
from ppx_hooks.data.cursor import Loaded
from ppx_hooks.data.loaders import distributed_sampler, index_sampler, iterates_as, unbatched
from ppx_hooks.distributed.topology import Ranks

#: Takes the place of the indices in a round in which a rank has no sample.
NOTHING: Any = object()


class Rounds(NamedTuple):
    """A rank's indices for each round of a pass, and the rounds in which those are a filler."""

    indices: list[Any]
    fillers: frozenset[int]


def share_of(
    loader: DataLoader[Any], whole: list[Any], offset: int, ranks: Ranks, divides: bool
) -> Rounds:
    """Return this rank's share of a listed pass, from `offset` on. All ranks call this together.

    `divides` says that the list is that of all ranks together, as it is after an offset.
    """
    if ranks.global_batch:
        own = slices(loader, whole[offset:], ranks.rank, ranks.size)
    elif divides or offset:
        own = deal(loader, whole[offset:], ranks.rank, ranks.size, whole_pass=not offset)
    else:
        own = without_padding(loader, whole) if ranks.size > 1 else whole
    lengths = ranks.exchange("the length of the pass", (len(own), len(whole)))
    rounds = max(length for length, _ in lengths)
    if rounds and not all(drawn for _, drawn in lengths):
        raise ValueError("The training data has too few batches to give one to every rank.")
    own = own + [NOTHING] * (rounds - len(own))
    filler = next((batch for batch in [*own, *whole] if batch is not NOTHING), None)
    fillers = frozenset(number for number, batch in enumerate(own) if batch is NOTHING)
    return Rounds([filler if batch is NOTHING else batch for batch in own], fillers)


def even_batches(loader: DataLoader[Any]) -> BatchSampler | None:
    """Return the batch sampler if it only cuts an order into equal parts, which may be cut anew."""
    sampler: Any = loader.batch_sampler
    return sampler if iterates_as(sampler, BatchSampler) else None


def rounds_in(loader: DataLoader[Any], ranks: int) -> int:
    """Return the most batches that `deal` gives a rank in one pass."""
    sampler, rounds = even_batches(loader), math.ceil(len(loader) / ranks)
    if sampler is not None and sampler.drop_last:
        return len(loader) // ranks
    if sampler is not None and rounds > 1:
        left = len(sampler.sampler) - (rounds - 1) * ranks * sampler.batch_size  # type: ignore[arg-type]
        rounds -= left == 1 < sampler.batch_size
    return rounds


def deal(
    loader: DataLoader[Any], batches: list[Any], rank: int, ranks: int, whole_pass: bool
) -> list[Any]:
    """Return a rank's share of `batches`, which go round the ranks.

    A custom sampler's batches stay whole, so the last round may leave a rank out. Of equal batches
    the last round is shared out evenly, among as many ranks as can get the two samples that
    BatchNorm needs. A single sample joins the round before.
    With ``drop_last``, it is dropped from a `whole_pass` as one process would drop its batch.
    """
    sampler = even_batches(loader)
    if sampler is None or not batches:
        return batches[rank::ranks]
    if sampler.drop_last and whole_pass:
        return batches[rank : len(batches) - len(batches) % ranks : ranks]
    last = (len(batches) - 1) // ranks * ranks
    if last and sum(map(len, batches[last:])) == 1 < sampler.batch_size:
        last -= ranks
    rest = [index for batch in batches[last:] for index in batch]
    takers = min(ranks, max(len(rest) // min(sampler.batch_size, 2), 1))
    share = rest[rank * len(rest) // takers : (rank + 1) * len(rest) // takers]
    return batches[rank:last:ranks] + [share] * bool(share)


def undivided(loader: DataLoader[Any]) -> Any | None:
    """Return the order of all ranks together, without padding, for a DistributedSampler."""
    sampler = index_sampler(loader)
    inner = unbatched(sampler)
    if not iterates_as(inner, DistributedSampler):
        return None
    whole: Any = DistributedSampler(inner.dataset, 1, 0, inner.shuffle, inner.seed)
    whole.set_epoch(inner.epoch)
    return whole if inner is sampler else BatchSampler(whole, sampler.batch_size, sampler.drop_last)


def without_padding(loader: DataLoader[Any], batches: list[Any]) -> list[Any]:
    """Take out the sample that a DistributedSampler repeats to make all shards equally long."""
    sampler, even = distributed_sampler(loader), even_batches(loader)
    if sampler is None or not iterates_as(sampler, DistributedSampler) or (even and even.drop_last):
        return batches
    length = len(sampler.dataset)  # type: ignore[arg-type]
    if sampler.total_size <= length or sampler.rank < length % sampler.num_replicas:
        return batches
    *_, padding = sampler
    is_batched = index_sampler(loader) is not sampler
    for number in reversed(range(len(batches))):
        batch = batches[number] if is_batched else [batches[number]]
        if isinstance(batch, list | tuple) and padding in batch:
            rest = [index for index in batch if index != padding]
            before, after = batches[:number], batches[number + 1 :]
            if even is not None and len(rest) == 1 and before:  # BatchNorm needs two samples.
                return [*before[:-1], before[-1] + rest]
            return before + [rest] * bool(rest) + after
    return batches


def slices(loader: DataLoader[Any], batches: list[Any], rank: int, ranks: int) -> list[Any]:
    """Return a rank's rows of every batch. A batch that its dataset makes whole stays whole."""
    if loader.batch_sampler is None:
        return batches
    shares = ((list(batch), rows_for(len(batch), rank, ranks)) for batch in batches)
    return [batch[rows.start : rows.stop] or NOTHING for batch, rows in shares]


def own_rows(loaded: Loaded, ranks: Ranks) -> Loaded:
    """Return this rank's rows of a whole batch. If it has none, the first row is its filler."""
    if ranks.size == 1 or loaded.has_failed:
        return loaded
    try:
        if (size := loaded.size or known_size(loaded.batch)) is None:
            raise CannotSplitError("its parts do not agree on a number of samples")
        rows = rows_for(size, ranks.rank, ranks.size)
        return Loaded(take_rows(loaded.batch, rows or range(1), size), len(rows), loaded.samples)
    except CannotSplitError as error:
        raise ValueError(
            f"With batch='global' each rank takes some rows of a batch, but one cannot be split: "
            f"{error}. Use a map-style dataset in a DataLoader with a batch size, or batch='rank'."
        ) from None


def rows_for(size: int, rank: int, ranks: int) -> range:
    """Return a rank's rows of a batch of `size` samples. The first ranks get any that are over."""
    even, extra = divmod(size, ranks)
    return range(rank * even + min(rank, extra), (rank + 1) * even + min(rank + 1, extra))
