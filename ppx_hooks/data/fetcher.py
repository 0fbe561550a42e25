"""What turns indices or a stream's samples into one batch, in a worker or in the run itself."""

import copy
import time
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from ppx_hooks._support.internals.data_loader import is_batched
from ppx_hooks._support.rng import GlobalGenerators, owned_generators
from ppx_hooks.data.cursor import Loaded
from ppx_hooks.data.declared import Declared, parts_with_state
from ppx_hooks.data.failures import FROM_COLLATE, Forgiving, Tolerance
from ppx_hooks.data.loaders import length_of

#: A state is taken again once this many times its cost has passed. That is 2% of the time, and
#: it bounds what a resume reads again.
_PAUSE = 50


class Fetcher:
    """Calls one of torch's fetchers, and learns how many samples it has collated.

    Args:
        restore_late: Restores the generators that the dataset or the collator makes for its first
            batch, as Hugging Face's masking collator does. That batch is then made twice.
    """

    def __init__(
        self, fetcher: Any, tolerance: Tolerance | None, restore_late: Callable[[], None] | None
    ) -> None:
        self._dataset, self._collate, self._fetch = (
            fetcher.dataset,
            fetcher.collate_fn,
            fetcher.fetch,
        )
        self._is_stream = isinstance(self._dataset, IterableDataset)
        self._is_batched, self._restore_late = is_batched(fetcher), restore_late
        self._names_samples = tolerance is not None and not self._is_stream
        self._collated: int | None = None
        if self._is_stream:
            fetcher.collate_fn = self._collate_stream
        if tolerance is not None:
            by_index = self._dataset if self._is_batched and not self._is_stream else None
            self._fetch = Forgiving(self._fetch, tolerance, by_index, self._is_stream)

    def __call__(self, index: Any) -> Loaded:
        if self._restore_late is not None and not self._is_stream:
            self._make_generators(lambda: self._fetch(index))
        batch = self._fetch(index)
        size = None
        if self._is_batched:
            size = self._collated if self._is_stream else length_of(index)
        return Loaded(batch, size, index if self._names_samples else None)

    def _collate_stream(self, samples: Any) -> Any:
        self._collated = len(samples) if self._is_batched else None
        try:
            if self._restore_late is not None:
                self._make_generators(lambda: self._collate(copy.deepcopy(samples)))
            return self._collate(samples)
        except Exception as error:
            vars(error)[FROM_COLLATE] = True
            raise

    def _make_generators(self, make_batch: Callable[[], Any]) -> None:
        restore, self._restore_late = self._restore_late, None
        assert restore is not None
        makers = [self._collate] if self._is_stream else [self._dataset, self._collate]
        declared = Declared(parts_with_state(makers))
        states = declared.capture()
        with GlobalGenerators(owned_generators(makers)).preserved():
            make_batch()
        declared.restore(states)
        restore()


class StatePace:
    """Takes an object's state now and then, so that this costs a small share of the time."""

    def __init__(self) -> None:
        self._next = 0.0
        self._is_broken = False

    def is_due(self) -> bool:
        """Return whether it is time for another state."""
        return not self._is_broken and time.perf_counter() >= self._next

    def take(self, holder: Any, freeze: Callable[[Any], Any]) -> Any:
        """Return ``freeze(holder.state_dict())``, or None if the object has no state after all."""
        began = time.perf_counter()
        try:
            state = freeze(holder.state_dict())
        except Exception:
            # A wrapper, such as accelerate's, has the method even if its loader has no state.
            self._is_broken = True
            return None
        self._next = time.perf_counter()
        self.add_cost(self._next - began)
        return state

    def add_cost(self, seconds: float) -> None:
        """Count more work that the last state has caused."""
        self._next += _PAUSE * seconds
