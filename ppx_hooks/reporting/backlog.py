"""Observations of many numbers, which wait to be summed together."""

import itertools
import struct
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from torch import Tensor

_NUMBERS = frozenset({float, int})
_MOST_BYTES = 2**18
_ONE = struct.Struct("d")


class Backlog:
    """Observations with the same keys, whose values and counts are all on the host.

    Adding a value to a sum takes Python ten times as long as packing it for numpy.
    """

    def __init__(self) -> None:
        self.keys: tuple[str, ...] = ()
        self.packed = bytearray()
        self._layout = _ONE

    def add(self, observation: Mapping[str, Any], counts: Mapping[str, Any], common: Any) -> bool:
        """Keep an observation, or return False if it does not fit.

        A missing count is 1. `common` is what all `counts` are, or None.
        """
        keys = tuple(observation)
        if not self.packed:
            self.keys, self._layout = keys, struct.Struct(f"{len(keys)}d")
        elif keys != self.keys or len(self.packed) >= _MOST_BYTES:
            return False
        if tuple(counts) == keys and type(common) in _NUMBERS:
            weights: bytes | None = _ONE.pack(common) * len(keys)
        else:
            weights = self._pack(list(map(counts.get, keys, itertools.repeat(1))))
        if weights is None or (values := self._pack(observation.values())) is None:
            return False
        self.packed += values + weights
        return True

    def _pack(self, numbers: Collection[Any]) -> bytes | None:
        if not _NUMBERS.issuperset(map(type, numbers)):
            numbers = [n.item() if _is_host_scalar(n) else n for n in numbers]
            if not _NUMBERS.issuperset(map(type, numbers)):
                return None
        return self._layout.pack(*numbers)

    def take(self) -> Any:
        """Return (value times count, count) by observation and key, and start again."""
        rows = np.frombuffer(self.packed).reshape(-1, 2, len(self.keys)).transpose(0, 2, 1)
        self.packed = bytearray()
        with np.errstate(all="ignore"):  # A value with a count of 0 may be NaN, and adds nothing.
            rows[..., 0] = np.where(rows[..., 1] == 0, 0, rows[..., 0] * rows[..., 1])
        return rows


def _is_host_scalar(value: Any) -> bool:
    return type(value) is Tensor and value.is_cpu and not value.ndim
