"""A model of PEFT on the meta device, whose base model was built before it had adapters."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


def _has_adapters(model: nn.Module) -> bool:
    return hasattr(type(model), "get_base_model")


@contextlib.contextmanager
def taken_out(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the base model as it was built, or any other model as it is.

    Its own initialiser would take the adapters for ordinary layers, and its files lack them.
    """
    if not _has_adapters(model):
        yield model
        return
    wrapper: Any = model
    base = wrapper.get_base_model()
    with contextlib.ExitStack() as stack:
        for parent in list(base.modules()):
            for name, child in list(parent.named_children()):
                if hasattr(type(child), "get_base_layer"):
                    stack.callback(setattr, parent, name, child)
                    setattr(parent, name, child.get_base_layer())
        yield base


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
