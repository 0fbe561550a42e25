"""Tells a spike, and a loss that drifts away, from the ordinary noise of training."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

#: The updates that are summed up together. Nothing is judged before the first so many.
BLOCK = 16
_MEMORY = 64  # In blocks: how long a rare, harmless peak is remembered.
_RECENT = 8  # In blocks: what the noise is measured over.
_DRIFT = 16  # In blocks: how far back a drift is looked for.
_SETTLED = 4  # In blocks: until then the noise is little known, and the margins are doubled.
_DEVIATIONS = 8 / 1.349  # Eight standard deviations, as a multiple of the interquartile range.
_LOW, _MIDDLE, _HIGH = BLOCK // 4 - 1, BLOCK // 2, 3 * BLOCK // 4 - 1
_UNLEARNED = 0.75  # A loss that gives up this share of its fall since the start has diverged.
_MOST_ITEMS = 32
_TINY = 1e-30


class Reading(NamedTuple):
    """One update on all ranks: its mean loss, what that is a mean over, and its gradient norm."""

    loss: float
    items: float
    norm: float


class Drift(NamedTuple):
    """A loss that has risen from iteration `since` on. Harder data could explain a mild one.

    `halfway` is between the loss before the rise and after it.
    """

    since: int
    text: str
    is_mild: bool
    halfway: float


@dataclass
class History:
    """The recent updates of one loss that were kept. It is all plain data, for a checkpoint.

    Attributes:
        losses, norms, items: The updates since the last full block.
        ends, rates, levels: For each of the latest blocks, its last iteration, its learning rate,
            and the median of its losses.
        spreads, shares, norm_spreads: The interquartile range of its losses, that as a share of
            their median, and that of its norms as a factor.
        peaks, norm_peaks: How far its highest loss, and as a factor its highest norm, stood out.
        usual_norm, usual_items: The median norm and the mean count in the last block.
        latest, low: The median loss of its later half, and the lower quartile of all its losses.
        start: The loss of the first updates, which gives the scale of the problem.
        began_trained: Whether those were near zero already, so that `start` must be estimated.
        top_norm: The highest that `usual_norm` has been.
        limits: A loss and a norm below which there is no need to ask `spike_in`.
    """

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    items: float = 0.0
    ends: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    levels: list[float] = field(default_factory=list)
    spreads: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    norm_spreads: list[float] = field(default_factory=list)
    peaks: list[float] = field(default_factory=list)
    norm_peaks: list[float] = field(default_factory=list)
    usual_norm: float = 0.0
    usual_items: float = 0.0
    latest: float = 0.0
    low: float = 0.0
    start: float = -math.inf
    began_trained: bool = False
    top_norm: float = 0.0
    limits: tuple[float, float] = math.inf, math.inf

    def add(self, loss: float, items: float, norm: float) -> bool:
        """Note an update that was kept. Return whether `close_block` is due."""
        self.losses.append(loss)
        self.norms.append(norm)
        self.items += items
        return len(self.losses) == BLOCK

    def close_block(self, iteration: int, rate: float) -> None:
        """Sum up the latest updates, which ended at `iteration` with that learning rate."""
        losses, norms = sorted(self.losses), sorted(self.norms)
        level, norm = losses[_MIDDLE], norms[_MIDDLE]
        if self.levels:  # A falling curve starts each block above the median, which is no peak.
            self.peaks.append(losses[-1] - max(level, self.levels[-1]))
            self.norm_peaks.append(norms[-1] / (max(norm, self.usual_norm) + _TINY))
        else:
            self.start = max(self.start, level, _median(self.losses[:3]))
            self.peaks, self.norm_peaks = [0.0], [1.0]
        self._estimate_start(losses)
        self.ends.append(iteration)
        self.rates.append(rate)
        self.levels.append(level)
        self.spreads.append(spread := losses[_HIGH] - losses[_LOW])
        self.shares.append(spread / (abs(level) + _TINY))
        self.norm_spreads.append((norms[_HIGH] + _TINY) / (norms[_LOW] + _TINY))
        del self.ends[:-_DRIFT], self.rates[:-_DRIFT], self.levels[:-_DRIFT], self.spreads[:-_DRIFT]
        del self.shares[:-_RECENT], self.norm_spreads[:-_RECENT]
        del self.peaks[:-_MEMORY], self.norm_peaks[:-_MEMORY]
        self.usual_norm, self.usual_items = norm, self.items / BLOCK
        self.latest, self.low = _median(self.losses[BLOCK // 2 :]), losses[_LOW]
        self.top_norm = max(self.top_norm, norm)
        self.losses, self.norms, self.items = [], [], 0.0
        # These are parts of the true limits, which take longer to work out and are rarely needed.
        rise = max(abs(level) / 4, 2 * max(self.peaks))
        self.limits = max(level + rise, self.start / 4), max(10 * norm, 2 * self.top_norm)

    def _estimate_start(self, ordered: list[float]) -> None:
        """Give a run that began with trained weights the scale that a first loss would.

        A loss near zero comes from a few hard samples, and one of them alone shows that scale.
        """
        is_early, level = len(self.levels) < _SETTLED, ordered[_MIDDLE]
        if is_early and ordered[0] >= 0 and ordered[_HIGH] - ordered[_LOW] > 0.75 * level:
            # A loss that falls steeply is as widely spread, but has its peak at the start.
            is_skewed = max(self.losses[BLOCK // 2 :]) > 2 * level
            self.began_trained |= is_skewed and ordered[-1] > 3 * self.start
        if self.began_trained:
            factor = min(self.items / BLOCK, _MOST_ITEMS) if is_early else 4
            self.start = max(self.start, factor * ordered[-1])

    def loss_limit(self, smaller: float = 1) -> float:
        """Return the highest ordinary loss, for a batch so many times smaller than usual."""
        level, noise = self.levels[-1], _DEVIATIONS * _median(self.spreads[-_RECENT:])
        rise = max(noise, abs(level) / 4, 2 * max(self.peaks), (self.start - level) / 20)
        if level > 0:  # The noise of a positive loss is a factor, with a long tail upwards.
            by_factor = level * self._noise_factor(_DEVIATIONS)
            furthest = max(self.tolerable_loss, level + 10 * max(self.peaks))
            rise = max(rise, min(by_factor, furthest) - level)
        # Near a loss of zero, one hard sample is many times the usual and still does no harm.
        return max(level + rise * self._caution * math.sqrt(smaller), self.start / 4 * smaller)

    def norm_limit(self, smaller: float = 1) -> float:
        """Return the highest ordinary gradient norm, likewise."""
        if not self.top_norm:  # After gradients of zero, any other would be infinitely larger.
            return math.inf
        noise = min(_median(self.norm_spreads), 1e6) ** _DEVIATIONS
        factor = max(noise, 3 * max(self.norm_peaks), 10) * self._caution * math.sqrt(smaller)
        return max(self.usual_norm * factor, 2 * self.top_norm * smaller)

    def _noise_factor(self, ranges: float) -> float:
        return math.exp(min(ranges * _median(self.shares), 50))

    @property
    def _caution(self) -> int:
        return 1 if len(self.levels) >= _SETTLED else 2

    @property
    def tolerable_loss(self) -> float:
        """The loss above which the model is clearly worse than it was at the start."""
        return self.start + abs(self.start)

    @property
    def easy_loss(self) -> float:
        """The lower quartile of the latest losses, which frequent spikes do not move."""
        losses = self.losses
        if len(losses) >= BLOCK // 2 or (losses and not self.levels):
            return sorted(losses)[len(losses) // 4]
        return self.low

    def harmless_loss(self) -> float:
        """Return the highest `easy_loss` of a model that is not clearly worse than this one."""
        low, noise = self.easy_loss, 2 * _median(self.spreads)
        return low + max(noise, (self.start - low) / 4)

    def spike_in(self, reading: Reading, rate: float) -> str | None:
        """Say what is far too high in an update, if anything is."""
        if not self.levels:
            return None
        (loss, items, norm), level = reading, self.levels[-1]
        # A batch of fewer items, such as the last of an epoch, is noisier.
        smaller = max(self.usual_items / items, 1)
        loss_limit, norm_limit = self.loss_limit(smaller), self.norm_limit(smaller)
        if rate > 2 * min(self.rates[-_SETTLED:]):  # A warm restart is meant to unsettle.
            loss_limit = max(loss_limit, self.tolerable_loss)
            norm_limit = max(norm_limit, 10 * self.top_norm)
        # Harder data raises the loss a little. Damage raises it a lot, or the gradient with it.
        is_marked = loss > level + abs(level) or norm > 3 * self.usual_norm
        if loss > loss_limit and is_marked:
            return f"the loss is {loss:.4g}, where {level:.4g} is usual"
        if norm > norm_limit:
            return f"the gradient norm is {norm:.4g}, where {self.usual_norm:.4g} is usual"
        return None

    def drift(self) -> Drift | None:
        """Return how the loss has risen and stayed high, if it has, without passing for a spike."""
        levels, rates = self.levels, self.rates
        if len(levels) < 3:
            return None
        is_fresh = len(self.losses) >= BLOCK // 2
        latest = _median(self.losses[-BLOCK // 2 :]) if is_fresh else self.latest
        lasting, lowest = min(levels[-2:]), min(levels)
        if lasting <= 2 * lowest and latest <= lowest + _UNLEARNED * (self.start - lowest):
            return None
        # A loss may well rise with the learning rate.
        comparable = [n for n, rate in enumerate(rates[:-1]) if 2 * rate >= rates[-1]]
        if not comparable:
            return None
        at = min(comparable, key=levels.__getitem__)
        low, noise = levels[at], _DEVIATIONS / 2 * _median(self.spreads)
        learned, tail = self.start - low, low * (self._noise_factor(_DEVIATIONS / 2) - 1)
        if lasting > low + (rise := max(abs(low), learned / 2, noise)):
            now, is_mild = lasting, False
        elif learned > noise and latest > low + (rise := max(_UNLEARNED * learned, noise, tail)):
            now, is_mild = latest, True
        else:
            return None
        last_good = max(n for n in range(at, len(levels)) if levels[n] <= low + rise / 8)
        # Its later half may have been rising already, without moving its median.
        since = int(self.ends[last_good]) - BLOCK // 2
        text = f"the loss has risen from {low:.4g} to {now:.4g}"
        return Drift(since, text, is_mild, (low + now) / 2)

    def restarted(self, keeps_scale: bool) -> "History":
        """Return a history that knows no recent update, and will take the next ones as usual."""
        return History(top_norm=self.top_norm, start=self.start if keeps_scale else -math.inf)


def _median(values: list[float]) -> float:
    return sorted(values)[len(values) // 2]
