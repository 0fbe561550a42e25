"""Runs on two and three real ranks, against one process."""

import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.checkpoints import store
from ppx_hooks.migrations.shards import OldShards
from ppx_hooks.storage import location
from tests.distributed import scenarios
from tests.ranks import forked, launched, on_ranks, results_of
from tests.support import ROOT, assert_same

pytestmark = pytest.mark.timeout(400)


@launched
def ranks():
    return results_of(2, scenarios.__file__, "together", timeout=380)


@pytest.mark.parametrize("name", scenarios.LIKE_ONE_PROCESS)
def test_two_ranks_match_one_process_with_the_joined_batch(ranks, name):
    state, log = scenarios.LIKE_ONE_PROCESS[name]("alone")
    tolerance = 2e-3 if "fp16" in name else 1e-5
    assert_same(ranks[name][0], ranks[name][1])
    torch.testing.assert_close(ranks[name][0], (state, log), atol=tolerance, rtol=0)


def test_one_gradient_exchange_for_each_update(ranks):
    assert ranks["synchronisations"] == [[0, 1, 2, 3, 4, 5]] * 2


def epochs_of(seen):
    return seen[: len(seen) // 2], seen[len(seen) // 2 :]


def test_a_plain_loader_is_dealt_out_whole(ranks):
    first, second = (epochs_of(rank["plain"]) for rank in ranks["data"])
    for own, other in zip(first, second, strict=True):
        assert [len(batch) for batch in own + other] == [3, 3, 2, 3, 3, 3]
        assert sorted(index for batch in own + other for index in batch) == list(range(17))
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("one left", [[0, 1], [4, 5]], [[2, 3], [6, 7, 8]]),
        ("drop_last", [[0, 1], [4, 5]], [[2, 3], [6, 7]]),
        ("sampler", [[0, 2], [4, 6]], [[1, 3], [5, 7]]),
        ("subsets", [[0], [1], [2], None, None], [[100], [101], [102], [103], [104]]),
        ("own streams", [0, 1, 2, None, None], [100, 101, 102, 103, 104]),
        ("list", [0, 2, 4, 6], [1, 3, 5, None]),
    ],
)
def test_uneven_data_ends_by_the_rule(ranks, name, first, second):
    assert [rank[name] for rank in ranks["data"]] == [first * 2, second * 2]


def test_a_stream_gives_each_sample_once(ranks):
    first, second = (epochs_of(rank["stream"]) for rank in ranks["data"])
    for own, other in zip(first, second, strict=True):
        assert other[-1] is None
        assert sorted(own + other[:-1]) == list(range(7))


def test_validation_counts_each_sample_once(ranks):
    names = ["plain", "padded", "stream", "one sample", "alone"]
    assert ranks["validation"] == [pytest.approx(dict.fromkeys(names, 1.0))] * 2


def test_one_decision_on_the_same_iteration(ranks):
    for rank in ranks["decisions"]:
        assert rank["fired"] == {"manual": [3], "best": [1, 4], "clock": [5, 10], "predicate": [6]}
        assert rank["stop"] == (10, "rank 1 has had enough", 3)


def test_reports_are_joined_by_name_and_written_once(ranks):
    for stopping, plateau, (row,) in (rank["seen"] for rank in ranks["decisions"]):
        assert stopping == plateau == row["train/x"] == 2
        assert row["train/only0"] == row["train/only1"] == 5


def test_ranks_draw_different_random_numbers(ranks):
    for scenario in ("decisions", "data"):
        first, second = (rank["noise"] for rank in ranks[scenario])
        assert not set(first) & set(second)


def test_a_signal_to_one_rank_saves_and_ends_all(ranks):
    assert ranks["signalled"] == [(143, 4, ["iter_4.pt"])] * 2


def test_decisions_hold_when_votes_are_rare(ranks):
    first, second = ranks["stock_only"]
    stopped, signalled, written = first
    assert first == second
    assert stopped == 32
    assert 71 < signalled <= 71 + 51
    assert written == [f"iter_{signalled}.pt"]


