"""A rank's share of the validation data."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ppx_hooks._support.internals.data_loader import draw_worker_seed
from ppx_hooks._support.rng import GlobalGenerators, State, owned_generators
from ppx_hooks.data import dealing, loaders, sharding
from ppx_hooks.data.declared import sample_makers
from ppx_hooks.data.failures import Failure, Tolerance
from ppx_hooks.data.fingerprints import fingerprint_data
from ppx_hooks.data.history import EvaluationHistory
from ppx_hooks.data.indexed import Indices
from ppx_hooks.data.reader import Reader
from ppx_hooks.data.replayed import ReplayCursor
from ppx_hooks.data.workers import WorkerConfig
from ppx_hooks.distributed.topology import Ranks

#: A batch, and its number of samples if the loader tells that.
Sized = tuple[Any, int | None]


class _Known:
    """What is kept about a validation loader from one evaluation to the next.

    Attributes:
        readers: Those with persistent workers, by whether they read `indices`.
        is_whole: What a look at the data has shown, by the number of ranks.
    """

    def __init__(self) -> None:
        self.readers: dict[bool, Reader] = {}
        self.indices = Indices()
        self.is_whole: dict[int, bool] = {}


_KNOWN: dict[int, _Known] = {}
# A history holds its loader, and lasts as long as the evaluators that save it.
_HISTORIES: weakref.WeakValueDictionary[int, EvaluationHistory] = weakref.WeakValueDictionary()


def _known(loader: Any) -> _Known:
    if id(loader) not in _KNOWN:
        try:
            weakref.finalize(loader, _KNOWN.pop, id(loader), None)
        except TypeError:  # A list, which is quick to look at again.
            return _Known()
        _KNOWN[id(loader)] = _Known()
    return _KNOWN[id(loader)]


def history_of(loader: Any, run: object, trained: Any) -> EvaluationHistory | None:
    """Have a run's passes over a loader recorded, whoever makes them. A list needs no record."""
    if loaders.is_ready_made(loader):
        return None
    history = _HISTORIES.get(id(loader))
    if history is None or history.owner is not run:
        history = _HISTORIES[id(loader)] = EvaluationHistory(loader, run, trained)
    return history


def evaluation_share(
    loader: Any, ranks: Ranks, limit: int | None, tolerance: Tolerance | None = None
) -> Iterator[Sized]:
    """Return this rank's batches, so that each sample is met once over all ranks.

    `limit` counts the batches of the undivided loader. All ranks call this together, and the caller
    restores the random state. An error that the `tolerance` covers gives a `Failure`.
    """
    if ranks.size == 1:
        return _read_all(loader, limit, tolerance, private=None)
    is_whole = _is_whole(loader, ranks)
    generators = GlobalGenerators(owned_generators(loader) if is_whole else None)
    generators.restore(ranks.from_main("the validation order", generators.capture()))
    if loaders.is_indexed(loader) and loaders.length_of(loader) is not None:
        return read_indices(loader, _own_indices(loader, ranks, bool(is_whole), limit), tolerance)
    # A model that samples draws more numbers on one rank than on another, and the stream must not.
    private = None if is_whole is False else GlobalGenerators().capture()
    batches = _read_all(loader, limit, tolerance, private)
    if is_whole is None:
        is_whole, batches = _decide_by_first(loader, batches, ranks)
    if not is_whole:
        return batches
    sharding.refuse_unequal_batches(loader, ranks)
    return itertools.islice(batches, ranks.rank, None, ranks.size)


def _is_whole(loader: Any, ranks: Ranks) -> bool | None:
    """Return whether every rank has all of the data. Of a stream, only its first batch tells."""
    stated, known = sharding.stated_need(loader, ranks), _known(loader)
    if stated is not None or not loaders.can_be_sampled(loader):
        return stated
    if ranks.size not in known.is_whole:
        known.is_whole[ranks.size] = sharding.are_alike(loader, fingerprint_data(loader), ranks)
    return known.is_whole[ranks.size]


