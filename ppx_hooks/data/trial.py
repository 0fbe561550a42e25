"""Trial reads that name an unseeded order. They may use data up, so only a rehearsal makes them."""

import copy
import itertools
from typing import Any

from ppx_hooks._support.rng import GlobalGenerators, owned_generators
from ppx_hooks.data import digests, loaders, outline
from ppx_hooks.data.ranks import sharding

_BATCHES, _INDICES = 4, 32


def unseeded_order(loader: Any) -> str | None:
    """Return a sentence with the cure if two copies of a loader begin with different samples."""
    if loaders.is_map_style(loader):
        if sharding.trial_order(loader, _INDICES) == sharding.trial_order(loader, _INDICES):
            return None
        return (
            "The sampler gives another order each time, so the run can only resume at the end of "
            "an epoch. Seed its shuffling, or give it state_dict and load_state_dict."
        )
    stream = loaders.data_of(loader)
    if loaders.is_ready_made(loader) or loaders.has_state(stream) or outline.holds_iterator(stream):
        return None
    first, second = _first_batches(loader), _first_batches(loader)
    if len(first) == len(second) and digests.same_items(first, second):
        return None
    return (
        "The training data comes in another order each time that it is read, so the run can only "
        "resume at the end of an epoch. Seed its shuffling (for webdataset, with seed= and "
        "detshuffle), or give it state_dict and load_state_dict."
    )


def _first_batches(loader: Any) -> list[digests.Digest]:
    try:
        twin = copy.deepcopy(loader)
    except TypeError:  # It holds something that cannot be copied, such as a lock.
        return []
    generators = GlobalGenerators(owned_generators(twin))
    with generators.preserved():
        generators.seed(0)
        loaders.set_epoch(twin, 0)
        return list(map(digests.digest, itertools.islice(twin, _BATCHES)))
