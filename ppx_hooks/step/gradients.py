"""From losses to an update: precision, accumulation over batches and ranks, and clipping."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support import modules
from ppx_hooks.distributed.topology import Ranks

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
    sharded = [p for p in parameters if modules.is_sharded(p) and p.grad is not None]
    if not sharded:
        return nn.utils.clip_grad_norm_(parameters, max_norm)
    # torch cannot mix the two kinds in one operation.
    whole = [p for p in parameters if not modules.is_sharded(p) and p.grad is not None]
    partial: Any = nn.utils.get_total_norm([p.grad for p in sharded])  # type: ignore[misc]
    norm: Tensor = partial.full_tensor()
    if whole:
        norm = norm.hypot(nn.utils.get_total_norm([p.grad for p in whole]))  # type: ignore[misc]
    for group in (sharded, whole):
        nn.utils.clip_grads_with_norm_(group, max_norm, norm)
    return norm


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


@contextlib.contextmanager
def zeroed(loss: Tensor) -> Iterator[None]:
    """Make the backward pass of `loss` add nothing, for a rank with no items.

    Such a rank must still send its gradients, in the order that the others do. Its loss is a mean
    over nothing, so a factor of 0 would not stop the NaNs.
    """
    nodes: list[Any] = [loss.grad_fn]
    hooks: dict[Any, Any] = {}
    for node in nodes:  # Grows as it goes.
        if node is not None and node not in hooks:
            hooks[node] = node.register_prehook(_zeros)
            nodes += [earlier for earlier, _ in node.next_functions]
    try:
        yield
    finally:
        for hook in hooks.values():
            hook.remove()


def _zeros(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)
