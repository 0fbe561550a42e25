"""Recognise a loader's data by a few of its samples, whatever its batch size or augmentation.

A look at the data runs under fixed seeds and leaves no trace. Everything is read twice: what
differs between the two reads comes from an unseeded generator.
"""

import contextlib
import functools
import itertools
import math
import time
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, Subset, SubsetRandomSampler

from ppx_hooks._support.reachable import reachable
from ppx_hooks._support.rng import GLOBAL, Generators, GlobalGenerators, owned_generators
from ppx_hooks.data import attributes, digests, loaders, shield
from ppx_hooks.data.digests import Digest, digest
from ppx_hooks.data.draws import words_drawn
from ppx_hooks.data.workers import Briefing

#: length: The samples of the dataset, or else the batches of the loader, if they are known.
#: items: Digests of a few samples or batches. There are none if the data cannot be read twice.
#: noisy: The fields that differed between two reads, and `near`: those that differed little.
#: order: A checksum of the indices that the sampler chooses, and `subsets`: of a split's.
#: repeatable: Whether two reads gave the same order.
#: in_worker: Whether a stream was read in a worker, where it may shuffle differently.
#: own_seeds: A stream's items when its own generators are left as the script seeded them.
#: setup_draws: The global generators that a stream draws more from for its first item than for
#:     later ones, and `later_draws`: those that it draws from for later ones at all.
Fingerprint = dict[str, Any]

_SPREAD_SAMPLES, _FIRST_SAMPLES, _FIRST_BATCHES = 16, 32, 4
_PATIENCE = 1.0  # After this many seconds of reading slow data, four items are enough.
_NOTHING_KNOWN: Fingerprint = {
    **{"items": [], "noisy": [], "near": [], "order": None, "subsets": None, "repeatable": True},
    **{
        "in_worker": False,
        "own_seeds": [],
        "setup_draws": list(GLOBAL),
        "later_draws": list(GLOBAL),
    },
}


def fingerprint_data(loader: Any, copies: attributes.Copies | None = None) -> Fingerprint:
    """Describe the data of `loader` as this process sees it. Take it before the first pass.

    The copies of long lists, with which the look is undone, are left in `copies`.
    """
    is_data_loader = loaders.is_data_loader(loader)
    found = _NOTHING_KNOWN | {
        "length": loaders.length_of(loader.dataset if is_data_loader else loader)
    }
    if isinstance(loader, list | tuple | range):
        return found | {"items": [digest(loader[n]) for n in _spread(len(loader))]}
    if loaders.is_map_style(loader):
        found |= {"setup_draws": [] if loader.num_workers else ["torch"]}
        return found | _beside_dataset(loader, _look_at_samples) | _look_at_order(loader, copies)
    if attributes.one_shots(loader):
        return found
    if is_data_loader:
        batched = loader.batch_sampler is not None
        found["in_worker"] = loader.num_workers > 0
        look = functools.partial(
            _look_at_stream, batched=batched, copies=None if loader.num_workers else copies
        )
        return found | _beside_dataset(loader, look)
    hidden = shield.HiddenLoaders(Briefing(), most_workers=1)
    hidden.watch()
    try:
        return found | _look_at_stream(loader, None, False, copies)
    finally:
        hidden.stop()


def difference(saved: Fingerprint, now: Fingerprint) -> str | None:
    """Say how two fingerprints show different data, or return None if they do not."""
    lengths = saved["length"], now["length"]
    if None not in lengths and lengths[0] != lengths[1]:
        return "its length was {} and is {}".format(*lengths)
    if saved["subsets"] is not None and now["subsets"] not in (None, saved["subsets"]):
        return "it is another subset of the dataset"
    if saved["order"] is not None and now["order"] not in (None, saved["order"]):
        return "its sampler chooses other samples"
    if saved["in_worker"] != now["in_worker"]:
        return None
    pairs = [(a, b) for a, b in zip(saved["items"], now["items"], strict=False) if a and b]
    old, new = [a for a, _ in pairs], [b for _, b in pairs]
    steady = digests.differing_fields(old, new).difference(saved["noisy"], now["noisy"])
    near = set(saved["near"]).intersection(now["near"])
    if steady or any((digests.distance(field, old, new) or 0) > 0.3 for field in near):
        return "it holds other samples"
    return None


def _beside_dataset(
    loader: DataLoader[Any], look: Callable[[Any, Any], Fingerprint]
) -> Fingerprint:
    """Call ``look(dataset, collate_fn)`` where the loader reads its dataset.

    A dataset for workers may need its ``worker_init_fn``, or open files that must not be shared.
    """
    if not loader.num_workers:
        return look(loader.dataset, loader.collate_fn)
    options: Any = {"sampler": [0]} if loaders.is_map_style(loader) else {}
    # The seed of a loader's workers is drawn from this generator, so it is the same in every run.
    with GlobalGenerators().preserved():
        GlobalGenerators().seed(0)
        single = DataLoader(
            loader.dataset,
            batch_size=None,
            num_workers=1,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            **options,
        )
        return next(shield.start(single, Briefing(task=look), lambda: iter(single)))  # type: ignore[no-any-return]


@contextlib.contextmanager
def _trial(
    root: Any, undo: attributes.Undo, own_seeds: bool = False, skip: Any = None
) -> Iterator[None]:
    """Run the block in epoch 0 under fixed seeds, and then put `root` back as it was."""
    with GlobalGenerators(owned_generators(root)).preserved():
        try:
            GlobalGenerators().seed(0)
            loaders.set_epoch(root, 0, skip)
            if not own_seeds:
                Generators(owned_generators(root)).seed(0)
            yield
        finally:
            undo()


