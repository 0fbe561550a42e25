"""Metrics: functions of a batch's output and target that give the batch's mean."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ppx_hooks import arguments

IGNORED = -100


class Derived:
    """A metric computed from an evaluation's finished means, which it gets without the prefix.

    For example, ``Derived(lambda means: means["loss"] ** 0.5)`` is the root of a squared error.
    """

    def __init__(self, function: Callable[[Mapping[str, float]], float]) -> None:
        self.function = function


#: The exponential of the mean loss. Give the Handler a `count` of tokens, which weights that mean.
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
    fits the target. One score an item is a binary logit. Targets of -100 are left out; give the
    Handler a `count` of the others, so that batches are weighted by it.
    """
    if type(output) is type(target) is Tensor and output.is_cpu and output.dtype is torch.float32:
        # On a batch's few numbers, numpy and lists are much quicker than torch.
        rows, wanted = output.numpy(force=output.requires_grad), target.numpy()
        if rows.ndim == 2 and wanted.ndim == 1 and len(rows) == len(wanted) and rows.shape[1] > 1:
            classes = wanted.tolist()
            counted = len(classes) - classes.count(IGNORED)
            right: int = sum(map(operator.eq, rows.argmax(1).tolist(), classes))
            return right / counted if counted else math.nan
    scores, target, axis = _aligned(output, target)
    return _share(scores.argmax(axis) == target, target)


def top_k(k: int) -> Callable[[Any, Tensor], Tensor]:
    """Return a metric: the share of targets that are among the `k` highest scores."""
    return functools.partial(_top_k, k=arguments.whole("k", k))


def _top_k(output: Any, target: Tensor, k: int) -> Tensor:
    scores, target, axis = _aligned(output, target)
    best = scores.topk(min(k, scores.shape[axis]), axis).indices
    return _share((best == target.unsqueeze(axis)).any(axis), target)


def _share(hits: Tensor, target: Tensor) -> Tensor:
    exact = torch.float32 if hits.is_mps else torch.float64
    # As a byte, -100 would be class 156.
    return hits.sum(dtype=exact) / (target.long() != IGNORED).count_nonzero()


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
