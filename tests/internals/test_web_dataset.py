"""The stages of webdataset's pipelines that the data layer tells apart."""

import webdataset

from ppx_hooks._support.internals import web_dataset

CHANGED = "A private part has changed. Adapt _support/internals/web_dataset.py."


def pipeline(**options):
    return webdataset.WebDataset("{0..1}.tar", shardshuffle=False, **options)


def test_a_slice_and_a_split_by_node_are_seen():
    assert web_dataset.goes_row_by_row(pipeline().shuffle(4).map(dict)), CHANGED
    assert not web_dataset.goes_row_by_row(pipeline().slice(4)), CHANGED
    assert not web_dataset.goes_row_by_row(pipeline(nodesplitter=webdataset.split_by_node)), CHANGED


def test_a_copy_has_other_shards_and_runs_on_ranks():
    whole = pipeline()
    part = web_dataset.with_shards(whole, [], may_be_empty=True)
    assert (web_dataset.shards_of(whole), list(part)) == (["0.tar", "1.tar"], []), CHANGED
    assert web_dataset.refuses_ranks(whole), CHANGED
    assert not web_dataset.refuses_ranks(part), CHANGED