def _decide_by_first(
    loader: Any, batches: Iterator[Sized], ranks: Ranks
) -> tuple[bool, Iterator[Sized]]:
    """Compare the first batches that no rank has failed to load."""
    read: list[Sized] = []
    by_chance = sharding.differ_only_by_chance(loader, ranks)
    while True:
        count = len(read)
        ranks.on_each("a first batch", lambda: read.extend(itertools.islice(batches, 1)))
        first = [batch for batch, _ in read[count:]]
        if not ranks.any("a first batch", any(type(batch) is Failure for batch in first)):
            is_whole = sharding.begin_alike(loader, first, by_chance, ranks)
            return is_whole, itertools.chain(read, batches)


def _own_indices(loader: Any, ranks: Ranks, is_whole: bool, limit: int | None) -> list[Any]:
    whole = dealing.undivided(loader)
    if whole is not None or is_whole:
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
    order = getattr(_HISTORIES.get(id(loader)), "order", None)
    if order is None:
        yield from itertools.islice(loaders.index_sampler(loader), limit)
        return
    order.begin(None)
    order.start()
    try:
        yield from itertools.islice(order.rest(), limit)
    finally:
        order.leave()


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


def _read_all(
    loader: Any, limit: int | None, tolerance: Tolerance | None, private: State | None
) -> Iterator[Sized]:
    if loaders.is_ready_made(loader):
        return zip(itertools.islice(loader, limit), itertools.repeat(None))
    if not loaders.is_indexed(loader):
        return _read_stream(loader, limit, tolerance, private)
    if getattr(_HISTORIES.get(id(loader)), "order", None) is not None:
        return read_indices(loader, _order(loader, limit), tolerance)
    return read_indices(loader, None, tolerance, limit)


def _read_stream(
    loader: Any, limit: int | None, tolerance: Tolerance | None, private: State | None
) -> Iterator[Sized]:
    """Read a stream. Its workers are new each time, since nothing could restore what they keep."""
    history = _HISTORIES.get(id(loader))
    cursor = history.stream if history else None
    if cursor is None or cursor.reader.is_open:  # A listener may read it too.
        cursor = ReplayCursor(loader)
    cursor.private, cursor.reader.tolerance = private, tolerance
    cursor.reader.late = history.late if history else {}
    cursor.open(None)
    try:
        for loaded in itertools.islice(iter(cursor.fetch, None), limit):
            yield loaded.batch, loaded.size
    finally:
        cursor.reader.close()
        cursor.passes.leave()


def read_indices(
    loader: Any,
    indices: Iterable[Any] | None,
    tolerance: Tolerance | None = None,
    limit: int | None = None,
) -> Iterator[Sized]:
    """Yield the batches that a map-style loader makes of `indices`, or for None of its own."""
    known, history = _known(loader), _HISTORIES.get(id(loader))
    reader = known.readers.pop(indices is None, None)
    if reader is not None and reader.tolerance != tolerance:  # Its workers were told otherwise.
        reader.close()
        reader = None
    if reader is None:
        reader = Reader(loader)
        reader.tolerance = tolerance
        # What persistent workers draw must not depend on the evaluations that they have seen.
        reader.configure(WorkerConfig(repeats=reader.is_persistent))
    options: dict[str, Any] = {}
    if indices is not None:
        known.indices.current = iter(indices)
        options[loaders.sampler_attribute(loader)] = known.indices
    if reader.is_persistent:  # Only the first pass of a process draws a seed for them.
        seed = (loader.generator or torch.default_generator).initial_seed()
        options["generator"] = torch.Generator().manual_seed(seed)
    reader.late = history.late if history else {}
    with contextlib.ExitStack() as stack:
        stack.callback(reader.close)
        # The indices may refer to the loader, which must not be kept alive.
        stack.callback(setattr, known.indices, "current", iter(()))
        reader.start(**options)
        for loaded in itertools.islice(iter(reader.fetch, None), limit):
            yield loaded.batch, loaded.size
        if reader.is_persistent and _workers_can_repeat(loader, reader):
            known.indices.current = iter(())
            reader.detach()
            known.readers[indices is None] = reader
            stack.pop_all()


def _workers_can_repeat(loader: Any, reader: Reader) -> bool:
    """Return whether workers that have made a pass can begin the next one as new ones would."""
    at_start = GlobalGenerators(owned_generators([loader.dataset, loader.collate_fn])).names
    has_new_generator = any(drawn.keys() - at_start for drawn in reader.worker_random.values())
    return not (has_new_generator or sample_makers(loader))
