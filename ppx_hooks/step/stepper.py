"""From gradients to new weights, in any precision: unscale, clip, and step."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ppx_hooks._support import arguments
from ppx_hooks._support.internals.scaler import unscale
from ppx_hooks._support.models import modules
from ppx_hooks.step import gradients

_DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_ALIASES = {"32": "fp32", "float32": "fp32", "bfloat16": "bf16", "16": "fp16", "float16": "fp16"}
_NO_AUTOCAST = contextlib.nullcontext()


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
        self._has_unscaled = False

    def autocast(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a forward pass."""
        return _NO_AUTOCAST if self.dtype is None else torch.autocast(device.type, self.dtype)

    def unscale(self, optimizers: Sequence[Optimizer]) -> bool:
        """Give the gradients their true size, and return whether they are fit for a step."""
        assert self.scaler is not None
        stepping = [
            o for o in optimizers if any(p.grad is not None for p in modules.parameters_of(o))
        ]
        self._has_unscaled |= bool(stepping)
        return unscale(self.scaler, stepping)

    def end_iteration(self) -> None:
        """Adapt the scale to the overflows of this iteration."""
        if self._has_unscaled and self.scaler is not None:
            self._has_unscaled = False
            self.scaler.update()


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
