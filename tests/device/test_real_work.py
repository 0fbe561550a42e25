"""Attention and convolutions in bf16, trimming, and a device that really runs out of memory."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ppx_hooks import extensions as ext
from tests.device import DEVICE, models
from tests.step.compiling import adamw, small_model, train
from tests.support import Killed, assert_same, kill_at, make_loader, seed


def saving(*others):
    def add(trainer):
        trainer.extend(ext.Checkpoint(), trigger=(3, "iteration"))
        for extension in others:
            extension.reads_update = False  # Trimming would otherwise compute all logits for it.
            trainer.extend(extension)

    return add


@pytest.mark.parametrize("name", models.NAMES)
def test_a_killed_run_in_bf16_equals_a_hand_written_loop(name):
    options = models.options_of(name)
    with pytest.raises(Killed):
        train(False, add=saving(kill_at(5)), **options)
    found = train(False, add=saving(), **options)["weights"]
    seed()
    model = options["make_model"]()
    optimizer = adamw(model)
    for inputs, target in options["batches"]:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = F.cross_entropy(model(inputs.to(DEVICE)), target.to(DEVICE))
        loss.backward()
        optimizer.step()
    assert_same(found, model.state_dict())


@contextlib.contextmanager
def spare_memory(size):
    """Have the device's allocator refuse more than `size` bytes beyond those in use."""
    if DEVICE == "sim":
        from tests.device import simulated

        with simulated.limited(size):
            yield
        return
    if DEVICE != "cuda":
        pytest.skip("Only CUDA's allocator takes a limit.")
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


class Hungry(nn.Sequential):
    """Its forward pass takes 16 MiB for each row, and notes the most rows that have fitted."""

    most_rows = 0

    def forward(self, inputs):
        inputs.new_empty(len(inputs), 2**22)
        Hungry.most_rows = max(Hungry.most_rows, len(inputs))
        return super().forward(inputs)


def test_a_batch_that_the_allocator_refuses_is_split():
    options = {
        "make_model": lambda: Hungry(*small_model()).to(DEVICE),
        "batches": make_loader(32, 8),
    }
    whole = train(False, out_dir="whole", **options)
    Hungry.most_rows = 0
    with spare_memory(100 * 2**20):
        split = train(False, add=lambda trainer: trainer.extend(ext.Recover()), **options)
    assert 0 < Hungry.most_rows < 8
    torch.testing.assert_close(split["weights"], whole["weights"], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("option", [{"trim": True}, {"max_tokens": 256}], ids=str)
def test_trimming_gives_the_update_of_the_padded_batch_and_resumes_exactly(option):
    hf = pytest.importorskip("transformers")

    def make_model():
        sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 64}
        config = hf.LlamaConfig(
            num_hidden_layers=1, num_attention_heads=2, use_cache=False, **sizes
        )
        model = hf.LlamaForCausalLM(config).to(DEVICE)
        model.lm_head.register_forward_hook(lambda _, x, y: scored.append(y.shape[:-1].numel()))
        return model

    def run(out_dir, add=saving(), **more):  # noqa: B008
        sgd = lambda model: torch.optim.SGD(model.parameters(), 0.1)  # noqa: E731
        return train(False, make_model, sgd, None, batches, add, out_dir=out_dir, **more)["weights"]

    mask = torch.arange(200) < torch.tensor([200, 9, 30, 12, 25, 5, 40, 17])[:, None]
    ids = torch.randint(50, (6, *mask.shape), generator=torch.Generator().manual_seed(0)) * mask
    batches = [
        {"input_ids": x, "attention_mask": mask.long(), "labels": x.masked_fill(~mask, -100)}
        for x in ids
    ]
    scored = []
    trimmed = run("trimmed", saving(lambda m: m.iteration == 5 and scored.clear()), **option)
    assert 0 < sum(scored) <= mask.sum()
    torch.testing.assert_close(trimmed, run("padded"), rtol=1e-3, atol=1e-5)
    with pytest.raises(Killed):
        run("killed", saving(kill_at(5)), **option)
    assert_same(run("killed", **option), trimmed)
