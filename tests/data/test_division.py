"""A stream is divided at its source only if its parts hold the samples of the whole."""

import datasets
import pytest
from torch.utils.data import DataLoader

from ppx_hooks.data.ranks import division
from tests.data import parts

pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),  # webdataset leaves its shards open.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
]


def rows(column="index"):
    return datasets.Dataset.from_dict({column: range(8)}).to_iterable_dataset(4)


def after_many_steps(stream):
    for _ in range(12):
        stream = stream.map(dict)
    return stream


BY_PLACE = {
    "take": lambda: after_many_steps(rows().take(4)),
    "skip in a source": lambda: datasets.interleave_datasets([rows(), rows().skip(4)]),
    "add_column": lambda: rows().add_column("label", list(range(8))),
    "filter": lambda: rows().filter(lambda row, place: place > 2, with_indices=True),
    "columns": lambda: datasets.concatenate_datasets([rows(), rows("label")], axis=1),
    "slice": lambda: parts.web_dataset().slice(8),
}


@pytest.mark.parametrize("kind", BY_PLACE)
def test_a_stream_whose_steps_go_by_a_samples_place_is_not_divided(kind):
    assert division.of(DataLoader(BY_PLACE[kind](), 2)) is None


def test_other_steps_leave_it_divisible():
    stream = after_many_steps(rows())
    halves = [list(division.of(stream).part(index, 2)) for index in range(2)]
    assert sorted(row["index"] for half in halves for row in half) == list(range(8))
    assert list(map(len, halves)) == [4, 4]


def test_a_part_may_have_fewer_shards_than_workers():
    part = division.of(DataLoader(parts.web_dataset(), None, num_workers=2)).part(1, 4)
    assert sorted(int(inputs[0]) for inputs, _ in part) == list(range(6, 12))
