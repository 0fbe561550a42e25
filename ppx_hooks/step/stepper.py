"""From gradients to new weights, in any precision: unscale, clip, and step."""

import collections
import contextlib
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.models import modules
from ppx_hooks.step import gradients

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_ALIASES = {"32": "fp32", "float32": "fp32", "bfloat16": "bf16", "16": "fp16", "float16": "fp16"}
_NO_AUTOCAST = contextlib.nullcontext()


class _Gradients:
    """Stands in for an optimizer, so that a gradient scaler tells whether it would step.

    The scaler steps each optimizer on its own, and once in an iteration. Here optimizers that
    share a loss skip an update together, and a step function may step one several times.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        self.param_groups = [{"params": parameters}]

    def step(self) -> bool:
        return True


class Precision:
    """The number format of the forward pass, with the gradient scaler that fp16 needs.

    Attributes:
        dtype: What autocast computes in, or None.
        scaler: The run's scaler, once a run in fp16 has begun.
    """

    def __init__(self, name: str) -> None:
        name = str(name).lower().removeprefix("torch.").removesuffix("-mixed")
        self.name = arguments.one_of("precision", _ALIASES.get(name, name), _DTYPES)
        self.dtype = _DTYPES[self.name]
        self.scaler: torch.amp.GradScaler | None = None
        # The scaler knows these by their ids, so they must live until its update.
        self._unscaled: list[Any] = []

    def autocast(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a forward pass."""
        return _NO_AUTOCAST if self.dtype is None else torch.autocast(device.type, self.dtype)

    def unscale(self, optimizers: Sequence[Optimizer]) -> bool:
        """Give the gradients their true size, and return whether they are fit for a step."""
        by_layout = collections.defaultdict(list)
        for parameter in dict.fromkeys(p for o in optimizers for p in modules.parameters_of(o)):
            if parameter.grad is not None:
                layout = [getattr(parameter, name, None) for name in ("device_mesh", "placements")]
                by_layout[tuple(layout)].append(parameter)
        verdicts = [self._unscale(parameters) for parameters in by_layout.values()]
        if len(verdicts) < 2 or not dist.is_initialized():
            return all(verdicts)
        # torch reports an overflow only to the ranks that share that gradient. All must skip.
        probe = torch.zeros(1, device=next(iter(by_layout.values()))[0].device)
        probe.grad = torch.full_like(probe, 0 if all(verdicts) else math.inf)
        dist.all_reduce(probe.grad, dist.ReduceOp.MAX)
        return self._unscale([probe])

    def _unscale(self, parameters: list[Tensor]) -> bool:
        assert self.scaler is not None
        self._unscaled.append(_Gradients(parameters))
        return bool(self.scaler.step(self._unscaled[-1]))

    def end_iteration(self) -> None:
        """Adapt the scale to the overflows of this iteration."""
        if self._unscaled and self.scaler is not None:
            self.scaler.update()
            self._unscaled.clear()


def clip_and_step(optimizers: Sequence[Optimizer], clip_norm: float | None) -> Tensor | None:
    """Clip and step, eagerly or under a compiler. Returns the norm before clipping."""
    norm = None if clip_norm is None else gradients.clip(optimizers, clip_norm)
    for optimizer in optimizers:
        optimizer.step()
    return norm


def needs_closure(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's step computes the loss itself, as that of LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
