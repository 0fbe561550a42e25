"""Quicker or repeatable CPU forms of a few operations, for the graphs that the toolkit traces.

They are chosen by sizes alone, never by timing, so that every process makes the same choice.
oneDNN's matrix product has no public operator.
"""

from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
# MKL leaves AVX-512 unused on AMD's processors, where oneDNN halves the time of a large product.
# With fewer multiplications than this, the call of oneDNN costs more than it saves.
_LARGE_PRODUCT = 4_000_000


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


# Inductor takes oneDNN's operator only for constant weights, so it gets it under another name.
_LIBRARY = torch.library.Library("ppx_hooks", "DEF")
_LIBRARY.define("linear(Tensor inputs, Tensor weight, Tensor? bias) -> Tensor")
_LIBRARY.impl("linear", _linear, "CPU")
_LIBRARY.impl(
    "linear", lambda inputs, weight, _: inputs.new_empty(len(inputs), len(weight)), "Meta"
)


def _dropout(inputs: Tensor, probability: float, training: bool | None) -> Any:
    """Draw the mask as eager dropout does, and leave the products to be fused.

    That saves a tenth of the update of a tabular model with dropout in each layer.
    """
    if not inputs.is_cpu or training is False or not 0 < probability < 1:
        return NotImplemented
    # The mask is filled in the order of the input's memory, which Inductor would not keep.
    order = inputs.dim_order()
    draws = torch.empty(inputs.permute(order).shape, dtype=torch.int32, device="cpu")
    kept = draws.bernoulli_(1 - probability).movedim(tuple(range(inputs.ndim)), order) != 0
    return inputs * kept * (1 / (1 - probability)), kept


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    sizes = [*left.shape, right.shape[1]]
    if not (
        left.is_cpu
        and left.dtype == torch.float32
        and all(type(size) is int for size in sizes)
        and sizes[0] * sizes[1] * sizes[2] >= _LARGE_PRODUCT
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
    ):
        return NotImplemented
    weight = right.t() if right.is_contiguous() else right.t().contiguous()
    return torch.ops.ppx_hooks.linear.default(left, weight, bias)


def _product_with_bias(bias: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Any:
    if factors or not left.is_cpu or left.dtype != torch.float32:
        return NotImplemented
    large = _product(left, right, bias) if bias.shape == right.shape[1:] else NotImplemented
    # addmm first copies the bias into every row. A separate sum is fused with what follows.
    return torch.mm(left, right) + bias if large is NotImplemented else large


#: By operator, a function that gives its result in other operators, or NotImplemented.
REPLACEMENTS: dict[Any, Any] = {
    aten.native_dropout.default: _dropout,
    aten.mm.default: _product,
    aten.addmm.default: _product_with_bias,
}


def _added_at(target: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False) -> Any:
    """Add values at indices in a fixed order, as the backward pass of an eager embedding does.

    Inductor would let its threads race for each element. It leaves ``scatter_add`` to torch.
    """
    has_mask = any(index is not None and index.element_size() == 1 for index in indices)
    if not (accumulate and target.is_cpu) or has_mask:
        return NotImplemented
    places = aten.index(torch.arange(target.numel(), device="cpu").view(target.shape), indices)
    added = values.to(target.dtype).expand(places.shape).flatten()
    return target.flatten().scatter_add(0, places.flatten(), added).view(target.shape)


def _added_where(target: Tensor, mask: Tensor, indices: list[Any], values: Tensor) -> Any:
    """Do the same for an operator whose indices may be out of range where `mask` is false."""
    sized = zip(indices, target.shape, strict=False)
    indices = [index if index is None else index.clamp(-size, size - 1) for index, size in sized]
    return _added_at(target, indices, values.where(mask, 0), True)


#: The same for code with several threads. These also apply to what Inductor makes of an operator.
ON_THREADS: dict[Any, Any] = {
    aten.index_put.default: _added_at,
    aten._unsafe_masked_index_put_accumulate.default: _added_where,
}
