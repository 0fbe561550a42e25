"""The stock extensions and triggers of ppe that need more than a plain call."""

from typing import Any

from pytorch_pfn_extras.training.triggers import EarlyStoppingTrigger

from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.entries import Call

_LONG_EPOCH = 1000


def snapshot_call(snapshot: Any, name: str) -> Call:
    """Take ppe's snapshot at the cut, where the state is whole, like any other checkpoint."""
    return lambda manager: manager.at_cut(snapshot)


def evaluator_call(evaluator: Any, name: str) -> Call:
    """Run ppe's Evaluator extension on the weights that evaluations see, such as EMA's."""

    def call(manager: ExtensionsManager) -> None:
        with manager.evaluating():
            evaluator(manager)

    return call


def progress_bar_call(bar: Any, name: str) -> Call:
    """Show ppe's ProgressBar a run that advances in every iteration."""
    return lambda manager: bar(_Paced(manager))


class _Paced:
    """The bar divides by the growth of `epoch_detail`, which stands still within a stream."""

    def __init__(self, manager: ExtensionsManager) -> None:
        self._manager = manager

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    @property
    def epoch_detail(self) -> float:
        run = self._manager
        done = run.iteration - run.epoch_start
        # Without a length, the last epoch is the best guess, and the first is taken to be long.
        length = run.iters_per_epoch or run.epoch_start - run.last_epoch_start or _LONG_EPOCH
        return run.epoch + done / max(length, done + 1)


class Patience:
    """The state of ppe's EarlyStoppingTrigger, which saves none itself."""

    def __init__(self, trigger: EarlyStoppingTrigger) -> None:
        self._trigger = trigger

    def state_dict(self) -> dict[str, Any]:
        trigger = self._trigger
        return {"best": trigger.best, "count": trigger.count, "sums": trigger._summary.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._trigger.best, self._trigger.count = state["best"], state["count"]
        self._trigger._summary.load_state_dict(state["sums"])
