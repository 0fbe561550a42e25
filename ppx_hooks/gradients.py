"""From losses to an update: precision, accumulation over batches and ranks, and clipping."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks import modules
from ppx_hooks.collectives import Ranks

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class Shares:
    """What each micro-batch's loss is divided by, so that the sum is the joined batch's mean.

    `even` says that all ranks are known to have the same counts.
    """

    def __init__(self, counts: list[float], ranks: Ranks, even: bool) -> None:
        self.counts, self._size = counts, ranks.size
        # The sum over the ranks travels during the first forward pass.
        self._tally = ranks.tally("an update", [sum(counts)]) if not even else None
        self._total = sum(counts)

    def divisor(self, index: int) -> float:
        """Return the divisor of a micro-batch that has items."""
        if self._tally is not None:
            # DDP and FSDP divide the gradient by the number of ranks.
            self._total, self._tally = self._tally.result()[0] / self._size, None
        return self._total / self.counts[index]


@contextlib.contextmanager
def unsynchronised(models: Iterable[nn.Module]) -> Iterator[None]:
    """Keep the gradients of the block's forward and backward passes on their rank."""
    with contextlib.ExitStack() as stack:
        for model in models:
            for unit in modules.sharded_units([model])[:1]:
                unit.set_requires_gradient_sync(False)
                stack.callback(unit.set_requires_gradient_sync, True)
            if hasattr(model, "no_sync"):
                stack.enter_context(model.no_sync())  # type: ignore[operator]
        yield


def clip(optimizers: Iterable[Optimizer], max_norm: float) -> Tensor:
    """Clip the optimizers' gradients together, and return their norm before clipping."""
    parameters = [p for optimizer in optimizers for p in modules.parameters_of(optimizer)]
    norm: Any = nn.utils.clip_grad_norm_(parameters, max_norm)
    return norm.full_tensor() if modules.is_sharded(norm) else norm  # type: ignore[no-any-return]


def unscale(scaler: torch.amp.GradScaler, optimizers: list[Optimizer]) -> bool:
    """Unscale gradients, and return whether all are finite. As in torch, that is a device wait."""
    records = scaler._per_optimizer_states
    for optimizer in optimizers:
        # torch allows an optimizer one step between two updates of the scale. Filing the earlier
        # record under another key allows more, and the next update still sees its overflow.
        if id(optimizer) in records:
            spare = -len(records)
            records[spare] = records.pop(id(optimizer))
        scaler.unscale_(optimizer)
    flags = (scaler._found_inf_per_device(optimizer).values() for optimizer in optimizers)
    return not any(flag.item() for found in flags for flag in found)


def nothing(loss: Tensor, optimizers: Iterable[Optimizer]) -> Tensor:
    """Return a loss with zero gradients, for a rank with no items that must join the exchange."""
    parameters = [p for o in optimizers for p in modules.parameters_of(o) if p.requires_grad]
    if any(map(modules.is_sharded, parameters)):
        return loss * 0  # FSDP exchanges gradients only on the way back through its modules.
    # The loss itself is a mean over nothing, and may send NaNs back.
    return torch.stack([parameter.reshape(-1)[:0].sum() for parameter in parameters]).sum()
