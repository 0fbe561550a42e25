"""The FLOPs of each iteration: counted in a few of them, and scaled to the others."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ppx_hooks._support.internals.flops import FlopCounter
from ppx_hooks.batches.structure import leaves
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.step.handler import Handler
from ppx_hooks.step.updater import MicroBatch

# Attention grows faster than its batch, so a count serves only batches within this factor.
_ALIKE = 1.25
_LOOK_AT_PARAMETERS = 100  # Once in this many iterations.


class Flops:
    """Knows the FLOPs of the iteration that has just ended.

    A counted iteration runs eagerly, and so may round otherwise than a compiled one. Which are
    counted therefore follows from the saved state alone, and is the same in a resumed run.

    Args:
        formula: Gives the FLOPs of a batch. Then nothing is counted.

    Attributes:
        latest: The FLOPs on this rank, or None if the iteration was slowed down to count them.
    """

    same_on_all_ranks, reports, reads_update = True, False, False

    def __init__(self, formula: Callable[[Any], float] | None) -> None:
        self._formula, self._measure = formula, formula or _elements
        self.latest: float | None = None
        self._rates: dict[int, float] = {}  # By the elements of a batch, the FLOPs for each.
        self._trained = self._size = 0
        self._sizes: dict[int, float] = {}
        self._counter: FlopCounter | None = None
        self._counting = contextlib.ExitStack()

    def before_train(self, manager: ExtensionsManager) -> None:
        handler = getattr(manager.trainer, "handler", None)
        if isinstance(handler, Handler) and handler.accumulate > 1:
            if self._note not in handler.listeners:
                handler.listeners.append(self._note)

    def _note(self, micro_batch: MicroBatch) -> None:
        self._sizes[micro_batch.number] = self._measure(micro_batch.batch)

    def begin(self, manager: ExtensionsManager) -> None:
        """Start an iteration, and count it if no batch of its size has been counted."""
        self._counting.close()  # A hand-written loop may have given its last iteration up.
        self._sizes, self._counter = {}, None
        if self._formula is not None:
            return
        if not manager.iteration % _LOOK_AT_PARAMETERS or not self._rates:
            models = manager.raw_models.values()
            trained = sum(p.requires_grad for model in models for p in model.parameters())
            if trained != self._trained:  # A layer that has thawed has a backward pass now.
                self._trained, self._rates = trained, {}
        self._size = size = _elements(manager.batch)
        if size not in self._rates and not any(_distance(size, n) < 1 for n in self._rates):
            self._counter = FlopCounter()
            self._counting.enter_context(self._counter.counting())

    def after_train_iter(self, manager: ExtensionsManager) -> None:
        self._counting.close()
        if self._formula is not None:
            self.latest = float(sum(self._sizes.values()) or self._formula(manager.batch))
            return
        size = self._size
        whole = sum(self._sizes.values()) or size
        if self._counter is not None:
            self._rates[size], self.latest = self._counter.total / whole, None
        else:
            self.latest = whole * self._rates[min(self._rates, key=lambda n: _distance(size, n))]

    def finalize(self, manager: ExtensionsManager) -> None:
        self._counting.close()

    on_exception = finalize

    def state_dict(self) -> dict[str, Any]:
        return {"rates": dict(self._rates), "trained": self._trained}

    def load_state_dict(self, to_load: dict[str, Any]) -> None:
        self._rates, self._trained = to_load["rates"], to_load["trained"]


def _elements(batch: Any) -> int:
    return sum(leaf.numel() for leaf in leaves(batch) if isinstance(leaf, Tensor)) or 1


def _distance(size: int, other: int) -> float:
    return abs(math.log(size / other, _ALIKE))
