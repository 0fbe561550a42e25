"""Notice at once when ranks part ways, as they do when only one of them skips a step.

Where they next meet in a tally, its topic and its stamp show that. But one rank may wait in a tally
while another waits inside the model, each for a message that the other has left out.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ppx_hooks.distributed import lookout
from ppx_hooks.distributed.topology import SKIP_TOGETHER, Ranks

_PERIOD = 1.0
_LOOKS_AT_A_STANDSTILL = 3
_CURES = (
    f"{SKIP_TOGETHER} If a forward pass may leave out some parameters, DDP needs "
    "find_unused_parameters=True, and under FSDP all ranks must run the same sharded modules."
)


class Parting:
    """Stamps the tallies with the steps of `optimizers`, and breaks a deadlock with an error.

    All ranks send their tallies and their collectives in one order. So a rank that is ahead of
    another in the one and behind it in the other has left something out, however slow either is.
    """

    def __init__(
        self, ranks: Ranks, models: Iterable[nn.Module], optimizers: Iterable[Optimizer]
    ) -> None:
        self._ranks, self._board = ranks, lookout.Board("parting", ranks, models)
        self._senders = list(dict.fromkeys([ranks, ranks.data]))
        self._last: Any = None
        self._looks, self._has_store = 0, True
        self._open = contextlib.ExitStack()
        for optimizer in optimizers:
            with contextlib.suppress(AttributeError):  # A wrapper may take no hook.
                self._open.callback(optimizer.register_step_post_hook(self._stamp).remove)
        self._open.callback(lookout.every(_PERIOD, self._look))

    def _stamp(self, *_: Any) -> None:
        self._ranks.stamp += 1

    def _look(self) -> None:
        now = sum(sender.tallies for sender in self._senders), self._board.collectives()
        self._last, self._looks = now, self._looks + 1 if now == self._last else 0
        if self._looks >= _LOOKS_AT_A_STANDSTILL and self._has_store:
            try:
                self._compare(*now)
            except RuntimeError:  # Its host has died. torch prints a trace for each further try.
                self._has_store = False

    def _compare(self, tallies: int, collectives: dict[tuple[int, ...], int]) -> None:
        """Compare this rank with its two neighbours in each group, which finds any split of it."""
        own = self._ranks.rank
        self._board.post([tallies, {str(members): n for members, n in collectives.items()}])
        for members, count in collectives.items():
            for other in {members[(members.index(own) + n) % len(members)] for n in (1, -1)}:
                for their_tallies, theirs in self._board.read([other]) or ():
                    if tallies > their_tallies and count < theirs.get(str(members), 0):
                        return self._abort(other)
        return None

    def _abort(self, other: int) -> None:
        for sender in self._senders:
            sender.abort(
                f"The ranks are out of step: rank {other} waits inside the model, in a collective "
                f"that rank {self._ranks.rank} has not joined. {_CURES}"
            )

    def close(self) -> None:
        """Stop watching."""
        self._open.close()
