"""Throughput: items a second, and the share of the device's peak that they use."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

from ppx_hooks._support import arguments
from ppx_hooks._support.internals.ppe_core import PRIORITY_WRITER
from ppx_hooks._support.models.devices import wait_for
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.monitors.flops import CountedFlops, can_count
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.update import RunStep, StepResult
from ppx_hooks.triggers import On
from ppx_hooks.triggers.counted import AMOUNTS, singular


class Throughput(StockExtension):
    """Reports ``throughput``: the items trained on in a second, summed over the ranks.

    Items are what the Handler's `count` counts: samples, or tokens. A log's row has its items
    divided by its seconds, which include all but evaluations.

    Args:
        warmup: How many iterations to leave out, at the start and after each resume.
        unit: "sample" or "token", to count those whatever the Handler does. By default, the unit
            of the run's limit if it is one of these.
        peak_flops: The most FLOPs a second that one device can do in the run's precision. With it
            ``mfu`` is reported too: the model's FLOPs a second, as a fraction of the peak.
        flops: ``flops(batch)``, the FLOPs of one batch's forward and backward pass on one device.
            With a plain `Handler` they can be left out, and are counted in one extra forward pass.
    """

    trigger: Any = (1, "iteration")
    priority = PRIORITY_WRITER
    needs_all_ranks = True
    same_on_all_ranks = True

    def __init__(
        self,
        warmup: int = 2,
        *,
        unit: str | None = None,
        peak_flops: float | None = None,
        flops: Callable[[Any], float] | None = None,
    ) -> None:
        self._warmup = arguments.whole("warmup", warmup, least=0)
        self._unit = None if unit is None else arguments.one_of("unit", singular(unit), AMOUNTS)
        if flops is not None and not callable(flops):
            raise TypeError(f"flops must be a function of the batch, not {flops!r}.")
        if flops is not None and peak_flops is None:
            raise ValueError("flops is for the utilisation, which needs peak_flops too.")
        self._peak = 0.0 if peak_flops is None else float(arguments.exact("peak_flops", peak_flops))
        self._flops = flops
        self._batches: Sequence[Any] = ()
        self._items = self._seconds = self._work = 0.0
        self._mark = self._paused_at = 0.0

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        # Last, so that the others' preparations are no part of the first iteration.
        manager.extend(self._start, f"{self.name}/start", On("before_train"), phase="last")
        if self._peak and self._flops is None:
            if can_count(manager):
                self._flops = CountedFlops()
            else:
                manager.say(
                    f"{self.name} reports no mfu, since it can count the FLOPs of a plain Handler "
                    "only. Give it flops=lambda batch: 6 * parameters * tokens_in(batch), say."
                )
        if self._flops is not None:
            manager.wrap_step(self._noting_batches)

    def _noting_batches(self, run: RunStep) -> RunStep:
        def noted(batches: Sequence[Any], sizes: Sequence[Any]) -> StepResult | None:
            self._batches = batches
            return run(batches, sizes)

        return noted

    def initialize(self, manager: ExtensionsManager) -> None:
        self._unit = self._unit or next(iter(manager.totals.limits), None)
        if self._unit is not None:
            manager.totals.use(self._unit)

    def _own_items(self, manager: ExtensionsManager) -> float:
        """Return this rank's items of the latest update, or its even share of all ranks'."""
        if self._unit is None:
            return manager.count
        totals = manager.totals
        return (totals.now(self._unit) - totals.before(self._unit)) / manager.ranks.data.size

    def _start(self, manager: ExtensionsManager) -> None:
        self._mark = perf_counter()

    def after_train_iter(self, manager: ExtensionsManager) -> None:
        now = perf_counter()
        # A hand-written loop has no step to wrap, and one batch an iteration.
        batches, self._batches = self._batches or [manager.batch], ()
        seconds, self._mark = now - self._mark, now
        if isinstance(self._flops, CountedFlops) and self._flops.update(manager):
            self._mark = perf_counter()
        if self._warmup:
            self._warmup -= 1
        else:
            self._items += self._own_items(manager)
            self._seconds += seconds
            self._work += 0 if self._flops is None else float(sum(map(self._flops, batches)))

    def before_test(self, manager: ExtensionsManager) -> None:
        wait_for(manager.device)  # What the device still has to do is training.
        self._paused_at = perf_counter()

    def after_test(self, manager: ExtensionsManager) -> None:
        self._mark += perf_counter() - self._paused_at

    def __call__(self, manager: ExtensionsManager) -> None:
        if self._seconds > 0:
            # Weighted by seconds, the mean over iterations and ranks is one rank's true rate.
            rate = manager.ranks.data.size * self._items / self._seconds
            manager.observation["throughput"] = (rate, self._seconds)
            if self._work:
                manager.observation["mfu"] = self._work / self._seconds / self._peak, self._seconds
            self._items = self._seconds = self._work = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"items": self._items, "seconds": self._seconds, "work": self._work}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._items, self._seconds = to_load["items"], to_load["seconds"]
        self._work = to_load["work"]
