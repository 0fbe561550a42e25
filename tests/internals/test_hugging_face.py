"""The private parts of Hugging Face's streams that the data layer uses."""

import datasets
import datasets.distributed

from ppx_hooks._support.internals import hugging_face

CHANGED = "A private part has changed. Adapt _support/internals/hugging_face.py."


def rows():
    return datasets.Dataset.from_dict({"index": range(8)}).to_iterable_dataset(4)


def test_a_loaded_state_can_be_forgotten():
    stream = rows()
    next(iter(stream))
    stream.load_state_dict(stream.state_dict())
    assert len(list(stream)) == len(list(stream)) == 7, CHANGED
    hugging_face.forget_loaded_states([stream])
    assert len(list(stream)) == 8, CHANGED


def test_a_state_has_its_place_under_one_key():
    assert rows().state_dict().keys() == {hugging_face.PLACE, "epoch"}, CHANGED


def test_the_function_of_a_map_is_found():
    assert hugging_face.functions_of(rows().map(dict).take(1)) == [dict], CHANGED


def test_a_shuffle_buffer_is_found_below_other_steps():
    mixed = datasets.interleave_datasets([rows(), rows().shuffle(0).map(dict)])
    assert hugging_face.has_shuffle_buffer(mixed), CHANGED
    assert not hugging_face.has_shuffle_buffer(rows().map(dict)), CHANGED


def test_the_usual_steps_go_row_by_row_and_a_split_by_node_does_not():
    stream = rows().shuffle(0).map(dict).filter(bool).select_columns("index").repeat(2)
    mixed = datasets.interleave_datasets([stream, rows()], [0.5, 0.5], seed=0).with_format("torch")
    assert hugging_face.goes_row_by_row(datasets.concatenate_datasets([mixed, rows()])), CHANGED
    part = datasets.distributed.split_dataset_by_node(rows(), 0, 2)
    assert not hugging_face.goes_row_by_row(part), CHANGED


def test_the_files_of_a_stream_are_among_its_sources():
    stream = datasets.IterableDataset.from_generator(lambda files: (), gen_kwargs={"files": [1, 2]})
    assert [1, 2] in hugging_face.sources_of(stream.map(dict)), CHANGED
