"""Find out whether the ranks hold the same data, which needs dividing, or shards of their own."""

import copy
import itertools
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ppx_hooks._support.console.messages import say
from ppx_hooks._support.objects.walk import reachable
from ppx_hooks._support.rng import Generators, GlobalGenerators, owned_generators
from ppx_hooks._support.serialization.digests import digest as exact_digest
from ppx_hooks.batches.structure import leaves
from ppx_hooks.data import digests, loaders, outline
from ppx_hooks.data.cursor import Loaded
from ppx_hooks.data.fingerprints import Fingerprint, difference
from ppx_hooks.distributed.topology import Ranks

_TOPIC = "a look at the data"
_CHOOSE = (
    "Seed it alike on every rank and it is divided, or pass Distribute(shard=False) if each rank "
    "has a shard of its own."
)
#: Code that uses one of these names may ask for its rank while it is read.
_RANK_SOURCES = frozenset(
    {"get_rank", "environ", "getenv", "process_index", "split_by_node", "pytorch_worker_seed"}
)
#: Code that uses one of these may make a generator without a seed while it is read.
_GENERATORS = frozenset({"Random", "SystemRandom", "RandomState", "default_rng"})
_FIRST_INDICES = 32
_DEEP = 200  # Each step of a Hugging Face stream holds the one before it.


def stated_need(loader: Any, ranks: Ranks) -> bool | None:
    """Return whether the script has said that a loader needs dividing, or None if it has not."""
    if loaders.is_map_style(loader) and loaders.distributed_sampler(loader) is not None:
        return False
    return None if ranks.shard is None else bool(ranks.shard)


def needs_dividing(loader: Any, ranks: Ranks, look: Callable[[], Fingerprint]) -> bool | None:
    """Return whether every rank has all of the training data. Of a stream, `read_first` tells."""
    stated = stated_need(loader, ranks)
    if stated is False:
        _refuse_shards(ranks)
    if stated is not None or ranks.size == 1:
        return stated is not False
    if not loaders.can_be_sampled(loader):
        return None
    if not (is_whole := are_alike(loader, look(), ranks)):
        leave_alone(ranks)
    return is_whole


def are_alike(loader: Any, own: Fingerprint, ranks: Ranks) -> bool:
    """Return whether all ranks read the same samples from a map-style loader or a list."""
    if not have_same_dataset(own, ranks):
        return False
    if not loaders.is_map_style(loader) or loaders.is_predictable(loaders.index_sampler(loader)):
        return len(set(ranks.exchange(_TOPIC, own["order"]))) == 1
    # An order that is not seeded differs by rank, but the samples that it chooses from do not.
    if len(set(ranks.on_each(_TOPIC, lambda: trial_order(loader, _FIRST_INDICES)))) == 1:
        return True
    if ranks.any(_TOPIC, loaders.length_of(loader) is None):
        return False
    return len(set(ranks.on_each(_TOPIC, lambda: trial_order(loader, None)))) == 1


def have_same_dataset(own: Fingerprint, ranks: Ranks) -> bool:
    """Return whether all ranks hold the same samples, whatever their samplers choose."""
    first, *others = ranks.exchange(_TOPIC, own | {"order": None, "outline": None})
    return not any(difference(first, other) for other in others)


def trial_order(loader: Any, count: int | None) -> int | None:
    """Return a checksum of the first indices that a copy of the sampler gives under fixed seeds.

    Without a `count` it covers all indices, in any order. None means that there can be no copy.
    """
    sampler = loaders.unbatched(loaders.index_sampler(loader))
    below = reachable(sampler, enter=lambda part: part is not loader.dataset)
    datasets = [
        loader.dataset,
        *(p for _, p in below if isinstance(p, Dataset) and p is not sampler),
    ]
    kept = {id(dataset): dataset for dataset in datasets}
    try:
        twin = copy.deepcopy(sampler, kept)
    except TypeError:  # It holds a generator, or an open file.
        return None

    def is_copied(part: Any) -> bool:
        return all(part is not dataset for dataset in datasets)

    with GlobalGenerators().preserved():
        GlobalGenerators(owned_generators(twin, enter=is_copied)).seed(0)
        for _, part in reachable(twin, enter=is_copied):
            if callable(getattr(type(part), "set_epoch", None)):
                part.set_epoch(0)
        items = itertools.islice(twin, count)
        is_batches = sampler is loader.batch_sampler
        indices = list(map(ascii, itertools.chain.from_iterable(items) if is_batches else items))
    return zlib.crc32(ascii(indices if count else sorted(indices)).encode())


def are_built_alike(stream: Any, ranks: Ranks) -> bool:
    """Return whether all ranks hold equal streams, as far as that shows without reading them."""
    build, generators, _ = _build_of(stream)
    every = ranks.exchange(_TOPIC, (build, generators))
    return every[0][0] is not None and every.count(every[0]) == len(every)


