"""When a run is over."""

import math
from fractions import Fraction
from typing import Any

from pytorch_pfn_extras.training import triggers as ppe

from ppx_hooks._support import arguments
from ppx_hooks.triggers import IntervalTrigger, get_trigger
from ppx_hooks.triggers.base import RunView
from ppx_hooks.triggers.counted import AMOUNTS, epochs_done, require_length


class StopTrigger:
    """The extension that ends a run when its stop trigger fires."""

    phase = "last"
    reads_update = False

    def __call__(self, manager: Any) -> None:
        manager.stop("its stop trigger fired")


class Limits:
    """Thresholds of epochs and iterations, and a stop trigger. The first one reached ends a run.

    An interval given as the stop trigger is a threshold too, which may be one of `amounts`.
    """

    def __init__(self, max_epochs: Any, max_iterations: Any, stop_trigger: Any) -> None:
        if max_epochs is None and max_iterations is None and stop_trigger is None:
            raise ValueError(
                "The run has no limit. Give max_epochs, max_iterations or stop_trigger."
            )
        self.epochs: Fraction | float = math.inf
        self.iterations: float = math.inf
        self.amounts: dict[str, int] = {}
        # ppe needs a max_epochs and ignores it beside a stop trigger, so a program may pass -1.
        if max_epochs is not None and not (max_epochs == -1 and stop_trigger is not None):
            self.epochs = arguments.exact("max_epochs", max_epochs, zero=True)
        if max_iterations is not None:
            self.iterations = arguments.whole("max_iterations", max_iterations, least=0)
        if type(stop_trigger) is ppe.IntervalTrigger:
            stop_trigger = stop_trigger.get_training_length()
        self.trigger = None if stop_trigger is None else get_trigger(stop_trigger)
        if isinstance(self.trigger, IntervalTrigger):
            if self.trigger.unit == "epoch":
                self.epochs = min(self.epochs, Fraction(self.trigger.period))
            elif self.trigger.unit in AMOUNTS:
                self.amounts[self.trigger.unit] = math.ceil(self.trigger.period)
            else:
                self.iterations = min(self.iterations, math.ceil(self.trigger.period))
            self.trigger = None
        self._whole_epochs = math.floor(self.epochs) if self.counts_epochs else math.inf

    @property
    def counts_epochs(self) -> bool:
        """Whether one of the thresholds is a number of epochs."""
        return isinstance(self.epochs, Fraction)

    def check(self, run: RunView) -> None:
        """Refuse a limit that the data cannot tell, and have the others' units counted."""
        for unit in self.amounts:
            run.totals.use(unit)
        if isinstance(self.epochs, Fraction) and self.epochs.denominator > 1:
            require_length(run, f"max_epochs={float(self.epochs):g}")

    def reached(self, run: RunView) -> str | None:
        """Name the threshold that the run has reached, if any."""
        if run.iteration >= self.iterations:
            return f"it has reached its limit of {self.iterations} iterations"
        # The first comparison spares the fractions in all epochs but the last.
        if run.epoch >= self._whole_epochs and epochs_done(run) >= self.epochs:
            return f"it has reached its limit of {float(self.epochs):g} epochs"
        for unit, limit in self.amounts.items():
            if run.totals.now(unit) >= limit:
                return f"it has reached its limit of {limit:,} {unit}s"
        return None

    def total_iterations(self, run: RunView) -> int | None:
        """Return the iteration at which a threshold should end the run, if that is known."""
        total = self.iterations
        if isinstance(self.epochs, Fraction) and run.iters_per_epoch:
            left = math.ceil((self.epochs - run.epoch) * run.iters_per_epoch)
            total = min(total, run.epoch_start + left)
        return None if total == math.inf else int(total)

    def as_trigger(self, run: RunView) -> Any:
        """Return the length of the run in the form that ppe's ProgressBar reads."""
        given = getattr(self.trigger, "function", None)
        if hasattr(given, "get_training_length"):
            return given
        total = self.total_iterations(run)
        if self.iterations == math.inf and self.epochs != math.inf:
            whole = self.epochs == int(self.epochs)
            return ppe.IntervalTrigger(int(self.epochs) if whole else float(self.epochs), "epoch")
        return ppe.IntervalTrigger(total, "iteration") if total else self.trigger

    def state_dict(self) -> list[Any]:
        """Return the thresholds, and the stop trigger's description."""
        amounts = (float(self.amounts.get(unit, math.inf)) for unit in AMOUNTS)
        return [float(self.epochs), float(self.iterations), repr(self.trigger), *amounts]

    def raised_since(self, saved: list[Any]) -> bool:
        """Return whether a threshold is higher than it was or new, or the stop trigger another."""
        thresholds = self.state_dict()
        trigger = thresholds.pop(2)
        pairs = zip(thresholds, [*saved[:2], *saved[3:], math.inf, math.inf], strict=False)
        return trigger != saved[2] or any(now > was or was == math.inf > now for now, was in pairs)
