"""A run with a log or a checkpoint notices by itself that it has diverged."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.extensions.far import Far, far
from tests.support import make_loader, make_model, seed
from tests.values.parts import trainer_of


def batches(bad=None, length=80):
    good = next(iter(make_loader()))
    return [(good[0] * math.nan, good[1]) if n + 1 == bad else good for n in range(length)]


def silent_step(manager, batch):
    manager.optimizers["main"].zero_grad()
    F.cross_entropy(manager.models["main"](batch[0]), batch[1]).backward()
    manager.optimizers["main"].step()


@pytest.mark.parametrize("extension", [ext.Checkpoint, ext.LogReport])
@pytest.mark.parametrize("step", [None, silent_step])
@pytest.mark.parametrize("bad", [31, 33, 35])
def test_a_nan_loss_is_noticed_within_a_few_iterations(extension, step, bad):
    seed()
    trainer = trainer_of(make_model(), step=step, extensions=[extension()])
    with pytest.raises(FloatingPointError, match=r"NaN by iteration .* learning rate"):
        trainer.run(batches(bad))
    assert bad <= trainer.iteration < bad + 5


def test_it_does_not_wait_for_the_device():
    model, waits = make_model(), []
    for layer in (model[0], model[3]):
        layer.weight, layer.bias = (nn.Parameter(far(p.detach())) for p in layer.parameters())
    trainer = trainer_of(model, step=silent_step, extensions=[ext.LogReport()])
    trainer.extend(lambda _: waits.append(Far.waits))
    with pytest.raises(FloatingPointError):
        trainer.run(batches(31))
    assert (len(set(waits)), trainer.iteration) == (1, 35)


def test_a_weight_that_the_run_makes_infinite_is_no_alarm():
    model = make_model()

    def rule_out_a_class(manager):
        model[3].bias.data[0] = -math.inf

    trainer = trainer_of(model, step=lambda *_: None, extensions=[ext.LogReport()])
    trainer.extend(rule_out_a_class)
    trainer.run(batches())
    assert trainer.iteration >= 80


def test_a_mean_over_nothing_is_no_alarm():
    inputs, target = batches()[0]
    trainer = trainer_of(make_model(), extensions=[ext.Checkpoint()], max_epochs=1)
    trainer.run([(inputs, torch.full_like(target, -100))] * 12)
    assert trainer.iteration == 12


def test_updates_that_the_scaler_skips_are_no_alarm_unless_they_never_end():
    def run(is_bad):
        def loss(output, target):
            return F.cross_entropy(output, target) * (math.nan if is_bad(trainer.iteration) else 1)

        handler = ppx.Handler(loss, precision="fp16")
        trainer = trainer_of(make_model(), step=handler, max_epochs=1, extensions=[ext.LogReport()])
        trainer.run(batches(length=50))
        return trainer.iteration

    assert run(lambda done: done % 5 == 4) == 50
    with pytest.raises(FloatingPointError, match="in a row have been skipped"):
        run(lambda done: done >= 5)
