"""RowWriter: the base of logs."""

from collections.abc import Iterable
from typing import Any

from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.safeguards import add_safeguards
from ppx_hooks.manager import ExtensionsManager

Row = dict[str, float]
COUNTERS = ("epoch", "iteration", "elapsed_time")


class RowWriter(StockExtension):
    """The base of logs and trackers. Each firing gives `write` one row: the means since the last.

    What is reported before training gets a row at iteration 0, and the last partial window gets
    one at the end. Only rank 0 writes.

    Args:
        keys: The keys to keep. By default, all.
    """

    trigger = (1, "epoch")
    needs_all_ranks = True
    reads_update = True  # The `write` of a script's own log may look at the manager.

    def __init__(self, keys: str | Iterable[str] | None = None) -> None:
        self.keys = None if keys is None else [keys] if isinstance(keys, str) else list(keys)
        self._unseen = set(self.keys or ()).difference(COUNTERS)

    def writes(self, manager: ExtensionsManager) -> bool:
        """Return whether this rank writes."""
        return manager.ranks.is_main

    def open(self, manager: ExtensionsManager) -> None:
        """Prepare to write. It is called on rank 0, after any checkpoint is restored."""

    def write_config(self, manager: ExtensionsManager, config: dict[str, Any]) -> None:
        """Take `manager.config`, which may be empty. It is called after `open`, in each life."""

    def write(self, manager: ExtensionsManager, row: Row) -> None:
        """Write a row, which also has ``epoch``, ``iteration`` and ``elapsed_time``."""
        raise NotImplementedError

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        add_safeguards(manager, saved=False)

    def initialize(self, manager: ExtensionsManager) -> None:
        self._window = manager.window(self.name, self.keys)
        self._unwritten = manager.state_objects[f"rows/{self.name}"] = _Unwritten()

    def before_train(self, manager: ExtensionsManager) -> None:
        if self.writes(manager):
            self.open(manager)
            self.write_config(manager, manager.config)
            self._flush(manager)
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
            self._unwritten.rows.append(row | {"elapsed_time": manager.elapsed_time})
            self._flush(manager)

    def _flush(self, manager: ExtensionsManager) -> None:
        unwritten = self._unwritten
        while unwritten.rows and not unwritten.is_blocked:
            try:
                self.write(manager, unwritten.rows[0])
            except Exception as error:
                # Training is unharmed, so the run is saved before the error ends it.
                unwritten.is_blocked = True
                manager.interrupt(error)
            else:
                del unwritten.rows[0]

    def _name_unseen(self, manager: ExtensionsManager, row: Row) -> None:
        self._unseen.difference_update(row)
        if self._unseen and (manager.epoch or manager.stopped):
            known = sorted(manager.reported.union(manager.observation))
            manager.say(
                f"{self.name} has not seen {sorted(self._unseen)} yet. The keys are {known}."
            )
            self._unseen.clear()


class _Unwritten:
    """The rows that a log has failed to write. They are saved, and a resumed run writes them."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.is_blocked = False

    def state_dict(self) -> dict[str, Any]:
        return {"rows": list(self.rows)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"]
