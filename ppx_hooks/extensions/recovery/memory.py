"""Going on after an out-of-memory error, with smaller batches, on one rank or on all."""

import gc
import math
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ppx_hooks._support.internals.process_groups import (
    collectives_started,
    forget_forward_pass,
    training_groups,
)
from ppx_hooks._support.internals.tensors import version
from ppx_hooks._support.models import modules
from ppx_hooks.batches.splitting import split
from ppx_hooks.batches.structure import known_size
from ppx_hooks.distributed import wrapping
from ppx_hooks.distributed.topology import AlarmError, Ranks
from ppx_hooks.step import gradients
from ppx_hooks.step.accumulation import Passes

# The host's allocator, MPS and CUDA's libraries raise a plain RuntimeError. Another rank's error
# may be quoted in one.
_SIGNS = re.compile(r"^(?!Stopping because).*(out of memory|can't allocate memory|_ALLOC_FAILED)")
# The seconds that a rank which is out of memory waits for the others to hear of it.
_PATIENCE = 60.0
_STUCK = (
    "Only some ranks have run out of memory, or not at the same place, and the others wait for "
    "them inside the model. From there the batch cannot be split. Lower the batch size, and raise "
    "the Handler's accumulate."
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation has failed."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and _SIGNS.search(str(error)) is not None


def is_lone_sample(error: Exception, pieces: Sequence[tuple[Any, Any]], sizes: Any) -> bool:
    """Return whether BatchNorm has refused a piece of one sample, which the split has made."""
    return len(pieces) > len(sizes) and "more than 1 value per channel" in str(error)


def short_ranks(error: BaseException, ranks: Ranks, models: Sequence[nn.Module]) -> list[int]:
    """List the ranks whose lack of memory has caused `error`. If any has, all ranks get here."""
    is_short = is_out_of_memory(error)
    if ranks.size == 1:
        return [0] if is_short else []
    if not (ranks.raised_on_all(error) or isinstance(error, AlarmError)):
        if not is_short:
            return []
        # The others may be in a collective that this rank will never join.
        patience = threading.Timer(_PATIENCE, ranks.abort, [_STUCK])
        patience.start()
        try:
            ranks.alarm()
        except RuntimeError:
            raise RuntimeError(_STUCK) from error
        finally:
            patience.cancel()
    groups = training_groups(models)
    own = {(g.group_name, *dist.get_process_group_ranks(g), collectives_started(g)) for g in groups}
    everyone = ranks.exchange("the memory", (is_short, own))
    short = [rank for rank, (is_short, _) in enumerate(everyone) if is_short]
    counts = set().union(*(own for _, own in everyone))
    if short and len(counts) > len({count[:-1] for count in counts}):
        raise RuntimeError(_STUCK) from error
    return short


def clean_up(models: Sequence[nn.Module], device: torch.device) -> None:
    """Free what a failed pass has left, and have FSDP expect a new one."""
    for model in models:
        for root in modules.sharded_units([model])[:1]:
            # FSDP leaves what it had not yet sent on its gathered parameters, and would add to it.
            for parameter in root.parameters():
                if not modules.is_sharded(parameter):
                    parameter.grad = None
            getattr(root, "reset_iter_state", root.reshard)()  # Older torch has no reset.
    gc.collect()
    if empty := getattr(torch.get_device_module(device), "empty_cache", None):
        empty()


def restart_replicas(models: Sequence[nn.Module], ranks: Ranks) -> None:
    """Put DDP's wrappers, which ranks have left at different points, as they were at the start."""
    gradients.resume_buffer_broadcasts(models)
    for wrapper in modules.replicas(models):
        forget_forward_pass(wrapper)
        if ranks.size > 2:
            wrapping.settle_buckets(wrapper)


def pieces(
    batches: Sequence[Any], samples: Sequence[int], most: int, ranks: Ranks
) -> list[tuple[Any, int]]:
    """Split an update's batches to at most `most` samples. Every rank gets as many pieces."""
    needed = [math.ceil(size / most) or 1 for size in samples]
    counts = map(max, zip(*ranks.exchange("the pieces of a batch", needed), strict=True))
    found = []
    for batch, size, own, count in zip(batches, samples, needed, counts, strict=True):
        whole = size or known_size(batch) or 1  # A filler takes memory too.
        parts = split(batch, whole, min(whole, own if size else math.ceil(whole / most)))
        found += (parts if size else []) + [(parts[0][0], 0)] * (count - own + (not size))
    return found


def reaching_others(passes: Passes, ranks: Ranks) -> Passes:
    """Return passes in which a rank that runs out of memory can still reach the others."""

    def forward(index: int) -> Any:
        measured = passes.forward(index)
        if index == len(passes.sizes) - 1:  # This is where they would meet to join their counts.
            ranks.tally("a forward pass").result()
        return measured

    return passes._replace(
        forward=forward if passes.counts_given else passes.forward,
        backward=SurvivingBackward.of(passes) or passes.backward,
    )


class SurvivingBackward:
    """The backward passes of DDP, which send all their buckets even if memory runs out halfway.

    The other ranks wait for those buckets, and DDP refuses a new pass until the last has ended.
    """

    def __init__(self, backward: Callable[[Tensor], None], wrapper: Any) -> None:
        self._backward, self._wrapper = backward, wrapper
        self._parameters = list(wrapper.parameters())
        self._has_failed = False

    def take_failure(self) -> bool:
        """Return whether memory has run out since the last call, which spoils the gradients."""
        has_failed, self._has_failed = self._has_failed, False
        return has_failed

    @classmethod
    def of(cls, passes: Passes) -> "SurvivingBackward | None":
        """Return one for an update, unless the order of its messages cannot be foreseen."""
        trained = {p for o in passes.optimizers for p in modules.parameters_of(o)}
        for wrapper in modules.replicas(passes.models):
            is_regular = not (wrapper.find_unused_parameters or wrapper.static_graph)
            talks = any(isinstance(part, nn.SyncBatchNorm) for part in wrapper.modules())
            if is_regular and not talks and trained.issubset(wrapper.parameters()):
                return cls(passes.backward, wrapper)
        return None

    def __call__(self, loss: Tensor) -> None:
        if not self._wrapper.require_backward_grad_sync:
            return self._backward(loss)
        before = list(map(_mark, self._parameters))
        try:
            return self._backward(loss)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        self._has_failed = True
        pairs = zip(self._parameters, before, strict=True)
        if rest := [p for p, mark in pairs if p.requires_grad and _mark(p) == mark]:
            torch.stack([p.reshape(-1)[:0].sum().float() for p in rest]).sum().backward()
        return None


def _mark(parameter: Tensor) -> tuple[int, int] | None:
    """Return something that changes when a backward pass reaches the parameter."""
    return None if (gradient := parameter.grad) is None else (id(gradient), version(gradient))
