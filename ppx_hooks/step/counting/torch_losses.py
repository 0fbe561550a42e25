"""What torch's own losses are means over, which their arguments tell."""

import functools
import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ppx_hooks._support.models import modules
from ppx_hooks.step.counting.terms import IGNORED

#: The parameters and their defaults, for each of torch's loss functions. "" holds its name.
LOSSES: dict[str, dict[str, Any]] = {
    name: {key: parameter.default for key, parameter in parameters.items()} | {"": name}
    for name, function in vars(F).items()
    if inspect.isfunction(function)
    and "reduction" in (parameters := inspect.signature(function).parameters)
}


def options_of(loss_fn: Any) -> Mapping[str, Any] | None:
    """Return the options that one of torch's losses has now, or None for any other function."""
    if isinstance(loss_fn, nn.Module):
        module = modules.unwrap(loss_fn)
        if type(module).__module__ != nn.MSELoss.__module__ or "reduction" not in vars(module):
            return None
        return vars(module) | {"weight": getattr(module, "weight", None)}
    if isinstance(loss_fn, functools.partial):
        options = options_of(loss_fn.func)
        return None if options is None or loss_fn.args else {**options, **loss_fn.keywords}
    name = getattr(loss_fn, "__name__", "")
    return LOSSES.get(name) if getattr(F, name, None) is loss_fn else None


def ignored_class(options: Mapping[str, Any], target: Any) -> int | None:
    """Return the class that a loss leaves out, or None unless its target holds class numbers."""
    if "ignore_index" not in options or target.is_floating_point():
        return None
    return IGNORED if options["ignore_index"] is None else int(options["ignore_index"])


def denominator(options: Mapping[str, Any], shape: torch.Size, target: Any) -> Any:
    """Return what a loss over scores of that `shape` is a mean over, or None if it is a sum."""
    if options["reduction"] == "sum" or options.get("size_average") is False:
        return None
    weight = options.get("weight")
    if (ignored := ignored_class(options, target)) is not None:
        return _scored_weight(target, weight, ignored)
    if "ignore_index" in options:  # Its target holds probabilities.
        return math.prod(shape) // shape[min(1, len(shape) - 1)]
    if options["reduction"] == "batchmean":
        return shape[0] if shape else 1
    if "blank" in options:  # CTC has time first.
        return shape[1] if len(shape) == 3 else 1
    is_weighted = weight is not None and options.get("") in ("mse_loss", "l1_loss")
    return options["weight"].sum() if is_weighted else math.prod(shape)


def _scored_weight(target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    classes = target if target.dtype is torch.int64 else target.long()  # A byte has no -100.
    kept = classes != ignored
    return kept.count_nonzero() if weight is None else (weight[classes * kept].float() * kept).sum()
