"""Brings what each rank makes of its batches together, in the order that one process would."""

import itertools
import pickle
import sys
from collections.abc import Callable
from typing import Any

from ppx_hooks.distributed.topology import Ranks

_MOST_BYTES = 32 << 20  # What all ranks together should send in one delivery.
_MOST_BATCHES = 256  # For a receiver that should not be kept waiting, such as a file.


class Relay:
    """Passes one item for each batch to `receive`, on every rank, as the ranks take turns.

    Items travel in deliveries of bounded size, so that memory stays flat and the ranks seldom wait
    for one another.

    Args:
        is_prompt: Whether small items too should arrive while the work goes on.

    Attributes:
        send: Takes this rank's next item. Its tensors must be on the host.
        period: The batches that each rank may run before the next `deliver`.
    """

    def __init__(
        self, ranks: Ranks, receive: Callable[[Any], None], is_prompt: bool = False
    ) -> None:
        self._ranks, self._receive = ranks, receive
        self._waiting: list[Any] = []
        self.send = receive if ranks.size == 1 else self._waiting.append
        self.period = 1
        self._longest = _MOST_BATCHES if is_prompt else sys.maxsize

    def packed(self) -> bytes:
        """Return the items that wait, as a message for `deliver`."""
        message = pickle.dumps(self._waiting, pickle.HIGHEST_PROTOCOL)
        self._waiting.clear()
        return message

    def deliver(self, messages: list[bytes]) -> None:
        """Receive what all ranks have `packed`. If one rank raises, all do."""

        def receive_all() -> None:
            rounds = itertools.zip_longest(*map(pickle.loads, messages))
            for item in itertools.chain.from_iterable(rounds):
                if item is not None:
                    self._receive(item)

        self._ranks.on_each("joining the outputs", receive_all)
        fitting = self.period * _MOST_BYTES // sum(map(len, messages))
        self.period = max(1, min(16 * self.period, fitting, self._longest))
