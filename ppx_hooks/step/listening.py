"""Means over all micro-batches of an update, for extensions that measure training batches."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.reporting.summaries import Summary
from ppx_hooks.step.counting.terms import is_zero
from ppx_hooks.step.handler import Handler
from ppx_hooks.step.updater import MicroBatch


class UpdateMeans:
    """Listens to a run's Handler, and joins what `measure` makes of each micro-batch.

    Without a Handler, the one micro-batch is ``manager.batch`` with ``manager.outputs``.

    Args:
        reset: Called before the first micro-batch of an update is measured.
        needs_outputs: Whether `measure` reads the outputs. If not, it is called after the update.
        needs_scores: Whether it reads what the cross-entropies compared.
    """

    def __init__(
        self,
        manager: ExtensionsManager,
        measure: Callable[[MicroBatch], Mapping[str, Any]],
        reset: Callable[[], None] = lambda: None,
        needs_outputs: bool = True,
        needs_scores: bool = False,
    ) -> None:
        self._manager, self._measure, self._reset = manager, measure, reset
        self._needs_outputs, self.needs_scores = needs_outputs, needs_scores
        self._waiting: list[MicroBatch] = []
        self._summary: Summary | None = None
        self._latest = -1, 0
        handler = getattr(manager.trainer, "handler", None)
        if isinstance(handler, Handler):
            handler.listeners.append(self)

    def __call__(self, seen: MicroBatch) -> None:
        if not self._needs_outputs:
            seen = seen._replace(outputs=None, scored=())
        elif seen.outputs is None:
            return
        iteration = self._manager.iteration + 1
        if iteration != self._latest[0] or seen.number <= self._latest[1]:
            self._waiting, self._summary = [], None
        self._latest = iteration, seen.number
        self._waiting.append(seen)
        # Keeping the outputs of all micro-batches would undo what accumulation saves.
        handler = self._manager.trainer.handler
        if self._needs_outputs and (handler.accumulate > 1 or handler.trimming is not None):
            self._measure_waiting()

    @torch.no_grad()
    def _measure_waiting(self) -> Summary:
        if self._summary is None:
            self._summary = Summary()
            self._reset()
        waiting, self._waiting = self._waiting, []
        for seen in waiting:
            is_filler = is_zero(seen.items)
            if not (is_filler and self._needs_outputs):  # A sharded model needs every rank.
                values = self._measure(seen)
                self._summary.observe({} if is_filler else values, seen.items)
        return self._summary

    def pairs(self) -> dict[str, tuple[Any, Any]]:
        """Return (mean, count) by key for the update that has just been made."""
        manager = self._manager
        if manager.skipped and is_zero(manager.count):  # The update was bad, and counts nowhere.
            self._waiting, self._summary = [], None
        elif self._latest[0] != manager.iteration:
            self._summary = None
            self._waiting = [MicroBatch(0, manager.batch, manager.outputs, manager.count, ())]
        return self._measure_waiting().pairs()