def differ_only_by_chance(loader: Any, ranks: Ranks) -> bool:
    """Return whether nothing but their own generators could set the ranks' unread streams apart."""
    build, generators, names = _build_of(loader)
    every = ranks.exchange(_TOPIC, (build, generators, not _GENERATORS.isdisjoint(names)))
    builds, states, makes_generator = zip(*every, strict=True)
    is_alike = builds[0] is not None and builds.count(builds[0]) == len(builds)
    return is_alike and (any(makes_generator) or len(set(states)) > 1)


def _build_of(stream: Any) -> tuple[Any, Any, set[str]]:
    """Describe a stream, its generators and its code. The first is None if it may ask its rank."""
    values = outline.named_values(stream)
    names = {name for name, _ in values}
    numbers = sorted((name, value) for name, value in values if type(value) in (int, bool))
    build = (outline.checksum(stream), numbers) if _RANK_SOURCES.isdisjoint(names) else None
    return build, exact_digest(Generators(owned_generators(stream, depth=_DEEP)).capture()), names


def read_first(
    loader: Any, fetch: Callable[[], Loaded | None], by_chance: bool, ranks: Ranks
) -> tuple[Loaded | None, bool | None]:
    """Fetch a stream's first batch, and return it with whether all ranks have read the same.

    That is None if one has failed to load it, and an error if it is in doubt. The stream must draw
    the same global random numbers on all ranks. `by_chance` is from `differ_only_by_chance`.
    """
    read: list[Loaded | None] = []
    ranks.on_each("a first batch", lambda: read.append(fetch()))
    first = read[0]
    if ranks.any("a first batch", first is not None and first.has_failed):
        return first, None
    return first, _begin_alike(loader, [first.batch] if first else [], by_chance, ranks)


def _begin_alike(loader: Any, first: list[Any], by_chance: bool, ranks: Ranks) -> bool:
    refuse_unequal_batches(loader, ranks)
    own = digests.digest(first[0]) if first else None
    every = ranks.exchange(_TOPIC, (own, _has_labels(first), _unseeded_generators(loader)))
    (main, has_labels, unseeded), others = every[0], [digest for digest, _, _ in every[1:]]
    if main is None or None in others:
        return main is None and not any(others)
    if not any(digests.differing_fields([main], [other]) for other in others if other is not None):
        return True
    noisy = [other for other in others if other and digests.may_be_noise(main, other)]
    if len(noisy) == len(others) and (has_labels or all(digests.is_close(main, o) for o in noisy)):
        raise ValueError(
            "The ranks' streams begin with batches that differ only in their floats. If that is "
            "augmentation of the same samples, pass Distribute(shard=True). If each rank has a "
            "shard of its own, pass shard=False."
        )
    if by_chance or any(theirs != unseeded for _, _, theirs in every):
        raise ValueError(
            "The ranks' streams begin with different batches, and draw from a generator that has "
            f"no seed, or another one on each rank. Samples could be met twice. {_CHOOSE}"
        )
    return False


def _has_labels(batches: Any) -> bool:
    """Return whether there are whole numbers that differ from sample to sample, unlike a mask."""
    tensors = (leaf for leaf in leaves(batches) if isinstance(leaf, torch.Tensor) and leaf.ndim)
    exact = (t for t in tensors if t.layout == torch.strided and not t.is_floating_point())
    return any(len(tensor) > 1 and len(tensor.unique(dim=0)) > 2 for tensor in exact)


def _unseeded_generators(loader: Any) -> list[int]:
    """List the seeds that numpy has taken from the system, which have 128 bits."""
    generators = owned_generators(loader, depth=_DEEP).values()
    bits = (each.bit_generator for each in generators if isinstance(each, np.random.Generator))
    seeds = (getattr(getattr(each, "seed_seq", None), "entropy", None) for each in bits)
    return [seed for seed in seeds if isinstance(seed, int) and seed >> 64]


def batch_sizes_differ(loader: Any, ranks: Ranks) -> bool:
    """Return whether the ranks' loaders state different batch sizes."""
    return len(set(ranks.exchange("the batch size", loaders.batch_size_of(loader)))) > 1


def refuse_unequal_batches(loader: Any, ranks: Ranks) -> None:
    """Refuse data whose batches go round the ranks, if each rank would cut it differently."""
    if batch_sizes_differ(loader, ranks):
        raise ValueError(
            "The ranks read a stream with different batch sizes, so taking turns would repeat some "
            "samples and leave out others. Give every rank the same batch size, or a shard of its "
            "own with Distribute(shard=False)."
        )


def leave_alone(ranks: Ranks) -> None:
    """Tell the user that the ranks' data is taken to be divided already."""
    _refuse_shards(ranks)
    say_once(
        "The ranks read different data, so it is taken to be sharded already. If it is the same "
        "data in another order, seed it alike on every rank and it will be divided.",
        ranks,
    )


def say_once(text: str, ranks: Ranks) -> None:
    """Say something that all ranks have found."""
    if ranks.is_main and ranks.peers.is_main:
        say(text)


def _refuse_shards(ranks: Ranks) -> None:
    """Refuse data that the script has divided, if a batch is that of all ranks together."""
    if ranks.global_batch:
        raise ValueError(
            "With batch='global' every rank needs all of the data, but their data differs. "
            "Leave out any DistributedSampler and split by rank, and seed the data alike."
        )
