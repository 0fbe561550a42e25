"""Private parts of ppe's engine, handlers, evaluators and extensions, which its adapter reads.

ppe offers no public way to run these objects from another loop, or to save them.
"""

from typing import Any

from pytorch_pfn_extras.training._evaluator import DistributedEvaluator
from pytorch_pfn_extras.training.extensions._snapshot import _Snapshot

__all__ = ["DistributedEvaluator", "Snapshot"]

#: The class of what ``snapshot`` and ``snapshot_object`` return.
Snapshot = _Snapshot


def saves_the_manager(snapshot: Any) -> bool:
    """Return whether a snapshot holds the whole run, and not one object."""
    return snapshot._target is None


def logic_of(handler: Any) -> Any:
    """Return a handler's logic."""
    return handler._logic


def scaler_of(handler: Any) -> Any:
    """Return the gradient scaler of a handler's logic or runtime, or None."""
    holders = logic_of(handler), getattr(handler, "_entry_runtime", None)
    return next(filter(None, (getattr(h, "_grad_scaler", None) for h in holders)), None)


def state_objects_of(trainer: Any) -> dict[str, Any]:
    """Return what ``create_trainer`` has found to save among its options."""
    return dict(trainer._kwargs["state_objects"])


def with_metrics(evaluator: Any, batch: Any, outputs: Any) -> Any:
    """Return a step's outputs, with the values of the evaluator's metrics."""
    return evaluator._process_metrics(batch, outputs)


def wants_bar(evaluator: Any) -> bool:
    """Return the evaluator's ``progress_bar`` argument."""
    return bool(evaluator._progress_bar)


def profile_of(evaluator: Any) -> Any:
    """Return the evaluator's ``profile`` argument."""
    return evaluator._profile


def summary_of(early_stopping_trigger: Any) -> Any:
    """Return the sums that the trigger has collected since its last check."""
    return early_stopping_trigger._summary
