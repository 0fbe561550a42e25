"""Private parts of torch's modules, and of those of transformers."""

from typing import Any

from torch import Tensor, nn


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the module's own table of buffers. ``named_buffers`` hides those that are None."""
    return module._buffers


def child_slots(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's own table of children. ``getattr`` would look through wrappers."""
    return module._modules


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
