"""The arithmetic of pieces, and the file that holds them, with torch.chunk as the oracle."""

import itertools
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ppx_hooks._support.models.layouts import ShardLayout, slices
from ppx_hooks.checkpoints import shard_files
from ppx_hooks.storage import location


@st.composite
def two_layouts(draw):
    shape = tuple(draw(st.lists(st.integers(0, 7), max_size=3)))
    cut = st.tuples(st.integers(0, max(len(shape) - 1, 0)), st.integers(1, 3))
    return [ShardLayout(shape, tuple(draw(st.lists(cut, max_size=2 * bool(shape))))) for _ in "ab"]


def parts_of(layout):
    return itertools.product(*(range(count) for _, count in layout.cuts))


def chunked(tensor, layout, parts):
    for (dimension, count), part in zip(layout.cuts, parts, strict=True):
        chunks = tensor.chunk(count, dimension)
        tensor = chunks[part] if part < len(chunks) else tensor.narrow(dimension, 0, 0)
    return tensor


@settings(max_examples=60)
@given(two_layouts(), st.sampled_from([torch.float64, torch.bfloat16, torch.uint8]))
def test_any_layout_is_read_from_any_other(layouts, dtype):
    saved, wanted = layouts
    whole = (torch.arange(torch.Size(saved.shape).numel()) % 251).view(saved.shape).to(dtype)
    pieces = {str(n): chunked(whole, saved, parts) for n, parts in enumerate(parts_of(saved))}
    path = location("pieces.bin")
    with mock.patch.object(shard_files, "BLOCK", 16):
        seal = shard_files.write(path, {key: p for key, p in pieces.items() if p.numel()})
    with path.open() as file:
        reader = shard_files.ShardFile(path, file, seal)
        reader.verify()
        for parts in parts_of(wanted):
            box, expected = wanted.box(parts), chunked(whole, wanted, parts)
            assert torch.equal(whole[slices(box)], expected)
            target = torch.full_like(expected, 255)
            for number, piece in saved.pieces_in(box):
                reader.copy(str(number), piece, target, box)
            assert torch.equal(target, expected)
