"""Every stock extension on an accelerator."""

import importlib.util
import io
import math

import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks import hooks
from ppx_hooks.extensions.monitors.memory import measure
from tests.device import DEVICE, Waits
from tests.extensions.test_stock import ROWS, add, no_drawing  # noqa: F401
from tests.support import (
    Killed,
    assert_same,
    kill_at,
    make_loader,
    make_trainer,
    weights,
)


@pytest.mark.parametrize("name", ROWS)
def test_each_waits_for_nothing_within_an_epoch_and_resumes_exactly(name):
    if name in ("MLflow", "WandB") and not importlib.util.find_spec(name.lower()):
        pytest.skip("Its client is not installed.")

    def make(out_dir):
        handler = ppx.Handler(F.cross_entropy, clip_norm=1)
        trainer = make_trainer(handler, evaluate=True, device=DEVICE, out_dir=out_dir)
        add(trainer, name)
        return trainer

    def run(trainer, *more):
        for extension in more:
            trainer.extend(extension)
        if name != "Checkpoint":
            trainer.extend(ext.Checkpoint())
        trainer.run(make_loader(shuffle=True))
        return weights(trainer)

    straight = make("straight")
    waits = Waits().between(straight, 7, 11)
    expected = run(straight)
    assert len(waits) == (4 if name == "Recover" else 0), waits  # It reads each update once.
    with pytest.raises(Killed):
        run(make("killed"), kill_at(9))
    assert_same(run(make("killed")), expected)


def test_only_a_read_waits_when_all_watchers_run_in_each_iteration():
    handler = ppx.Handler(F.cross_entropy, clip_norm=1)
    trainer = make_trainer(handler, device=DEVICE, max_epochs=1)
    watchers = "NonFiniteGuard", "Throughput", "Timing", "Memory", "ParameterStatistics"
    for name in ("EMA", "BatchMetrics", *watchers):
        add(trainer, name, trigger=(1, "iteration"))
    trainer.extend(hooks.LossHook())
    trainer.extend(hooks.AccuracyHook(lambda output, label: (output.argmax(1) == label).sum()))
    trainer.extend(hooks.Normalize(trainer.models["main"], "0.weight"))
    for name in ("LogReport", "TensorBoard", "PlotReport", "LineReport"):
        add(trainer, name, trigger=(6, "iteration"))
    trainer.extend(lambda m: float(m.observation["train/loss"]), trigger=(4, "iteration"))
    waits = Waits().between(trainer, 1, 5)
    trainer.run(make_loader())
    assert len(waits) == 1 and "test_extensions" in waits[0]


def test_the_bar_shows_only_losses_that_have_arrived():
    out, losses = io.StringIO(), []
    bar = ext.ProgressBar(out=out)
    trainer = make_trainer(device=DEVICE, max_epochs=3)
    trainer.extend(bar, trigger=(1, "iteration"))
    trainer.extend(lambda m: losses.append((m.observation["train/loss"], dict(bar._values))))
    trainer.run(make_loader())
    shown = {values["train/loss"] for _, values in losses if values}
    assert shown and shown <= {loss.item() for loss, _ in losses}


@pytest.mark.parametrize("guard", [[], [ext.NonFiniteGuard]])
def test_a_diverged_run_is_stopped(guard):
    trainer = make_trainer(device=DEVICE, max_iterations=5000, extensions=[g() for g in guard])
    trainer.extend(ext.LogReport(), trigger=(10**6, "iteration"))

    def spoil(manager):
        if manager.iteration == 3:
            manager.models["main"][0].weight.data.fill_(math.nan)

    trainer.extend(spoil)
    with pytest.raises(FloatingPointError, match="at iteration 4" if guard else "become NaN"):
        trainer.run(make_loader())
    assert trainer.iteration < 1000


def test_memory_counts_the_tensors_on_the_device():
    device = torch.device(DEVICE)
    before = measure(device)["memory/device"]
    held = torch.ones(2**20, device=device)
    assert measure(device)["memory/device"] == pytest.approx(before + 4, abs=0.5)
    del held
    assert measure(device).get("memory/device_peak", math.inf) >= before + 3.5
