"""A rank's share of the validation data."""

import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ppx_hooks._support.internals.data_loader import draw_worker_seed
from ppx_hooks._support.rng import GlobalGenerators, HeldGenerators, State
from ppx_hooks.data import loaders
from ppx_hooks.data.cursor import Loaded
from ppx_hooks.data.declared import sample_makers
from ppx_hooks.data.failures import Tolerance
from ppx_hooks.data.fingerprints import fingerprint_data
from ppx_hooks.data.history import EvaluationHistory
from ppx_hooks.data.indexed import Order
from ppx_hooks.data.passes import RecordingCursor
from ppx_hooks.data.ranks import dealing, sharding
from ppx_hooks.data.reader import Reader
from ppx_hooks.data.replayed import ReplayCursor
from ppx_hooks.data.workers import WorkerConfig
from ppx_hooks.distributed.topology import Ranks

#: A batch, and its number of samples if the loader tells that.
Sized = tuple[Any, int | None]
_TOPIC = "the validation order"


@dataclasses.dataclass
class _Known:
    """What is kept about a validation loader from one evaluation to the next.

    Attributes:
        reader: The one that has its persistent workers.
        is_whole: What a look at the data has shown, by the number of ranks.
    """

    reader: Reader | None = None
    is_whole: dict[int, bool] = dataclasses.field(default_factory=dict)


_KNOWN: dict[int, _Known] = {}
# A history holds its loader, and lasts as long as the evaluators that save it.
_HISTORIES: weakref.WeakValueDictionary[int, EvaluationHistory] = weakref.WeakValueDictionary()
# A pass that an error has broken off ends when the garbage collector finds its generator. Were its
# reader garbage too, the workers' queues would be closed first, and each awaited for 5 seconds.
_READING: set[object] = set()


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
        batches = _read_all(loader, limit, tolerance, private=None)
    else:
        batches = _read_share(loader, ranks, limit, tolerance)
    return ((loaded.batch, loaded.size) for loaded in batches)


def _read_share(
    loader: Any, ranks: Ranks, limit: int | None, tolerance: Tolerance | None
) -> Iterator[Loaded]:
    is_whole, known = sharding.stated_need(loader, ranks), _known(loader).is_whole
    if is_whole is None and loaders.can_be_sampled(loader):
        if ranks.size not in known:
            known[ranks.size] = sharding.are_alike(loader, fingerprint_data(loader), ranks)
        is_whole = known[ranks.size]
    generators = HeldGenerators(loader).all if is_whole else GlobalGenerators()
    generators.restore(ranks.from_main(_TOPIC, generators.capture()))
    if loaders.is_indexed(loader) and loaders.length_of(loader) is not None:
        return read_indices(loader, _own_indices(loader, ranks, bool(is_whole), limit), tolerance)
    # A model that samples draws more numbers on one rank than on another, and the stream must not.
    private = None if is_whole is False else GlobalGenerators().capture()
    rest, read = _read_all(loader, limit, tolerance, private), []
    by_chance = is_whole is None and sharding.differ_only_by_chance(loader, ranks)
    while is_whole is None:
        first, is_whole = sharding.read_first(loader, lambda: next(rest, None), by_chance, ranks)
        read += [first] if first else []
    if not is_whole:
        return itertools.chain(read, rest)
    sharding.refuse_unequal_batches(loader, ranks)
    return itertools.islice(itertools.chain(read, rest), ranks.rank, None, ranks.size)


def _own_indices(loader: Any, ranks: Ranks, is_whole: bool, limit: int | None) -> list[Any]:
    whole = dealing.undivided(loader)
    if whole is None and not is_whole:
        own = dealing.without_padding(loader, list(_order(loader, None)))
        _refuse_repeats(loader, own, ranks)
        return own[:limit]
    if whole is None:
        draw_worker_seed(loader)  # One process would draw this first, and then the order.
    order = list(itertools.islice(_order(loader, limit) if whole is None else whole, limit))
    may_be_unseeded = not loaders.is_torch_sampler(loaders.index_sampler(loader))
    if sharding.batch_sizes_differ(loader, ranks) or may_be_unseeded:
        order = ranks.from_main(_TOPIC, order)
    return order[ranks.rank :: ranks.size]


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
) -> Iterator[Loaded]:
    if loaders.is_ready_made(loader):
        return map(Loaded, itertools.islice(loader, limit))
    if loaders.is_indexed(loader):
        return read_indices(loader, _order(loader, limit), tolerance, limit)
    cursor = getattr(_HISTORIES.get(id(loader)), "cursor", None)
    if cursor is None or cursor.reader.is_open:  # A listener may read it too.
        cursor = ReplayCursor(loader)
    cursor.reader.tolerance = tolerance
    return _one_pass(cursor, limit, private)


def _order(loader: Any, limit: int | None) -> Iterable[Any]:
    """Return the loader's sampler, or its first `limit` items if its passes are recorded."""
    order = getattr(_HISTORIES.get(id(loader)), "cursor", None)
    if not isinstance(order, Order):
        return loaders.index_sampler(loader)  # type: ignore[no-any-return]
    return (loaded.batch for loaded in _one_pass(order, limit))


def _one_pass(
    cursor: RecordingCursor, limit: int | None, private: State | None = None
) -> Iterator[Loaded]:
    """Read a pass. A stream's workers end with it, since nothing could restore what they keep."""
    cursor.open(None, private)
    _READING.add(cursor)
    try:
        yield from itertools.islice(iter(cursor.fetch, None), limit)
    finally:
        _READING.discard(cursor)
        cursor.leave()


def read_indices(
    loader: Any,
    indices: Iterable[Any],
    tolerance: Tolerance | None = None,
    limit: int | None = None,
) -> Iterator[Loaded]:
    """Yield the batches that a map-style loader makes of `indices`."""
    known, history = _known(loader), _HISTORIES.get(id(loader))
    generators = history.generators if history else HeldGenerators(loader)
    reader, known.reader = known.reader or Reader(loader), None
    if not reader.has_workers or reader.tolerance != tolerance:
        reader.tolerance = tolerance
        # What persistent workers draw must not depend on the evaluations that they have seen.
        reader.configure(WorkerConfig(repeats=reader.is_persistent))
    options: dict[str, Any] = {}
    if reader.is_persistent:  # Only the first pass of a process draws a seed for them.
        seed = (loader.generator or torch.default_generator).initial_seed()
        options["generator"] = torch.Generator().manual_seed(seed)
    _READING.add(reader)
    try:
        reader.start(generators, indices, **options)
        yield from itertools.islice(iter(reader.fetch, None), limit)
        if reader.is_persistent and _workers_can_repeat(loader, reader):
            reader.detach()
            known.reader = reader
    finally:
        _READING.discard(reader)
        if known.reader is not reader:
            reader.close()


def _workers_can_repeat(loader: Any, reader: Reader) -> bool:
    """Return whether workers that have made a pass can begin the next one as new ones would."""
    at_start = HeldGenerators(
        {"dataset": loader.dataset, "collate_fn": loader.collate_fn}
    ).all.names
    has_new_generator = any(drawn.keys() - at_start for drawn in reader.worker_random.values())
    return not (has_new_generator or sample_makers(loader))
