"""Metrics: functions of a batch's output and target that give the batch's mean."""

import functools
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
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return output if isinstance(output, Tensor) else getattr(output, "logits", output)


def accuracy(output: Any, target: Tensor) -> Tensor:
    """Return the share of targets that have the highest score.

    Classes lie along dimension 1, as for ``cross_entropy``, or along the last one if only that
    fits the target. One score an item is a binary logit. Targets of -100 are left out; give the
    Handler a `count` of the others, so that batches are weighted by it.
    """
    return _top_k(output, target, 1)


def top_k(k: int) -> Callable[[Any, Tensor], Tensor]:
    """Return a metric: the share of targets that are among the `k` highest scores."""
    return functools.partial(_top_k, k=arguments.whole("k", k))


def _top_k(output: Any, target: Tensor, k: int) -> Tensor:
    scores = logits_of(output)
    if not isinstance(scores, Tensor) or not isinstance(target, Tensor):
        raise TypeError(
            f"Accuracy needs tensors, but the output is a {type(scores).__name__} and the target "
            f"a {type(target).__name__}. Wrap it in a metric that picks them out."
        )
    shape = scores.shape
    if shape == target.shape and len(shape) > 1 and shape[1] > 1:  # One-hot or soft targets.
        target = target.argmax(1)
    elif scores.numel() == target.numel():
        scores, target = scores.reshape(-1, 1), target.reshape(-1)
        scores, shape = (
            torch.cat([torch.zeros_like(scores), scores], 1),
            torch.Size([len(target), 2]),
        )
    if shape[:1] + shape[2:] == target.shape:
        axis = 1
    elif shape[:-1] == target.shape:
        axis = -1
    else:
        raise ValueError(
            f"Scores of shape {tuple(shape)} do not fit targets of {tuple(target.shape)}."
        )
    if k == 1:
        hits = scores.argmax(axis) == target
    else:
        hits = (scores.topk(min(k, shape[axis]), axis).indices == target.unsqueeze(axis)).any(axis)
    exact = torch.float32 if hits.is_mps else torch.float64
    return hits.sum(dtype=exact) / (target != IGNORED).count_nonzero()
