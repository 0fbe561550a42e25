"""A rank's share of the data to predict on, and where each sample lies in the dataset."""

import array
import itertools
import numbers
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ppx_hooks._support.internals.data_loader import copy_with, is_torchdata
from ppx_hooks._support.objects.walk import reachable
from ppx_hooks.data import loaders
from ppx_hooks.data.evaluation import evaluation_share, read_indices
from ppx_hooks.data.fingerprints import fingerprint_data
from ppx_hooks.data.ranks import sharding
from ppx_hooks.distributed.topology import Ranks

_REORDERING = (DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor"),
)


class Share(NamedTuple):
    """What one rank reads.

    Attributes:
        batches: Its batches, each with its number of samples if the loader tells that.
        length: How many they are, if that is known.
        indices: The dataset's indices in each batch of all ranks, as the ranks take turns.
            None if the samples come in the dataset's order, or if the data has no indices.
    """

    batches: Iterator[tuple[Any, int | None]]
    length: int | None
    indices: Iterator[Sequence[int]] | None


def check_prediction_loader(loader: Any) -> None:
    """Refuse what gives no batches. One of length 0 may be a rank's share, or have drop_last."""
    is_indexed = isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)
    if is_indexed or isinstance(loader, Tensor | np.ndarray):
        raise TypeError(
            f"predict() needs batches, and a {type(loader).__name__} gives samples. Put it in a "
            "DataLoader, with batch_size=None if its items are batches."
        )
    loaders.check_loader("The loader", loader, may_be_empty=True)


def prediction_share(loader: Any, ranks: Ranks) -> Share:
    """Divide a loader so that each sample is met once, whatever it shuffles, pads or drops.

    All ranks call this together, and the caller restores the random state.
    """
    if loaders.is_map_style(loader) and is_torchdata(loader):
        loader = _without_state(loader)
    if not loaders.is_indexed(loader):
        return _in_its_own_order(loader, ranks)
    every: list[Any] = ranks.on_each("the samples to predict on", lambda: _batches_of(loader))
    if any(batches is None for batches in every):
        return _in_its_own_order(loader, ranks)
    if _is_one_dataset(loader, ranks):
        is_in_order = isinstance(every[0].indices, range)
        is_whole = is_in_order or ranks.size == 1
        whole: Any = every[0] if is_whole else _once_each(itertools.chain(*every))
        turns, indices = whole[ranks.rank :: ranks.size], None if is_in_order else iter(whole)
    else:
        turns, lengths = every[ranks.rank], ranks.exchange("the shards", len(loader.dataset))
        starts = itertools.accumulate(lengths, initial=0)
        shards = [_shifted(batches, start) for batches, start in zip(every, starts, strict=False)]
        indices = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*shards)))
    if loader.batch_sampler is not None or not _has_whole_numbers(loader.sampler):
        sizes = zip(read_indices(loader, turns), map(len, turns), strict=True)
        return Share(((loaded.batch, size) for loaded, size in sizes), len(turns), indices)
    # With batch_size=None, each index stands for a batch of its own.
    if not (isinstance(every[0].indices, range) or ranks.size == 1):
        return _in_its_own_order(loader, ranks)
    batches = read_indices(loader, [index for (index,) in turns])
    return Share(((loaded.batch, None) for loaded in batches), len(turns), None)


class _Batches:
    """Batches of indices, which take at most eight bytes an index until they are read."""

    def __init__(self, indices: Any, starts: Any, stops: Any) -> None:
        self.indices, self._starts, self._stops = indices, starts, stops

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[list[int]]:
        as_list = list if isinstance(self.indices, range) else np.ndarray.tolist
        bounds = zip(self._starts, self._stops, strict=True)
        return (as_list(self.indices[start:stop]) for start, stop in bounds)

    def __getitem__(self, turns: slice) -> "_Batches":
        return _Batches(self.indices, self._starts[turns], self._stops[turns])


def _even(indices: Any, size: int) -> _Batches:
    return _Batches(indices, range(0, len(indices), size), range(size, len(indices) + size, size))


