"""Which models train in train mode, and what an evaluation leaves behind."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

from ppx_hooks._support.models import modes
from tests.support import assert_same, make_model, seed
from tests.values.parts import OPTIMIZERS, trainer_of


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    config = transformers.GPT2Config(n_layer=2, n_head=1, n_embd=8, vocab_size=16, n_positions=16)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return lambda: transformers.AutoModelForCausalLM.from_pretrained(folder)


def prepare(model):
    return modes.prepare_models([model], [torch.optim.SGD(model.parameters(), lr=0.1)])


def lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True))


def prompt(model):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(model, config)


def injected(model):
    config = peft.LoraConfig(r=2, fan_in_fan_out=True, target_modules=["c_attn"])
    return peft.inject_adapter_in_model(config, model)


def new_head(model):
    model.lm_head = nn.Linear(8, 2)
    return model


def blocks_alone(model):
    return nn.Sequential(*model.transformer.h)


@pytest.mark.parametrize("adapt", [lambda m: m, lora, prompt, injected, new_head, blocks_alone])
@pytest.mark.parametrize("nested", [False, True])
def test_a_pretrained_model_trains_in_train_mode_wherever_it_sits(pretrained, adapt, nested):
    student, teacher = adapt(pretrained()), pretrained().requires_grad_(False)
    norm, block = nn.BatchNorm1d(2).eval(), make_model().eval()
    prepare(nn.ModuleList([nn.Sequential(student), teacher, norm, block]) if nested else student)
    assert all(part.training for part in student.modules())
    assert not any(part.training for kept in (teacher, norm, block) for part in kept.modules())


def test_modes_that_the_script_chose_inside_a_pretrained_model_stay(pretrained):
    model = lora(pretrained()).train()
    block = model.get_base_model().transformer.h[0].eval()
    probe = new_head(pretrained()).train()
    probe.transformer.requires_grad_(False).eval()
    prepare(nn.ModuleList([model, probe]))
    assert not any(part.training for part in [*block.modules(), *probe.transformer.modules()])


@pytest.mark.parametrize("adapt", [lambda m: m, lora])
def test_eval_on_the_scripts_own_module_is_kept_for_all_inside_it(pretrained, adapt):
    model = nn.ModuleDict({"policy": adapt(pretrained()), "head": make_model()}).eval()
    (line,) = prepare(model)
    assert line.startswith("ModuleDict trains in eval mode.")
    assert prepare(nn.ModuleList([model, make_model()])) == []
    assert not any(part.training for part in model.modules())


def test_a_mode_that_the_run_changes_is_said(pretrained, capsys):
    trainer_of(nn.ModuleDict({"policy": pretrained()}), None, lambda *_: None).run([0])
    assert "GPT2LMHeadModel was in eval mode, and is put in train mode." in capsys.readouterr().err


class Restless(nn.Module):
    """Changes its buffers in each way that a forward pass can."""

    def __init__(self):
        super().__init__()
        for name in ("in_place", "by_data", "replaced", "grown"):
            self.register_buffer(name, torch.ones(2))
        self.register_buffer("large", torch.ones(1 << 22))
        self.register_buffer("expanded", torch.arange(3).expand(2, 3))
        self.register_buffer("sparse", torch.eye(2).to_sparse())
        self.register_buffer("cache", None, persistent=False)
        self.cached_length = 0
        self.embedding = nn.Embedding(3, 4, max_norm=0.1)

    def forward(self):
        self.in_place += 1
        self.by_data.data.mul_(3)
        self.large.data[5] = 2
        self.replaced = self.replaced + 1
        self.grown.resize_(5).fill_(7)
        self.cache, self.cached_length = torch.ones(9), 9
        self.register_buffer("added", torch.ones(1))
        self.embedding(torch.tensor([1]))


def test_an_evaluation_leaves_every_buffer_as_it_found_it():
    model = Restless()
    before, objects = copy.deepcopy(model.state_dict()), list(model.buffers())
    with modes.evaluating([model], []):
        assert not model.training
        model()
        with modes.evaluating([model], [], training=True):
            assert model.training
            model()
        assert model.in_place.tolist() == [2, 2]
    assert_same(model.state_dict(), before)
    assert list(map(id, model.buffers())) == list(map(id, objects))
    assert (model.training, model.cache, model.cached_length) == (True, None, 0)


def test_an_evaluation_leaves_other_attributes_of_a_module_with_buffers_alone():
    model = Restless()
    with modes.evaluating([model], []):
        model()
        model.pictures = ["a cat"]
    assert model.pictures == ["a cat"]


def test_a_lazy_layer_keeps_the_shapes_that_an_evaluation_gave_it():
    model = nn.LazyBatchNorm1d()
    with modes.evaluating([model], []):
        model(torch.ones(2, 3))
    assert model(torch.randn(2, 3)).shape == (2, 3)


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_an_optimizers_modes_do_not_change_a_bit_of_training(make):
    def train(between):
        seed()
        model = make_model()
        optimizer = make(model.parameters())
        modes.begin_training([model], [optimizer])
        for _ in range(5):
            optimizer.zero_grad()
            model(torch.randn(4, 4)).square().mean().backward()
            optimizer.step()
            between([model], [optimizer])
        modes.end_training([model], [optimizer])
        with modes.evaluating([model], [optimizer]):
            inside = copy.deepcopy(model.state_dict())
        assert_same(model.state_dict(), inside)
        return inside

    seen = []

    def evaluate_and_stop(*run):
        with modes.evaluating(*run):
            with modes.evaluating(*run):
                pass
            seen.append(copy.deepcopy(run[0][0].state_dict()))
        modes.end_training(*run)
        modes.begin_training(*run)

    assert_same(train(evaluate_and_stop), straight := train(lambda *run: None))
    assert_same(seen[-1], straight)
