"""Recognise a loader's data at the start of a run. A stream is not read for that.

A few samples of a map-style dataset are read twice under fixed seeds. What differs between the two
reads comes from an unseeded generator.
"""

import copy
import math
import time
import zlib
from typing import Any

from torch.utils.data import DataLoader, Dataset, Subset, SubsetRandomSampler

from ppx_hooks._support.internals.data_loader import end_workers
from ppx_hooks._support.objects.walk import attributes_of, reachable
from ppx_hooks._support.rng import GlobalGenerators, owned_generators
from ppx_hooks.data import digests, loaders, outline, shield
from ppx_hooks.data.declared import Declared, parts_with_state
from ppx_hooks.data.digests import Digest, digest
from ppx_hooks.data.workers import WorkerConfig

#: length: The samples of the dataset, or else the batches of the loader, if they are known.
#: items: Digests of a few samples, or of a few batches of a list.
#: noisy: The fields that differed between two reads, and `near`: those that differed little.
#: epochs: What the dataset had been told by ``set_epoch``, which its samples may depend on.
#: order: A checksum of the indices that the sampler is given, and `subsets`: of a split's.
#: outline: A checksum of the lists that a stream or a sampler holds, such as that of its files.
Fingerprint = dict[str, Any]

_SAMPLES = 16
_PATIENCE = 0.1  # After this many seconds of reading slow data, four samples are enough.


def fingerprint_data(loader: Any) -> Fingerprint:
    """Describe the data of `loader` as this process sees it. Take it before the first pass."""
    length = loaders.length_of(loaders.data_of(loader))
    found: Fingerprint = {"length": length, "order": None, "subsets": None}
    found |= {"items": [], "noisy": [], "near": []}
    if isinstance(loader, list | tuple | range):
        return found | {"items": [digest(loader[n]) for n in _spread(len(loader))]}
    if loaders.is_map_style(loader):
        return found | _of_dataset(loader) | _of_sampler(loader)
    return found | {"outline": outline.checksum_of_lists(loaders.data_of(loader))}


def difference(saved: Fingerprint, now: Fingerprint) -> str | None:
    """Say how two fingerprints show different data, or return None if they do not."""

    def differ(key: str) -> bool:
        return None not in (saved.get(key), now.get(key)) and saved[key] != now[key]

    if differ("length"):
        return f"its length was {saved['length']} and is {now['length']}"
    if differ("subsets"):
        return "it is another subset of the dataset"
    if differ("order"):
        return "its sampler chooses other samples"
    if differ("outline"):
        return "it holds other lists, such as those of its files or its indices"
    if saved.get("epochs", {}) != now.get("epochs", {}):
        return None
    pairs = [(a, b) for a, b in zip(saved["items"], now["items"], strict=False) if a and b]
    old, new = [a for a, _ in pairs], [b for _, b in pairs]
    steady = digests.differing_fields(old, new).difference(saved["noisy"], now["noisy"])
    near = set(saved["near"]).intersection(now["near"])
    if steady or any((digests.distance(field, old, new) or 0) > 0.3 for field in near):
        return "it holds other samples"
    return None


def _of_sampler(loader: DataLoader[Any]) -> Fingerprint:
    sampler = loaders.unbatched(loaders.index_sampler(loader))
    if loaders.is_ready_made(sampler) or isinstance(sampler, SubsetRandomSampler):
        return {"order": _checksum_of_some([getattr(sampler, "indices", sampler)])}
    if loaders.is_torch_sampler(sampler) or loaders.distributed_sampler(loader) is not None:
        return {}
    return {"outline": outline.checksum_of_lists(sampler, [loader.dataset])}


def _of_dataset(loader: DataLoader[Any]) -> Fingerprint:
    dataset = loader.dataset
    subsets = [part.indices for _, part in reachable(dataset) if isinstance(part, Subset)]
    epochs = dict.fromkeys(loaders.epoch_takers(dataset)) | loaders.epochs_of(dataset)
    found = {"subsets": _checksum_of_some(subsets) if subsets else None, "epochs": epochs}
    if outline.holds_iterator(dataset):  # It may ignore the index, and give its next sample.
        return found
    return found | (_samples_in_worker(loader) if loader.num_workers else _samples(dataset))


def _checksum_of_some(lists: list[Any]) -> int:
    some = [
        [digest(items[n]) for n in range(0, len(items), len(items) // 64 + 1)] for items in lists
    ]
    return zlib.crc32(ascii([some, list(map(len, lists))]).encode())


def _samples_in_worker(loader: DataLoader[Any]) -> Fingerprint:
    """A dataset for workers may need its ``worker_init_fn``, or open files that it cannot share."""
    options: Any = {
        name: getattr(loader, name) for name in ("worker_init_fn", "multiprocessing_context")
    }
    single = DataLoader(loader.dataset, None, sampler=[0], num_workers=1, **options)
    # The seed of a loader's workers is drawn from this generator, so it is the same in every run.
    with GlobalGenerators().preserved():
        GlobalGenerators().seed(0)
        results = shield.start(single, WorkerConfig(task=_samples))
    try:
        return next(results)  # type: ignore[no-any-return]
    finally:
        end_workers(results)


def _samples(dataset: Any) -> Fingerprint:
    reads = []
    for _ in range(2):
        twin = _shallow_copy(dataset)
        generators = GlobalGenerators(owned_generators(twin))
        with generators.preserved(), Declared(parts_with_state(dataset)).preserved():
            generators.seed(0)
            reads.append(_read(twin, _spread(loaders.length_of(twin) or 0)))
    first, second = reads[0][: len(reads[1])], reads[1]
    noisy = sorted(digests.differing_fields(first, second))
    near = [field for field in noisy if digests.is_near(digests.distance(field, first, second))]
    return {"items": first, "noisy": noisy, "near": near}


def _shallow_copy(dataset: Any) -> Any:
    """Return a copy that takes what reading does to the attributes, as making a generator."""
    # A copy that is collected would close the files of a dataset that has a finalizer.
    if not attributes_of(dataset) or hasattr(type(dataset), "__del__"):
        return dataset
    try:
        twin = copy.copy(dataset)
    except Exception:  # It forwards its attributes, or refuses to be pickled.
        return dataset
    for name, part in attributes_of(twin).items():
        if isinstance(part, Dataset) and twin is not dataset and part is not dataset:
            attributes_of(twin)[name] = _shallow_copy(part)
    return twin


def _read(dataset: Any, indices: list[int]) -> list[Digest]:
    found: list[Digest] = []
    has_batches, deadline = getattr(dataset, "__getitems__", None), time.monotonic() + _PATIENCE
    for index in indices:
        try:
            found.append(digest(dataset.__getitems__([index]) if has_batches else dataset[index]))
        except Exception:  # A corrupt sample is raised by the fetch that needs it, if any does.
            found.append({})
        if len(found) >= 4 and time.monotonic() > deadline:
            break
    return found


def _spread(length: int) -> list[int]:
    """Return a few places that cover a range evenly, however few of them are used."""
    golden = (math.sqrt(5) - 1) / 2
    places = dict.fromkeys(int(n * golden % 1 * length) for n in range(3 * _SAMPLES))
    return list(places)[:_SAMPLES] if length else []
