"""A run's weights and gradients by name, for the extensions that look at them."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from ppx_hooks._support import arguments
from ppx_hooks._support.models import modules
from ppx_hooks.manager import ExtensionsManager

KINDS = ("weights", "gradients")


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
    """Yield (stem of a key, parameter name, values in float32) for each tensor that has values.

    Sharded ones are gathered from all ranks.
    """
    # After an overflow, the gradients are those of an update that was never made.
    overflowed = {p for optimizer in manager.skipped for p in modules.parameters_of(optimizer)}
    for name, module in chosen_models(manager, model).items():
        stem = kind if len(manager.raw_models) == 1 else f"{kind}/{name}"
        for key, parameter in module.named_parameters():
            gradient = None if parameter in overflowed else parameter.grad
            tensor = parameter if kind == "weights" else gradient
            if tensor is not None and not nn.parameter.is_lazy(tensor) and tensor.numel():
                yield stem, modules.plain_name(module, key), _whole(tensor.detach())


def _whole(tensor: Tensor) -> Tensor:
    tensor = modules.joined(tensor) if modules.is_sharded(tensor) else tensor.to_dense()
    return (tensor.abs() if tensor.is_complex() else tensor).float()
