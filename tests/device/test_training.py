"""Training on an accelerator: its numbers, its waits, and exact resume."""

import contextlib
import io

import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.checkpoints.staging import Stage
from tests.device import DEVICE, Waits
from tests.support import (
    Killed,
    assert_same,
    kill_at,
    make_loader,
    make_model,
    make_trainer,
    read_log,
    seed,
    weights,
)


def test_the_device_is_strict_and_its_waits_are_seen():
    ones = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(3)
    for wait in (ones.cpu, ones.sum().item, ones.nonzero, lambda: ones[ones > 0]):
        with Waits() as waits:
            wait()
        assert waits
    with Waits() as waits:
        (ones * torch.tensor(2.0)).to("cpu", non_blocking=True)
    assert waits == []


def test_weights_and_means_equal_a_hand_written_loop():
    trainer = make_trainer(device=DEVICE, evaluate=True, max_epochs=1, extensions=[ext.LogReport()])
    trainer.run(make_loader(shuffle=True))
    seed()
    model, losses = make_model().to(DEVICE), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for inputs, target in make_loader(shuffle=True):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs.to(DEVICE)), target.to(DEVICE))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert_same(weights(trainer), model.state_dict())
    assert read_log()[0]["train/loss"] == pytest.approx(sum(losses) / len(losses))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_dropout_on_the_device_resumes_exactly(precision):
    def run(out_dir, *extensions):
        handler = ppx.Handler(F.cross_entropy, precision=precision)
        trainer = make_trainer(handler, device=DEVICE, out_dir=out_dir, extensions=extensions)
        trainer.extend(ext.Checkpoint(), trigger=(4, "iteration"))
        trainer.run(
            make_loader(shuffle=True, num_workers=int(precision == "fp32"), pin_memory=True)
        )
        return weights(trainer)

    with pytest.raises(Killed):
        run("killed", kill_at(10))
    assert_same(run("killed"), run("straight"))


def test_nothing_waits_for_the_device_between_log_rows():
    handler = ppx.Handler(F.cross_entropy, accumulate=2, clip_norm=1, precision="bf16")
    trainer = make_trainer(handler, device=DEVICE, max_iterations=20)
    scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizers["main"], 1)
    for extension in (ext.LRScheduler(scheduler), ext.ProgressBar(out=io.StringIO())):
        trainer.extend(extension, trigger=(1, "iteration"))
    quiet = ext.EMA(), ext.Throughput(), ext.Timing(), ext.Memory(), ext.NonFiniteGuard()
    for extension in (*quiet, ext.LogReport(), ext.TensorBoard(), ext.Checkpoint()):
        trainer.extend(extension)
    waits = Waits().between(trainer, 3, 19)
    trainer.run(make_loader(400))
    assert waits == []
    assert [row["iteration"] for row in read_log()] == [20]


def test_checkpoints_are_staged_in_pinned_memory():
    copy = Stage().copy({"weight": torch.arange(5, device=DEVICE)})["weight"]
    assert copy.is_pinned() or DEVICE == "mps"
    assert copy.tolist() == [0, 1, 2, 3, 4]


class ByKeyword(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList([make_model()])

    def forward(self, inputs):
        return self.blocks[0](input=inputs)


def test_a_unit_that_is_called_with_keywords_is_recomputed_with_the_same_dropout(monkeypatch):
    if DEVICE == "sim":  # torch keeps a device's random state only if its module is like CUDA's.
        for name, value in (("_initialized", True), ("device", contextlib.nullcontext)):
            monkeypatch.setattr(torch.get_device_module(DEVICE), name, value, raising=False)

    def run(recomputes):
        seed()
        model, handler = ByKeyword(), ppx.Handler(F.cross_entropy)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run = {"max_epochs": 1, "device": DEVICE}
        trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **run)
        trainer.extend(ext.Distribute(activation_checkpointing=recomputes))
        trainer.run(make_loader())
        return weights(trainer)

    assert_same(run(True), run(False))
