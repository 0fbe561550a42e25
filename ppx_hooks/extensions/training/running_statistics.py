"""Which buffers are running statistics, told by how they change.

An average of a running mean is a running mean. An average of spectral norm's unit vectors, of a
counter or of a queue is a value that the module never had, and may be one that it cannot use.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ppx_hooks._support.models import modules

_SAMPLES = 12  # One from each of a buffer's first updates.
_ELEMENTS = 64


class BufferSamples:
    """Watches the buffers that their modules do not declare to be running statistics.

    Attributes:
        seen: By name, a buffer's samples so far, and once there are enough, the verdict.
    """

    def __init__(self, seen: dict[str, list[Tensor] | bool]) -> None:
        self.seen = seen

    def add(self, name: str, buffer: Tensor) -> None:
        """Copy a few elements of a buffer while it is new, without waiting for the device."""
        samples = self.seen.setdefault(name, [])
        if isinstance(samples, list) and len(samples) < _SAMPLES:
            flat = buffer.detach().flatten()
            sample = flat[:: max(1, len(flat) // _ELEMENTS)].clone()
            samples[:] = [*(s for s in samples if s.shape == sample.shape), sample]

    def judge(self, averages: Mapping[str, Tensor]) -> list[str]:
        """Give the verdicts that are due, and list the averages to drop. It waits for a device."""
        for name, samples in self.seen.items():
            if isinstance(samples, list) and name in averages:
                # Between -inf and -inf, as in an attention mask, torch interpolates a NaN.
                if not modules.local_part(averages[name]).isfinite().all():
                    self.seen[name] = False
                elif len(samples) == _SAMPLES:
                    self.seen[name] = _follows_the_data(samples)
        return list(filter(self.has_ruled_out, averages))

    def has_ruled_out(self, name: str) -> bool:
        """Return whether a buffer is known to be no statistic."""
        return self.seen.get(name) is False

    def fits(self, name: str) -> bool:
        """Return whether a buffer has behaved like a statistic so far."""
        seen = self.seen.get(name, True)
        return seen if isinstance(seen, bool) else _follows_the_data(seen)


def _follows_the_data(samples: list[Tensor]) -> bool:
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
