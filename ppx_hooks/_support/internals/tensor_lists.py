"""torch's operations on lists of tensors, which take one call and on a GPU one kernel.

The public ``get_total_norm`` sorts its tensors by kind in each call, which takes twice as long as
the norms of a small model do. For copies there is no public form.
"""

import torch
from torch import Tensor


def norms_of(tensors: list[Tensor], widened: bool = False) -> list[Tensor]:
    """Return the norm of each. `widened` sums tensors of 16 bits, which would overflow, in 32."""
    if widened and tensors[0].element_size() < 4:
        return list(torch._foreach_norm(tensors, 2, dtype=torch.float32))
    return torch._foreach_norm(tensors)  # type: ignore[return-value]


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target."""
    torch._foreach_copy_(targets, sources)
