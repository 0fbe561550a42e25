"""Rows are grouped by length, and each piece holds its rows as they were."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppx_hooks.step.trimming.grouping import Budget, group, width_of
from ppx_hooks.step.trimming.rows import RowTable
from tests.support import assert_same
from tests.trimming.parts import batches_of, padded, rows_of

LENGTHS = st.lists(st.tuples(st.integers(1, 99), st.integers(1, 30)), min_size=1, max_size=40)


@given(LENGTHS, st.integers(1, 600), st.integers(1, 40), st.integers(1, 9))
def test_each_row_is_in_one_pass_within_the_budget(lengths, positions, most_rows, at_least):
    lengths = np.array(lengths)
    groups = group(lengths, Budget(positions, most_rows, 20), at_least)
    assert sorted(row for rows in groups for row in rows) == list(range(len(lengths)))
    assert len(groups) >= min(at_least, len(lengths))
    for rows in groups:
        assert len(rows) <= most_rows
        assert len(rows) == 1 or len(rows) * width_of(lengths[rows]) <= positions


def test_a_dearer_pass_gives_fewer_passes():
    lengths = np.array([[10], [100], [10], [100], [50], [50]])
    assert group(lengths, Budget(600, 6, 20)) == [[1, 3], [4, 5], [0, 2]]
    assert group(lengths, Budget(600, 6, 1000)) == [list(range(6))]


def test_rows_of_one_length_take_the_fewest_passes():
    assert list(map(len, group(np.full((12, 1), 10), Budget(40, 12, 20)))) == [4, 4, 4]


@given(st.sampled_from(["left", "right"]), st.sampled_from(["causal", "class"]), st.data())
def test_a_piece_is_what_the_collator_makes_of_its_rows(side, task, data):
    rows = rows_of(task)
    table = RowTable.of(batches_of(rows, 4, lambda own: padded(own, side)), [4] * 3, False, True)
    chosen = data.draw(st.lists(st.integers(0, 11), min_size=1, max_size=5))
    piece = table.take(chosen, table.needed(chosen))
    assert_same(piece.batch, padded([rows[row] for row in chosen], side))


def test_a_label_in_the_padding_keeps_its_position():
    batch = padded(rows_of("causal", [4, 9]))
    batch["labels"][0, 6] = 3
    assert RowTable.of([batch], [2], False, True).needed([0]) == [7]


def test_the_axes_of_a_batch_are_told_apart_by_their_names():
    chosen, rejected = (padded(rows_of("causal", lengths)) for lengths in ([3, 8], [8, 5]))
    batch = {f"chosen_{k}": v for k, v in chosen.items()}
    batch |= {f"{k}_rejected": v for k, v in rejected.items()} | {"pixels": torch.ones(2, 3, 4)}
    table = RowTable.of([batch], [2], False, True)
    assert table.lengths.tolist() == [[3, 8], [8, 5]]
    assert [part.shape[1] for part in table.take([0], [3, 8]).batch.values()] == [3] * 3 + [
        8
    ] * 3 + [3]
