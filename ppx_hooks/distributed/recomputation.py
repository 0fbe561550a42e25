"""Activation checkpointing: compute a unit's activations again in the backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import nn

from ppx_hooks._support.models import buffers, modules
from ppx_hooks.distributed import wrapping


def enable(models: Iterable[nn.Module], classes: Any) -> None:
    """Have each unit of the models keep only its inputs."""
    enabled = [_enable(modules.unwrap(model), classes) for model in models]
    if not any(enabled):
        raise ValueError(
            "activation_checkpointing found no unit. Name the class of the model's blocks with "
            "units=, or keep them in a ModuleList."
        )


def _enable(model: nn.Module, classes: Any) -> bool:
    # Such a model also knows to switch off its cache of keys and values, which a second pass
    # would add to.
    for part in model.modules():
        if getattr(type(part), "supports_gradient_checkpointing", False):
            own: Any = part
            switch = getattr(own, "activation_checkpointing_enable", None)
            (switch or own.gradient_checkpointing_enable)({"use_reentrant": False})
            return True
    units = wrapping.units_of(model, classes)
    for unit in units:
        if getattr(unit.forward, "func", None) is not _forward:  # An earlier run has done it.
            unit.forward = functools.partial(_forward, unit, unit.forward)
    return bool(units)


def _forward(unit: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    options: dict[str, Any] = {"use_reentrant": False}
    if any(True for _ in unit.buffers()):  # The second pass must not update running statistics.
        options["context_fn"] = lambda: (contextlib.nullcontext(), _BuffersKept(unit))

    def run(*values: Any) -> Any:
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    # torch restores the generator and the autocast of a device only if it gets a tensor there.
    inputs = (*args, *kwargs.values())
    return torch.utils.checkpoint.checkpoint(run, *inputs, **options)


class _BuffersKept(contextlib.ExitStack):
    """`buffers_kept` for each of any number of backward passes."""

    def __init__(self, unit: nn.Module) -> None:
        super().__init__()
        self._unit = unit

    def __enter__(self) -> "_BuffersKept":
        self.enter_context(buffers.buffers_kept([self._unit]))
        return self
