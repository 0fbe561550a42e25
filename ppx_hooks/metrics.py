"""Metrics: functions of a batch's output and target that give the batch's mean."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support import arguments
from ppx_hooks.step.class_loss import IGNORED, ClassLoss

Metric = Callable[[Any, Any], Any]


class Derived:
    """A metric computed from an evaluation's finished means, which it gets without the prefix.

    For example, ``Derived(lambda means: means["loss"] ** 0.5)`` is the root of a squared error.
    """

    def __init__(self, function: Callable[[Mapping[str, float]], float]) -> None:
        self.function = function


#: The exponential of the mean loss. For a loss of your own, give the Handler a `count` of tokens.
perplexity = Derived(lambda means: torch.tensor(means["loss"], dtype=torch.float64).exp().item())


def logits_of(output: Any) -> Any:
    """Return the logits of an output that names them, as Hugging Face's do, else the output."""
    if type(output) is Tensor:
        return output
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def accuracy(output: Any, target: Tensor) -> Tensor | float:
    """Return the share of targets that have the highest score.

    Classes lie along dimension 1, as for ``cross_entropy``, or along the last one if only that
    fits the target. One score an item is a binary logit. Targets of -100 are left out.
    """
    return _accuracy(output, target)[0]


def _accuracy(output: Any, target: Tensor) -> tuple[Tensor | float, Tensor | int]:
    if type(output) is type(target) is Tensor and output.is_cpu:
        shape = output.shape
        if len(shape) == 2 and shape[1] > 1 and target.shape == (shape[0],):
            classes = target.tolist()  # On a batch's few numbers, lists are quicker than torch.
            counted = len(classes) - classes.count(IGNORED)
            right: int = sum(map(operator.eq, output.argmax(1).tolist(), classes))
            return right / counted if counted else math.nan, counted
    scores, target, axis = _aligned(output, target)
    return _share(scores.argmax(axis) == target, target)


def top_k(k: int) -> Callable[[Any, Tensor], Tensor]:
    """Return a metric: the share of targets that are among the `k` highest scores."""
    return _TopK(arguments.whole("k", k))


class _TopK:
    def __init__(self, k: int) -> None:
        self._k = k

    def __call__(self, output: Any, target: Tensor) -> Tensor:
        return self.counted(output, target)[0]

    def counted(self, output: Any, target: Tensor) -> tuple[Tensor, Tensor]:
        scores, target, axis = _aligned(output, target)
        best = scores.topk(min(self._k, scores.shape[axis]), axis).indices
        return _share((best == target.unsqueeze(axis)).any(axis), target)


def with_count(metric: Metric, loss: ClassLoss | None) -> Metric:
    """Make a stock metric give (mean, count) of the targets that `loss` scores. Others stay."""
    if metric is not accuracy and not isinstance(metric, _TopK):
        return metric
    counted: Metric = metric.counted if isinstance(metric, _TopK) else _accuracy
    if loss is None or not loss.rewrites:
        return counted
    return lambda output, target: counted(output, loss.scored(target))


def _share(hits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    exact = torch.float32 if hits.is_mps else torch.float64
    count = (target.long() != IGNORED).count_nonzero()  # As a byte, -100 would be class 156.
    return hits.sum(dtype=exact) / count, count


def _aligned(output: Any, target: Tensor) -> tuple[Tensor, Tensor, int]:
    """Return scores, class numbers, and the dimension of the scores that runs over classes."""
    scores = logits_of(output)
    if not isinstance(scores, Tensor) or not isinstance(target, Tensor):
        raise TypeError(
            f"Accuracy needs tensors, but the output is a {type(scores).__name__} and the target "
            f"a {type(target).__name__}. Wrap it in a metric that picks them out."
        )
    shape, wanted = scores.shape, target.shape
    if len(shape) == 2 and shape[1] > 1 and wanted in ((shape[0],), (shape[0], 1)):
        return scores, target if len(wanted) == 1 else target[:, 0], 1
    if shape == wanted and len(shape) > 1 and shape[1] > 1:
        raise ValueError(
            f"Scores and targets both have shape {tuple(shape)}, and accuracy needs class numbers. "
            "For one-hot targets, pass target.argmax(1); for several labels, flatten both."
        )
    if scores.numel() == target.numel():
        column = scores.reshape(-1, 1)
        return torch.cat([torch.zeros_like(column), column], 1), target.reshape(-1), 1
    if shape[:1] + shape[2:] == wanted:
        return scores, target, 1
    if shape[:-1] == wanted:
        return scores, target, -1
    raise ValueError(f"Scores of shape {tuple(shape)} do not fit targets of {tuple(wanted)}.")
