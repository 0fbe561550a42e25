"""Pinned host buffers that take little more memory than their tensors.

torch rounds each pinned allocation up to a power of two, which can nearly double a model. So the
buffers are cut from a few blocks that have such sizes already.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_ALIGNMENT = 64


def pinned_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return an empty pinned tensor for each, with its shape, its dtype and its order in memory."""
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
