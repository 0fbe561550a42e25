"""A consistent copy of the state, in host buffers that are kept from one save to the next."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support.models import devices, modules
from ppx_hooks._support.models.buffers import is_plain
from ppx_hooks._support.serialization import codec

_ALIGNMENT = 64


class Stage:
    """Holds the copies of one save. Reusing its buffers spares the page faults."""

    def __init__(self) -> None:
        self._in_use: list[tuple[Any, Tensor]] = []
        self._spare: dict[Any, list[Tensor]] = collections.defaultdict(list)

    def recycle(self) -> None:
        """Take back the buffers of all copies so far, which must no longer be needed."""
        while self._in_use:
            form, buffer = self._in_use.pop()
            self._spare[form].append(buffer)

    def copy(self, state: Any) -> Any:
        """Return a copy of encoded state. It stays valid until `recycle`."""
        tensors = codec.tensors_in(state)
        identities = {id(tensor): identity(tensor) for tensor in tensors}
        sources = {identities[id(tensor)]: modules.local_part(tensor) for tensor in tensors}
        dense = {key: tensor for key, tensor in sources.items() if is_dense(tensor)}
        forms = {key: (t.shape, t.stride(), t.dtype, t.is_cpu) for key, t in dense.items()}
        spare = self._spare
        copies = {key: spare[form].pop() for key, form in forms.items() if spare[form]}
        missing = sum(t.nbytes for key, t in dense.items() if key not in copies)
        if missing * 100 > sum(b.nbytes for buffers in spare.values() for b in buffers):
            spare.clear()  # Free what no longer fits before making what is missing.
        far = {key for key, t in dense.items() if devices.copies_in_background(t.device)}
        lacking = [key for key in dense if key in far and key not in copies]
        copies.update(zip(lacking, _pinned_like([dense[key] for key in lacking]), strict=True))
        for key, tensor in dense.items():
            if key not in copies:  # With the same strides, on which fused optimizers rely.
                copies[key] = torch.empty_like(tensor, device="cpu")
            copies[key].copy_(tensor, non_blocking=key in far)
        self._in_use += [(forms[key], copy) for key, copy in copies.items()]
        for device in {dense[key].device for key in far}:
            devices.wait_for(device)
        host_mesh_of = functools.cache(_host_mesh_of)

        def staged(tensor: Any) -> Any:
            copy = copies.get(identities[id(tensor)])
            if copy is None:
                return tensor if tensor.is_meta else tensor.to("cpu", copy=True)
            if not modules.is_sharded(tensor):
                return copy
            mesh, form = tensor.device_mesh, {"shape": tensor.shape, "stride": tensor.stride()}
            return tensor.from_local(copy, host_mesh_of(mesh), tensor.placements, **form)

        return codec.map_tensors(state, staged)


def _host_mesh_of(mesh: Any) -> Any:
    """Return the same mesh on the host. A DTensor would move its shard to its mesh's device."""
    names = tuple(map(str, range(mesh.ndim)))
    return mesh.from_group(mesh.get_all_groups(), "cpu", mesh.mesh, mesh_dim_names=names)


def is_dense(tensor: Tensor) -> bool:
    """Return whether a tensor is no more than its type, its shape and its elements."""
    return is_plain(tensor) and not tensor.is_quantized


def identity(tensor: Tensor) -> Any:
    """Return a key that tied weights share, so that they stay one tensor in the file."""
    local = modules.local_part(tensor)
    if not is_dense(local):
        return id(tensor)
    form = local.shape, local.stride(), local.dtype, local.is_conj(), local.is_neg()
    # Empty shards have no address, though the tensors that they belong to differ.
    return local.device, local.data_ptr() or id(tensor), form


def _pinned_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return an empty pinned tensor for each, with its shape, its dtype and its order in memory.

    torch rounds each pinned allocation up to a power of two, which can nearly double a model. So
    the buffers are cut from a few blocks that have such sizes already.
    """
    sizes, places = pack([tensor.nbytes for tensor in tensors])
    blocks = [torch.empty(n, dtype=torch.uint8, device="cpu", pin_memory=True) for n in sizes]
    buffers = []
    for tensor, (block, start) in zip(tensors, places, strict=True):
        # A slice of a storage is a storage of its own, so a file gets no more than the tensor.
        storage = blocks[block].untyped_storage()[start : start + tensor.nbytes]
        strides = torch.empty_like(tensor, device="meta").stride()
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        buffers.append(empty.set_(storage, 0, tensor.shape, strides))
    return buffers


def pack(sizes: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """Return the sizes of some blocks, each a power of two, and each part's (block, start)."""
    padded = [size + -size % _ALIGNMENT for size in sizes]
    blocks: list[int] = []
    used: list[int] = []
    places, left = [(0, 0)] * len(sizes), sum(padded)
    for number in sorted(range(len(sizes)), key=lambda n: -padded[n]):
        size = padded[number]
        block = next((n for n, whole in enumerate(blocks) if used[n] + size <= whole), len(blocks))
        if block == len(blocks):
            can_be_filled = 1 << left.bit_length() >> 1
            blocks.append(max(can_be_filled, 1 << (size - 1).bit_length()))
            used.append(0)
        places[number] = block, used[block]
        used[block] += size
        left -= size
    return blocks, places
