"""The stock extensions and the hooks on two real ranks, against one process."""

import pytest
import torch

from ppx_hooks.checkpoints.weights import read_weights
from tests.extensions import stock_on_ranks as script
from tests.extensions.boards import curve, read_board, steps
from tests.ranks import on_ranks
from tests.support import assert_same, read_log


def repeatable(path):
    rows = read_log(path)
    varying = ("time/", "memory/", "throughput")
    return [{k: v for k, v in row.items() if not k.startswith(varying)} for row in rows]


def check_strategy(strategy, seen, alone):
    for rank in seen:
        torch.testing.assert_close(rank[strategy], alone)
        assert_same(rank[f"{strategy}_resumed"], rank[strategy])
        error, iteration = rank[f"{strategy}_guard"]
        assert "train/other_loss was NaN or infinite at iteration 2 on rank 1" in error
        assert iteration == 3
    rows = repeatable(f"{strategy}/log.jsonl")
    assert rows == [pytest.approx(row, abs=1e-5) for row in repeatable("alone/log.jsonl")]
    assert rows == repeatable(f"{strategy}_killed/log.jsonl")
    last = read_log(f"{strategy}/log.jsonl")[-1]
    assert min(last[key] for key in ("time/step", "time/evaluation", "throughput")) > 0
    torch.testing.assert_close(read_weights(f"{strategy}/best"), read_weights("alone/best"))
    board = read_board(f"{strategy}_killed/tensorboard")
    assert steps(board, "val/loss") == steps(board, "gradients/0.weight") == [3, 6]
    assert sum(count for *_, count in curve(board, "weights/0.weight")[0][1]) == 32
    # The average of a run on two ranks goes on in one process.
    assert_same(script.everything(strategy, strategy, 4), seen[0][strategy])


def test_two_ranks(tmp_path):
    on_ranks(2, script.__file__)
    seen = [torch.load(f"seen_{rank}.pt") for rank in range(2)]
    alone = script.everything("ddp", "alone", 8)
    for strategy in ("ddp", "fsdp"):
        check_strategy(strategy, seen, alone)

    (row,) = read_log("measured/log.jsonl")
    assert row["throughput"] == (3 + 5) / 2
    assert row["memory/process"] == pytest.approx(seen[1]["memory"], abs=20)
    assert row["memory/process"] > seen[0]["memory"] + 80
    written = {str(path.parent.relative_to(tmp_path)) for path in tmp_path.glob("*/rank_*/events*")}
    assert written == {"both/rank_0", "both/rank_1", "second/rank_1"}
    for folder in written:
        assert curve(read_board(folder), "throughput") == [(1, 4), (2, 4), (3, 4)]

    kind, weights = script.towers(8)
    assert kind == "Linear"
    for rank in seen:
        assert rank["towers"][0] == "DistributedDataParallel"
        torch.testing.assert_close(rank["towers"][1], weights)
        assert "'second.weight' of model 'main' is trained" in rank["forgotten"]
