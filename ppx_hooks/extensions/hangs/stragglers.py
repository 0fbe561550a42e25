"""Finds a rank that is steadily slower, at no cost to a step.

Ranks that wait for each other all take equally long, so their step times tell nothing. But at any
moment, the rank that the others wait for has started fewer collectives than they have.
"""

import statistics
import time
from collections.abc import Mapping, Sequence

from ppx_hooks.distributed import lookout
from ppx_hooks.distributed.topology import Ranks

_FEWEST_SAMPLES, _MOST_SAMPLES = 20, 256
_LEAST_SHARE = 0.2


class Stragglers:
    """Has all ranks note their messages at the same moments, every `period` seconds."""

    def __init__(self, ranks: Ranks, board: lookout.Board, period: float) -> None:
        self._ranks, self._board, self._period = ranks, board, period
        self._suspects: set[int] = set()
        self._begin()

    def _begin(self) -> None:
        # All ranks leave a message at nearly the same moment, whatever their clocks show.
        self._ranks.tally("the pace of the ranks").result()
        self._origin, self._before = time.monotonic(), self._board.messages()
        self._samples: dict[int, int] = {}
        self._stop_sampling = lookout.every(self._period, self._sample)

    def _sample(self) -> None:
        slot = int((time.monotonic() - self._origin) / self._period)
        self._samples[slot] = self._board.messages() - self._before
        self._samples.pop(slot - _MOST_SAMPLES, None)

    def compare(self) -> dict[int, float]:
        """Return the ranks that have lagged twice running, and for what share of the time."""
        shares = lag_shares(self._ranks.exchange("the pace of the ranks", self._samples.copy()))
        if shares is None:
            return {}
        self.close()
        self._begin()
        usual, earlier = statistics.median_low(shares), self._suspects
        self._suspects = {n for n, share in enumerate(shares) if share >= usual + _LEAST_SHARE}
        return {rank: shares[rank] for rank in sorted(earlier & self._suspects)}

    def close(self) -> None:
        """Stop sampling."""
        stop, self._stop_sampling = self._stop_sampling, lambda: None
        stop()


def lag_shares(everyone: Sequence[Mapping[int, int]]) -> list[float] | None:
    """Return by rank how often it was behind most others. None if there are too few samples."""
    slots = set(everyone[0]).intersection(*everyone)
    if len(slots) < _FEWEST_SAMPLES:
        return None
    middle = {slot: statistics.median_high(own[slot] for own in everyone) for slot in slots}
    return [sum(own[slot] < middle[slot] for slot in slots) / len(slots) for own in everyone]
