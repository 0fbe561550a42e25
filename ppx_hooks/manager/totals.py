"""The samples and the tokens that a run has trained on, summed over its ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ppx_hooks._support import arguments
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager.progress import Progress
from ppx_hooks.triggers.counted import AMOUNTS


class Totals:
    """Counts samples and tokens. Only the loop adds to it, and only the snapshot puts it back.

    Each rank counts for itself, with no message and no wait for a device. Only a unit that is in
    use is summed over the ranks after every update, and the others at checkpoints and at the end.
    The Handler's update needs no such sum, since it learns the totals for its gradient's weights.

    Attributes:
        units: Those in use.
        limits: By unit, the total at which the run ends.
        is_shared: Whether what is added is the sum over all ranks already.
    """

    def __init__(
        self, ranks: Callable[[], Ranks], progress: Progress, limits: Mapping[str, int]
    ) -> None:
        self._ranks, self._progress, self.limits = ranks, progress, limits
        self.units: list[str] = []
        self.is_shared = False
        self._sums: dict[str, int] = dict.fromkeys(AMOUNTS, 0)
        self._before: dict[str, int] = {}
        self._summed_at = dict.fromkeys(AMOUNTS, 0)
        # What has been added since the last sum.
        self._samples: float = 0
        self._tokens: int | Tensor = 0

    def use(self, unit: str) -> None:
        """Keep a unit, "sample" or "token", summed after every update. All ranks call this."""
        if arguments.one_of("The unit", unit, AMOUNTS) not in self.units:
            self.units = sorted([*self.units, unit])

    def now(self, unit: str) -> int:
        """Return the total of a unit. Tokens that were counted on a device are waited for."""
        if self._summed_at.get(unit) != self._progress.iteration:
            if self._ranks().size > 1 and not self.is_shared:
                raise RuntimeError(
                    f"The ranks have not summed their {unit}s, since nothing counts in them. "
                    f"Call manager.totals.use({unit!r}) on every rank before the run."
                )
            self._settle([unit])
        return self._sums[unit]

    def summed(self, unit: str) -> int:
        """Return the total of a unit as it was last summed. Any thread may call this."""
        return self._sums[unit]

    def before(self, unit: str) -> int:
        """Return the total of a unit in use, as it was before the latest update."""
        return self._before.get(unit, self._sums[unit])

    def row(self) -> dict[str, float]:
        """Return the totals in use, under their keys in a log."""
        return {f"{unit}s": self.now(unit) for unit in self.units}

    def add(self, samples: Any, tokens: Any) -> None:
        """Count an update, together with the other ranks. Either may be None if it is not known."""
        if samples is not None:
            self._samples += samples
        if isinstance(tokens, Tensor) and not tokens.is_cpu:
            # A sum of integers stays exact where one in float32 would not.
            whole = tokens.round() if tokens.is_floating_point() else tokens
            self._tokens = self._tokens + whole.long()
        elif tokens is not None:
            self._tokens = self._tokens + round(float(tokens))
        if self.units:
            self._before = {unit: self._sums[unit] for unit in self.units}
            self._settle(self.units)

    def sum_all(self) -> None:
        """Sum all that has been counted, together with the other ranks."""
        self._settle(AMOUNTS)

    def _settle(self, units: Sequence[str]) -> None:
        own = [self._take(unit) for unit in units]
        if (ranks := self._ranks()).size > 1 and not self.is_shared:
            own = list(map(round, ranks.tally("the samples and tokens", own).result()))
        for unit, amount in zip(units, own, strict=True):
            self._sums[unit] += amount
            self._summed_at[unit] = self._progress.iteration

    def _take(self, unit: str) -> int:
        if unit == "sample":
            amount, self._samples = round(self._samples), 0
            return amount
        amount, self._tokens = int(self._tokens), 0
        return amount

    def state_dict(self, all_ranks: bool) -> dict[str, Any]:
        """Return the totals. Without `all_ranks`, part of them may be this rank's alone."""
        if all_ranks or self.is_shared or self._ranks().size == 1:
            self.sum_all()
        self._tokens = self._take("token")
        own = [self._samples, self._tokens]
        return {"sums": dict(self._sums), "before": dict(self._before), "own": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` gave."""
        self._sums, self._before = dict(state["sums"]), dict(state["before"])
        self._samples, self._tokens = state["own"]
        summed = () if any(state["own"]) else AMOUNTS
        self._summed_at = dict.fromkeys(summed, self._progress.iteration)
