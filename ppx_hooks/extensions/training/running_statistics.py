"""Which buffers are running statistics, told by how they change.

An average of a running mean is a running mean. An average of spectral norm's unit vectors, of a
counter or of a queue is a value that the module never had, and may be one that it cannot use.
"""

import torch
from torch import Tensor

#: How many values of a buffer are looked at, one from each of its first updates.
SAMPLES = 12
_ELEMENTS = 64


def sample(buffer: Tensor) -> Tensor:
    """Return a copy of a few of a buffer's elements, without waiting for the device."""
    flat = buffer.detach().flatten()
    return flat[:: max(1, len(flat) // _ELEMENTS)].clone()


def behaves_like_one(samples: list[Tensor]) -> bool:
    """Return whether most elements change in most updates, by steps that follow no formula."""
    if len(samples) < 4:
        return False
    values = torch.stack([s.cpu() for s in samples])
    rounding = 4 * torch.finfo(values.dtype).eps * values.abs().amax(0).double()
    values = (values.real if values.is_complex() else values).double()
    if not values.isfinite().all() or values.equal(values.round()):
        return False
    steps = values.diff(dim=0)
    steps = steps[steps.any(1)]  # A module may be left out of some updates.
    if (steps != 0).double().mean() <= 0.5:
        return False
    # A counter or an annealed value takes equal steps, or steps that only shrink or only grow.
    bends = steps.diff(dim=0)
    return bool(((bends > rounding).any(0) & (bends < -rounding).any(0)).any())


def has_unit_length(buffer: Tensor) -> bool:
    """Return whether a buffer is a unit vector, or consists of them."""
    precise = buffer.detach().to(torch.promote_types(buffer.dtype, torch.float32))
    lengths = (torch.linalg.vector_norm(precise, dim=dim) for dim in (None, *range(buffer.ndim)))
    tolerance = max(1e-5, 2 * torch.finfo(buffer.dtype).eps)
    return any(bool(((length - 1).abs() < tolerance).all()) for length in lengths)
