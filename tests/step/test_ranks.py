"""Two ranks make the update, and log the means, of one process."""

import contextlib
import os

import pytest
import torch

from tests import ranks
from tests.step import language, on_ranks
from tests.step.losses import LOSSES, joined, make_model
from tests.support import assert_same

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(tmp_path_factory.mktemp("ranks"))
        ranks.on_ranks(2, on_ranks.__file__)
        first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert_same([weights for _, weights in first.values()], [w for _, w in second.values()])
    return first


@pytest.mark.parametrize("seed", on_ranks.DRAWS)
def test_a_drawn_loss_gives_the_joined_batchs_update_on_one_rank_and_on_two(two_ranks, seed):
    name, *_, rows = on_ranks.draw(seed)
    loss, gradients = joined(LOSSES[name], [rows])
    weights = [p.detach() - g for p, g in zip(make_model().parameters(), gradients, strict=True)]
    for found in (on_ranks.drawn("result", seed), two_ranks[seed]):
        torch.testing.assert_close(found, ({"train/loss": loss}, weights), **CLOSE)


@pytest.mark.parametrize("name", on_ranks.LIKE_ONE_PROCESS)
def test_like_one_process(two_ranks, name):
    torch.testing.assert_close(two_ranks[name], on_ranks.LIKE_ONE_PROCESS[name]("result"), **CLOSE)


def test_a_lora_fine_tune_matches_a_hand_written_loop(two_ranks):
    expected = language.fine_tune_by_hand(language.gpt2(), language.SAMPLES[:12], 4)
    torch.testing.assert_close(two_ranks["lora"][1], expected, rtol=1e-4, atol=1e-6)
