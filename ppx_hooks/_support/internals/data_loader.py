"""The private parts of torch's DataLoader and of torchdata's StatefulDataLoader."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, _DatasetKind

#: The attribute in which a loader keeps the iterator that owns its persistent workers.
LIVE_ITERATOR = "_iterator"
#: The keys under which the state of a StatefulDataLoader has its sampler, dataset and workers.
PLACES = "_sampler_iter_state", "_index_sampler_state", "dataset_state", "_snapshot"


def copy_with(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """Return a copy of `loader` without its workers. DataLoader forbids setting a sampler."""
    twin = copy.copy(loader)
    # Once its length has been asked for, a loader warns when a stream gives more than that.
    vars(twin).update({LIVE_ITERATOR: None, "_IterableDataset_len_called": None, **attributes})
    return twin


@contextlib.contextmanager
def swapped(loader: DataLoader[Any], **attributes: Any) -> Iterator[None]:
    """Give `loader` other attributes for the block. An iterator reads them when it is made."""
    before = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)
    try:
        yield
    finally:
        vars(loader).update(before)


def drop_workers(loader: DataLoader[Any]) -> None:
    """Have a loader start new workers for its next pass."""
    vars(loader)[LIVE_ITERATOR] = None


def end_workers(iterator: Any) -> None:
    """End the workers of a loader's iterator now. torch waits until the iterator is collected.

    A traceback can hold it for long, and a worker forked meanwhile would collect it a second time.
    """
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def draw_worker_seed(loader: DataLoader[Any]) -> None:
    """Draw the number that a loader draws for each new iterator, with workers or without."""
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)


class TorchFetcher:
    """What makes the batches of one pass over a DataLoader, in a worker or without workers.

    torchdata reads the attributes of torch's own object, so that stays, with other methods.

    Attributes:
        fetch, collate: Its methods as torch made them. The first takes the indices of a batch.
        is_batched: Whether it collates lists of samples.
    """

    def __init__(self, fetcher: Any) -> None:
        self.own, self.dataset, self.is_batched = fetcher, fetcher.dataset, fetcher.auto_collation
        self.fetch: Callable[[Any], Any] = fetcher.fetch
        self.collate = fetcher.collate_fn

    def answer_with(self, fetch: Callable[[Any], Any]) -> None:
        """Have the loader call `fetch` for each batch."""
        self.own.fetch = fetch

    def collate_with(self, collate: Callable[[Any], Any]) -> None:
        """Have `fetch` call `collate`."""
        self.own.collate_fn = collate

    def end_stream(self) -> None:
        """Let go of the iterator of its stream now, so that its ``finally`` blocks run."""
        vars(self.own).pop("dataset_iter", None)


def fetcher_of(iterator: Any) -> TorchFetcher:
    """Return the fetcher of a loader that has no workers."""
    return TorchFetcher(iterator._dataset_fetcher)


def wrap_fetchers(wrap: Callable[[Any, Callable[[], TorchFetcher]], TorchFetcher]) -> None:
    """In a worker, have ``wrap(collate_fn, make_fetcher)`` make each pass's fetcher.

    torch has no public hook for the start of a pass in a persistent worker, nor for its end.
    """
    create: Any = _DatasetKind.create_fetcher

    def create_wrapped(kind: Any, dataset: Any, batched: Any, collate: Any, drop_last: Any) -> Any:
        arguments = kind, dataset, batched, collate, drop_last
        return wrap(collate, lambda: TorchFetcher(create(*arguments))).own

    _DatasetKind.create_fetcher = staticmethod(create_wrapped)  # type: ignore[method-assign]


def is_torchdata(loader: Any) -> bool:
    """Return whether `loader` iterates as a StatefulDataLoader does, without importing that."""
    module = getattr(getattr(type(loader), "__iter__", None), "__module__", None) or ""
    return isinstance(loader, DataLoader) and module.startswith("torchdata.")


def forget_loaded_state(loader: Any) -> None:
    """Have torchdata's loader drop a state that it has been given, and has failed to use."""
    if is_torchdata(loader):
        loader.next_iter_state = None
