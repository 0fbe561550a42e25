"""A rank's share of the validation data."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from ppx_hooks._support.generators import GlobalGenerators, State, owned_generators
from ppx_hooks._support.internals.data_loader import draw_worker_seed
from ppx_hooks.data import dealing, loaders, sharding
from ppx_hooks.data.failures import Tolerance
from ppx_hooks.data.fingerprints import fingerprint_data
from ppx_hooks.data.reader import Reader
from ppx_hooks.data.workers import Briefing
from ppx_hooks.distributed.topology import Ranks


class _Indices:
    """A sampler whose indices can be replaced, since persistent workers keep their first one."""

    def __init__(self) -> None:
        self.current: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.current)


class _Known:
    """What is kept about a validation loader from one evaluation to the next.

    Attributes:
        readers: Those with persistent workers, by whether they read `indices`.
        needs_dividing: What a look at the data has shown, by the number of ranks.
    """

    def __init__(self) -> None:
        self.readers: dict[bool, Reader] = {}
        self.indices = _Indices()
        self.needs_dividing: dict[int, bool | None] = {}


_KNOWN: dict[int, _Known] = {}


def _known(loader: Any) -> _Known:
    if id(loader) not in _KNOWN:
        try:
            weakref.finalize(loader, _KNOWN.pop, id(loader), None)
        except TypeError:  # A list, which is quick to look at again.
            return _Known()
        _KNOWN[id(loader)] = _Known()
    return _KNOWN[id(loader)]


def evaluation_share(
    loader: Any, ranks: Ranks, limit: int | None, tolerance: Tolerance | None = None
) -> Iterator[tuple[Any, int | None]]:
    """Return this rank's batches, so that each sample is met once over all ranks.

    Each comes with its number of samples, if the loader tells it. `limit` counts the batches of
    the undivided loader. All ranks call this together, and the caller restores the random state.
    An error that the `tolerance` covers gives a `Failure` in place of its batch.
    """
    known = _known(loader)
    if ranks.size == 1:
        return _read(loader, known, None, limit, tolerance)
    divide = sharding.stated_need(loader, ranks)
    if divide is None:
        if ranks.size not in known.needs_dividing:
            alike = sharding.are_alike(loader, fingerprint_data(loader), ranks)
            known.needs_dividing[ranks.size] = alike
        divide = known.needs_dividing[ranks.size]
    generators = GlobalGenerators(owned_generators(loader) if divide else None)
    generators.restore(ranks.from_main("the validation order", generators.snapshot()))
    if loaders.is_indexed(loader) and loaders.length_of(loader) is not None:
        return _read(
            loader, known, _own_indices(loader, ranks, bool(divide), limit), None, tolerance
        )
    batches = _read(loader, known, None, limit, tolerance)
    if divide is not False and not loaders.is_ready_made(loader):
        batches = _drawing_apart(batches, GlobalGenerators().snapshot())
    if divide is None:
        first: list[Any] = []
        ranks.on_each("a first batch", lambda: first.extend(itertools.islice(batches, 1)))
        divide = sharding.begin_alike([batch for batch, _ in first], ranks)
        batches = itertools.chain(first, batches)
    return itertools.islice(batches, ranks.rank, None, ranks.size) if divide else batches


def read_indices(loader: Any, indices: Iterable[Any]) -> Iterator[tuple[Any, int | None]]:
    """Return the batches that a map-style loader makes of other indices, each with its size."""
    return _read(loader, _known(loader), indices, None)


def _drawing_apart(batches: Iterator[Any], state: State) -> Iterator[Any]:
    """Give a stream random numbers of its own, so that it stays alike on all ranks.

    A model that samples draws more numbers on one rank than on another.
    """
    generators = GlobalGenerators()
    while True:
        with generators.preserved():
            generators.restore(state)
            fetched = list(itertools.islice(batches, 1))
            state = generators.snapshot()
        if not fetched:
            return
        yield fetched[0]


def _own_indices(loader: Any, ranks: Ranks, divide: bool, limit: int | None) -> list[Any]:
    sampler = loaders.index_sampler(loader)
    if (whole := dealing.undivided(loader)) is not None:
        return list(itertools.islice(whole, ranks.rank, limit, ranks.size))
    if divide:
        draw_worker_seed(loader)  # One process would draw this first, and then the order.
        order = list(itertools.islice(sampler, limit))
        if not loaders.is_torch_sampler(sampler):  # It may be unseeded.
            order = ranks.from_main("the validation order", order)
        return order[ranks.rank :: ranks.size]
    own = dealing.without_padding(loader, list(sampler))
    _refuse_repeats(loader, own, ranks)
    return own[:limit]


def _refuse_repeats(loader: Any, own: list[Any], ranks: Ranks) -> None:
    is_batched = loader.batch_sampler is not None
    count = sum(loaders.length_of(batch) or 0 for batch in own) if is_batched else len(own)
    every = ranks.exchange("the validation shards", (count, loaders.length_of(loader.dataset)))
    total, length = sum(count for count, _ in every), every[0][1]
    if length and all(other == length > count for count, other in every) and total > length:
        raise ValueError(
            "The validation loader's sampler pads the data, so some samples would count twice. "
            "Leave the sampler out: the loader is divided among the ranks for you."
        )


def _read(
    loader: Any,
    known: _Known,
    indices: Iterable[Any] | None,
    limit: int | None,
    tolerance: Tolerance | None = None,
) -> Iterator[Any]:
    reader = known.readers.pop(indices is None, None)
    if reader is not None and reader.tolerance != tolerance:  # Its workers were told otherwise.
        reader.close()
        reader = None
    if reader is None:
        options = {} if indices is None else {loaders.sampler_attribute(loader): known.indices}
        reader = Reader(loader)
        reader.tolerance = tolerance
        # What persistent workers draw must not depend on the evaluations that they have seen.
        reader.restart(Briefing(repeat=True), None, **options)
    known.indices.current = () if indices is None else indices
    with contextlib.ExitStack() as stack:
        stack.callback(reader.close)
        for batch in itertools.islice(reader.start(), limit):
            yield batch, reader.size
        if reader.is_persistent and not loaders.has_state(loader):
            reader.detach()
            known.readers[indices is None] = reader
            stack.pop_all()
