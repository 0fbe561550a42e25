"""The denominator of a mean, read from its node in the autograd graph.

A node shows what it saved for the backward pass only as ``_saved_<name>``. Reading it costs less
than a microsecond, where counting the targets again would cost ten, and it needs no wait.
"""

from typing import Any

from torch import Tensor

_MEAN = 1  # at::Reduction::Mean
_OVER_TARGETS = {"NllLossBackward0", "NllLoss2DBackward0"}
_OVER_ELEMENTS = {
    "BinaryCrossEntropyBackward0",
    "BinaryCrossEntropyWithLogitsBackward0",
    "HuberLossBackward0",
    "MseLossBackward0",
    "SmoothL1LossBackward0",
}


def denominator_of(loss: Tensor) -> Tensor | float | None:
    """Return what `loss` is a mean over, or None unless it is one mean, perhaps scaled."""
    return _denominator(loss.grad_fn)


def ignored_class_of(loss: Tensor) -> int | None:
    """Return the class that `loss` has left out, or None unless it is a loss over class numbers."""
    node: Any = loss.grad_fn
    if type(node).__name__ not in _OVER_TARGETS:
        return None
    ignored: int = node._saved_ignore_index
    return ignored - 2**64 if ignored >= 2**63 else ignored  # torch shows it without its sign.


def _denominator(node: Any) -> Tensor | float | None:
    kind = type(node).__name__
    if kind in _OVER_TARGETS:
        if node._saved_reduction == _MEAN and _is_stored(node._raw_saved_total_weight):
            weight: Tensor = node._saved_total_weight
            return weight
    elif kind in _OVER_ELEMENTS:
        if node._saved_reduction == _MEAN and _is_stored(node._raw_saved_self):
            return int(node._saved_self.numel())
    elif kind == "MeanBackward0":
        return int(node._saved_self_sym_numel)
    elif kind in ("MulBackward0", "DivBackward0"):
        (first, _), (second, _) = node.next_functions
        if kind == "DivBackward0" and type(first).__name__ == "SumBackward0":
            if second is None and _is_stored(node._raw_saved_other) and node._saved_other.is_cpu:
                divisor: float = node._saved_other.item()
                return divisor if divisor > 1 else None  # It may be a count of 0 with a floor.
        elif first is None or second is None:
            return _denominator(first or second)
    return None


def _is_stored(saved: Any) -> bool:
    """Under gradient checkpointing, reading a saved tensor would run the forward pass again."""
    return getattr(saved, "unpack_hook", NotImplemented) is None
