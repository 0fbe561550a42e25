"""Makes an update's passes in smaller pieces after an out-of-memory error."""

import gc
import math
from collections.abc import Callable
from typing import TypeVar

import torch

from ppx_hooks._support.models.buffers import BufferBackup
from ppx_hooks._support.models.memory import forget_failed_pass
from ppx_hooks.batches.splitting import CannotSplitError
from ppx_hooks.extensions.recovery import memory_on_ranks
from ppx_hooks.extensions.recovery.ledger import Record
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.step.accumulation import Accumulated, Passes
from ppx_hooks.step.updater import Accumulate

T = TypeVar("T")
#: Gets the largest size that fits, and the ranks that have run out.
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

    def fit(self, accumulate: Accumulate, passes: Passes, read: Callable[[Accumulated], T]) -> T:
        """Return ``read`` of the passes. Its first message is where ranks hear of a failure."""
        known = most = self._record.sizes.get("train")
        while True:
            try:
                result = read(self._on_ranks.accumulate(accumulate, passes, most))
                break
            except Exception as error:
                if most and self._ranks.size == 1 and "than 1 value per channel" in str(error):
                    raise CannotSplitError("BatchNorm refuses a piece of one sample") from error
                self.short_ranks = memory_on_ranks.short_ranks(error, self._ranks, self._models)
                if not self.short_ranks:
                    raise
            most = self._smaller()  # Only here do the error's frames no longer hold their memory.
        if most is not None and most != known:
            self._on_split(most, self.short_ranks)
        return result

    def _smaller(self) -> int:
        """Take back a failed attempt, and return the bound to try next."""
        memory_on_ranks.restart_replicas(self._models, self._ranks)
        self._buffers.restore()
        free_memory(self._manager)
        failed: int = max(self._ranks.exchange("the size of a piece", self._handler.cutter.largest))
        if failed <= 1:
            raise CannotSplitError("one sample is too large")
        return math.ceil(failed / 2)


def free_memory(manager: ExtensionsManager) -> None:
    """Free what a failed pass has left."""
    forget_failed_pass(manager.raw_models.values())
    gc.collect()
    if empty := getattr(torch.get_device_module(manager.device), "empty_cache", None):
        empty()
