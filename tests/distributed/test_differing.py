"""Ranks whose batches take different paths, or whose weights drift apart. They run this file."""

import os
import sys
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
import transformers
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.distributed.topology import Ranks
from tests.distributed.scenarios import whole
from tests.ranks import (
    be_impatient,
    error_of,
    launched,
    on_ranks,
    rank,
    results_of,
    run_scenarios,
    size,
)
from tests.support import assert_same, make_loader, make_model, seed


def trainer_of(model, out, handler=None, *extensions, run=None, **options):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 0.01, eps=1e-3, weight_decay=0.5)
    run = {"max_epochs": 1, "out_dir": out, "extensions": extensions} | (run or {})
    handler = handler or ppx.Handler(F.mse_loss)
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **run)
    trainer.extend(ext.Distribute(**options))
    return trainer


class Experts(nn.Module):
    """A row's first number chooses its expert. The gradient of `idle` is exactly zero."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 3, bias=number != 2) for number in range(4))
        self.norm, self.idle = nn.LayerNorm(3), nn.Parameter(torch.ones(3))

    def forward(self, inputs):
        outputs = self.norm(inputs) + 0 * self.idle
        for number in inputs[:, 0].long().unique().tolist():
            outputs = outputs + (inputs[:, :1] == number) * self.experts[number](outputs)
        return torch.cat([inputs[:, :1], outputs[:, 1:]], 1)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Experts() for _ in range(2))

    def forward(self, inputs):
        return self.layers[1](self.layers[0](inputs))


def routed(choices, batch_size):
    rows = torch.randn(len(choices), 2, 3, generator=torch.Generator().manual_seed(0))
    rows[:, 0, 0] = torch.tensor(choices)
    return DataLoader([tuple(row) for row in rows], batch_size // size())


# Four rows make an update. No row chooses expert 3, and the others sit out some updates.
CHOICES = [0, 0, 1, 1, 0, 2, 0, 0, 1, 1, 1, 1, 2, 2, 0, 1]


def experts(out, kind=Layers, accumulate=1, **options):
    seed()
    model, handler = kind(), ppx.Handler(F.mse_loss, accumulate=accumulate, clip_norm=0.5)
    trainer_of(model, out, handler, **options).run(routed(CHOICES, 4 // accumulate))
    return whole(dict(model.state_dict()))


def experts_on_older_torch(out):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(FSDPModule, "set_reduce_scatter_unused_params", raising=False)
        return experts(out, strategy="fsdp")


LIKE_ONE_PROCESS = {
    "within units": partial(experts, strategy="fsdp"),
    "outermost": partial(experts, kind=Experts, strategy="fsdp"),
    "accumulated": partial(experts, accumulate=2, strategy="fsdp"),
    "recomputed": partial(experts, strategy="fsdp", activation_checkpointing=True),
    "replicated": partial(experts, mesh={"replicate": -1, "shard": 1}),
    "older torch": experts_on_older_torch,
    "ddp": partial(experts, find_unused_parameters=True),
}


def experts_as_units(out):
    """The ranks agree in the first update, so each is new to its path only in the second."""
    trainer = trainer_of(Layers(), out, strategy="fsdp", units=[nn.Linear])
    return error_of(lambda: trainer.run(routed([0, 0, 0, 0, 1, 1, 3, 3], 4))), trainer.iteration


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))

    def forward(self, inputs):
        return [head(inputs) for head in self.heads][int(inputs[0, 0])]


def heads_as_units(out):
    trainer = trainer_of(Heads(), out, strategy="fsdp")
    return error_of(lambda: trainer.run(routed([0, 0, 1, 1], 4)))


def messages_about_units(out):
    updates, tally = [], Ranks.tally

    def noted(ranks, topic, *values):
        updates.extend([trainer.iteration] if "pass" in topic else [])
        return tally(ranks, topic, *values)

    trainer = trainer_of(Layers(), out, strategy="fsdp", activation_checkpointing=True)
    with mock.patch.object(Ranks, "tally", noted):
        trainer.run(routed(CHOICES, 4))
    return set(updates)


class Cached(nn.Module):
    """A loss that makes its backward passes itself, piece by piece, as a gradient cache does."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 3)

    def forward(self, inputs, target):
        def backward(_):
            with torch.enable_grad():
                for rows, labels in zip(inputs.chunk(2), target.chunk(2), strict=True):
                    F.cross_entropy(self.encoder(rows), labels).backward()

        loss = F.cross_entropy(self.encoder(inputs), target).detach().requires_grad_()
        loss.register_hook(backward)
        return loss


