"""Shuffle and Pack give each row once, and go on from any saved place."""

import datetime
import io
import itertools
import os
import pickle
import random

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from ppx_hooks._support.internals.hugging_face import has_shuffle_buffer
from ppx_hooks.streams import Pack, Shuffle


class Plain(IterableDataset):
    """A stream without a state."""

    def __init__(self, rows):
        self.rows, self.reads = rows, 0

    def __iter__(self):
        for row in self.rows:
            self.reads += 1
            yield row


class Rewinding(Plain):
    """Its state at the end of a pass is the start of the next, which has another order."""

    place = passes = 0

    def __iter__(self):
        while self.place < len(self.rows):
            self.place += 1
            self.reads += 1
            yield self.rows[(self.place - 1 + self.passes) % len(self.rows)]
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Staying(Plain):
    """Its state at the end of a pass is that end."""

    place = start = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        for row in self.rows[self.place :]:
            self.place += 1
            yield row

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


def documents(lengths):
    tokens = itertools.count()
    return [{"input_ids": list(itertools.islice(tokens, length))} for length in lengths]


def of_datasets(rows, shards=4):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(shards)


def ids(rows):
    return [np.asarray(row["input_ids"]).tolist() for row in rows]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


LENGTHS = st.lists(st.integers(0, 9), max_size=25)
SOURCES = st.sampled_from([list, Plain, Rewinding, Staying])


@given(st.integers(0, 60), st.integers(1, 70), st.integers(0, 2**70), SOURCES)
def test_shuffle_gives_each_row_once_and_none_earlier_than_its_buffer_allows(n, size, seed, kind):
    rows = list(Shuffle(kind(list(range(n))), size, seed))
    assert sorted(rows) == list(range(n))
    assert all(row < place + size for place, row in enumerate(rows))


def test_every_order_is_as_likely_once_the_buffer_holds_all_rows():
    orders = [tuple(Shuffle(["a", "b", "c"], 3, seed)) for seed in range(600)]
    assert all(70 < orders.count(order) < 130 for order in itertools.permutations("abc"))


def test_the_order_follows_from_the_seed_and_the_epoch_and_draws_from_no_global_generator():
    before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    stream = Shuffle(range(50), 10)
    first = list(stream)
    assert list(stream) == first != list(Shuffle(range(50), 10, seed=1))
    stream.set_epoch(1)
    assert list(stream) != first
    now = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    assert now == before


@given(LENGTHS, st.integers(1, 12))
def test_pack_cuts_the_joined_tokens_into_whole_rows(lengths, length):
    rows = list(Pack(documents(lengths), length))
    assert ids(rows) == [list(range(n * length, (n + 1) * length)) for n in range(len(rows))]
    assert len(rows) == sum(lengths) // length
    assert all(row["labels"].equal(row["input_ids"]) for row in rows)


def test_pack_keeps_labels_drops_padding_and_takes_any_kind_of_array():
    rows = [
        {"input_ids": [1, 2, 0], "labels": [-100, 2, -100], "attention_mask": [1, 1, 0]},
        {"input_ids": torch.tensor([[3, 4]]), "text": "ignored"},
        {"input_ids": np.array([5, 6], np.uint16)},
    ]
    (row,) = Pack(rows, 6)
    row["input_ids"] += 10  # A collator may write to one and not the other.
    assert row["input_ids"].tolist() == [11, 12, 13, 14, 15, 16]
    assert row["labels"].tolist() == [-100, 2, 3, 4, 5, 6]
    assert row["labels"].dtype == torch.int64


def assert_resumes(make, stops):
    """Stop after each number of rows, go on in a new stream, and compare two epochs."""
    straight, stream, seen = make(), make(), []
    expected = ids(straight)
    for stop in stops:
        seen += ids(itertools.islice(stream, stop))
        state, stream = through_a_file(stream.state_dict()), make()
        stream.load_state_dict(state)
    assert seen + ids(stream) == expected
    for each in (straight, stream):
        each.set_epoch(1)
    assert ids(stream) == ids(straight)


@settings(max_examples=150)
@given(LENGTHS, SOURCES, st.lists(st.integers(0, 20), max_size=3), st.data())
def test_a_stream_goes_on_from_any_place_and_into_its_next_epoch(lengths, kind, stops, data):
    size, length, ranks = (data.draw(st.integers(1, most)) for most in (20, 7, 3))
    shapes = [
        lambda rows: Shuffle(rows, size),
        lambda rows: Pack(rows, length),
        lambda rows: Pack(Shuffle(rows, size), length),
        lambda rows: Shuffle(Pack(rows, length), size),
    ]
    shape = data.draw(st.sampled_from(shapes))
    assert_resumes(lambda: shape(kind(documents(lengths))).split_by_rank(ranks - 1, ranks), stops)