@pytest.mark.parametrize("name", scenarios.RESUMES)
def test_each_rank_resumes_exactly(ranks, name):
    for resumed, straight in ranks[name]:
        assert_same(resumed, straight)


def test_errors_reach_every_rank(ranks):
    assert all("LogReport needs every rank" in error for error in ranks["lopsided"])
    assert all("without being called" in error for error in ranks["bypassed"])
    for error, written in ranks["failed_save"]:
        assert "rank 1's disk has failed" in error
        assert written == []


def test_sharded_weights_load_into_a_plain_model(ranks):
    model = scenarios.Net(noisy=True)
    ppx.load_weights(model, ranks["folder"] / "resume-fsdp")
    assert_same(model.state_dict(), ranks["resume-fsdp"][0][0][0]["models"]["main"])
    assert ppx.load_weights(model, ranks["folder"] / "resume-fsdp/best") == {}


def test_each_file_of_a_sharded_checkpoint_is_verified(ranks):
    saved = ranks["folder"] / "resume-fsdp/checkpoints/iter_10.pt"
    copy = Path(shutil.copytree(saved, "iter_10.pt"))
    files = [path for path in copy.rglob("*") if path.is_file()]
    assert len(files) == 3
    for path in files:
        sound = path.read_bytes()
        # The last 26 bytes of state.pt are its stamp. Without it, the zip's checksums vouch for it.
        end = len(sound) - (26 if path.name == "state.pt" else 0)
        flipped = [sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :] for at in (30, end - 9)]
        for damaged in (*flipped, sound[: end - 1]):
            path.write_bytes(damaged)
            for read in (store.verify, store.read):
                with pytest.raises(ppx.DamagedCheckpointError):
                    read(location(copy))
        path.write_bytes(sound)


def test_the_shards_of_format_1_are_verified_and_run_no_code():
    fixture = ROOT / "tests/checkpoints/fixtures/format_1/sharded/checkpoints/iter_3.pt"
    copy = Path(shutil.copytree(fixture, "iter_3.pt"))
    (copy / "shards/.metadata").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(ppx.DamagedCheckpointError):
        store.read(location(copy))
    with pytest.raises(ValueError, match="not safe"):
        OldShards(location(copy), {"files": {}}, print).load([])  # No checksum stops it.


def test_an_epoch_goes_from_two_ranks_to_three_to_one(ranks):
    for name in scenarios.RESIZES:
        shutil.copytree(ranks["folder"] / name, name)
    on_three = results_of(3, scenarios.__file__, "resized")
    for rank in on_three[
        "resume"
    ]:  # A sum of three depends on its order, which a sum of two does not.
        assert_same(*rank)
    for name, scenario in scenarios.RESIZES.items():
        two, three, one = ranks[name], on_three[name], scenario(name)
        assert_same(three[0]["arrived"], two[0]["left"])
        assert_same(one["arrived"], three[0]["left"])
        seen = [index for part in (*two, *three, one) for index in part["seen"]]
        assert sorted(seen) == list(range(36 if "stream" in name else 37)), name


def test_a_killed_rank_is_restarted_and_ends_as_the_straight_run():
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun += ["--start-method=fork", "--run-path"]  # Its ranks need not import torch again.
    forked(*torchrun, scenarios.__file__, "restarted", GLOO_SOCKET_IFNAME="lo")
    for rank in range(2):
        killed, straight, restarts = torch.load(f"rank{rank}.pt")["restarted"]
        assert restarts == "1"
        assert_same(killed, straight)


def test_an_error_on_one_rank_ends_all():
    done = on_ranks(2, scenarios.__file__, "crash", check=False)
    assert done.returncode == [1, 1]
    assert "only rank 1 fails" in done.stderr


def test_bad_options_fail_in_one_process_too():
    with pytest.raises(ValueError, match="find_unused_parameters"):
        ext.Distribute(find_unused_params=True)
    with pytest.raises(ValueError, match="'ddp', 'fsdp'"):
        ext.Distribute("zero")
