"""Private parts of torch's tensors."""

import operator

import torch
from torch import Tensor


def version(tensor: Tensor) -> int:
    """Return a number that each write in place raises. Reading it does not wait for the device."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: list[Tensor]) -> list[int]:
    """Return the `version` of each."""
    return list(map(version, tensors))


def norms(tensors: list[Tensor]) -> Tensor:
    """Return the norm of each tensor, in one call. The public function gives only their total."""
    found = torch._foreach_norm(tensors)
    if not all(map(operator.attrgetter("is_cpu"), found)):  # A model may span several devices.
        return torch.stack([norm.to(found[0].device) for norm in found])
    return torch.stack(found)


def as_leaf_of_class(data: Tensor, kind: type[Tensor], requires_grad: bool) -> Tensor:
    """Return `data` as a `kind`, without calling any method that the class defines."""
    return Tensor._make_subclass(kind, data, requires_grad)
