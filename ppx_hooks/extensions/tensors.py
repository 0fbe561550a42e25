"""A run's weights and gradients by name, for the extensions that look at them."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks._support import arguments
from ppx_hooks._support.models import modules
from ppx_hooks.manager import ExtensionsManager

KINDS = ("weights", "gradients")
_USUAL = (Tensor, nn.Parameter)


def choices(name: str, given: str | Iterable[str], known: tuple[str, ...]) -> list[str]:
    """Return one choice, or several, as a list."""
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [arguments.one_of(name, item, known) for item in (given if several else [given])]


def chosen_models(
    manager: ExtensionsManager, model: str | nn.Module | None
) -> dict[str, nn.Module]:
    """Return the run's model that a name or a module stands for. None stands for all."""
    models = {name: modules.unwrap(m) for name, m in manager.raw_models.items()}
    if isinstance(model, nn.Module):
        found = {name: m for name, m in models.items() if m is modules.unwrap(model)}
        if not found:
            raise ValueError(f"This {type(model).__name__} is none of the models {list(models)}.")
        return found
    return models if model is None else {arguments.one_of("model", model, models): models[model]}


def whole_tensors(
    manager: ExtensionsManager, kind: str, model: str | nn.Module | None = None
) -> Iterator[tuple[str, str, Tensor]]:
    """Yield (stem of a key, parameter name, values). Sharded ones are gathered from all ranks."""
    for name, module in chosen_models(manager, model).items():
        stem = stem_of(manager, kind, name)
        keys, parameters = plain_parameters(module)
        for key, tensor in zip(keys, values_of(manager, kind, parameters), strict=True):
            if tensor is not None:
                yield stem, key, tensor.detach()


def stem_of(manager: ExtensionsManager, kind: str, model_name: str) -> str:
    """Return what the keys for a model's weights or gradients begin with."""
    return kind if len(manager.raw_models) == 1 else f"{kind}/{model_name}"


def plain_parameters(model: nn.Module) -> tuple[list[str], list[Tensor]]:
    """List the names that a model's parameters have without wrappers, and the parameters."""
    named = dict(model.named_parameters())
    return [modules.plain_name(model, key) for key in named], list(named.values())


def values_of(manager: ExtensionsManager, kind: str, parameters: list[Tensor]) -> Iterator[Any]:
    """Yield each parameter or its gradient, whole and in float32, or None if it has no values."""
    # After an overflow, the gradients are those of an update that was never made.
    overflowed = {p for optimizer in manager.skipped for p in modules.parameters_of(optimizer)}
    for parameter in parameters:
        if kind == "weights":
            tensor: Any = parameter
        else:
            tensor = None if overflowed and parameter in overflowed else parameter.grad
        if (
            type(tensor) in _USUAL
            and tensor.dtype is torch.float32
            and tensor.layout is torch.strided
        ):
            yield tensor if tensor.numel() else None
        elif tensor is None or nn.parameter.is_lazy(tensor) or not tensor.numel():
            yield None
        else:
            tensor = tensor.detach()
            tensor = modules.joined(tensor) if modules.is_sharded(tensor) else tensor.to_dense()
            yield (tensor.abs() if tensor.is_complex() else tensor).float()