@pytest.mark.parametrize("stops", [[0, 3], [5, 0, 9], [27], [99]])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_stream_of_datasets_resumes_also_after_its_own_shuffle(stops, shuffled):
    def make():
        rows = of_datasets(documents([3, 5, 1] * 10)).map(dict, batched=True, batch_size=4)
        return Pack(Shuffle(rows.shuffle(seed=0, buffer_size=6) if shuffled else rows, 8), 3)

    assert_resumes(make, stops)


def test_a_shuffle_of_datasets_is_seen_below_other_steps():
    rows = of_datasets(documents([1] * 8))
    assert not has_shuffle_buffer(rows.map(dict))
    assert has_shuffle_buffer(datasets.interleave_datasets([rows, rows.shuffle(seed=0)]).map(dict))


def test_a_state_from_a_later_epoch_brings_its_epoch_and_holds_for_one_pass():
    first, second = (Shuffle(of_datasets(documents([1] * 20)), 4) for _ in range(2))
    first.set_epoch(3)
    whole = ids(first)
    list(itertools.islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert (ids(second), ids(second)) == (whole[7:], whole)


def test_a_resume_reads_no_row_of_a_source_with_a_state_twice():
    first, second = (Shuffle(Rewinding(list(range(100))), 10) for _ in range(2))
    list(itertools.islice(first, 50))
    second.load_state_dict(first.state_dict())
    list(second)
    assert first.source.reads + second.source.reads == 100


@pytest.mark.parametrize("kind", [list, Plain, Staying, of_datasets])
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_get_each_row_once_between_them(kind, ranks):
    rows = documents([2] * 24)
    stream = Pack(Shuffle(kind(rows), 5), 2)
    parts = [ids(stream.split_by_rank(rank, ranks)) for rank in range(ranks)]
    assert sorted(itertools.chain(*parts)) == sorted(ids(stream)) == ids(rows)
    assert {len(part) for part in parts} == {24 // ranks}


def test_persistent_workers_divide_a_list_and_hear_of_each_epoch():
    stream = Shuffle(range(40), 10)
    loader = DataLoader(stream, None, num_workers=2, persistent_workers=True)
    first = list(loader)
    stream.set_epoch(1)
    second = list(loader)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(40))


def test_the_workers_of_torchdata_resume_each_from_its_own_place():
    def make():
        rows = of_datasets(documents([3, 5, 1] * 20))
        return StatefulDataLoader(Pack(Shuffle(rows, 20), 3), 2, num_workers=2)

    first, second = make(), make()
    batches = iter(first)
    list(itertools.islice(batches, 5))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert ids(second) == ids(batches) != []


def test_a_row_comes_back_with_its_types_and_unchanged_by_later_writes():
    row = {"x": torch.ones(2).bfloat16(), "y": np.arange(2), "z": (b"", datetime.date(2020, 1, 2))}

    def one_row_again_and_again():
        for _ in range(2):
            yield row
            row["x"] += 1

    first, second = sorted(Shuffle(one_row_again_and_again(), 5), key=lambda row: row["x"][0])
    assert (first["x"].tolist(), second["x"].tolist()) == ([1, 1], [2, 2])
    assert (first["x"].dtype, first["y"].tolist(), first["z"]) == (torch.bfloat16, [0, 1], row["z"])


def test_a_state_cannot_run_code():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("trapped",)

    stream = Shuffle([], 2)
    stream.load_state_dict(stream.state_dict() | {"held": {0: (pickle.dumps(Trap()),)}})
    with pytest.raises(TypeError):
        list(stream)
    assert not os.path.exists("trapped")


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Shuffle({"train": []}, 2), "choose one"),
        (lambda: Shuffle([], 0), "buffer_size must be"),
        (lambda: Shuffle([object()], 2), "cannot save this row"),
        (lambda: Shuffle([], 2).split_by_rank(2, 2), "below size"),
        (lambda: Pack([{"text": "a"}], 2), r"has \['text'\]. Tokenise first"),
        (lambda: Pack([{"input_ids": [[1], [2]]}], 2), "one document in each row"),
        (lambda: Pack([{"input_ids": [1, 2], "labels": 1}], 2), "row's 'labels'"),
    ],
)
def test_bad_input_is_refused_with_its_cure(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        list(make())


def test_workers_refuse_a_source_that_they_cannot_divide():
    batches = iter(DataLoader(Shuffle(iter("ab"), 2), num_workers=2))
    with pytest.raises(TypeError, match="would read all"):
        next(batches)
    batches._shutdown_workers()  # Left to the collector, each would take 5 s to end.
