"""Brings what each rank makes of its batches together, in the order that one process would."""

import io
import itertools
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppx_hooks.distributed.topology import Ranks

_MOST_BYTES = 32 << 20  # What all ranks together should send in one delivery.
_MOST_BATCHES = 256


class Relay:
    """Passes one item for each batch to `receive`, on every rank, as the ranks take turns.

    Items travel in deliveries of bounded size, so that memory stays flat and the ranks seldom wait
    for one another.

    Attributes:
        send: Takes this rank's next item. Its tensors must be on the host.
        period: The batches that each rank may run before the next `deliver`.
    """

    def __init__(self, ranks: Ranks, receive: Callable[[Any], None]) -> None:
        self._ranks, self._receive = ranks, receive
        self._waiting: list[Any] = []
        self.send = receive if ranks.size == 1 else self._waiting.append
        self.period = 1

    def packed(self) -> bytes:
        """Return the items that wait, as a message for `deliver`."""
        message = io.BytesIO()
        _Pickler(message, pickle.HIGHEST_PROTOCOL).dump(self._waiting)
        self._waiting.clear()
        return message.getvalue()

    def deliver(self, messages: list[bytes]) -> None:
        """Receive what all ranks have `packed`. If one rank raises, all do."""

        def receive_all() -> None:
            rounds = itertools.zip_longest(*map(pickle.loads, messages))
            for item in itertools.chain.from_iterable(rounds):
                if item is not None:
                    self._receive(item)

        self._ranks.on_each("joining the outputs", receive_all)
        fitting = self.period * _MOST_BYTES // sum(map(len, messages))
        self.period = max(1, min(4 * self.period, fitting, _MOST_BATCHES))


class _Pickler(pickle.Pickler):
    """Writes a tensor as its bytes. torch's own way takes ten times as long for a small one."""

    def reducer_override(self, part: Any) -> Any:
        if type(part) is not Tensor or part.layout != torch.strided or part.is_nested:
            return NotImplemented
        if part.is_quantized or not part.numel():
            return NotImplemented
        data = part.detach().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
        return _tensor, (data, part.dtype, tuple(part.shape))


def _tensor(data: np.ndarray[Any, Any], dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(data).view(dtype).view(shape)
