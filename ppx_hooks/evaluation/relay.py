"""Brings what each rank makes of its batches together, in the order that one process would."""

import io
import itertools
import pickle
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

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
        message = _pack(self._waiting)
        self._waiting.clear()
        return message

    def deliver(self, messages: list[bytes]) -> None:
        """Receive what all ranks have `packed`. If one rank raises, all do."""

        def receive_all() -> None:
            rounds = itertools.zip_longest(*map(_unpack, messages))
            for item in itertools.chain.from_iterable(rounds):
                if item is not None:
                    self._receive(item)

        self._ranks.on_each("joining the outputs", receive_all)
        fitting = self.period * _MOST_BYTES // sum(map(len, messages))
        self.period = max(1, min(16 * self.period, fitting, self._longest))


def _pack(items: list[Any]) -> bytes:
    """Pickle the items, with tensors of one shape stacked. torch takes 0.1 ms for each tensor."""
    groups: dict[tuple[torch.dtype, torch.Size], list[Tensor]] = {}
    numbers: dict[tuple[torch.dtype, torch.Size], int] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> tuple[int, int] | None:
            if type(part) is not Tensor or part.layout != torch.strided or part.is_nested:
                return None
            if part.is_quantized or not part.numel():
                return None
            group = groups.setdefault(kind := (part.dtype, part.shape), [])
            group.append(part)
            return numbers.setdefault(kind, len(numbers)), len(group) - 1

    Pickler(rest := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(items)
    stacks = [
        (torch.stack(group).contiguous().view(-1).view(torch.uint8).numpy(), dtype, tuple(shape))
        for (dtype, shape), group in groups.items()
    ]
    return pickle.dumps((stacks, rest.getvalue()), pickle.HIGHEST_PROTOCOL)


def _unpack(message: bytes) -> list[Any]:
    stacks, rest = pickle.loads(message)
    groups = [
        torch.from_numpy(data).view(dtype).view(-1, *shape).unbind()
        for data, dtype, shape in stacks
    ]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: tuple[int, int]) -> Tensor:
            return groups[place[0]][place[1]]

    items: list[Any] = Unpickler(io.BytesIO(rest)).load()
    return items
