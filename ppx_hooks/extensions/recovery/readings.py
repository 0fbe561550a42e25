"""Reads an update's loss and gradient norm, with one wait for the device and one message."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ppx_hooks._support.internals.tensor_lists import wide_norms_of
from ppx_hooks._support.models import modules
from ppx_hooks.checkpoints.finite import floats_in
from ppx_hooks.distributed.topology import Ranks


class UpdateReading(NamedTuple):
    """One update: its mean loss, what that is a mean over, and its gradient norm."""

    loss: float
    items: float
    norm: float


def read(loss: Any, items: Any, tensors: Iterable[Tensor]) -> UpdateReading:
    """Return this rank's reading, with the norm of `tensors`. A mean over nothing reads as 0."""
    loss, items, *norms = _on_host([loss, items, *_norms(tensors)])
    return UpdateReading(loss if items else 0.0, items, math.hypot(*norms))


def joined(own: UpdateReading, ranks: Ranks) -> UpdateReading:
    """Return the reading of all ranks. They get the same numbers, and so decide alike."""
    if ranks.size == 1:
        return own
    message = [own.loss * own.items, own.items, own.norm * own.norm]
    total, items, squares = ranks.tally("the check of an update", message).result()
    return UpdateReading(total / (items or 1), items, math.sqrt(squares / ranks.size))


def gradients_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    """List the gradients that these optimizers would step with."""
    found = (p.grad for optimizer in optimizers for p in modules.parameters_of(optimizer))
    return [gradient for gradient in found if gradient is not None]


def unless_overflowed(loss: Any, layers: Sequence[Any], device: torch.device) -> Any:
    """Return the loss, or NaN if a layer's running variance is not finite. This takes no wait."""
    variances = [layer.running_var for layer in layers if layer.training]
    variances = [each.to(device) for each in variances if each is not None and not is_lazy(each)]
    return loss + 0 * torch.cat([v.flatten() for v in variances]).max() if variances else loss


def _norms(tensors: Iterable[Any]) -> list[Tensor]:
    """Return norms whose squares, as a mean over the ranks, add up to that of all the tensors."""
    kinds = collections.defaultdict(list)
    for tensor in tensors:
        if type(tensor) is Tensor and not tensor.is_sparse:
            kinds[tensor.device, tensor.dtype, 1].append(tensor)
            continue
        shards = 1
        if modules.is_sharded(tensor):
            sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
            shards = math.prod(size for size, placement in sizes if not placement.is_replicate())
        for part in floats_in(tensor):
            kinds[part.device, part.dtype, shards].append(part)
    norms = {kind: torch.stack(wide_norms_of(same)).norm() for kind, same in kinds.items()}
    return [norm * math.sqrt(kind[2]) if kind[2] > 1 else norm for kind, norm in norms.items()]


def _on_host(values: list[Any]) -> list[float]:
    far = [value for value in values if isinstance(value, Tensor) and not value.is_cpu]
    together = [value.detach().reshape(()).to(far[0].device, torch.float32) for value in far]
    arrived = iter(torch.stack(together).tolist() if far else ())
    return [
        next(arrived) if isinstance(value, Tensor) and not value.is_cpu else float(value)
        for value in values
    ]
