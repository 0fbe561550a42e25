"""A script for a mesh also runs alone: the meta device, checkpointing, and what is refused."""

import contextlib
import copy
import functools
import json
import runpy
import sys
import types
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.distributed import adapters, mesh
from tests.support import ROOT, Killed, assert_same, make_loader, make_model, read_log, seed


def train(make, device, *extensions, kind=torch.optim.Adam, **options):
    seed()
    with torch.device(device):
        model = make()
    optimizer = kind(model.parameters(), 0.01)
    run = {"max_epochs": 1, "extensions": [ext.Distribute(**options), *extensions]}
    ppx.Trainer(ppx.Handler(F.cross_entropy), models=model, optimizers=optimizer, **run).run(
        make_loader()
    )
    return model


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(nn.BatchNorm1d(4), make_model())])

    def forward(self, inputs):
        return self.blocks[0](inputs)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, inputs):
        return self.norm(self.layer(inputs))


class SetByItsConstructor(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.shift = nn.Parameter(torch.ones(3))
        self.register_buffer("mask", torch.ones(3, dtype=torch.bool), persistent=False)
        nn.init.zeros_(self.bias)

    def forward(self, inputs):
        return super().forward(inputs) + self.shift * self.mask


def set_the_rest(model):
    model.shift.data = torch.ones(3)
    model.mask.fill_(True)
    model.bias.zero_()


@pytest.mark.parametrize("make", [Blocks, Attending])
def test_a_model_from_the_meta_device_trains_as_one_that_was_built_whole(make):
    options = {"mesh": {"shard": -1}, "mixed_precision": "bf16"}
    assert_same(train(make, "meta", **options).state_dict(), train(make, "cpu").state_dict())


def test_what_only_a_constructor_sets_is_named_and_init_repeats_it():
    with pytest.raises(ValueError, match=r"could not set bias, shift, mask, .* init="):
        train(SetByItsConstructor, "meta")
    found = train(SetByItsConstructor, "meta", init=set_the_rest)
    assert_same(found.state_dict(), train(SetByItsConstructor, "cpu").state_dict())


def _scale_down(parameter):
    parameter.data.mul_(0.1)


class WritesUnseen(nn.Module):
    """Each subclass changes a layer in a way that the meta device keeps no trace of."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, inputs):
        return self.last(self.first(inputs))


class Directly(WritesUnseen):
    def __init__(self):
        super().__init__()
        self.last.bias.data[0] = 1


class ByAssignment(WritesUnseen):
    def __init__(self):
        super().__init__()
        self.last.weight.data = torch.ones(3, 4)


class ByApply(WritesUnseen):
    def __init__(self):
        super().__init__()
        self.apply(self._start)

    @staticmethod
    def _start(module):
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias.data)


class ByAFunction(WritesUnseen):
    def __init__(self):
        super().__init__()
        _scale_down(self.last.weight)


class BySkippingMeta(WritesUnseen):
    def __init__(self):
        super().__init__()
        nn.init.trunc_normal_(self.first.weight, std=0.02)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (Directly, "last.bias"),
        (ByAssignment, "last.weight"),
        (ByApply, "first.bias, last.bias"),
        (ByAFunction, "first.weight, first.bias, last.weight, last.bias"),
        (BySkippingMeta, "first.weight, first.bias, last.weight, last.bias"),
    ],
)
def test_a_write_that_leaves_no_trace_on_the_meta_device_is_refused(make, names):
    with pytest.raises(ValueError, match=f"could not set {names}, and no reset_parameters"):
        train(make, "meta")


def test_a_constructor_without_a_source_is_not_trusted_with_data():
    names = {"WritesUnseen": WritesUnseen}
    body = "def __init__(self): super().__init__(); self.last.bias.data[0] = 1"
    exec(f"class Typed(WritesUnseen):\n {body}", names)
    with pytest.raises(ValueError, match=r"could not set .*last\.bias"):
        train(names["Typed"], "meta")


class Repeatable(WritesUnseen):
    def __init__(self, config):
        super().__init__()
        self.data = config.data, self.last.weight.data.shape
        self.reset_parameters()

    def reset_parameters(self):
        _scale_down(self.last.weight)


def test_a_write_through_data_is_kept_if_an_initialiser_makes_it():
    make = functools.partial(Repeatable, types.SimpleNamespace(data="digits"))
    assert_same(train(make, "meta").state_dict(), train(make, "cpu").state_dict())


class Projecting(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.projections = [torch.eye(4)]

    def forward(self, inputs):
        return super().forward(inputs @ self.projections[0])


def test_a_tensor_in_a_plain_attribute_is_not_left_without_values():
    with pytest.raises(ValueError, match="projections is still there"):
        train(Projecting, "meta")
    found = train(Projecting, "meta", init=lambda m: setattr(m, "projections", [torch.eye(4)]))
    assert_same(found.state_dict(), train(Projecting, "cpu").state_dict())


def test_an_optimizer_that_makes_its_state_when_it_is_built_trains_from_the_meta_device():
    found, whole = (train(Blocks, device, kind=torch.optim.Adagrad) for device in ("meta", "cpu"))
    assert_same(found.state_dict(), whole.state_dict())


def test_parts_that_have_values_keep_them():
    def make():
        model = make_model()
        model[3] = nn.Linear(8, 3, device="cpu").requires_grad_(False)
        model[3].weight.fill_(0.25)
        return model

    assert train(make, "meta")[3].weight.unique().tolist() == [0.25]


def test_weights_come_from_a_folder_of_safetensors():
    weights, files = make_model().state_dict(), {}
    Path("pretrained").mkdir()
    for key, value in weights.items():
        files[key] = f"{key}.safetensors"
        safetensors.torch.save_file({key: value}, f"pretrained/{files[key]}")
    Path("pretrained/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    start = ppx.StartFrom("pretrained", weights_only=True)
    by_checkpoint = train(make_model, "meta", ext.Checkpoint(resume=start))
    by_init = train(make_model, "meta", init="pretrained")
    by_hand = train(lambda: (m := make_model(), m.load_state_dict(weights))[0], "cpu")
    for model in (by_checkpoint, by_init):
        assert_same(model.state_dict(), by_hand.state_dict())
    with torch.device("meta"), pytest.raises(ValueError, match=r"Distribute\(init=path\)"):
        ppx.load_weights(make_model(), "pretrained")


def test_lora_on_the_meta_device_starts_as_its_pretrained_base():
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=11, num_hidden_layers=1, **sizes)
    (base := LlamaForCausalLM(config)).save_pretrained("base")
    with torch.device("meta"):
        lora = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
        model = peft.get_peft_model(LlamaForCausalLM(config), lora)
    optimizer, words = torch.optim.SGD(model.parameters(), 0.0), torch.arange(6)[None]
    trainer = ppx.Trainer(ppx.Handler(), models=model, optimizers=optimizer, max_epochs=1)
    trainer.extend(ext.Distribute("fsdp", init="base"))
    trainer.run([{"input_ids": words, "labels": words}])
    assert_same(model(words).logits, base(words).logits)
    assert all(p.any() == ("lora_B" not in name) for name, p in model.named_parameters())


def test_a_loop_that_looks_at_its_manager_early_resumes_a_model_from_the_meta_device():
    def run(out, kill=None):
        seed()
        with torch.device("meta"):
            model = make_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        manager = ppx.ExtensionsManager(model, optimizer, 2, out_dir=out)
        manager.extend(ext.Distribute())
        manager.extend(ext.Checkpoint(background=False), trigger=(4, "iteration"))
        loader, start = manager.resumable(make_loader(shuffle=True)), manager.iteration
        with contextlib.suppress(Killed):
            while not manager.stop_trigger:
                for inputs, target in loader:
                    with manager.run_iteration(step_optimizers=["main"]):
                        if manager.iteration == kill:
                            raise Killed
                        F.cross_entropy(model(inputs), target).backward()
        return start, model.state_dict()

    run("killed", kill=5)
    (start, resumed), (_, straight) = run("killed"), run("straight")
    assert start == 4
    assert_same(resumed, straight)


def test_activation_checkpointing_keeps_less_and_changes_no_bit():
    def kept_by(model):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
            model(torch.ones(5, 4))
        return sum(tensor.numel() for tensor in kept)

    plain, checkpointed = (
        train(Blocks, "cpu", activation_checkpointing=on) for on in (False, True)
    )
    assert_same(checkpointed.state_dict(), plain.state_dict())
    twin = copy.deepcopy(checkpointed)
    assert kept_by(twin) == 5 * 4 < kept_by(plain)
    assert twin.blocks[0][0].num_batches_tracked > checkpointed.blocks[0][0].num_batches_tracked


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": {"model": 2}}, "'replicate', 'shard', 'tensor'"),
        ({"mesh": (2, 2)}, "mesh must be like"),
        ({"mesh": {"shard": 0}}, "shard"),
        ({"mesh": {"shard": -1, "tensor": -1}}, "Only one axis"),
        ({"plan": {"0": "colwise"}}, "needs a tensor axis"),
        ({"mesh": {"tensor": 2}}, "nothing says how to split"),
        ({"mesh": {"tensor": 2}, "plan": {"0": "columns"}}, "colwise"),
        ({"mesh": {"tensor": 2}, "plan": {"layers.*": "colwise"}}, "no model has such"),
        ({"mixed_precision": "bf16"}, "precision='bf16'"),
        ({"strategy": "fsdp", "mixed_precision": "fp8"}, "must be 'bf16'"),
        ({"activation_checkpointing": True}, "units="),
        ({"init": print}, "meta device"),
        ({"shard": "files"}, "batches"),
    ],
)
def test_bad_options_are_refused_in_one_process_too(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(make_model, "cpu", **options)


@pytest.mark.parametrize(
    ("given", "strategy", "sizes"),
    [
        (None, "ddp", (8, 1, 1)),
        (None, "fsdp", (1, 8, 1)),
        ({"tensor": 2}, "ddp", (4, 1, 2)),
        ({"tensor": 2}, "fsdp", (1, 4, 2)),
        ({"shard": 4}, "ddp", (2, 4, 1)),
        ({"tensor": -1, "replicate": 2}, "fsdp", (2, 1, 4)),
    ],
)
def test_one_axis_takes_the_ranks_that_are_left(given, strategy, sizes):
    assert mesh.fitted(mesh.checked(given, strategy), 8) == sizes


def test_the_llama_example_learns_and_goes_on(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    for steps in ("3", "6"):
        options = ["--quick", "--tensor", "2", "--recompute", "--out", "run", "--steps", steps]
        monkeypatch.setattr(sys, "argv", ["llama.py", *options])
        runpy.run_path(str(ROOT / "examples/llama.py"), run_name="__main__")
    rows = read_log("run/log.jsonl")
    assert [row["iteration"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert rows[-1]["val/perplexity"] < rows[0]["val/perplexity"]


def test_an_adapter_that_needs_whole_weights_is_not_split():
    import peft

    config = peft.LoraConfig(target_modules=["0"], use_dora=True)
    layer = peft.inject_adapter_in_model(config, make_model())[0]
    with pytest.raises(TypeError, match="only plain LoRA"):
        adapters.parts_to_split("0", layer, by_columns=True)


def test_a_model_on_the_meta_device_is_refused_without_distribute():
    with torch.device("meta"):
        model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    trainer = ppx.Trainer(lambda *_: None, models=model, optimizers=optimizer, max_epochs=1)
    with pytest.raises(ValueError, match=r"Add extensions\.Distribute"):
        trainer.run([0])
