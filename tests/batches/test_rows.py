"""A batch of any nesting is taken apart and put together again."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from ppx_hooks.batches.splitting import CannotSplitError, concatenate, take_rows
from ppx_hooks.batches.structure import by_path, leaves, walk
from tests.support import assert_same


class Pair(NamedTuple):
    views: list
    names: list


@dataclasses.dataclass(frozen=True)
class Record:
    array: np.ndarray


def batch_of(rows):
    numbers = torch.tensor(rows)
    inputs = {
        "pair": Pair([numbers[:, None] + 0.5, numbers[:, None] + 1.5], [str(n) for n in rows]),
        "images": [torch.ones(9, n + 1) for n in rows],
        "record": Record(np.array(rows)),
        "shared": (torch.tensor(2.0), 0.5, None),
    }
    return [inputs, numbers]


def plain(batch):
    return [leaf.tolist() if hasattr(leaf, "tolist") else leaf for leaf in leaves(batch)]


def test_a_batch_is_rebuilt_around_other_leaves():
    batch = {"a": Pair([1, 2], (3,)), "b": Record(4)}
    assert by_path(batch) == {
        ("a", "views", 0): 1,
        ("a", "views", 1): 2,
        ("a", "names", 0): 3,
        ("b", "array"): 4,
    }
    rebuilt = walk(batch, lambda leaf, path: "wxyz"[leaf - 1])
    assert rebuilt == {"a": Pair(["w", "x"], ("y",)), "b": Record("z")}


@given(st.integers(1, 6), st.data())
def test_rows_come_in_any_order_and_may_repeat(size, data):
    rows = data.draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=8))
    assert plain(take_rows(batch_of(range(size)), rows, size)) == plain(batch_of(rows))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_concatenated_batches_are_the_batch_of_their_rows(sizes):
    parts = [batch_of(rows.tolist()) for rows in torch.arange(sum(sizes)).split(sizes)]
    assert plain(concatenate(parts, sizes)) == plain(batch_of(range(sum(sizes))))


def test_gradients_flow_through_concatenated_outputs():
    x = torch.ones(4, 2, requires_grad=True)
    left, right = concatenate([[part, 2 * part] for part in x.split(2)], [2, 2])
    (left + right).sum().backward()
    assert_same(x.grad, torch.full((4, 2), 3.0))


def test_a_tensordict_keeps_its_own_size():
    twice = take_rows(TensorDict({"x": torch.arange(2)}, [2]), [1, 1, 0], 2)
    assert concatenate([twice, twice], [3, 3])["x"].tolist() == [1, 1, 0] * 2


def test_what_has_no_rows_to_take_or_join_is_named():
    with pytest.raises(CannotSplitError, match=r"shape \(5, 4\)"):
        take_rows({"x": torch.ones(5, 4)}, [0], 4)
    with pytest.raises(CannotSplitError, match=r"\(2, 3\), \(2, 4\)"):
        concatenate([torch.ones(2, 3), torch.ones(2, 4)], [2, 2])
