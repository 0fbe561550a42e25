"""The order of a map-style loader's indices: recorded, and drawn again without reading a sample."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from ppx_hooks.data.declared import adjustable_arguments
from ppx_hooks.data.loaders import index_sampler, is_predictable, set_epoch
from ppx_hooks.data.replay import Replayer


class Order(Replayer):
    """The passes of a loader's sampler. Its evidence is a checksum of all their indices.

    Attributes:
        is_predictable: Whether the sampler is sure to give as many items as it claims.
    """

    observes_every_item = True

    def __init__(self, loader: DataLoader[Any]) -> None:
        sampler = index_sampler(loader)
        self.is_predictable = is_predictable(sampler)
        self.logs_every_fetch = self.has_memory = not self.is_predictable
        self._adjustable = adjustable_arguments(loader)
        super().__init__(loader, sampler, skip=[loader.dataset])

    def was_changed_outside(self) -> bool:
        """Return whether other code has changed the sampler since its last pass ended."""
        last = self.tape
        if last is None or last.tail in (None, self._checksum()):
            return False
        set_epoch(self.root, last.epoch, skip=self.loader.dataset)  # A script may call it itself.
        return bool(last.tail != self._checksum())

    def _find_declared(self) -> dict[str, Any]:
        return super()._find_declared() | self._adjustable

    def _iterate(self) -> Iterator[Any]:
        sampler: Iterable[Any] = self.root
        return iter(sampler)

    def _observe(self, item: Any) -> None:
        self.evidence = zlib.crc32(ascii(item).encode(), self.evidence or 0)

    def _agrees(self, saved: Any) -> bool:
        return saved in (None, self.evidence)
