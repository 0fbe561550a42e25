"""Halve a batch that has run out of memory, and let the ranks find each other again."""

import gc
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ppx_hooks._support.internals import process_groups
from ppx_hooks._support.internals.tensors import version
from ppx_hooks._support.models import modules
from ppx_hooks._support.models.memory import forget_failed_pass, is_out_of_memory
from ppx_hooks.distributed import wrapping
from ppx_hooks.distributed.topology import AlarmError, Ranks
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.step import gradients
from ppx_hooks.step.accumulation import Passes, UpdateLoss
from ppx_hooks.step.updater import MakePasses

_STUCK = (
    "Only some ranks have run out of memory, or not at the same place, and the others wait for "
    "them inside the model. From there the batch cannot be split. Lower the batch size, and raise "
    "the Handler's accumulate."
)


def short_ranks(error: BaseException, ranks: Ranks, models: Sequence[nn.Module]) -> list[int]:
    """List the ranks whose lack of memory has caused `error`. If any has, all ranks get here."""
    is_short = is_out_of_memory(error)
    if ranks.size == 1:
        return [0] if is_short else []
    if not (ranks.raised_on_all(error) or isinstance(error, AlarmError)):
        if not is_short:
            return []
        try:
            ranks.alarm()
        except RuntimeError:  # The watcher has seen the others wait in a collective.
            raise RuntimeError(_STUCK) from error
    own = {
        (g.group_name, *dist.get_process_group_ranks(g)): process_groups.collectives_started(g)
        for g in process_groups.training_groups(models)
    }
    everyone = ranks.exchange("the memory", (is_short, own))
    short = [rank for rank, (is_short, _) in enumerate(everyone) if is_short]
    agreed = {group: count for _, counts in everyone for group, count in counts.items()}
    if short and not all(counts.items() <= agreed.items() for _, counts in everyone):
        raise RuntimeError(_STUCK) from error
    return short


def halved(size: int, ranks: Ranks, among: Sequence[int]) -> int | None:
    """Return half of the largest size that has failed among some ranks, unless that was 1."""
    sizes = ranks.exchange("the size of a piece", size)
    return math.ceil(failed / 2) if (failed := max(sizes[rank] for rank in among)) > 1 else None


def free_memory(manager: ExtensionsManager) -> None:
    """Free what a failed pass has left. The error's frames hold their memory while it lives."""
    forget_failed_pass(manager.raw_models.values())
    gc.collect()
    if empty := getattr(torch.get_device_module(manager.device), "empty_cache", None):
        empty()


def restart_replicas(models: Sequence[nn.Module], ranks: Ranks) -> None:
    """Put DDP's wrappers, which ranks have left at different points, as they were at the start."""
    gradients.resume_buffer_broadcasts(models)
    for wrapper in modules.replicas(models):
        process_groups.forget_forward_pass(wrapper)
        if ranks.size > 2:
            wrapping.settle_buckets(wrapper)


def regular_wrapper(passes: Passes) -> Any:
    """Return the update's DDP wrapper, unless the order of its messages cannot be foreseen."""
    trained = {p for optimizer in passes.optimizers for p in modules.parameters_of(optimizer)}
    for wrapper in modules.replicas(passes.models):
        is_regular = not (wrapper.find_unused_parameters or wrapper.static_graph)
        talks = any(isinstance(part, nn.SyncBatchNorm) for part in wrapper.modules())
        if is_regular and not talks and trained.issubset(wrapper.parameters()):
            return wrapper
    return None


def make_passes_on_ranks(
    make_passes: MakePasses, passes: Passes, most: int | None, ranks: Ranks, wrapper: Any
) -> UpdateLoss:
    """Make passes so that a rank which runs out of memory in them can still reach the others."""
    failures: list[str] = []

    def forward(index: int) -> Any:
        measured = passes.forward(index)
        # The others hear of a failure in a tally. Unless counts are given, joining them is one.
        if passes.counter.setting.counts_given and index == len(passes.pieces) - 1:
            ranks.tally("a forward pass").result()
        return measured

    def backward(loss: Tensor) -> None:
        if wrapper is None or not wrapper.require_backward_grad_sync:
            passes.backward(loss)
        elif failure := _send_all_buckets(passes.backward, loss, list(wrapper.parameters())):
            failures.append(failure)

    done = make_passes(passes._replace(forward=forward, backward=backward), most)
    if failures:
        raise torch.OutOfMemoryError(failures[0])
    return done


def _send_all_buckets(
    backward: Callable[[Tensor], None], loss: Tensor, parameters: list[Tensor]
) -> str | None:
    """Make DDP's backward pass. If memory runs out halfway, finish it with zeros and say so.

    The other ranks wait for those buckets, and DDP refuses a new pass until the last has ended.
    """
    before = list(map(_mark, parameters))
    try:
        backward(loss)
        return None
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        failure = str(error) or "out of memory"
    pairs = zip(parameters, before, strict=True)
    if rest := [p for p, mark in pairs if p.requires_grad and _mark(p) == mark]:
        wrapping.zero_loss(rest).backward()
    return failure


def _mark(parameter: Tensor) -> tuple[int, int] | None:
    """Return something that changes when a backward pass reaches the parameter."""
    return None if (gradient := parameter.grad) is None else (id(gradient), version(gradient))
