"""What the stock extensions share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pytorch_pfn_extras.training.extension import Extension

from ppx_hooks.manager import ExtensionsManager

Row = dict[str, float]
COUNTERS = ("epoch", "iteration", "elapsed_time")


if TYPE_CHECKING:

    class StockExtension:
        """ppe's Extension, whose annotations would promise only ppe's manager."""

        name: str
        trigger: Any
        priority: int

else:
    StockExtension = Extension


class RowWriter(StockExtension):
    """The base of logs. Each firing gives `write` one row: the means since the last.

    What is reported before training gets a row at iteration 0, and the last partial window gets
    one at the end. Only rank 0 writes.

    Args:
        keys: The keys to keep. By default, all.
    """

    trigger = (1, "epoch")
    needs_all_ranks = True

    def __init__(self, keys: str | Iterable[str] | None = None) -> None:
        self.keys = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
        self._unseen = set(self.keys or ()).difference(COUNTERS)

    def writes(self, manager: ExtensionsManager) -> bool:
        """Return whether this rank writes."""
        return manager.ranks.is_main

    def open(self, manager: ExtensionsManager) -> None:
        """Prepare to write. It is called on rank 0, after any checkpoint is restored."""

    def write(self, manager: ExtensionsManager, row: Row) -> None:
        """Write a row, which also has ``epoch``, ``iteration`` and ``elapsed_time``."""
        raise NotImplementedError

    def initialize(self, manager: ExtensionsManager) -> None:
        self._window = manager.window(self.name, self.keys)

    def before_train(self, manager: ExtensionsManager) -> None:
        if self.writes(manager):
            self.open(manager)
        if not manager.resumed:  # The first cut comes after all that runs before training.
            manager.at_cut(self._write_unless_empty)

    def __call__(self, manager: ExtensionsManager) -> None:
        self._write(manager, self._window.take())

    def after_train(self, manager: ExtensionsManager) -> None:
        self._write_unless_empty(manager)

    def _write_unless_empty(self, manager: ExtensionsManager) -> None:
        if means := self._window.take():
            self._write(manager, means)

    def _write(self, manager: ExtensionsManager, means: Row) -> None:
        if self.writes(manager):
            for gauge in manager.windows.gauges:
                means |= {k: v for k, v in gauge().items() if self.keys is None or k in self.keys}
            row: Row = {"epoch": manager.epoch, "iteration": manager.iteration}
            row |= {key: value for key, value in means.items() if key not in COUNTERS}
            if self._unseen:
                self._name_unseen(manager, row)
            self.write(manager, row | {"elapsed_time": manager.elapsed_time})

    def _name_unseen(self, manager: ExtensionsManager, row: Row) -> None:
        self._unseen.difference_update(row)
        if self._unseen and (manager.epoch or manager.stopped):
            known = sorted(manager.reported.union(manager.observation))
            manager.say(
                f"{self.name} has not seen {sorted(self._unseen)} yet. The keys are {known}."
            )
            self._unseen.clear()