def _batches_of(loader: Any) -> _Batches | None:
    """Return the batches of indices to read, or None if the dataset's keys are no numbers."""
    order = loaders.index_sampler(loader)
    even = order if loaders.iterates_as(order, BatchSampler) else None
    if even is None and loader.batch_sampler is not None:
        return _once_each(loader.batch_sampler)
    sampler, size = (loader.sampler, 1) if even is None else (even.sampler, even.batch_size)
    if (length := _covered_length(sampler)) is not None:
        return _even(range(length), size)
    if even is None and not _has_whole_numbers(sampler):
        return _once_each(sampler)  # The dataset makes a batch of a list of indices.
    batches = _once_each(BatchSampler(sampler, size, drop_last=False))
    if batches is None or not (even is None or isinstance(sampler, SubsetRandomSampler)):
        return batches  # The order may serve a purpose, such as to keep padding short.
    return _even(np.sort(batches.indices), size)


def _covered_length(sampler: Any) -> int | None:
    """Return the length of the dataset, if the sampler is one of torch's over all of it."""
    for kind, attribute in (
        (SequentialSampler, "data_source"),
        (RandomSampler, "data_source"),
        (DistributedSampler, "dataset"),
        (WeightedRandomSampler, "weights"),
    ):
        if loaders.iterates_as(sampler, kind):
            return len(getattr(sampler, attribute))
    return None


def _has_whole_numbers(sampler: Any) -> bool:
    return isinstance(next(iter(sampler), None), numbers.Integral)


def _once_each(batches: Any) -> _Batches | None:
    """Leave out each index that has come before. None if any is no whole number."""
    listed, ends = array.array("q"), array.array("q", [0])
    for batch in batches:
        try:
            listed.extend(batch.tolist() if isinstance(batch, Tensor | np.ndarray) else batch)
        except TypeError:
            return None
        ends.append(len(listed))
    indices, bounds = np.asarray(listed), np.asarray(ends)
    if not np.diff(np.sort(indices)).all():
        first_places = np.sort(np.unique(indices, return_index=True)[1])
        indices, bounds = indices[first_places], np.searchsorted(first_places, bounds)
    bounds = np.unique(bounds)  # This drops the batches that are empty.
    return _Batches(indices, bounds[:-1], bounds[1:])


def _shifted(batches: Any, start: int) -> Iterator[list[int]]:
    return ([start + index for index in batch] for batch in batches)


def _is_one_dataset(loader: Any, ranks: Ranks) -> bool:
    """Return whether all ranks hold the same dataset, whatever their samplers choose from it."""
    if ranks.size == 1 or ranks.shard or loaders.distributed_sampler(loader) is not None:
        return True
    return sharding.have_same_dataset(fingerprint_data(loader), ranks)


def _without_state(loader: Any) -> DataLoader[Any]:
    """Return a DataLoader like a StatefulDataLoader, which can be run on other indices."""
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
    if loader.batch_size is None and loader.batch_sampler is not None:
        return DataLoader(loader.dataset, batch_sampler=loader.batch_sampler, **options)
    return DataLoader(loader.dataset, loader.batch_size, sampler=loader.sampler, **options)


def _in_its_own_order(loader: Any, ranks: Ranks) -> Share:
    for _, part in reachable(loader):
        if isinstance(part, _REORDERING):
            raise ValueError(
                f"The loader holds a {type(part).__name__}, and does not show which samples are "
                "in each batch, so the outputs could not be put in the dataset's order. Give "
                "predict() the DataLoader itself, or one that does not shuffle."
            )
    if loaders.iterates_as(loader, DataLoader) and loader.drop_last:
        sampler = BatchSampler(loader.sampler, loader.batch_size, drop_last=False)
        loader = copy_with(loader, drop_last=False, batch_sampler=sampler)
    length = loaders.length_of(loader)
    expected = None if length is None else len(range(ranks.rank, length, ranks.size))
    return Share(evaluation_share(loader, ranks, None), expected, None)
