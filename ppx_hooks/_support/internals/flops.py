"""Counts a forward pass with torch's ``FlopCounterMode``, and adds what its backward pass takes.

No backward pass is made, so no gradient changes and no recomputed activation counts. To tell what
would get a gradient, a formula must see tensors and not shapes, which only a private mark allows.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from ppx_hooks._support.models import modules

_aten = torch.ops.aten


def count(forward: Callable[[], Any]) -> float:
    """Run a forward pass, and return the FLOPs of both passes on this device."""
    formulas = {
        **flop_counter.flop_registry,
        # torch has no formulas for these.
        _aten._scaled_dot_product_flash_attention_for_cpu: _attention,
        _aten.mkldnn_rnn_layer: lambda inputs, *rest, **_: _recurrent(inputs, rest[:2]),
        _aten._cudnn_rnn: lambda inputs, weights, *_, **__: _recurrent(inputs, weights),
    }
    mapping = {operation: functools.partial(_both_passes, f) for operation, f in formulas.items()}
    for formula in mapping.values():
        vars(formula)["_get_raw"] = True
    with torch.enable_grad(), flop_counter.FlopCounterMode(None, 0, False, mapping) as counter:
        forward()
    return float(counter.get_total_flops())


def _both_passes(formula: Callable[..., int], *args: Any, **kwargs: Any) -> float:
    """Count a product, and one more of that size for the gradient of each trained factor."""
    flat = (part for arg in args for part in (arg if isinstance(arg, list) else [arg]))
    factors = [part for part in flat if isinstance(part, Tensor) and part.ndim > 1]
    trained = min(sum(factor.requires_grad for factor in factors), 2)
    if trained and not torch.is_grad_enabled():
        # Within a reentrant checkpoint or a custom autograd function, only the weights show it.
        trained = 2
    return formula(*args, **kwargs) * (1 + trained) / max(map(_shares, factors), default=1)


def _shares(tensor: Any) -> int:
    """Return how many ranks divide the work on a tensor, which shows its whole shape on each."""
    is_split = modules.is_sharded(tensor) and not all(p.is_replicate() for p in tensor.placements)
    return int(tensor.device_mesh.size()) if is_split else 1


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> int:
    return 2 * query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrent(inputs: Tensor, weights: Any) -> int:
    return 2 * inputs.shape[:-1].numel() * sum(w.numel() for w in weights if w.ndim == 2)
