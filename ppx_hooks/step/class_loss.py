"""What a cross-entropy is a mean over, where that can be told from its targets.

torch leaves ignored targets out of the mean and divides by the class weights of the others. Means
of batches add up to the mean of all only if each is weighted by that same number.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ppx_hooks._support import modules
from ppx_hooks.step import forward

#: Gives a batch's items, and what its loss is a mean over.
Weigher = Callable[[Any], tuple[float, float]]

IGNORED = -100
_WRITERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel")
_TAGGERS = ("ForMaskedLM", "ForTokenClassification")
_FEW = 256


class ClassLoss:
    """A mean cross-entropy over class numbers.

    Args:
        loss: A module with ``weight`` and ``ignore_index``, which a run may change.
        in_model: Whether the model computes it, from the batch's "labels".
        shifted: Whether each position predicts the next one's label.
    """

    def __init__(self, loss: Any, in_model: bool = False, shifted: bool = False) -> None:
        self._loss, self._in_model, self._shifted = loss, in_model, shifted
        self._buffers = loss._buffers  # A module's own look-up takes a microsecond.
        self._on_host: tuple[Tensor, int, Tensor] | None = None

    def _labels(self, batch: Any) -> Tensor | None:
        if self._in_model:
            target = batch.get("labels") if isinstance(batch, Mapping) else None
        else:
            target = forward.split(batch)[1]
        return target if isinstance(target, Tensor) and not target.is_floating_point() else None

    def weigher(self, count: Callable[[Any], float]) -> Weigher:
        """Return a function that gives ``count(batch)``, and what the batch's loss is divided by.

        Labels that are not on the host are left alone: counting them would be a wait.
        """
        loss, buffers, pairs = self._loss, self._buffers, () if self._in_model else (list, tuple)

        def weigh(batch: Any) -> tuple[float, float]:
            weight = buffers["weight"]
            if type(batch) in pairs and len(batch) == 2 and type(target := batch[1]) is Tensor:
                # One label a sample, as most batches have. On a small model each call would show.
                shape = target.shape
                if weight is None and len(shape) == 1 and shape[0] <= _FEW and target.is_cpu:
                    return shape[0], shape[0] - target.tolist().count(loss.ignore_index)
            items, labels = count(batch), self._labels(batch)
            if labels is None or not labels.is_cpu:
                return items, items
            labels = self.scored(labels)
            kept = labels != IGNORED
            if weight is None:
                return items, int(kept.count_nonzero())
            return items, float(self._host_copy(weight)[labels[kept]].sum())

        return weigh

    def _host_copy(self, weight: Tensor) -> Tensor:
        known = self._on_host
        if known is None or known[0] is not weight or known[1] != weight._version:
            known = self._on_host = weight, weight._version, weight.detach().cpu().double()
        return known[2]

    def is_plain(self, batch: Any) -> bool:
        """Return whether the batch has one label a sample, and the loss has no options."""
        labels = self._labels(batch)
        usual = self._buffers["weight"] is None and self._loss.ignore_index == IGNORED
        return labels is None or (usual and labels.ndim <= 1)

    @property
    def rewrites(self) -> bool:
        """Whether `scored` changes labels."""
        return self._shifted or self._loss.ignore_index != IGNORED

    def scored(self, labels: Tensor) -> Tensor:
        """Return the class that each position's scores are compared with, or -100 for none."""
        labels = labels.long()
        if self._loss.ignore_index != IGNORED:
            labels = labels.masked_fill(labels == self._loss.ignore_index, IGNORED)
        return F.pad(labels[..., 1:], (0, 1), value=IGNORED) if self._shifted else labels


def class_loss_of(loss_fn: Any, model: nn.Module) -> ClassLoss | None:
    """Recognise torch's own cross-entropy, or without a `loss_fn` that of a Hugging Face model."""
    if loss_fn is None:
        return _of_hugging_face(modules.unwrap(model))
    options = loss_fn.keywords if isinstance(loss_fn, functools.partial) else {}
    if getattr(loss_fn, "func", loss_fn) in (F.cross_entropy, F.nll_loss):
        loss_fn = nn.NLLLoss(**{k: v for k, v in options.items() if k != "label_smoothing"})
    is_known = type(loss_fn) in (nn.CrossEntropyLoss, nn.NLLLoss) and loss_fn.reduction == "mean"
    return ClassLoss(loss_fn) if is_known else None


def _of_hugging_face(model: Any) -> ClassLoss | None:
    model = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT
    owner = next(kind for kind in type(model).__mro__ if "forward" in vars(kind))
    if not owner.__module__.startswith("transformers"):
        return None
    writes = owner.__name__.endswith(_WRITERS)
    if owner.__name__.endswith(_TAGGERS) or (writes and model.config.is_encoder_decoder):
        return ClassLoss(nn.NLLLoss(), in_model=True)
    # The library's shared loss shifts the labels. Of decoders with their own, only some do.
    if writes and "loss_function" in inspect.unwrap(vars(owner)["forward"]).__code__.co_names:
        return ClassLoss(nn.NLLLoss(), in_model=True, shifted=True)
    return None
