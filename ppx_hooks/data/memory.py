"""What a sampler or a stream remembers from one pass to the next."""

import collections
import contextlib
import copy
import operator
import pickle
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ppx_hooks._support import codec
from ppx_hooks.data.loaders import is_stock, samplers_of

_DATA = (int, float, list, dict, set, collections.deque, np.ndarray, torch.Tensor)


def _may_change(sampler: Any) -> bool:
    """Return whether a sampler has data that it, or the script, may change."""
    return not is_stock(sampler) or isinstance(sampler, WeightedRandomSampler | SubsetRandomSampler)


class Memory:
    """What samplers remember: a counter, a list shuffled in place, weights that a run adjusts."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset: object = loader.dataset
        self._samplers = list(filter(_may_change, samplers_of(loader)))
        self._at_first = self._checksums()
        self._first = self._copies(self._at_first)

    def _checksums(self) -> dict[tuple[int, str], int]:
        checksums = {}
        for n, sampler in enumerate(self._samplers):
            for name, value in getattr(sampler, "__dict__", {}).items():
                if isinstance(value, _DATA) and value is not self._dataset:
                    with contextlib.suppress(TypeError, AttributeError, pickle.PicklingError):
                        checksums[n, name] = zlib.crc32(pickle.dumps(value))
        return checksums

    def _changed(self) -> list[tuple[int, str]]:
        return [at for at, now in self._checksums().items() if now != self._at_first.get(at)]

    def _copies(self, places: Iterable[tuple[int, str]]) -> dict[tuple[int, str], Any]:
        copies = {}
        for n, name in places:
            # What cannot be saved is left to the check of the replayed order.
            with contextlib.suppress(TypeError):
                saved = codec.encode(getattr(self._samplers[n], name))
                copies[n, name] = codec.map_tensors(saved, torch.clone)
        return copies

    def capture(self) -> list[Any]:
        """Return the attributes that have changed since the script built the samplers."""
        return [[*at, value] for at, value in self._copies(self._changed()).items()]

    def restore(self, changed: list[Any]) -> None:
        """Make the attributes what they were, in place: the script may hold them too."""
        values = {at: self._first[at] for at in self._changed() if at in self._first}
        values |= {(n, name): value for n, name, value in changed if n < len(self._samplers)}
        for (n, name), saved in values.items():
            value = codec.decode(codec.map_tensors(saved, torch.clone))
            own: Any = getattr(self._samplers[n], name, None)
            is_array = isinstance(own, np.ndarray | torch.Tensor) and own.ndim > 0
            if isinstance(own, list) or (is_array and own.shape == value.shape):
                own[:] = value
            else:
                setattr(self._samplers[n], name, value)


class StreamMemory:
    """A stream's counters, and the order of the lists that it shuffles in place.

    Its lists may hold the data itself, so only their order is kept.
    """

    def __init__(self, loader: Any) -> None:
        holders = [loader, getattr(loader, "dataset", None)]
        self._holders = [getattr(h, "__dict__", {}) if not is_stock(h) else {} for h in holders]
        self._first = {
            (n, name): copy.copy(value)
            for n, holder in enumerate(self._holders)
            for name, value in holder.items()
            if type(value) in (int, list)
        }

    def capture(self) -> list[Any]:
        """Return what has changed since the script built the stream."""
        changed: list[Any] = []
        for (n, name), first in self._first.items():
            now = self._holders[n].get(name)
            if type(now) is type(first) is int and now != first:
                changed.append([n, name, now])
            elif type(now) is type(first) is list and len(now) == len(first):
                if any(map(operator.is_not, now, first)):
                    places = {id(item): place for place, item in enumerate(first)}
                    if all(id(item) in places for item in now):
                        changed.append([n, name, np.array([places[id(item)] for item in now])])
        return changed

    def restore(self, changed: list[Any]) -> None:
        """Put back what `capture` gave."""
        for n, name, value in changed:
            if isinstance(value, int):
                self._holders[n][name] = value
            elif len(first := self._first.get((n, name), ())) == len(value):
                self._holders[n][name][:] = [first[place] for place in value]
