"""The walk over a state, and the digests that tell whether one has changed."""

import collections

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppx_hooks._support.serialization import codec, walk
from ppx_hooks._support.serialization.digests import checksums, digest

STATES = st.recursive(
    st.integers() | st.floats(allow_nan=False) | st.text(max_size=2) | st.none(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers(), inner),
    max_leaves=8,
)


@given(STATES)
def test_reading_and_copying_visit_the_same_places(state):
    def is_float(value):
        return isinstance(value, float)

    seen = []
    copy = walk.replaced(state, is_float, lambda *pair: seen.append(pair) or pair[1])
    assert (copy, seen) == (state, list(walk.leaves(state, is_float)))
    for place, leaf in seen:
        for key in place:
            copy = copy[key]
        assert copy is leaf
        copy = state


def test_a_list_of_numbers_is_copied_and_a_huge_one_in_it_is_packed():
    indices = [3, 1, 2]
    assert codec.encode(indices) == indices and codec.encode(indices) is not indices
    for huge in (2**3000, -(2**3000)):
        assert codec.TAG in codec.encode([1, huge, 2])[1]


def test_other_kinds_of_dict_are_read_and_never_rebuilt():
    state = {"own": collections.defaultdict(list, a=[torch.ones(1)])}
    assert len(codec.tensors_in(state)) == 1
    assert codec.decode(state)["own"] is state["own"]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
def test_digests_see_every_bit_the_shape_and_the_order(dtype):
    tensor = torch.arange(1, 9).to(dtype)
    all_ = [tensor, tensor.flip(0), tensor.view(2, 4)]
    for bit in range(8 * tensor.nbytes):
        all_.append(tensor.clone())
        all_[-1].view(torch.uint8)[bit // 8] ^= 1 << bit % 8
    assert len(set(map(digest, all_))) == len({checksums(t).item() for t in all_}) == len(all_)
    assert digest(tensor.view(2, 4).T) == digest(tensor.view(2, 4).T.contiguous())
    assert tensor.untyped_storage().resizable()


def test_any_state_has_a_digest():
    def states():
        eye = torch.eye(3)
        yield from (eye, eye.to_sparse(), (2 * eye).to_sparse(), eye.to("meta"), eye[:0], eye[0, 0])
        yield from (eye[:1, 1], eye.bool(), {"a": np.arange(3)}, {"a": np.arange(4)}, [1], [1.0])

    assert list(map(digest, states())) == list(map(digest, states()))
    assert len(set(map(digest, states()))) == len(list(states()))