def own_backward(out):
    trainer = trainer_of(Cached(), out, ppx.Handler(count=lambda batch: len(batch[0])))
    return error_of(lambda: trainer.run(make_loader())), trainer.iteration


def drifting(out, at, every=1000, **options):
    def nudge(manager):
        if manager.iteration == at and rank() == 1:
            bias = model[3].bias.detach()
            bias = bias.to_local() if options.get("mesh") else bias
            bias[0] = bias[0].nextafter(torch.tensor(9.0))

    seed()
    model, saving = make_model(), ppx.ExtensionEntry(ext.Checkpoint(), trigger=(every, "iteration"))
    trainer = trainer_of(model, out, ppx.Handler(F.cross_entropy), nudge, saving, **options)
    trainer.optimizers["main"].param_groups[0]["lr"] = 0.0
    error = error_of(lambda: trainer.run(make_loader(56)))
    dist.barrier()
    return error, sorted(os.listdir(f"{out}/checkpoints"))


def gathered_negatives(output, target):
    keys = torch.cat(torch.distributed.nn.all_gather(output))
    return F.cross_entropy(output @ keys.T, torch.arange(len(output)) + rank() * len(output))


def gathering_loss(out):
    """Three validation batches, of which the last is smaller."""
    seed()
    model, calls = make_model(0), []
    handler = ppx.Handler(gathered_negatives, count=lambda batch: len(batch[0]))
    evaluator = ppx.Evaluator(handler, model, loader=make_loader(10))
    trainer = trainer_of(model, out, handler, run={"evaluator": evaluator})
    model.register_forward_hook(lambda m, _, y: None if m.training else calls.append(len(y)))
    trainer.run(make_loader(16))
    return calls, trainer.manager.observation["val/loss"], evaluator.run(share=True)["val/loss"]


def llama(lora):
    seed()
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2}
    tied = {"tie_word_embeddings": not lora}
    config = transformers.LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes, **tied)
    return transformers.LlamaForCausalLM(config)


def exported(out, lora=False):
    """The last two lines of the guide for users of Hugging Face."""
    model = llama(lora)
    if lora:
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
        model = peft.get_peft_model(model, config)
    words = torch.arange(20).view(4, 5) % 11
    loader = DataLoader([{"input_ids": row, "labels": row} for row in words], 1)
    evaluator, best = ppx.Evaluator(ppx.Handler(), model), ext.KeepBest("val/loss", "max")
    run = {"evaluator": evaluator, "max_epochs": 2}
    trainer_of(model, out, ppx.Handler(), best, run=run, strategy="fsdp").run(loader, loader)
    ppx.load_weights(model, f"{out}/best")
    model.save_pretrained(f"{out}/model")
    if lora:
        loaded = peft.PeftModel.from_pretrained(llama(lora), f"{out}/model")
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(f"{out}/model")
    with torch.no_grad():
        return [each.eval()(words).logits for each in (loaded, model, llama(lora))]


