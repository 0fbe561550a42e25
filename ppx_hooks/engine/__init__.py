"""The adapter for pytorch-pfn-extras (ppe): its factories, handlers, evaluators and snapshots."""

from ppx_hooks.engine.factories import create_evaluator, create_trainer

__all__ = ["create_evaluator", "create_trainer"]
