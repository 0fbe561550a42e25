"""The guides on preferences and on embeddings do what a hand-written loop does, killed or not."""

import itertools
import math
import os

import pytest
import torch

from tests.support import assert_same
from tests.test_docs import tiny_gpt2, tiny_pretrained  # noqa: F401
from tests.test_guides_through_a_kill import blocks_of, executed, run_until_killed


def resumed_like_straight(blocks, iteration):
    run_until_killed(blocks, iteration)
    resumed = executed(blocks)
    os.rename("result", "killed")
    assert_same(resumed["model"].state_dict(), executed(blocks)["model"].state_dict())
    return resumed


def by_hand(names, accumulate, loss_of, clip_norm=None):
    model, optimizer, losses = names["model"].train(), names["optimizer"], []
    for _ in range(2):
        batches = iter(names["train_loader"])
        while taken := list(itertools.islice(batches, accumulate)):
            optimizer.zero_grad()
            losses.append(loss_of(model, taken))
            losses[-1].backward()
            if clip_norm:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            optimizer.step()
    return losses


def test_dpo(tiny_pretrained):  # noqa: F811
    blocks = blocks_of("dpo", tiny_pretrained)
    resumed = resumed_like_straight(blocks, 5)

    def loss_of(model, batches):
        sizes = [len(batch["chosen"]["labels"]) for batch in batches]
        losses = (resumed["dpo"](model, batch)["loss"] for batch in batches)
        return sum(loss * size for loss, size in zip(losses, sizes, strict=True)) / sum(sizes)

    names = executed(blocks[:1])
    first, *_, last = by_hand(names, 2, loss_of, clip_norm=1.0)
    assert last < first.item() == pytest.approx(math.log(2))
    found, expected = resumed["model"].state_dict(), names["model"].state_dict()
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


def test_embeddings(tiny_pretrained):  # noqa: F811
    blocks = blocks_of("embeddings", tiny_pretrained)
    blocks[0] = blocks[0].replace(
        "AdamW(model.parameters(), lr=5e-5", "SGD(model.parameters(), 0.1"
    )
    resumed = resumed_like_straight(blocks, 3)

    def loss_of(model, batches):
        outputs = zip(*(model(*batch) for batch in batches), strict=True)
        return resumed["info_nce"]([torch.cat(side) for side in outputs])

    names = executed(blocks[:1])
    by_hand(names, 4, loss_of)
    torch.testing.assert_close(resumed["model"].state_dict(), names["model"].state_dict())
