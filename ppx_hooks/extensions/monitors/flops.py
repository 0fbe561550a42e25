"""The FLOPs of a batch: counted in one extra forward pass, and scaled to the other batches."""

from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support.internals import dynamo
from ppx_hooks._support.internals.ppe_core import reporting
from ppx_hooks._support.models import modules
from ppx_hooks._support.models.sandbox import Sandbox
from ppx_hooks.batches.structure import leaves
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.step.handler import Handler

_LOOK_AT_PARAMETERS = 100  # Once in this many iterations.


def can_count(manager: ExtensionsManager) -> bool:
    """Return whether the run's forward pass can be made on its own, as an update makes it."""
    handler = getattr(manager.trainer, "handler", None)
    if not isinstance(handler, Handler) or handler.trimming is not None:
        return False
    return not (handler.has_own_step or handler.overrides("eval_step"))


class CountedFlops:
    """Gives the FLOPs of a batch, in proportion to its elements."""

    def __init__(self) -> None:
        self._per_element = 0.0
        self._trained: int | None = None

    def __call__(self, batch: Any) -> float:
        return self._per_element * _elements(batch)

    def update(self, manager: ExtensionsManager) -> bool:
        """Count on the current batch, at first and after a layer has been frozen or thawed.

        All ranks count in the same iteration, as sharded models need. Returns whether it counted.
        """
        if self._trained is not None and manager.iteration % _LOOK_AT_PARAMETERS:
            return False
        models = manager.models.values()
        trained = sum(p.requires_grad for model in models for p in model.parameters())
        if trained == self._trained:
            return False
        self._trained = trained
        try:
            self._per_element = _count(manager) / _elements(manager.batch)
        except torch.OutOfMemoryError:  # Recover may have made the update in smaller pieces.
            self._per_element = 0.0
            manager.say("A whole batch does not fit to count its FLOPs. Give Throughput flops=.")
        return True


def _count(manager: ExtensionsManager) -> float:
    from ppx_hooks._support.internals import flops  # It imports Triton, which takes a while.

    models, handler = manager.models.values(), manager.trainer.handler
    with (
        Sandbox(models).undone(training=True),
        modules.kept_local(models),
        reporting.report_scope({}),
        dynamo.eagerly(),
    ):
        return flops.count(lambda: handler.eval_step(manager.models, manager.batch))


def _elements(batch: Any) -> int:
    return sum(leaf.numel() for leaf in leaves(batch) if isinstance(leaf, Tensor)) or 1
