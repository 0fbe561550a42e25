"""Meshes of four ranks, against one process. All scenarios share one launch."""

import itertools

import pytest
import torch

import ppx_hooks as ppx
from ppx_hooks.checkpoints import store
from ppx_hooks.storage import location
from tests.mesh import scenarios, streams
from tests.ranks import launched, results_of
from tests.support import assert_same

RANKS = 4
pytestmark = pytest.mark.timeout(600)


@launched
def ranks():
    first_step = scenarios.one_step_on("tour", "shard")
    streams.write_tars(".")
    begun = streams.seen_in("begun alone", streams.hugging_face(), kill=4)
    results = results_of(RANKS, "-m", scenarios.__name__, timeout=580)
    return results | {"first": first_step, "begun": begun}


@pytest.mark.parametrize("name", scenarios.LIKE_ONE_PROCESS)
def test_a_mesh_matches_one_process_with_the_joined_batch(ranks, name):
    options = {"device": "cpu"} if name != "own step" else {}
    alone = scenarios.LIKE_ONE_PROCESS[name]("alone", **options)
    torch.testing.assert_close(
        ranks[name][0], alone, atol=5e-3 if name == "tensor" else 2e-5, rtol=0
    )
    for other in ranks[name][1:]:
        assert_same(other, ranks[name][0])


def test_a_mesh_resumes_exactly(ranks):
    for resumed, straight in ranks["resumed"]:
        assert_same(resumed, straight)


def test_a_run_goes_from_one_process_over_every_mesh_and_back(ranks):
    last = scenarios.one_step_on(ranks["folder"] / "tour", "shard")
    steps = [ranks["first"], *ranks["tour"][0], last]
    assert [step["start"] for step in steps] == list(range(len(steps)))
    for before, after in itertools.pairwise(steps):
        assert_same(after["arrived"], before["left"])
    seen = [*ranks["first"]["rows"], *last["rows"]]
    for number, mesh in enumerate(scenarios.TOUR):
        peers = scenarios.MESHES[mesh].get("tensor", 1)
        rows = [own[number]["rows"] for own in ranks["tour"]]
        assert rows == [rows[rank // peers * peers] for rank in range(RANKS)]
        seen += [row for own in rows[::peers] for row in own]
    assert len({tuple(row) for row in seen}) == len(seen) == 13


def test_weights_from_a_mesh_load_into_a_plain_model(ranks):
    model = scenarios.Net()
    ppx.load_weights(model, ranks["folder"] / "resumed")
    assert_same(model.state_dict(), ranks["resumed"][0][0][0][0]["main"])


def test_each_rank_reads_and_verifies_its_own_part(ranks):
    for share, iteration, names in ranks["bytes_read"]:
        assert 0.24 < share < 0.26
        assert (iteration, names) == (1, ["iter_1.pt", "iter_2.pt.damaged1"])


def test_frozen_shards_are_stored_once(ranks):
    first, resumed, moved = ranks["frozen"][0]
    assert len(first[0]) == len(moved[0]) == 1
    assert first[0] == resumed[0] != moved[0]
    for _, stored, weight in (first, resumed, moved):
        assert stored < 2.1 * 1024**2 * 4  # One layer and its momentum.
        assert_same(weight, first[2])
    loaded = ppx.load_checkpoint(ranks["folder"] / "frozen")["models"]["main"]["layers.0.weight"]
    assert_same(loaded[::100, ::100], first[2])
    next(ranks["folder"].glob("frozen/frozen/*/shards/1.bin")).unlink()
    with pytest.raises(ppx.DamagedCheckpointError):
        store.verify(location(ranks["folder"] / "frozen/checkpoints/iter_4.pt"))


def test_a_llama_from_the_meta_device_equals_one_that_was_built_whole(ranks):
    alone = scenarios.llama("alone", device="cpu")
    for own in ranks["llama"]:
        torch.testing.assert_close(own, alone, atol=1e-5, rtol=0)


def test_a_model_on_meta_starts_from_safetensors(ranks):
    for loaded, saved in ranks["from_safetensors"]:
        assert_same(dict(loaded), saved)


def test_mixed_precision_computes_in_bfloat16_and_keeps_float32(ranks):
    expected = ["layer torch.bfloat16", "output torch.float32", "shard torch.float32"]
    assert ranks["bfloat16"] == [expected] * RANKS


def test_gradients_are_sharded_after_each_micro_batch(ranks):
    assert ranks["accumulating"] == [[None, [3, 6]]] * RANKS


def test_what_would_train_wrongly_is_refused_on_every_rank(ranks):
    for errors in ranks["refusals"]:
        assert "without a DistributedSampler" in errors["sampler"]
        assert "different gradients for blocks.0.head_norm" in errors["norm"]
        assert "embed.weight and out.weight are one tensor" in errors["tied"]
        assert "is for 3 ranks, and the run has 4" in errors["misfit"]


def test_all_ranks_save_when_one_peer_cannot_read(ranks):
    for error, saved in ranks["failed_peer"]:
        assert "unreadable" in error
        assert saved == ["iter_1.pt"]


def numbers(*parts):
    return sorted(int(sample) for part in parts for sample in part)


@pytest.mark.parametrize("kind", streams.KINDS)
def test_a_rank_reads_only_its_part_of_a_stream(ranks, kind):
    parts = ranks[f"divided {kind}"]
    assert sorted(read for _, read in parts) == [list(file) for file in streams.FILES]
    assert all(numbers(seen) == read for seen, read in parts)


@pytest.mark.parametrize("kind", streams.KINDS)
def test_a_divided_stream_goes_on_with_other_numbers_of_ranks(ranks, monkeypatch, kind):
    monkeypatch.chdir(ranks["folder"])
    four, pairs, four_again = zip(*ranks[f"resized {kind}"], strict=True)
    assert pairs[0] == pairs[1] != pairs[2] == pairs[3]
    rest = streams.seen_in(f"resized {kind}", streams.KINDS[kind]())
    assert rest
    assert numbers(*four, *pairs[::2], *four_again, rest) == streams.SAMPLES


def test_ranks_go_on_with_a_stream_that_one_process_has_begun(ranks):
    assert len(ranks["begun"]) == 6
    assert numbers(ranks["begun"], *ranks["begun alone"]) == streams.SAMPLES


def test_the_rest_of_a_resized_epoch_resumes_exactly(ranks):
    for resumed, straight in ranks["leftovers"]:
        assert resumed == straight
    assert sum(len(straight) for _, straight in ranks["leftovers"]) == 2 * 37 - 8


def test_streams_are_not_divided_where_that_would_lose_or_change_samples(ranks):
    seen = {name: [own[name] for own in ranks["undivided"]] for name in ranks["undivided"][0]}
    for name in ("by the script", "by webdataset", "batches"):
        assert numbers(*seen[name]) == streams.SAMPLES
    assert [len(own) for own in seen["batches"]] == [10, 10, 9, 8]
    kept = [row["number"] for row in streams.hugging_face().skip(5)]
    assert numbers(*seen["skipping"]) == sorted(kept)
