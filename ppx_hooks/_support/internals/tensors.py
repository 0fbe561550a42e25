"""Private parts of torch's tensors."""

import operator

import torch
from torch import Tensor


def version(tensor: Tensor) -> int:
    """Return a number that each write in place raises. Reading it does not wait for the device."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: list[Tensor]) -> list[int]:
    """Return the `version` of each, several times as fast."""
    try:
        return list(map(operator.attrgetter("_version"), tensors))
    except RuntimeError:  # A tensor that was made in inference mode has none.
        return list(map(version, tensors))


def can_copy_on_write(tensor: Tensor) -> bool:
    """Return whether `copy_on_write` is safe for a tensor.

    A write moves the tensor to new memory, so nothing outside torch may hold its address. NumPy
    does if the storage cannot be resized, and on an accelerator a captured graph may.
    """
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
        return False
    storage = tensor.untyped_storage()
    return storage.resizable() and not (storage.is_shared() or tensor.is_quantized)


def copy_on_write(tensor: Tensor) -> Tensor:
    """Return a copy that takes no time and no memory until one of the two is written to."""
    return torch._lazy_clone(tensor)


def is_unwritten(tensor: Tensor) -> bool:
    """Return whether a tensor still shares its memory with its `copy_on_write`."""
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def norms(tensors: list[Tensor]) -> Tensor:
    """Return the norm of each tensor, in one call. The public function gives only their total."""
    found = torch._foreach_norm(tensors)
    if not all(map(operator.attrgetter("is_cpu"), found)):  # A model may span several devices.
        return torch.stack([norm.to(found[0].device) for norm in found])
    return torch.stack(found)


def as_leaf_of_class(data: Tensor, kind: type[Tensor], requires_grad: bool) -> Tensor:
    """Return `data` as a `kind`, without calling any method that the class defines."""
    return Tensor._make_subclass(kind, data, requires_grad)
