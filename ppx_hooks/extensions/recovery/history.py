"""The latest losses of one update: whether they have risen, and what older weights make of that."""

import dataclasses
import math
import statistics
from typing import Any

from ppx_hooks.extensions.recovery import thresholds


@dataclasses.dataclass
class Rise:
    """Losses that have been above `limit`, from iteration `since` on.

    Attributes:
        usual, latest: The loss before the rise, and now. One that is not finite is infinite here.
        length, lapses: The number of its losses, and of those among them that were not high.
        ask_from: The length from which older weights are asked about each update.
        confirmations: How often in a row they have done well where the present ones have not.
    """

    since: int
    usual: float
    limit: float
    latest: float = math.inf
    length: int = 0
    ask_from: int = thresholds.HIGH_BEFORE_ASKING
    confirmations: int = 0
    lapses: int = 0

    @property
    def is_finite(self) -> bool:
        """Whether the updates can still be made."""
        return math.isfinite(self.latest)

    @property
    def is_high(self) -> bool:
        """Whether the latest loss is above the limit, or not finite."""
        return self.latest > self.limit or not self.is_finite

    @property
    def needs_answer(self) -> bool:
        """Whether to ask older weights about the next update."""
        return self.length >= (self.ask_from if self.is_finite else thresholds.HIGH_BEFORE_ASKING)

    @property
    def is_confirmed(self) -> bool:
        """Whether the run has diverged."""
        needed = thresholds.CONFIRMATIONS if self.is_finite else thresholds.CONFIRMATIONS_OF_NAN
        return self.confirmations >= needed

    def hear(self, older_loss: float) -> None:
        """Take the loss that older weights have given on the batches of the latest update."""
        rise = self.latest - self.usual
        if math.isfinite(older_loss) and older_loss - self.usual < thresholds.SHARE_OF_RISE * rise:
            self.confirmations += 1
        else:
            self.confirmations, self.ask_from = 0, self.length + thresholds.PAUSE

    def drop(self) -> None:
        """Ask no more while the loss stays finite."""
        self.confirmations, self.ask_from = 0, thresholds.LONGEST_RISE

    def describe(self) -> str:
        """Say what has been confirmed."""
        what = f"the loss has risen from {self.usual:.4g} to {self.latest:.4g}"
        what = what if self.is_finite else "the updates are no longer finite"
        return f"{what}, and older weights do well on the same batches"


@dataclasses.dataclass
class LossHistory:
    """The recent losses of one update, as plain data that a checkpoint can hold.

    Attributes:
        losses, norms: Those of the latest updates that were finite, skipped spikes included.
        first: The loss at the start, which gives the scale of the problem.
        rise: The rise that is under way, if any.
    """

    losses: list[float] = dataclasses.field(default_factory=list)
    norms: list[float] = dataclasses.field(default_factory=list)
    first: float | None = None
    rise: Rise | None = None

    def add(self, now: int, loss: float, norm: float, older_loss: float | None) -> None:
        """Note the update of an iteration, with the answer of older weights if they were asked."""
        rise = self.rise or Rise(now, *self._usual_and_limit())
        rise.latest, rise.length = loss if math.isfinite(loss) else math.inf, rise.length + 1
        rise.lapses += not rise.is_high
        most_lapses = 1 + rise.confirmations // thresholds.CONFIRMATIONS_A_LAPSE
        is_excused = rise.confirmations and rise.lapses <= most_lapses
        self.rise = rise if rise.is_high or is_excused else None
        if older_loss is not None and rise.is_high:
            rise.hear(older_loss)
        for latest, value in ((self.losses, loss), (self.norms, norm)):
            if math.isfinite(value):
                latest.append(value)
                del latest[: -thresholds.RECENT]
        if self.first is None and len(self.losses) == thresholds.FIRST:
            self.first = statistics.median(self.losses)

    def _usual_and_limit(self) -> tuple[float, float]:
        if self.first is None:
            return 0.0, math.inf
        low, usual, high = _quartiles(self.losses)
        fall = self.first - usual
        if usual <= 0 and fall <= high - low:
            return usual, math.inf  # A rise of such a loss, as of a policy gradient's, is no fault.
        margin = max(
            thresholds.SHARE_OF_FALL * fall,
            thresholds.SPREADS * (high - low),
            thresholds.SHARE_OF_USUAL * abs(usual),
        )
        return usual, usual + margin

    def spike_in(self, loss: float, norm: float) -> str | None:
        """Say what is far too high in an update, if anything is."""
        for name, value, latest in ("loss", loss, self.losses), ("gradient norm", norm, self.norms):
            if len(latest) >= thresholds.FIRST:
                _, usual, high = _quartiles(latest)
                if 0 < thresholds.SPIKE_FACTOR * high < value < math.inf:
                    return f"the {name} is {value:.4g}, where {usual:.4g} is usual"
        return None

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "LossHistory":
        """Undo ``dataclasses.asdict``."""
        return dataclasses.replace(cls(**state), rise=state["rise"] and Rise(**state["rise"]))


def _quartiles(values: list[float]) -> tuple[float, float, float]:
    ordered, count = sorted(values), len(values)
    return ordered[count // 4], ordered[count // 2], ordered[3 * count // 4]
