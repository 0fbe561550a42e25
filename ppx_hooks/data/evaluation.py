"""A rank's share of the validation data."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from ppx_hooks._support.internals.data_loader import draw_worker_seed
from ppx_hooks._support.rng import Apart, GlobalGenerators, State, owned_generators
from ppx_hooks.data import attributes, dealing, loaders, sharding
from ppx_hooks.data.failures import Tolerance
from ppx_hooks.data.fingerprints import Fingerprint, fingerprint_data
from ppx_hooks.data.history import History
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
# A history holds its loader, and lasts as long as the evaluators that save it.
_HISTORIES: weakref.WeakValueDictionary[int, History] = weakref.WeakValueDictionary()


def _known(loader: Any) -> _Known:
    if id(loader) not in _KNOWN:
        try:
            weakref.finalize(loader, _KNOWN.pop, id(loader), None)
        except TypeError:  # A list, which is quick to look at again.
            return _Known()
        _KNOWN[id(loader)] = _Known()
    return _KNOWN[id(loader)]


def history_of(loader: Any, fingerprint: Fingerprint, run: object, trained: Any) -> History | None:
    """Have a run's passes over a loader recorded, whoever makes them. A list needs no record."""
    if loaders.is_ready_made(loader):
        return None
    history = _HISTORIES.get(id(loader))
    if history is None or history.owner is not run:
        read = functools.partial(_batches, loader, _known(loader), None)
        history = _HISTORIES[id(loader)] = History(loader, read, fingerprint, run, trained)
    return history


def evaluation_share(
    loader: Any, ranks: Ranks, limit: int | None, tolerance: Tolerance | None = None
) -> Iterator[tuple[Any, int | None]]:
    """Return this rank's batches, so that each sample is met once over all ranks.

    Each comes with its number of samples, if the loader tells it. `limit` counts the batches of
    the undivided loader. All ranks call this together, and the caller restores the random state.
    An error that the `tolerance` covers gives a `Failure` in place of its batch.
    """
    if ranks.size == 1 and loaders.is_ready_made(loader):
        return zip(itertools.islice(loader, limit), itertools.repeat(None))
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
    if not divide:
        return batches
    sharding.refuse_unequal_batches(loader, ranks)
    return itertools.islice(batches, ranks.rank, None, ranks.size)


def read_indices(loader: Any, indices: Iterable[Any]) -> Iterator[tuple[Any, int | None]]:
    """Return the batches that a map-style loader makes of other indices, each with its size."""
    return _read(loader, _known(loader), indices, None)


def _drawing_apart(batches: Iterator[Any], state: State) -> Iterator[Any]:
    """Give a stream random numbers of its own, so that it stays alike on all ranks.

    A model that samples draws more numbers on one rank than on another.
    """
    apart = Apart(state)
    while True:
        with apart:
            fetched = list(itertools.islice(batches, 1))
        if not fetched:
            return
        yield fetched[0]


def _own_indices(loader: Any, ranks: Ranks, divide: bool, limit: int | None) -> list[Any]:
    whole = dealing.undivided(loader)
    if whole is not None or divide:
        if whole is None:
            draw_worker_seed(loader)  # One process would draw this first, and then the order.
        order = list(_order(loader, limit) if whole is None else itertools.islice(whole, limit))
        may_be_unseeded = not loaders.is_torch_sampler(loaders.index_sampler(loader))
        if sharding.batch_sizes_differ(loader, ranks) or may_be_unseeded:
            order = ranks.from_main("the validation order", order)
        return order[ranks.rank :: ranks.size]
    own = dealing.without_padding(loader, list(_order(loader, None)))
    _refuse_repeats(loader, own, ranks)
    return own[:limit]


def _order(loader: Any, limit: int | None) -> Iterator[Any]:
    history = _HISTORIES.get(id(loader))
    if history is not None and history.has_indices:
        return history.items(limit)
    return itertools.islice(loaders.index_sampler(loader), limit)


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
    history = _HISTORIES.get(id(loader)) if indices is None else None
    if history is not None and history.has_batches:
        return history.items(limit, tolerance)
    if history is not None and history.has_indices:
        indices, limit = history.items(limit), None
    return _batches(loader, known, indices, limit, tolerance)


def _batches(
    loader: Any,
    known: _Known,
    indices: Iterable[Any] | None,
    limit: int | None,
    tolerance: Tolerance | None,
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
        known.indices.current = ()  # They may refer to the loader, which must not be kept alive.
        if reader.is_persistent and _workers_can_repeat(loader):
            reader.detach()
            known.readers[indices is None] = reader
            stack.pop_all()


def _workers_can_repeat(loader: Any) -> bool:
    """Return whether workers that have made a pass can begin the next one as new ones would."""
    if loaders.has_state(loader):
        return False
    return loaders.is_map_style(loader) or not attributes.one_shots(loader.dataset)
