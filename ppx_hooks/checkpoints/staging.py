"""A consistent copy of the state, in host buffers that are kept from one save to the next."""

import collections
from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support import codec, modules


class Stage:
    """Holds at most one copy of the state. Reusing its buffers spares the page faults."""

    def __init__(self) -> None:
        self._buffers: list[tuple[Any, Tensor]] = []

    def copy(self, state: Any) -> Any:
        """Return a copy of encoded state. It stays valid until the next call."""
        sources: dict[Any, Tensor] = {}
        codec.map_tensors(
            state, lambda tensor: sources.setdefault(_identity(tensor), modules.local_part(tensor))
        )
        dense = {key: tensor for key, tensor in sources.items() if _is_dense(tensor)}
        spare = collections.defaultdict(list)
        while self._buffers:
            form, buffer = self._buffers.pop()
            spare[form].append(buffer)
        copies = {key: spare[_form(t)].pop() for key, t in dense.items() if spare[_form(t)]}
        spare.clear()  # Free what no longer fits before making what is missing.
        for key, tensor in dense.items():
            if key not in copies:  # With the same strides, on which fused optimizers rely.
                copies[key] = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            copies[key].copy_(tensor, non_blocking=tensor.is_cuda)
        self._buffers = [(_form(dense[key]), copy) for key, copy in copies.items()]
        for device in {tensor.device for tensor in dense.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)

        def staged(tensor: Any) -> Any:
            copy = copies.get(_identity(tensor))
            if copy is None:
                return tensor.to("cpu", copy=True)
            if modules.is_sharded(tensor):  # from_local would move it back to the device.
                return type(tensor)(copy, tensor._spec, requires_grad=False)
            return copy

        return codec.map_tensors(state, staged)


def _form(tensor: Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.dtype


def _is_dense(tensor: Tensor) -> bool:
    plain_type = type(tensor) in (Tensor, torch.nn.Parameter)
    return plain_type and tensor.layout == torch.strided and not tensor.is_quantized


def _identity(tensor: Tensor) -> Any:
    """Tied weights have one identity, and so stay one tensor in the file."""
    local = modules.local_part(tensor)
    if not _is_dense(local):
        return id(tensor)
    return local.data_ptr(), local.shape, local.stride(), local.dtype, local.device
