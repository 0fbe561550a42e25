"""Private parts of torch's modules, and of those of transformers."""

from typing import Any

from torch import Tensor, nn


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """Return a module's own buffers by name. ``named_buffers`` hides those that are None."""
    return dict(module._buffers.items())


def own_tensors(module: nn.Module) -> list[Any]:
    """List a module's own parameters and buffers, of which some may be None."""
    return [value for _, value in (*module._parameters.items(), *module._buffers.items())]


def set_buffer_slots(module: nn.Module, slots: dict[str, Tensor | None]) -> None:
    """Make these a module's only buffers. TorchScript's table can only be assigned to."""
    for name in buffer_slots(module).keys() - slots.keys():
        del module._buffers[name]
    for name, buffer in slots.items():
        module._buffers[name] = buffer


def loads_by_itself(module: nn.Module) -> bool:
    """Return whether a module has code of its own for loading, which may resize its buffers."""
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict


def child(module: nn.Module, name: str) -> nn.Module | None:
    """Return a module's own child of that name. ``getattr`` would look through wrappers."""
    return module._modules[name] if name in module._modules else None  # noqa: SIM401


def is_compile_wrapper(module: nn.Module) -> bool:
    """Return whether ``torch.compile`` made `module`. Its class is private, and slow to import."""
    return COMPILED in module._modules


def is_from_transformers(module: nn.Module) -> bool:
    """Return whether transformers built `module`, which may since have left its model."""
    return bool(vars(module).get("_is_hf_initialized"))


#: The attribute under which the wrapper of ``torch.compile`` holds its model.
COMPILED = "_orig_mod"


def version_notes(state: Any) -> Any:
    """Return what a model's ``state_dict`` notes of its modules' versions, by path, or None."""
    return getattr(state, "_metadata", None)


def set_version_notes(state: Any, notes: Any) -> None:
    """Attach the notes. Without them, modules take a state for one of an old format."""
    state._metadata = notes
