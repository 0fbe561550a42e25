"""Pinned buffers are packed into blocks whose sizes torch does not round up."""

from hypothesis import given
from hypothesis import strategies as st

from ppx_hooks.checkpoints.staging import pack


@given(st.lists(st.integers(0, 5000), max_size=20))
def test_parts_lie_aligned_and_apart_within_powers_of_two(sizes):
    blocks, places = pack(sizes)
    assert all(size.bit_count() == 1 for size in blocks)
    ends = [0] * len(blocks)
    for (block, start), size in sorted(zip(places, sizes, strict=True)):
        assert start % 64 == 0 and start >= ends[block]
        ends[block] = start + size
    assert all(end <= size for end, size in zip(ends, blocks, strict=True))


def test_a_model_like_gpt2_takes_little_more_than_its_size():
    layer = [768 * 2304, 2304, 768 * 768, 768 * 3072, 3072, 3072 * 768, *[768] * 6]
    sizes = [4 * elements for elements in [50257 * 768, 1024 * 768, *layer * 12]] * 3
    assert sum(1 << (size - 1).bit_length() for size in sizes) > 1.5 * sum(sizes)
    assert sum(pack(sizes)[0]) < 1.02 * sum(sizes)
