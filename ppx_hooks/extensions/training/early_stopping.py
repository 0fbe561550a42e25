"""EarlyStopping: end a run that has stopped improving."""

from typing import Any

from ppx_hooks._support import arguments
from ppx_hooks._support.internals.ppe_core import PRIORITY_EDITOR
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.triggers import Reported
from ppx_hooks.triggers.values import is_better, same_basis


class EarlyStopping(StockExtension):
    """Stops the run after `patience` fresh values of `key` in a row that are no improvement.

    With a trigger of its own, a value is the mean since the last firing. Raising `patience`
    continues a run that it stopped.

    Args:
        mode: "min" if lower is better, "max" if higher is.
        min_delta: By how much a value must beat the best.
    """

    priority = PRIORITY_EDITOR
    needs_all_ranks = True
    same_on_all_ranks = True

    def __init__(self, key: str, mode: str, patience: int = 3, *, min_delta: float = 0) -> None:
        self.trigger = Reported(key)
        self.key, self.mode = key, arguments.one_of("mode", mode, ("min", "max"))
        self.patience = arguments.whole("patience", patience)
        self._min_delta = float(arguments.exact("min_delta", min_delta, zero=True))
        self.best: float | None = None
        self._waited = 0
        self._latest: float | None = None
        self._basis: str | None = None

    def initialize(self, manager: ExtensionsManager) -> None:
        self._window = manager.window(self.name, [self.key])
        manager.require(self.key, self.name)

    def before_train(self, manager: ExtensionsManager) -> None:
        basis = manager.basis_of(self.key)
        # It may have watched another run, such as an earlier fold, or other validation data.
        if not manager.resumed or not same_basis(self._basis, basis):
            self.best, self._waited = None, 0
        self._basis = basis

    def still_stops(self) -> bool:
        """Return whether a run that this has stopped stays so when it is resumed."""
        return self._waited >= self.patience

    def __call__(self, manager: ExtensionsManager) -> None:
        value = self._window.take().get(self.key)
        # While updates are being left out, the same score again is no failure to improve.
        if value is None or (manager.skipped and value == self._latest):
            return
        self._latest = value
        if is_better(value, self.best, self.mode, self._min_delta):
            self.best, self._waited = value, 0
            return
        self._waited += 1
        if self._waited >= self.patience:
            reason = (
                f"it stopped early, as {self.key} had not improved {self._waited} times in a row"
            )
            manager.stop(reason, by=self.name, agreed=True)
            manager.say(
                f"Stopping early: {self.key} has not improved {self._waited} times in a row."
            )

    def best_so_far(self) -> dict[str, Any] | None:
        """Return the best value, for ``ppx status``."""
        best = self.best
        return None if best is None else {"key": self.key, "mode": self.mode, "value": best}

    def state_dict(self) -> dict[str, Any]:
        watched = [self.key, self.mode]
        return {
            "watched": watched,
            "best": self.best,
            "waited": self._waited,
            "latest": self._latest,
            "basis": self._basis,
        }

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._basis, self._latest = to_load["basis"], to_load["latest"]
        if to_load["watched"] == [self.key, self.mode]:
            self.best, self._waited = to_load["best"], to_load["waited"]
