"""What is done to gradients between the backward passes and an optimizer's step."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support.internals.tensor_lists import multiply_all
from ppx_hooks._support.models import layouts, modules
from ppx_hooks.distributed.topology import Ranks


def is_cleared(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's ``zero_grad`` is torch's own, which drops all gradients."""
    return getattr(optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad


def _with_gradients(optimizers: Iterable[Optimizer]) -> list[Any]:
    parameters = (p for optimizer in optimizers for p in modules.parameters_of(optimizer))
    return [parameter for parameter in dict.fromkeys(parameters) if parameter.grad is not None]


@torch.no_grad()
def rescale(optimizers: Iterable[Optimizer], factor: float | Tensor) -> None:
    """Multiply the optimizers' gradients by `factor`."""
    if isinstance(factor, Tensor) or factor != 1:
        parts = (modules.local_part(parameter.grad) for parameter in _with_gradients(optimizers))
        for device, own in _by_device(parts).items():  # FSDP may keep gradients on the host.
            near = factor.to(device) if isinstance(factor, Tensor) and not factor.is_cpu else factor
            for gradient in own:
                gradient.mul_(near)


@torch.no_grad()
def clip(optimizers: Iterable[Optimizer], max_norm: float) -> Tensor:
    """Clip the optimizers' gradients together, and return their norm before clipping."""
    parameters = _with_gradients(optimizers)
    sharded = [p for p in parameters if modules.is_sharded(p)]
    whole = [p for p in parameters if not modules.is_sharded(p)]
    sparse = [p for p in whole if p.grad.is_sparse]
    for parameter in sparse:  # A row that was looked up twice is listed twice.
        parameter.grad = parameter.grad.coalesce()
    norm = nn.utils.get_total_norm([p.grad.values() if p.grad.is_sparse else p.grad for p in whole])
    if sharded:  # torch cannot mix whole tensors, or those of different meshes, in one operation.
        of_shards = _norm_of_sharded([p.grad for p in sharded])
        norm = of_shards.hypot(norm.to(of_shards)) if whole else of_shards
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        for device, parts in _by_device(p.grad.to_local() for p in sharded).items():
            multiply_all(parts, factor.to(device))
    nn.utils.clip_grads_with_norm_([p for p in whole if not p.grad.is_sparse], max_norm, norm)
    for parameter in sparse:
        parameter.grad.values().mul_((max_norm / (norm + 1e-6)).clamp(max=1))
    return norm


def _norm_of_sharded(gradients: list[Any]) -> Tensor:
    """Return the norm of DTensors, in which each element counts once however many ranks hold it."""
    # By the groups of ranks whose parts make up the whole.
    parts: dict[Any, list[Tensor]] = collections.defaultdict(list)
    for gradient in gradients:
        mesh = gradient.device_mesh
        if any(placement.is_partial() for placement in gradient.placements):
            parts[()].append(modules.joined(gradient))
        else:
            axes = (axis for axis in layouts.cutting_axes(gradient) if mesh.size(axis) > 1)
            parts[tuple(map(mesh.get_group, axes))].append(gradient.to_local())
    squares = []
    for groups, own in parts.items():
        norm = nn.utils.get_total_norm(own)
        precise = torch.promote_types(norm.dtype, torch.float32)
        squares.append(norm.to(mesh.device_type, precise).square())
        for group in groups:
            dist.all_reduce(squares[-1], group=group)
    return torch.stack(squares).sum().sqrt()


def _by_device(tensors: Iterable[Tensor]) -> dict[torch.device, list[Tensor]]:
    grouped = collections.defaultdict(list)
    for tensor in tensors:
        grouped[tensor.device].append(tensor)
    return grouped


def by_role(
    models: Sequence[nn.Module], optimizers: Sequence[Optimizer], ranks: Ranks
) -> tuple[list[nn.Module], list[nn.Module]]:
    """Return the models that these optimizers train, and the others, which send no gradients."""
    if len(models) == 1 or ranks.size == 1:
        return list(models), []
    trained = [model for model in models if any(modules.trains(o, model) for o in optimizers)]
    return trained, [model for model in models if model not in trained]


@contextlib.contextmanager
def unsynchronised(models: Iterable[nn.Module]) -> Iterator[None]:
    """Have DDP keep the gradients of the block's forward and backward passes on their rank.

    FSDP goes on sending them, since it would otherwise hold the whole unsharded gradient.
    """
    with contextlib.ExitStack() as stack:
        for model in models:
            if hasattr(model, "no_sync"):
                stack.enter_context(model.no_sync())  # type: ignore[operator]
        yield


def resume_buffer_broadcasts(models: Iterable[nn.Module]) -> None:
    """Set the flag that ``no_sync`` clears, so that a resumed run behaves the same."""
    for wrapper in modules.replicas(models):
        wrapper.require_forward_param_sync = True
