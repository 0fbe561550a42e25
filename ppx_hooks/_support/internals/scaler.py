"""What a GradScaler found when it unscaled, which it keeps to itself.

Several optimizers that share a loss must skip an update together, and schedulers must hear of it
before the scale is updated. A step function may also step one optimizer twice in an iteration.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ppx_hooks._support.models import modules


def unscale(scaler: torch.amp.GradScaler, optimizers: Sequence[Optimizer]) -> bool:
    """Unscale gradients, and return whether all are finite. As in torch, that is a device wait."""
    records = scaler._per_optimizer_states
    for optimizer in optimizers:
        # torch allows an optimizer one step between two updates of the scale. Filing the earlier
        # record under another key allows more, and the next update still sees its overflow.
        if id(optimizer) in records:
            spare = -len(records)
            records[spare] = records.pop(id(optimizer))
        scaler.unscale_(optimizer)
    flags = [flag for o in optimizers for flag in scaler._found_inf_per_device(o).values()]
    trained = (parameter for o in optimizers for parameter in modules.parameters_of(o))
    if dist.is_initialized() and len({getattr(p, "placements", None) for p in trained}) > 1:
        # torch joins the flags only among the ranks that share the first gradient.
        for flag in flags:
            dist.all_reduce(flag, dist.ReduceOp.MAX)
    return not (flags and sum(flag.to(flags[0].device) for flag in flags).item())  # type: ignore[union-attr]
