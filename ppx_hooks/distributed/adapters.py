"""A model of PEFT, whose base model was built and given its plan before it had adapters."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ppx_hooks.distributed import wrapping


def _has_adapters(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


def _is_adapted(layer: nn.Module) -> bool:
    return hasattr(type(layer), "get_base_layer")


def _copies_in(layer: Any) -> list[nn.Module]:
    """Return the copies that PEFT trains in place of a layer named in ``modules_to_save``."""
    copies = dict(layer.named_children()).get("modules_to_save")
    return [] if copies is None else list(copies.children())


@contextlib.contextmanager
def taken_out(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the base model as it was built, or any other model as it is.

    Its own initialiser would take the adapters for ordinary layers, and its files lack them.
    Afterwards, each layer that PEFT has copied gives its values to the copies.
    """
    if not _has_adapters(model):
        yield model
        return
    wrapper: Any = model
    base = wrapper.get_base_model()
    originals = (
        (parent, name, child.get_base_layer() if _is_adapted(child) else child.original_module)
        for parent in base.modules()
        for name, child in parent.named_children()
        if _is_adapted(child) or _copies_in(child)
    )
    with wrapping.swapped(originals):
        yield base
    for layer in base.modules():
        for copy in _copies_in(layer):
            for name, value in layer.original_module.state_dict().items():
                copy.state_dict()[name].copy_(value)


def initialise(model: nn.Module) -> set[Tensor]:
    """Give LoRA's adapters their first values, and return them. Other kinds are left unset."""
    done: set[Tensor] = set()
    configs: Any = model.peft_config if _has_adapters(model) else {}
    layer: Any
    for layer in model.modules():
        if hasattr(type(layer), "reset_lora_parameters"):
            for name, config in configs.items():
                # The other ways are computed from the weights of the base model.
                if getattr(config, "init_lora_weights", None) in (True, "gaussian"):
                    layer.reset_lora_parameters(name, config.init_lora_weights)
                    done |= set(layer.parameters()) - set(layer.get_base_layer().parameters())
    return done


def parts_to_split(name: str, layer: nn.Module, by_columns: bool) -> list[nn.Module]:
    """Return the layers that take the style of `layer`, which may have LoRA's adapters.

    Of the two factors, only the one that has the divided features is split.
    """
    adapted: Any = layer
    if copies := _copies_in(layer):
        return [adapted.original_module, *copies]
    if not _is_adapted(layer):
        return [layer]
    factors = list(getattr(adapted, "lora_B" if by_columns else "lora_A", {}).values())
    if not factors or getattr(adapted, "lora_variant", None):
        raise TypeError(
            f"The plan cannot split {name}. Of PEFT's adapters, only plain LoRA on a linear layer "
            "can be split. Leave the layer out of the plan, or use a mesh without a tensor axis."
        )
    return [adapted.get_base_layer(), *factors]
