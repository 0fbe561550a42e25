"""Optimizers with a train mode and an eval mode, in a run."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import assert_same, make_loader, make_model, seed, weights
from tests.values.parts import OPTIMIZERS, straight_and_resumed, trainer_of

each_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


def building(make):
    def build(**options):
        model = make_model()
        evaluator = ppx.Evaluator(ppx.Handler(F.cross_entropy), model, loader=make_loader(8))
        return trainer_of(model, make(model.parameters()), evaluator=evaluator, **options)

    return build


@each_optimizer
def test_the_run_equals_a_loop_that_never_evaluates(make):
    seed()
    model = make_model()
    optimizer = make(model.parameters())
    optimizer.train()
    for inputs, target in itertools.chain(*[make_loader()] * 3):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), target).backward()
        optimizer.step()
    optimizer.eval()

    seed()
    trainer = building(make)(extensions=[ext.KeepBest("val/loss", "min", keep=3)])
    trainer.run(make_loader())
    expected, best = dict(model.state_dict()), make_model()
    assert_same(dict(trainer.models["main"].state_dict()), expected)
    ppx.load_weights(best, "result/best/val_loss/iter_18.pt")
    assert_same(dict(best.state_dict()), expected)
    inputs, target = make_loader(8).dataset.tensors
    loss = F.cross_entropy(model.eval()(inputs), target).item()
    assert trainer.manager.observation["val/loss"] == pytest.approx(loss)


@each_optimizer
def test_it_resumes_exactly(make):
    straight, resumed = straight_and_resumed(building(make))
    assert_same(weights(resumed), weights(straight))
    assert_same(weights(straight_and_resumed(building(make), kills=())[1]), weights(straight))


@each_optimizer
def test_a_state_that_is_taken_after_the_run_goes_on_exactly(make):
    def run(epochs, state=None):
        seed()
        trainer = building(make)(max_epochs=epochs)
        if state:
            trainer.load_state_dict(state)
        trainer.run(make_loader())
        return trainer

    assert_same(weights(run(3, copy.deepcopy(run(1).state_dict()))), weights(run(3)))


def test_batch_norm_can_be_refreshed_for_each_evaluation_without_touching_training():
    def run(refreshing):
        seed()
        model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
        evaluator = ppx.Evaluator(ppx.Handler(F.cross_entropy), model, loader=make_loader(8))
        trainer = trainer_of(model, OPTIMIZERS["AdamW"](model.parameters()), evaluator=evaluator)
        batches = list(make_loader())

        def refresh(manager):
            with torch.no_grad():
                for inputs, _ in batches * refreshing:
                    model.train()(inputs)
            model.eval()

        trainer.extend(refresh, trigger=ppx.triggers.On("before_test"))
        trainer.run(make_loader())
        return weights(trainer), trainer.manager.observation["val/loss"]

    (refreshed, loss), (stale, stale_loss) = run(True), run(False)
    assert_same(refreshed, stale)
    assert loss != stale_loss
