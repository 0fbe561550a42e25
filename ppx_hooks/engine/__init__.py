"""The adapter for pytorch-pfn-extras (ppe): its factories, handlers, evaluators and snapshots."""

from typing import TYPE_CHECKING

from ppx_hooks._support import lazy

# Each of these is imported when it is first used.
if TYPE_CHECKING:
    from ppx_hooks.engine.factories import create_evaluator, create_trainer
else:
    __getattr__, __dir__ = lazy.exports(__name__)

__all__ = ["create_evaluator", "create_trainer"]
