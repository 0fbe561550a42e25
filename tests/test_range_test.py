import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import (
    assert_same,
    idle_trainer,
    make_dataset,
    make_loader,
    make_model,
    make_trainer,
    read_log,
    seed,
    weights,
)
from tests.values.parts import OPTIMIZERS, trainer_of


def parabola(curvature, rates=(0.5,)):
    """Plain descent on it converges at any rate below 2 / curvature, and diverges above."""
    model = nn.ParameterList(torch.ones(1) for _ in rates)
    optimizer = torch.optim.SGD([{"params": p, "lr": r} for p, r in zip(model, rates, strict=True)])
    used = []

    def step(manager, batch):
        optimizer.param_groups[0]["lr"] = 0.3  # The script's own schedule gives way.
        optimizer.zero_grad()
        (loss := 0.5 * curvature * model[0].square().sum()).backward()
        optimizer.step()
        used.append([group["lr"] for group in optimizer.param_groups])
        return {"loss": loss}

    return trainer_of(model, optimizer, step), used


@pytest.mark.parametrize("curvature", [10, 10_000])
def test_the_losses_are_those_of_a_loop_and_the_suggestion_is_stable(curvature):
    trainer, used = parabola(curvature, rates=(0.5, 0.05))
    found = ppx.find_lr(trainer, [0], start=2e-8, end=1e3)
    assert used == [pytest.approx([rate, rate / 10]) for rate in found.rates]
    x, expected = 1.0, []
    for rate in found.rates:
        expected.append(0.5 * curvature * x * x)
        x -= rate * curvature * x
    assert found.losses == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert found.rates[0] == 2e-8
    assert found.rates[-1] < 100 / curvature
    assert 0.05 / curvature < found.suggestion < 2 / curvature


def test_a_loss_that_only_rises_gives_no_suggestion(capsys):
    found = ppx.find_lr(parabola(1e9)[0], [0])
    assert found.suggestion is None
    assert "Try a start below 1e-07" in capsys.readouterr().err
    found.plot()


def test_the_plot():
    found = ppx.find_lr(make_trainer(), make_loader(), iterations=30)
    [axes] = found.plot("lr.png").axes
    assert axes.get_xscale() == "log"
    assert axes.lines[0].get_ydata().tolist() == found.losses
    assert Path("lr.png").read_bytes()[:4] == found._repr_png_()[:4] == b"\x89PNG"


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "fp16"])
def test_the_run_is_the_same_as_without_it(kind):
    def run(out_dir, tries):
        seed()
        model = nn.Sequential(nn.BatchNorm1d(4), make_model()).eval()
        optimizer = OPTIMIZERS.get(kind, torch.optim.Adam)(model.parameters())
        precision = "fp16" if kind == "fp16" else "fp32"
        handler = ppx.Handler(F.cross_entropy, accumulate=2, precision=precision)
        seen = []
        handler.listeners.append(lambda batch: seen.append(batch.number))
        trainer = trainer_of(model, optimizer, handler, out_dir=out_dir)
        warm_up = torch.optim.lr_scheduler.LinearLR(optimizer)
        trainer.extend(ext.LRScheduler(warm_up), trigger=(1, "iteration"))
        trainer.extend(ext.LogReport())
        trainer.extend(ext.EMA())
        loader = make_loader(shuffle=True, generator=torch.Generator().manual_seed(0))
        if tries:
            assert len(ppx.find_lr(trainer, loader, iterations=20).rates) > 10
            assert not Path(out_dir).exists()
            assert not any(part.training for part in model.modules())
            assert all(parameter.grad is None for parameter in model.parameters())
        trainer.extend(ext.Checkpoint())
        trainer.run(loader)
        state = ppx.load_checkpoint(out_dir)
        return state["models"], state["scaler"], read_log(f"{out_dir}/log.jsonl"), seen

    assert_same(run("tried", True), run("straight", False))


def test_what_a_checkpoint_would_hold_goes_back(capsys):
    def run(tries):
        seed()
        model, generator = make_model(), np.random.default_rng(0)
        teacher, optimizer = copy.deepcopy(model), torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)

        def step(manager, batch):
            output, wanted = model(batch[0]), teacher(batch[0]).detach()
            loss = F.cross_entropy(output, batch[1]) + F.mse_loss(output, wanted)
            optimizer.zero_grad()
            (loss * generator.random()).backward()
            optimizer.step()
            scheduler.step()
            teacher[0].weight.data.lerp_(model[0].weight.data, 0.1)
            return {"loss": loss}

        saved = {"teacher": teacher, "generator": generator}
        trainer = trainer_of(model, optimizer, step, state_objects=saved)
        if tries:
            ppx.find_lr(trainer, make_loader(), iterations=8)
        trainer.run(make_loader())
        return weights(trainer), teacher.state_dict()

    assert_same(run(True), run(False))
    assert "has changed" not in capsys.readouterr().err


