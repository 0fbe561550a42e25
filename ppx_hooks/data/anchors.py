"""Anchors: a stream's own state, taken now and then, with the digests of the batches after it."""

import time
from collections.abc import Callable
from typing import Any

from ppx_hooks._support.rng import State
from ppx_hooks._support.serialization.as_bytes import to_bytes
from ppx_hooks.data import digests
from ppx_hooks.data.cursor import Loaded

#: own: The frozen state of the stream, after `index` batches.
#: witnesses: The digests of the next batches, one for each worker that has a part in that state.
#: random: The generators. An anchor of the whole loader has what else it takes to go on, too.
Anchor = dict[str, Any]

#: An anchor is taken again once this many times its cost has passed. That is 2% of the time, and
#: it bounds what a resume reads again.
PAUSE = 50


class AnchorTaker:
    """Takes the anchors of one pass over `holder`. `describe` gives their other keys."""

    def __init__(self, holder: Any, describe: Callable[[], State], witnesses: int) -> None:
        self._holder, self._describe, self._witnesses = holder, describe, witnesses
        self._pending: Anchor | None = None
        self._due_at = 0.0
        self._is_at_rest = True  # After a failure, a stream has read on.

    def start_from(self, own: bytes, index: int) -> None:
        """Make an anchor of a state that the holder has been given, and may not show yet."""
        self._pending = {"own": own, "index": index, "witnesses": [], **self._describe()}

    def around(
        self, index: int, fetch: Callable[[], Loaded | None]
    ) -> tuple[Loaded | None, Anchor | None]:
        """Fetch batch `index`, and return it with the anchor whose last witness it is, if any."""
        is_due = self._pending is None and time.perf_counter() >= self._due_at
        if is_due and self._is_at_rest and index:  # Before that, it may show its last pass.
            self._take(index)
        loaded, anchor = fetch(), self._pending
        self._is_at_rest = loaded is not None and not loaded.has_failed
        if anchor is None or loaded is None or loaded.has_failed:
            self._pending = None
            return loaded, None
        began = time.perf_counter()
        anchor["witnesses"].append(digests.digest(loaded.batch))
        self._due_at += PAUSE * (time.perf_counter() - began)
        if len(anchor["witnesses"]) < self._witnesses:
            return loaded, None
        self._pending = None
        return loaded, anchor

    def _take(self, index: int) -> None:
        began = time.perf_counter()
        try:
            own = to_bytes(self._holder.state_dict())
        except Exception:
            # A wrapper, such as accelerate's, has the method even if its loader has no state. Such
            # a stream, and one whose state no checkpoint can hold, is read again.
            self._due_at = float("inf")
            return
        self.start_from(own, index)
        # Sending it to the run takes about two nanoseconds a byte.
        self._due_at = began + PAUSE * (time.perf_counter() - began + 2e-9 * len(own))


def read_on(anchor: Anchor, end: int, fetch: Callable[[int], Loaded | None]) -> None:
    """Fetch the batches from an anchor up to `end`, and raise unless they are its witnesses."""
    witnesses = dict(enumerate(anchor["witnesses"], anchor["index"]))
    for index in range(anchor["index"], end):
        if (loaded := fetch(index)) is None:
            raise ValueError("The data ends before the saved place.")
        now = [digests.digest(loaded.batch)] if index in witnesses else []
        if now and digests.differing_fields([witnesses[index]], now):
            raise ValueError("The state has led to another batch.")
