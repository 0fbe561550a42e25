"""The guides on policies and on diffusion do what a hand-written loop does, killed or not."""

import copy
import itertools
import os

import torch

from tests.support import assert_same, read_log
from tests.test_docs import tiny_gpt2, tiny_pretrained  # noqa: F401
from tests.test_guides_through_a_kill import blocks_of, executed, run_until_killed


def test_on_policy(tiny_pretrained):  # noqa: F811
    blocks = blocks_of("on-policy", tiny_pretrained)
    run_until_killed(blocks, 7)
    resumed = executed(blocks)["model"].state_dict()
    os.rename("result", "killed")
    straight = executed(blocks)
    assert_same(resumed, straight["model"].state_dict())

    names = executed(blocks[:1])
    model, before = names["model"].train(), copy.deepcopy(names["model"].state_dict())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(3):
        batches = iter(names["loader"])
        while taken := list(itertools.islice(batches, 2)):
            optimizer.zero_grad()
            parts = [straight["policy_loss"](model, batch) for batch in taken]
            total = sum(part["loss"] * part["count"] for part in parts)
            (total / sum(part["count"] for part in parts)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    torch.testing.assert_close(resumed, model.state_dict(), atol=2e-5, rtol=0)
    assert max((resumed[key] - value).abs().max() for key, value in before.items()) > 5e-4


def test_diffusion():
    from diffusers import DDPMPipeline
    from diffusers.training_utils import EMAModel

    blocks = blocks_of("diffusion")
    blocks[0] = blocks[0].replace("[:1600], 64", "[:24], 8").replace("[1600:]", "[-16:]")
    blocks[1] = blocks[1].replace("max_epochs=300", "max_epochs=3").replace("steps=20", "steps=2")
    blocks[1] = blocks[1].replace("PrintReport", "LogReport").replace("=(20, ", "=(2, ")
    run_until_killed(blocks, 8)
    executed(blocks)
    os.rename("result", "killed")
    executed(blocks)
    losses = [[row["val/loss"] for row in read_log(f"{n}/log.jsonl")] for n in ("killed", "result")]
    assert losses[0] == losses[1] == sorted(losses[1], reverse=True)
    assert_same(*[torch.load(f"{name}/digits_2.pt") for name in ("killed", "result")])

    names = executed(blocks[:1])
    unet = names["unet"]
    optimizer, ema = torch.optim.AdamW(unet.parameters(), 2e-3), EMAModel(unet.parameters(), 0.999)
    for _ in range(3):
        for clean in names["train_loader"]:
            optimizer.zero_grad()
            names["denoising_loss"](unet, clean).backward()
            torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
            optimizer.step()
            ema.step(unet.parameters())
    ema.copy_to(unet.parameters())
    exported = DDPMPipeline.from_pretrained("killed/pipeline").unet
    torch.testing.assert_close(exported.state_dict(), unet.state_dict())
