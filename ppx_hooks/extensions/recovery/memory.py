"""Makes an update's passes in smaller pieces after an out-of-memory error."""

import gc
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ppx_hooks._support.models.buffers import BufferBackup
from ppx_hooks._support.models.memory import forget_failed_pass
from ppx_hooks.batches.splitting import CannotSplitError, split
from ppx_hooks.batches.structure import known_size
from ppx_hooks.extensions.recovery import memory_on_ranks
from ppx_hooks.extensions.recovery.ledger import Record
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.step.accumulation import Accumulated, Passes
from ppx_hooks.step.updater import Accumulate

T = TypeVar("T")
#: Gets the most samples that fit, and the ranks that have run out.
OnSplit = Callable[[int, list[int]], None]


class Fitter:
    """Halves the size of the pieces until they fit. `buffers` are those from before the passes.

    Attributes:
        short_ranks: Those that ran out of memory last.
    """

    def __init__(
        self, manager: ExtensionsManager, record: Record, buffers: BufferBackup, on_split: OnSplit
    ) -> None:
        self._manager, self._ranks, self._handler = manager, manager.ranks, manager.trainer.handler
        self._models = list(manager.raw_models.values())
        self._record, self._buffers, self._on_split = record, buffers, on_split
        self._on_ranks = memory_on_ranks.Reaching(manager.ranks)
        self.short_ranks: list[int] = []

    def fit(
        self,
        accumulate: Accumulate,
        passes: Passes,
        batches: Sequence[Any],
        read: Callable[[Accumulated], T],
    ) -> T:
        """Return ``read`` of the passes. Its first message is where ranks hear of a failure."""
        known = most = self._record.sizes.get("train")
        while True:
            pieces = None if most is None else self._pieces(batches, passes.sizes, most)
            try:
                result = read(self._on_ranks.accumulate(accumulate, passes, pieces))
                break
            except Exception as error:
                is_split = pieces is not None and len(pieces) > len(batches)
                if is_split and self._ranks.size == 1 and "than 1 value per channel" in str(error):
                    raise CannotSplitError("BatchNorm refuses a piece of one sample") from error
                self.short_ranks = memory_on_ranks.short_ranks(error, self._ranks, self._models)
                if not self.short_ranks:
                    raise
            # Only here do the error's frames no longer hold their memory.
            most = self._smaller(self._samples(batches, passes.sizes), most)
        if most is not None and most != known:
            self._on_split(most, self.short_ranks)
        return result

    def _samples(self, batches: Sequence[Any], sizes: Sequence[Any]) -> list[int]:
        """Return the samples in each batch. The sizes may be what the Handler's `count` gave."""
        if not self._handler.counts_given:
            return list(sizes)
        pairs = zip(batches, sizes, strict=True)
        return [(known_size(b) or 1) if isinstance(n, Tensor) or n else 0 for b, n in pairs]

    def _pieces(self, batches: Sequence[Any], sizes: Sequence[Any], most: int) -> list[Any]:
        """Split an update's batches to at most `most` samples. Every rank gets as many pieces."""
        samples, found = self._samples(batches, sizes), []
        needed = [math.ceil(size / most) or 1 for size in samples]
        counts = map(max, zip(*self._ranks.exchange("the pieces of a batch", needed), strict=True))
        for batch, size, own, count in zip(batches, samples, needed, counts, strict=True):
            whole = size or known_size(batch) or 1  # A filler takes memory too.
            parts = split(batch, whole, min(whole, own if size else math.ceil(whole / most)))
            found += (parts if size else []) + [(parts[0][0], 0)] * (count - own + (not size))
        if not self._handler.counts_given:
            return found
        return [(piece, size and self._handler.count(piece)) for piece, size in found]

    def _smaller(self, samples: list[int], most: int | None) -> int:
        """Take back a failed attempt, and return the size to try next."""
        memory_on_ranks.restart_replicas(self._models, self._ranks)
        self._buffers.restore()
        free_memory(self._manager)
        own = max(math.ceil(n / math.ceil(n / (most or n))) if n else 0 for n in samples)
        if (failed := max(self._ranks.exchange("the size of a batch", own))) <= 1:
            raise CannotSplitError("one sample is too large")
        return math.ceil(failed / 2)


def free_memory(manager: ExtensionsManager) -> None:
    """Free what a failed pass has left."""
    forget_failed_pass(manager.raw_models.values())
    gc.collect()
    if empty := getattr(torch.get_device_module(manager.device), "empty_cache", None):
        empty()