def _spread(length: int) -> list[int]:
    """Return a few places that cover a range evenly, however few of them are used."""
    golden = (math.sqrt(5) - 1) / 2
    places = dict.fromkeys(int(n * golden % 1 * length) for n in range(3 * _SPREAD_SAMPLES))
    return list(places)[:_SPREAD_SAMPLES] if length else []


def _patiently(items: Iterable[Digest]) -> list[Digest]:
    found: list[Digest] = []
    for item in items:
        if not found:
            deadline = time.monotonic() + _PATIENCE
        found.append(item)
        if len(found) >= 4 and time.monotonic() > deadline:
            break
    return found


def _compare_reads(first: list[Digest], second: list[Digest]) -> Fingerprint:
    first = first[: len(second)]
    noisy = sorted(digests.differing_fields(first, second))
    near = [field for field in noisy if digests.is_near(digests.distance(field, first, second))]
    return {"items": first, "noisy": noisy, "near": near}


def _look_at_samples(dataset: Any, collate: Any) -> Fingerprint:
    def read(index: int) -> Digest:
        try:
            has_batches = getattr(dataset, "__getitems__", None)
            return digest(dataset.__getitems__([index]) if has_batches else dataset[index])
        except Exception:  # A corrupt sample is raised by the fetch that needs it, if any does.
            return {}

    undo, reads = attributes.Undo(dataset, long=hasattr(dataset, "set_epoch")), []
    for _ in range(2):
        with _trial(dataset, undo):
            reads.append(_patiently(map(read, _spread(loaders.length_of(dataset) or 0))))
    subsets = [part.indices for _, part in reachable(dataset) if isinstance(part, Subset)]
    return _compare_reads(*reads) | {"subsets": _checksum_of_some(subsets) if subsets else None}


def _checksum_of_some(lists: list[Any]) -> int:
    some = [
        [digest(items[n]) for n in range(0, len(items), len(items) // 64 + 1)] for items in lists
    ]
    return zlib.crc32(ascii([some, list(map(len, lists))]).encode())


def _look_at_order(loader: DataLoader[Any], copies: attributes.Copies | None) -> Fingerprint:
    sampler = loaders.index_sampler(loader)
    inner = loaders.unbatched(sampler)
    if loaders.is_ready_made(inner) or isinstance(inner, SubsetRandomSampler):
        return {"order": _checksum_of_some([getattr(inner, "indices", inner)])}
    if loaders.is_torch_sampler(sampler) or isinstance(inner, DistributedSampler):
        return {}
    skip = [loader.dataset]
    if attributes.one_shots(inner, skip):
        return {}
    undo = attributes.Undo(inner, skip, copies=copies)

    def draw(count: int | None) -> list[str]:
        with _trial(inner, undo, skip=loader.dataset), attributes.reading(inner) as drawn:
            items = itertools.islice(drawn, count)
            is_batches = inner is loader.batch_sampler
            return list(map(ascii, itertools.chain.from_iterable(items) if is_batches else items))

    repeatable = (first := draw(_FIRST_SAMPLES)) == draw(_FIRST_SAMPLES)
    if not repeatable:
        # The order is unseeded, but the samples that it chooses from may still be told.
        if loaders.length_of(inner) is None:
            return {"repeatable": False}
        first, second = sorted(draw(None)), sorted(draw(None))
        if first != second:
            return {"repeatable": False}
    return {"order": zlib.crc32(ascii(first).encode()), "repeatable": repeatable}


def _look_at_stream(
    stream: Any, collate: Any, batched: bool, copies: attributes.Copies | None
) -> Fingerprint:
    undo, generators = attributes.Undo(stream, copies=copies), GlobalGenerators()
    snapshots: list[dict[str, Any]] = []
    collated: list[Digest] = []

    def read() -> Generator[Digest, None, None]:
        snapshots[:] = [generators.snapshot()]
        with attributes.reading(stream) as items:
            first: list[Any] = []
            for item in itertools.islice(items, _FIRST_SAMPLES if batched else _FIRST_BATCHES):
                snapshots.append(generators.snapshot())
                yield digest(item)
                first += [item] * (len(first) < 2)
                if collate is not None and len(snapshots) == 3:
                    with _trial(collate, attributes.Undo(collate, [stream]), skip=stream):
                        collated.append(digest(collate(first if batched else item)))

    def look(own_seeds: bool = False) -> list[Digest]:
        with _trial(stream, undo, own_seeds), contextlib.closing(read()) as items:
            return _patiently(items)

    try:
        first, second = look(), look()
        own_seeds = look(own_seeds=True) if owned_generators(stream) else []
    except Exception:  # The fetch that meets this error raises it, when the run can be saved.
        return {}
    found = _compare_reads(first, second)
    if digests.differing_fields(collated[:1], collated[1:2]):
        found["noisy"].append("collate_fn")
    drawn = {
        name: [words_drawn(name, a[name], b[name]) for a, b in itertools.pairwise(snapshots)]
        for name in GLOBAL
    }
    return found | {
        "repeatable": digests.same_items(first, second),
        "own_seeds": own_seeds,
        "setup_draws": [n for n, words in drawn.items() if words[:1] > [max(words[1:], default=0)]],
        "later_draws": [n for n, words in drawn.items() if any(words[1:])],
    }
