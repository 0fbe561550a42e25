"""The order of a map-style loader's indices: recorded, and drawn again without reading a sample."""

import collections
import zlib
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from ppx_hooks._support.rng import State
from ppx_hooks.data import loaders
from ppx_hooks.data.cursor import PlaceNotFound
from ppx_hooks.data.declared import Declared, adjustable_arguments, parts_with_state
from ppx_hooks.data.passes import Pass, PassLog, recorded


class Order(PassLog):
    """The passes of a loader's sampler. Their evidence is a checksum of all their indices.

    Attributes:
        is_predictable: Whether the sampler is torch's or a list, whose length can be trusted.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        sampler, skip = loaders.index_sampler(loader), [loader.dataset]
        self.is_predictable = loaders.is_predictable(sampler)
        own = {} if self.is_predictable else parts_with_state(sampler, skip)
        declared = Declared(own | adjustable_arguments(loader))
        super().__init__(loader, sampler, declared, skip, watches=not self.is_predictable)
        self._iterator: Iterator[Any] = iter(())

    def start(self) -> None:
        """Call the sampler's ``__iter__``."""
        self._iterator = self.open(lambda: iter(self.root))

    def rest(self) -> Iterator[Any]:
        """Yield the indices of each batch that is left."""
        record, read = self.record, self._next
        while not record.ended and (item := self.fetch(read, not self.is_predictable)):
            record.evidence = _with_item(record.evidence, item[0])
            yield item[0]

    def leave(self) -> None:
        self._iterator = iter(())  # Its ``finally`` blocks may change the sampler.
        super().leave()

    def _next(self) -> tuple[Any] | None:
        for item in self._iterator:
            return (item,)  # A dataset's key may be anything, even None.
        return None

    def seek(self, state: State, kept: Any, verify: bool = True) -> None:
        """Draw a saved pass again as far as it had been drawn, and append its items to `kept`."""
        record = self._catch_up(state)
        assert record is not None
        # The state that a pass began with may stand for the end of the one before it. Loading it
        # then gives nothing more, and the next pass is the right one.
        for loads in (True, False):
            kept.clear()
            self.tell_again(record)
            has_loaded = loads and self.declared.restore(record.declared)
            count, evidence = self._draw_again(record, kept)
            is_same = record.evidence is None or (count, evidence) == (record.read, record.evidence)
            if is_same or not has_loaded:
                break
        if verify and not is_same:
            raise PlaceNotFound(
                f"{type(loaders.unbatched(self.root)).__name__} gave other indices when its pass "
                "was drawn again",
                "Put the data back, seed what the sampler draws from, or give it state_dict and "
                "load_state_dict for whatever changes in it.",
            )
        self.adopt(state)
        self.record.read, self.record.evidence = count, evidence

    def seek_end(self, state: State | None) -> None:
        """Bring the sampler to where it stood between two passes, or before the first."""
        record = None if state is None else recorded(state)[1]
        if self.is_used and state is not None:
            self.warn_if_past(state)
        if state is None or record is None:
            pass
        elif self.declared and not self.is_predictable and not self.is_used:
            self.seek(state, collections.deque(maxlen=0), verify=False)
        elif self.is_used or record.reread is None:
            self._catch_up(state)
            self.tell_again(record)
        else:
            self._catch_up(state)
            self._repeat(record)
        self.adopt(state)
        if state is not None:
            self.declared.restore(state["declared"])

    def _catch_up(self, state: State) -> Pass | None:
        """Make the earlier passes again, and return the saved one."""
        earlier, record = recorded(state)
        for past in () if self.is_used else earlier:
            self._repeat(past)
        return record

    def _repeat(self, record: Pass) -> None:
        self.tell_again(record)
        if record.reread == "first":
            record = record.copy()
            record.read, record.ended = min(record.read, 1), False
        if record.reread != "set_epoch":
            self._draw_again(record, collections.deque(maxlen=0))

    def _draw_again(self, record: Pass, kept: Any) -> tuple[int, int | None]:
        self._iterator = self.open_again(record, lambda: iter(self.root))
        count, evidence = 0, None
        while record.ended or count < record.read:
            if (item := self.fetch_again(record, count, self._next)) is None:
                break
            count, evidence = count + 1, _with_item(evidence, item[0])
            kept.append(item[0])
        return count, evidence


def _with_item(evidence: int | None, item: Any) -> int:
    return zlib.crc32(ascii(item).encode(), evidence or 0)