def layer_drop(**options):
    seed()
    config = transformers.Wav2Vec2Config(
        **{"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "layerdrop": 0.3},
        **{"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2], "num_hidden_layers": 2},
        **{"num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0},
    )
    model = transformers.Wav2Vec2ForSequenceClassification(config)
    rows = [{"input_values": torch.randn(16), "labels": number % 2} for number in range(40)]
    trainer = trainer_of(model, "layer drop", ppx.Handler(), **options)
    trainer.run(DataLoader(rows, 2))
    return trainer.iteration


def vote_after_backward():
    """Rank 0 waits for a tally of the script's, and rank 1 for the gradients of rank 0."""

    def step(manager, batch):
        model(batch[0]).sum().backward(inputs=[*(model if rank() else model[3]).parameters()])
        manager.ranks.any("skip", False)

    model = make_model()
    trainer_of(model, "vote", step).run(make_loader())


def lone_batch():
    """Outside any run, rank 0 gathers in its loss while rank 1 has no batch."""
    dist.init_process_group("gloo")
    handler = ppx.Handler(gathered_negatives, count=lambda batch: len(batch[0]))
    ppx.Evaluator(handler, make_model()).run(make_loader(4), share=True)


SCENARIOS = LIKE_ONE_PROCESS | {
    "drift": partial(drifting, at=3),
    "drift before a save": partial(drifting, at=5, every=3),
    "drift at the end": partial(drifting, at=6),
    "drift of shards": partial(drifting, at=1, mesh={"replicate": 2, "shard": 1}),
    "allowed drift": partial(drifting, at=3, compare_replicas=False),
    "bf16": partial(experts, accumulate=2, strategy="fsdp", mixed_precision="bf16"),
    "model": exported,
    "adapter": partial(exported, lora=True),
    "layer drop": lambda _: layer_drop(find_unused_parameters=True),
}
OTHERS = experts_as_units, heads_as_units, messages_about_units, own_backward, gathering_loss
SCENARIOS |= {scenario.__name__: scenario for scenario in OTHERS}
FAILING = {
    "unused layers": layer_drop,
    "vote after backward": vote_after_backward,
    "lone batch": lone_batch,
}


@launched
def ranks():
    return results_of(2, __file__, timeout=100)


@pytest.mark.parametrize("name", LIKE_ONE_PROCESS)
def test_experts_that_get_no_sample_are_updated_as_in_one_process(ranks, name):
    alone = experts("alone", Experts if name == "outermost" else Layers)
    assert_same(*ranks[name])
    torch.testing.assert_close(ranks[name][0], alone, atol=1e-5, rtol=0)


def test_an_expert_that_no_rank_uses_keeps_its_weights_in_mixed_precision_too(ranks):
    seed()
    for key, start in Layers().state_dict().items():
        assert torch.equal(ranks["bf16"][0][key], start) == ("experts.3" in key)


def test_ranks_that_would_run_different_units_are_refused_with_the_cure(ranks):
    for (error, iteration), expert in zip(ranks["experts_as_units"], (1, 3), strict=True):
        assert f"the forward pass of layers.0.experts.{expert}" in error
        assert "units=" in error
        assert iteration == 1
    for head, error in enumerate(ranks["heads_as_units"]):
        assert f"the backward pass of heads.{head}" in error


def test_a_model_that_always_runs_the_same_units_is_checked_once(ranks):
    assert ranks["messages_about_units"] == [{0}] * 2


def test_a_loss_with_backward_passes_of_its_own_is_an_error_after_one_update(ranks):
    for error, iteration in ranks["own_backward"]:
        assert "different weights at iteration 1: encoder.weight of model 'main' and 1" in error
        assert iteration == 1


@pytest.mark.parametrize(
    ("name", "iteration", "saved"),
    [
        ("drift", 4, []),
        ("drift before a save", 6, ["iter_3.pt"]),
        ("drift at the end", 7, []),
        ("drift of shards", 2, []),
    ],
)
def test_replicas_that_differ_in_one_bit_are_never_saved(ranks, name, iteration, saved):
    for error, files in ranks[name]:
        assert f"Ranks 0 and 1 have different weights at iteration {iteration}: 3.bias" in error
        assert files == saved


def test_replicas_may_be_allowed_to_differ(ranks):
    assert ranks["allowed drift"] == [(None, ["iter_7.pt"])] * 2


def test_an_evaluation_whose_loss_gathers_keeps_its_ranks_in_step(ranks):
    assert ranks["gathering_loss"][0] == ranks["gathering_loss"][1]
    calls, in_run, afterwards = ranks["gathering_loss"][0]
    assert calls == [4, 2] * 2
    assert in_run == afterwards > 0


@pytest.mark.parametrize("name", ["model", "adapter"])
def test_save_pretrained_writes_the_whole_of_a_sharded_model(ranks, name):
    for loaded, trained, untrained in ranks[name]:
        torch.testing.assert_close(loaded, trained)
        assert not torch.allclose(loaded, untrained)


@pytest.mark.parametrize("name", ["unused layers", "vote after backward"])
def test_parameters_that_ddp_waits_for_in_vain_are_an_error_at_once(name):
    done = on_ranks(2, __file__, name, check=False, timeout=60)
    assert done.returncode == [1, 1]
    assert "give Distribute find_unused_parameters=True" in done.stderr


def test_a_loss_that_waits_for_a_rank_without_a_batch_is_a_prompt_error():
    done = on_ranks(2, __file__, "lone batch", check=False, timeout=60)
    assert done.returncode == [1, 1]
    assert "rank 0 waits inside the model" in done.stderr


def test_layers_may_be_dropped_once_ddp_has_been_told(ranks):
    assert ranks["layer drop"] == [10, 10]


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in FAILING:
        be_impatient()
        FAILING[sys.argv[1]]()
    run_scenarios(SCENARIOS, sys.argv[1:])
