"""What counts as a spike, on curves that are drawn from a seed."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.extensions.recovery.history import History, Reading
from tests.recovery.runs import events
from tests.support import seed


def alarms(curve, rate=lambda step: 1.0):
    """Return the steps of the spikes and the drifts in some (loss, items, norm)."""
    history, found = History(), []
    for step, reading in enumerate(map(Reading._make, curve)):
        is_spike = history.spike_in(reading, rate(step)) is not None
        # The quick limits must never hide a spike.
        assert (
            not is_spike or reading.loss >= history.limits[0] or reading.norm >= history.limits[1]
        )
        if is_spike:
            found.append(step)
        elif history.add(*reading):
            history.close_block(step, rate(step))
            found += [step] if history.drift() else []
    return found


def falling(draw, noise, scale=1.0, offset=0.0, steps=600):
    levels = (0.3 + 0.7 * math.exp(-step / 100) for step in range(steps))
    factor = lambda: draw.lognormvariate(0, noise)  # noqa: E731
    return [[scale * (level * factor() + offset), 32, scale * level * factor()] for level in levels]


CURVES = {
    "draw": st.builds(random.Random, st.integers(0, 999)),
    "noise": st.floats(0, 0.3),
    "scale": st.sampled_from([1e-6, 1, 1e6]),
    "offset": st.sampled_from([0, -0.5, -3]),
}


@settings(max_examples=40)
@given(**CURVES, at=st.integers(70, 599), part=st.sampled_from([0, 2]))
def test_only_the_spike_stands_out_at_any_scale(draw, noise, scale, offset, at, part):
    curve = falling(draw, noise, scale, offset)
    assert alarms(curve) == []
    curve[at][part] = scale * (30 if part == 0 else 1000)
    assert alarms(curve) == [at]


def test_a_smooth_loss_shows_a_spike_that_is_far_below_the_first_loss():
    curve = falling(random.Random(0), 0.01, scale=10)
    curve[500] = [4.5, 32, 30]
    assert alarms(curve) == [500]


def test_harder_data_a_tiny_batch_and_a_hard_sample_near_zero_are_no_spikes():
    curve = falling(random.Random(0), 0.01, scale=10)
    curve[400][0] = 4.5
    curve[500] = [20, 1, 30]
    assert alarms(curve) == []
    converged = [[2.3 * 0.95**step + 1e-5, 32, 0.95**step + 1e-5] for step in range(400)]
    assert alarms([*converged, [0.3, 32, 1.0]]) == []


@pytest.mark.parametrize("number", range(5))
def test_a_run_that_begins_near_zero_takes_its_scale_from_its_hard_samples(number):
    draw = random.Random(number)
    levels = [0.01] * 300 + [1e-5] * 300 + [min(1e-5 * 1.1**n, 0.03) for n in range(200)]
    losses = [min(level * draw.lognormvariate(0, 1.5), 0.9) for level in levels]
    curve = [[loss, 32, math.sqrt(loss)] for loss in losses]
    assert alarms([*curve, [200, 32, 1]]) == [len(curve)]


def test_the_same_rise_is_a_spike_only_without_a_warm_restart():
    curve = [*falling(random.Random(0), 0.01), [1.0, 32, 4.0]]
    assert alarms(curve) == [600]
    assert alarms(curve, rate=lambda step: 1.0 if step == 600 else 0.01) == []


@pytest.mark.parametrize("rate", [0.05, 0.3])
def test_warm_restarts_on_real_digits_raise_no_alarm(rate):
    seed()
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    batches = list(zip((images / 16).float().split(32), labels.split(32), strict=True))
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    sgd = torch.optim.SGD(model.parameters(), rate, momentum=0.9)
    restarts = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(sgd, 250)
    trainer = ppx.Trainer(
        ppx.Handler(F.cross_entropy), models=model, optimizers=sgd, max_iterations=800
    )
    trainer.extend(ext.LRScheduler(restarts), trigger=(1, "iteration"))
    trainer.extend(ext.Checkpoint(), trigger=(1000, "iteration"))
    trainer.extend(ext.Recover())
    trainer.run(batches)
    assert events("result") == []
