"""What turns indices or a stream's samples into one batch, in a worker or in the run itself."""

import copy
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from ppx_hooks._support.internals.data_loader import TorchFetcher
from ppx_hooks._support.rng import HeldGenerators
from ppx_hooks.data.cursor import Loaded
from ppx_hooks.data.declared import Declared, parts_with_state
from ppx_hooks.data.failures import FROM_COLLATE, Forgiving, Tolerance
from ppx_hooks.data.loaders import length_of


class Fetcher:
    """Calls one of torch's fetchers, and learns how many samples it has collated.

    A dataset or a collator may make a generator for its first batch, as Hugging Face's masking
    collator does. If `generators` has a late state for one, that batch is made twice.
    """

    def __init__(
        self, inner: TorchFetcher, tolerance: Tolerance | None, generators: HeldGenerators
    ) -> None:
        self._inner, self._generators, self._fetch = inner, generators, inner.fetch
        self._is_stream = isinstance(inner.dataset, IterableDataset)
        self._names_samples = tolerance is not None and not self._is_stream
        self._collated: int | None = None
        self._is_first = True
        if self._is_stream:
            inner.collate_with(self._collate_stream)
        if tolerance is not None:
            by_index = inner.dataset if inner.is_batched and not self._is_stream else None
            self._fetch = Forgiving(inner.fetch, tolerance, by_index, self._is_stream)

    def __call__(self, index: Any) -> Loaded:
        if self._is_stream:
            return Loaded(self._fetch(index), self._collated)
        if self._is_first:
            self._restore_late("loader", lambda: self._fetch(index))
        size = length_of(index) if self._inner.is_batched else None
        return Loaded(self._fetch(index), size, index if self._names_samples else None)

    def _collate_stream(self, samples: Any) -> Any:
        collate = self._inner.collate
        self._collated = len(samples) if self._inner.is_batched else None
        try:
            if self._is_first:  # The stream has drawn from its own generators by now.
                self._restore_late("loader.collate_fn", lambda: collate(copy.deepcopy(samples)))
            return collate(samples)
        except Exception as error:
            vars(error)[FROM_COLLATE] = True
            raise

    def _restore_late(self, prefix: str, make_batch: Callable[[], Any]) -> None:
        self._is_first, generators = False, self._generators
        if late := {name: own for name, own in generators.late.items() if name.startswith(prefix)}:
            makers = [self._inner.collate, *([] if self._is_stream else [self._inner.dataset])]
            with generators.all.preserved(), Declared(parts_with_state(makers)).preserved():
                make_batch()
            generators.find()
            generators.restore(late)