def test_the_scripts_other_variables_are_not_written_to_and_are_named_if_they_change(capsys):
    class Watched(dict):
        def __iter__(self):
            raise AssertionError("The table was copied.")

    table, seen, calls = Watched({n: {"weight": 1.0} for n in range(1000)}), [], 0

    def loss_fn(output, target):
        nonlocal calls
        calls += 1
        seen.append(table[7]["weight"])
        return F.cross_entropy(output, target)

    ppx.find_lr(make_trainer(ppx.Handler(loss_fn)), make_loader(), iterations=5)
    assert calls == len(seen) >= 5
    assert "has changed calls, len(seen), which" in capsys.readouterr().err


def test_what_a_library_notes_for_itself_is_not_named(capsys):
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, pad_token_id=0)
    trainer = trainer_of(transformers.GPT2ForSequenceClassification(config), None, ppx.Handler())
    batch = {"input_ids": torch.ones(2, 3).long(), "labels": torch.ones(2).long()}
    ppx.find_lr(trainer, [batch], iterations=2)
    assert config.problem_type is not None
    assert "has changed" not in capsys.readouterr().err


class Rotating(torch.utils.data.Sampler):
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 24

    def __iter__(self):
        self.passes += 1
        return iter(torch.arange(24).roll(self.passes).tolist())

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


LOADERS = {
    "list": lambda: list(make_loader()),
    "own generator": lambda: make_loader(shuffle=True, generator=torch.Generator().manual_seed(1)),
    "set_epoch": lambda: make_loader(sampler=DistributedSampler(make_dataset(), 1, 0)),
    "state_dict": lambda: make_loader(sampler=Rotating()),
    "workers": lambda: make_loader(shuffle=True, num_workers=1, persistent_workers=True),
    "torchdata": lambda: StatefulDataLoader(make_dataset(), 4, shuffle=True),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_run_gets_the_same_batches(kind, capsys):
    def run(tries):
        seen = []
        trainer = idle_trainer(
            lambda _, batch: {"loss": 1.0}, extensions=[lambda m: seen.append(m.batch)]
        )
        loader = LOADERS[kind]()
        if tries:
            ppx.find_lr(trainer, loader, iterations=9)
        trainer.run(loader)
        return seen

    assert_same(run(True), run(False))
    assert "has changed" not in capsys.readouterr().err


def test_a_stream_is_refused_before_any_of_it_is_read():
    samples = iter(make_dataset())

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from samples

    indices = iter([[0, 1]])
    by_iterator = DataLoader(make_dataset(), batch_sampler=indices)
    for loader in (DataLoader(Stream(), 4), Stream(), samples, by_iterator):
        with pytest.raises(TypeError, match=r"is a stream.* a list of batches"):
            ppx.find_lr(make_trainer(), loader)
    assert (len(list(samples)), len(list(indices))) == (24, 1)


@pytest.mark.parametrize("weights_only", [False, True])
def test_it_starts_from_the_weights_that_the_run_will(weights_only):
    pretrained = make_trainer(ppx.Handler(F.cross_entropy), max_epochs=5, out_dir="pretrained")
    pretrained.extend(ext.Checkpoint())
    pretrained.run(make_loader())
    trainer = make_trainer()
    trainer.extend(ext.Checkpoint(resume=ppx.StartFrom("pretrained", weights_only=weights_only)))
    losses = []
    for each in trainer, pretrained:
        before = weights(each)
        seed()
        losses.append(ppx.find_lr(each, make_loader(), iterations=2).losses[0])
        assert_same(weights(each), before)
    assert losses[0] == losses[1]


def test_a_model_on_the_meta_device_gets_the_same_weights():
    def init(module):
        for parameter in module.parameters(recurse=False):
            nn.init.normal_(parameter, std=0.1)

    def run(tries):
        seed()
        with torch.device("meta"):
            model = make_model()
        trainer = trainer_of(model, extensions=[ext.Distribute(init=init)])
        if tries:
            ppx.find_lr(trainer, make_loader(), iterations=5)
        trainer.run(make_loader(shuffle=True))
        return weights(trainer)

    assert_same(run(True), run(False))


def test_an_error_leaves_no_trace_either():
    def failing(output, target):
        if trainer.optimizers["main"].param_groups[0]["lr"] > 0.5:
            raise KeyboardInterrupt
        return F.cross_entropy(output, target)

    trainer = make_trainer(ppx.Handler(failing))
    with pytest.raises(KeyboardInterrupt):
        ppx.find_lr(trainer, make_loader())
    trainer.run(make_loader())
    straight = make_trainer()
    straight.run(make_loader())
    assert_same(weights(trainer), weights(straight))


def test_mistakes_name_their_cause():
    with pytest.raises(ValueError, match="below end"):
        ppx.find_lr(make_trainer(), make_loader(), start=1, end=0.1)
    with pytest.raises(ValueError, match=r"one of \['train/g'\]"):
        ppx.find_lr(idle_trainer(lambda manager, batch: {"g": 1.0}), make_loader())
    with pytest.raises(ValueError, match="lazy"):
        ppx.find_lr(trainer_of(nn.LazyLinear(3)), make_loader())
    (trainer := make_trainer()).optimizers["main"].param_groups[0]["lr"] = None
    with pytest.raises(ValueError, match="has lr=None"):
        ppx.find_lr(trainer, make_loader())
    with pytest.raises(RuntimeError, match="under way"):
        make_trainer(extensions=[lambda m: ppx.find_lr(m.trainer, m.loader)]).run(make_loader())
