"""Metrics: of one batch, of the whole evaluation set, and of an evaluation's means."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support import arguments
from ppx_hooks.step.counting.terms import IGNORED, Scored, is_zero, on_host
from ppx_hooks.step.forward import logits_of

__all__ = ["IGNORED", "Derived", "WholeSet", "accuracy", "perplexity", "top_k"]


class Derived:
    """A metric computed from an evaluation's finished means, which it gets without the prefix.

    For example, ``Derived(lambda means: means["loss"] ** 0.5)`` is the root of a squared error.
    """

    def __init__(self, function: Callable[[Mapping[str, float]], float]) -> None:
        self.function = function


#: The exponential of the mean loss.
perplexity = Derived(lambda means: torch.tensor(means["loss"], dtype=torch.float64).exp().item())


class WholeSet:
    """A metric of the whole evaluation set, such as F1, AUROC or BLEU, on any number of ranks::

        WholeSet(lambda scores, y: f1_score(y, scores.argmax(1), average="macro"))

    Args:
        fn: ``fn(outputs, targets)``. It gets all batches joined on the host, in the order that one
            process would read them, and runs on one rank. Tensors of unequal shapes come as a list
            with one for each sample.
        keep: ``keep(output, target)``, which returns the pair to keep of one batch. With
            ``output.argmax(-1)``, say, a language model's logits need not all fit in memory.
        predict: ``predict(model, batch)``, whose result takes the place of the output. It may call
            ``generate`` and return texts.
    """

    def __init__(
        self,
        fn: Callable[[Any, Any], Any],
        *,
        keep: Callable[[Any, Any], tuple[Any, Any]] | None = None,
        predict: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        for name, function in (("fn", fn), ("keep", keep), ("predict", predict)):
            if not callable(function) and (function is not None or name == "fn"):
                raise TypeError(f"WholeSet's {name} must be a function, not {function!r}.")
        self.fn, self.keep, self.predict = fn, keep, predict


class TopK:
    """The share of targets that are among the `k` highest scores.

    Classes lie along dimension 1, as for ``cross_entropy``, or along the last one if only that
    fits the target. One score an item is a binary logit. Targets of -100 are left out. A one-hot
    or soft target stands for its most likely class.
    """

    def __init__(self, k: int) -> None:
        self._k = arguments.whole("k", k)

    def __call__(self, output: Any, target: Tensor) -> Any:
        hits, count = self._hits(logits_of(output), target)
        return hits / count

    def counted(self, scores: Any, target: Any, scored: Sequence[Scored]) -> tuple[Any, Any]:
        """Return the share with its count, over the targets that the loss has `scored`."""
        found = [self._hits(*pair) for pair in _compared(scores, target, scored)]
        hits, count = (sum(map(on_host, own)) for own in zip(*found, strict=True))
        return torch.nan if is_zero(count) else hits / count, count

    def _hits(self, scores: Any, target: Any) -> tuple[Tensor, Tensor]:
        scores, target, axis, validity = _aligned(scores, target)
        if self._k == 1:
            right = scores.argmax(axis) == target
        else:
            best = scores.topk(min(self._k, scores.shape[axis]), axis).indices
            right = (best == target.unsqueeze(axis)).any(axis)
        exact = torch.float32 if right.is_mps else torch.float64
        count = (target.long() != IGNORED).count_nonzero()  # As a byte, -100 would be class 156.
        hits = right.sum(dtype=exact)
        return hits * validity if isinstance(validity, Tensor) else hits, count


#: The share of targets that have the highest score. See `TopK`.
accuracy = TopK(1)


def top_k(k: int) -> TopK:
    """Return a metric: the share of targets that are among the `k` highest scores."""
    return TopK(k)


def _compared(scores: Any, target: Any, scored: Sequence[Scored]) -> list[tuple[Any, Any]]:
    """Return the pairs of scores and classes to measure.

    A loss over sequences may shift, cut or reorder both, so its own are taken. With one label a
    sample the model's scores are kept, since a loss may alter them, as a margin does.
    """
    if not scored:
        return [(scores, target)]
    if not isinstance(scores, Tensor):
        return [(scored[0].scores, _classes(scored[0]))]
    shape = scores.shape
    if len(shape) == 2 and getattr(target, "shape", ())[:1] == shape[:1]:
        if len(scored) == 1 and scored[0].target.shape == shape[:1]:
            return [(scores, _classes(scored[0]))]
        own = [each for each in scored if each.target is target]
        return [(scores, _classes(own[0]) if own else target)]
    fitting = [each for each in scored if each.scores.ndim > 1 and each.scores.shape[1] in shape]
    if sum(each.scores.numel() for each in fitting) > scores.numel():  # Several heads, not chunks.
        memory = scores.untyped_storage().data_ptr()
        shared = [each for each in fitting if each.scores.untyped_storage().data_ptr() == memory]
        fitting = (shared or fitting)[:1]
    return [(each.scores, _classes(each)) for each in fitting] or [(scores, target)]


def _classes(scored: Scored) -> Tensor:
    _, target, ignored = scored
    return target if ignored == IGNORED else target.long().masked_fill(target == ignored, IGNORED)


def _aligned(scores: Any, target: Any) -> tuple[Tensor, Tensor, int, Any]:
    """Return scores, class numbers, the dimension of the classes, and NaN if they are invalid."""
    if not isinstance(scores, Tensor) or not isinstance(target, Tensor):
        raise TypeError(
            f"Accuracy needs tensors, but the output is a {type(scores).__name__} and the target "
            f"a {type(target).__name__}. Wrap it in a metric that picks them out."
        )
    shape, wanted = scores.shape, target.shape
    if len(shape) == 2 and shape[1] > 1 and wanted in ((shape[0],), (shape[0], 1)):
        return scores, target if len(wanted) == 1 else target[:, 0], 1, 1
    if shape == wanted and len(shape) > 1 and shape[1] > 1:
        return scores, *_most_likely(target.float())
    if scores.numel() == target.numel():
        column, classes = scores.reshape(-1, 1), target.reshape(-1)
        classes = classes.round() if classes.is_floating_point() else classes
        return torch.cat([torch.zeros_like(column), column], 1), classes, 1, 1
    if shape[:1] + shape[2:] == wanted:
        return scores, target, 1, 1
    if shape[:-1] == wanted:
        return scores, target, -1, 1
    raise ValueError(f"Scores of shape {tuple(shape)} do not fit targets of {tuple(wanted)}.")


def _most_likely(target: Tensor) -> tuple[Tensor, int, Any]:
    """Read a target as probabilities, along the dimension in which it adds up to 1."""
    for axis in (1, -1):
        adds_up = ((target.sum(axis) - 1).abs() < 0.02).all()
        if target.ndim == 2 and not target.is_cpu:  # Raising would take a wait for the device.
            return target.argmax(axis), axis, torch.where(adds_up, 1, torch.nan)
        if adds_up:
            return target.argmax(axis), axis, 1
    raise ValueError(
        f"Scores and targets both have shape {tuple(target.shape)}, but the targets are neither "
        "one-hot nor probabilities. For several labels a sample, flatten both."
    )
