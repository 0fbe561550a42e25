"""torch's operations on lists of tensors, which take one call and on a GPU one kernel.

The public ``get_total_norm`` sorts its tensors by kind in each call, which takes twice as long as
the norms of a small model do. For copies there is no public form.
"""

import torch
from torch import Tensor


def wide_norms_of(tensors: list[Tensor]) -> list[Tensor]:
    """Return the norms of tensors of one type. Those of 16 bits would overflow, and get 32."""
    dtype = torch.float32 if tensors[0].element_size() < 4 else None
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    """Scale tensors in place. torch's public way to that takes only parameters."""
    torch._foreach_mul_(tensors, factor)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target."""
    torch._foreach_copy_(targets, sources)
