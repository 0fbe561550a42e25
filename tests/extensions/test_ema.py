import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import Killed, assert_same, kill_at, make_loader, make_trainer, seed, weights


def averaged(trainer):
    with trainer.manager.evaluating():
        return weights(trainer)


def trainer_of(model, handler=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    handler = handler or ppx.Handler(F.cross_entropy)
    return ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=2, **options)


@pytest.mark.parametrize("use_buffers", [True, False])
def test_equals_torchs_averaged_model(use_buffers):
    seed()
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    oracle = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=use_buffers)
    trainer = trainer_of(model, extensions=[ext.EMA(0.8, use_buffers=use_buffers)])
    trainer.extend(lambda _: oracle.update_parameters(model))
    trainer.run(make_loader())
    ours, theirs = averaged(trainer), dict(oracle.module.state_dict())
    assert ours.pop("1.num_batches_tracked") == 12
    del theirs["1.num_batches_tracked"]
    assert_same(ours, theirs)


def test_evaluation_and_keep_best_see_the_average_and_training_does_not():
    plain = make_trainer(evaluate=True, out_dir="plain")
    plain.run(make_loader())
    trainer = make_trainer(
        evaluate=True, extensions=[ext.EMA(0.9), ext.KeepBest("val/loss", "min")]
    )
    history = {}
    trainer.extend(
        lambda m: history.update({m.observation["val/loss"]: averaged(trainer)}),
        trigger=(1, "epoch"),
    )
    trainer.run(make_loader())
    assert_same(weights(trainer), weights(plain))
    model = copy.deepcopy(trainer.models["main"]).eval()
    ppx.load_weights(model, "result/best")
    assert_same(dict(model.state_dict()), history[min(history)])
    inputs, target = make_loader(10).dataset.tensors
    assert F.cross_entropy(model(inputs), target).item() == pytest.approx(min(history))
    assert plain.manager.observation["val/loss"] not in history


def test_training_weights_come_back_after_an_error_and_from_nested_blocks():
    trainer = make_trainer(extensions=[ext.EMA(0.9)])
    trainer.run(make_loader())
    before, average = weights(trainer), averaged(trainer)
    with pytest.raises(Killed), trainer.manager.evaluating():
        assert_same(averaged(trainer), average)
        trainer.models["main"][0].weight.data.zero_()
        raise Killed
    assert_same(weights(trainer), before)
    assert_same(averaged(trainer), average)


def test_resumes_exactly():
    def run(out, *more):
        trainer = make_trainer(out_dir=out, extensions=[ext.EMA(0.9, warmup=True), *more])
        trainer.extend(ext.Checkpoint(), trigger=(4, "iteration"))
        trainer.run(make_loader(shuffle=True))
        return averaged(trainer)

    straight = run("straight")
    with pytest.raises(Killed):
        run("killed", kill_at(10))
    assert_same(run("killed"), straight)
    assert_same(run("killed"), straight)  # A finished run still offers its average.


def test_a_skipped_update_holds_the_average():
    def loss_fn(output, target):
        overflow = trainer.iteration in (0, 4)
        return F.cross_entropy(output, target) * (1e30 if overflow else 0.01)

    trainer = make_trainer(ppx.Handler(loss_fn, precision="fp16"), max_epochs=1)
    model, skipped = trainer.models["main"], []
    oracle = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    trainer.extend(ext.EMA(0.5))
    trainer.extend(
        lambda m: skipped.append(m.iteration) if m.skipped else oracle.update_parameters(model)
    )
    trainer.run(make_loader())
    assert skipped == [1, 5]
    assert_same(averaged(trainer), dict(oracle.module.state_dict()))


def constant_steps(model, ema, values):
    def step(manager, value):
        model.weight.data.fill_(value)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = ppx.Trainer(step, models=model, optimizers=optimizer, max_epochs=1, extensions=[ema])
    trainer.run(values)
    return averaged(trainer)


def test_small_steps_are_not_lost_in_bfloat16():
    model = nn.Linear(1, 1).bfloat16()
    average = constant_steps(model, ext.EMA(0.999), [1.0] + [2.0] * 500)["weight"]
    assert average.item() == pytest.approx(2 - 0.999**500, abs=0.01)


def test_warmup_forgets_the_start():
    average = constant_steps(nn.Linear(1, 1), ext.EMA(warmup=True), [0.0, 1.0])["weight"]
    assert average.item() == pytest.approx(9 / 11)


def test_masks_and_frozen_parameters_are_left_alone():
    model, ema = nn.Linear(1, 1), ext.EMA(0.5)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.bias.requires_grad_(False)
    assert constant_steps(model, ema, [0.0, 1.0])["mask"].tolist() == [0, -torch.inf]
    assert list(ema.state_dict()["main"]["values"]) == ["weight"]


def test_a_parameter_that_is_infinite_by_design_stays_so():
    model = nn.Linear(1, 2)
    model.bias.data = torch.tensor([1, -torch.inf])
    assert constant_steps(model, ext.EMA(0.5), [0.0, 1.0])["bias"].tolist() == [1, -torch.inf]


@pytest.mark.parametrize("by_name", [True, False])
def test_one_of_several_models(by_name):
    models = {"g": nn.Linear(1, 1), "d": nn.Linear(1, 1)}

    def step(manager, value):
        for model in models.values():
            model.weight.data.fill_(value)

    trainer = ppx.Trainer(step, models=models, optimizers={}, max_epochs=1)
    trainer.extend(ext.EMA(0.5, model="g" if by_name else models["g"]))
    trainer.run([0.0, 1.0])
    with trainer.manager.evaluating():
        assert [model.weight.item() for model in models.values()] == [0.5, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [ext.EMA(1)], "below 1"),
        (lambda: [ext.EMA(-0.1)], "decay must be"),
        (lambda: [ext.EMA(nn.Linear(1, 1))], "model="),
        (lambda: [ext.EMA(model="man")], "Did you mean 'main'"),
        (lambda: [ext.EMA(model=nn.Linear(1, 1))], "none of the models"),
        (lambda: [ext.EMA(), ext.EMA(0.9)], "Two EMAs"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_trainer(extensions=make()).run(make_loader())


def replace_data(model):
    model[0].weight.data = torch.ones(2, 2)


def keep_first_row(model):
    model[0].weight.data = model[0].weight.data[:1]


@pytest.mark.parametrize(
    "change",
    [
        replace_data,
        keep_first_row,
        lambda model: model.bfloat16(),
        lambda model: model[0].bias.requires_grad_(),
        lambda model: model.append(torch.nn.Linear(1, 1)),
        lambda model: setattr(model[0], "weight", torch.nn.Parameter(torch.ones(2, 2))),
    ],
)
def test_a_change_of_the_model_after_many_updates_is_followed(change):
    model, expected = torch.nn.Sequential(torch.nn.Linear(2, 2)), {}
    model[0].bias.requires_grad_(False)

    @torch.no_grad()
    def step(manager, number):
        if number == 5:
            change(model)
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                value, old = weight.add_(1).float().clone(), expected.get(name)
                is_known = old is not None and old.shape == value.shape
                expected[name] = (old + value) / 2 if is_known else value

    ema = ext.EMA(0.5, model=model)
    ppx.Trainer(step, models=model, optimizers={}, max_epochs=1, extensions=[ema]).run(range(9))
    torch.testing.assert_close(ema.state_dict()["main"]["values"], expected)
