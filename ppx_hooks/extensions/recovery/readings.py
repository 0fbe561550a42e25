"""Reads an update's loss and gradient norm, with one wait for the device and one message."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ppx_hooks._support.internals.tensor_lists import flattened, norms_of, wide_norms_of
from ppx_hooks._support.models import modules
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.extensions.recovery.history import Reading

_ORDINARY = torch.float32, torch.float64
_FEW = 1 << 15  # So many elements are copied into one vector faster than each tensor is measured.


class Reader:
    """Reads the updates of some optimizers."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._count, self._are_ordinary, self._are_few = -1, False, False

    def read(self, loss: Any, items: Any) -> Reading:
        """Return this rank's reading. A mean over nothing is NaN, and reads as 0."""
        gradients = []
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if (gradient := parameter.grad) is not None:
                        gradients.append(gradient)
        if len(gradients) != self._count:  # On a small model, a look at each would show.
            self._count = len(gradients)
            self._are_ordinary = bool(gradients) and all(map(_is_ordinary, gradients))
            self._are_few = self._are_ordinary and sum(map(Tensor.numel, gradients)) <= _FEW
        if self._are_few:
            whole = flattened(gradients)
            norm = math.sqrt(whole.dot(whole).item())
        elif self._are_ordinary:
            norm = math.hypot(*map(Tensor.item, norms_of(gradients)))
        else:
            return reading_of(loss, items, _norms_by_kind(gradients))
        loss = loss.item() if type(loss) is Tensor else float(loss)
        return tuple.__new__(Reading, (loss if items else 0.0, float(items), norm))

    def norm_of_weights(self) -> float:
        """Return the norm of the weights that are trained, on this rank."""
        held = (p for optimizer in self._optimizers for p in modules.parameters_of(optimizer))
        weights = [p.detach() for p in held if p.requires_grad and not is_lazy(p)]
        return reading_of(0.0, 0.0, _norms_by_kind(weights)).norm


def unless_overflowed(loss: Any, layers: Sequence[Any], device: torch.device) -> Any:
    """Return the loss, or NaN if a layer's running variance is not finite. This takes no wait."""
    variances = [layer.running_var for layer in layers if layer.training]
    variances = [each.to(device) for each in variances if each is not None and not is_lazy(each)]
    return loss + 0 * torch.cat([v.flatten() for v in variances]).max() if variances else loss


def reading_of(loss: Any, items: Any, norms: Sequence[Any]) -> Reading:
    """Return the reading of an update whose gradient has parts with these norms."""
    loss, items, *parts = _on_host([loss, items, *norms])
    return Reading(loss if items else 0.0, items, math.hypot(*parts))


def _is_ordinary(gradient: Tensor) -> bool:
    is_dense = type(gradient) is Tensor and not gradient.is_sparse
    return is_dense and gradient.is_cpu and gradient.dtype in _ORDINARY


def _norms_by_kind(gradients: list[Any]) -> list[Tensor]:
    """Return norms whose squares, as a mean over the ranks, add up to the whole gradient's."""
    kinds = collections.defaultdict(list)
    for gradient in gradients:
        shards = 1
        if modules.is_sharded(gradient):
            sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
            shards = math.prod(size for size, placement in sizes if not placement.is_replicate())
        local = modules.local_part(gradient)
        local = local.coalesce().values() if local.is_sparse else local
        kinds[local.device, local.dtype, shards].append(local)
    return [
        torch.linalg.vector_norm(torch.stack(wide_norms_of(same))) * math.sqrt(shards)
        for (_, _, shards), same in kinds.items()
    ]


def _on_host(values: list[Any]) -> list[float]:
    far = [value for value in values if isinstance(value, Tensor) and not value.is_cpu]
    together = [value.detach().reshape(()).to(far[0].device, torch.float32) for value in far]
    arrived = iter(torch.stack(together).tolist() if far else ())
    return [
        next(arrived) if isinstance(value, Tensor) and not value.is_cpu else float(value)
        for value in values
    ]


def joined(own: Reading, ranks: Ranks, is_short: bool) -> tuple[Reading, bool]:
    """Return the reading of all ranks together, and whether any has run out of memory.

    All get the same numbers, and so come to the same decision.
    """
    loss, items, norm = own
    message = [loss * items, items, norm * norm, is_short]
    total, items, squares, short = ranks.tally("the check of an update", message).result()
    return Reading(total / (items or 1), items, math.sqrt(squares / ranks.size)), short > 0
