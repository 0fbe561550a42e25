"""What only a CUDA device can show. Without one, these are skipped."""

import contextlib
import io

import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.checkpoints.staging import Stage
from ppx_hooks.triggers import ManualScheduleTrigger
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

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def test_weights_and_means_equal_a_hand_written_loop():
    trainer = make_trainer(device="cuda", evaluate=True, max_epochs=1, extensions=[ext.LogReport()])
    trainer.run(make_loader(shuffle=True))
    seed()
    model, losses = make_model().cuda(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for inputs, target in make_loader(shuffle=True):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs.cuda()), target.cuda())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert_same(weights(trainer), model.state_dict())
    assert read_log()[0]["train/loss"] == pytest.approx(sum(losses) / len(losses))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_dropout_on_the_device_resumes_exactly(precision):
    def run(out_dir, *extensions):
        handler = ppx.Handler(F.cross_entropy, precision=precision)
        trainer = make_trainer(handler, device="cuda", out_dir=out_dir, extensions=extensions)
        trainer.extend(ext.Checkpoint(), trigger=(4, "iteration"))
        trainer.run(make_loader(shuffle=True, num_workers=2, pin_memory=True))
        return weights(trainer)

    with pytest.raises(Killed):
        run("killed", kill_at(10))
    assert_same(run("killed"), run("straight"))


def test_nothing_waits_for_the_device_between_log_rows():
    handler = ppx.Handler(F.cross_entropy, accumulate=2, clip_norm=1, precision="bf16")
    trainer = make_trainer(handler, device="cuda", max_iterations=50)
    scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizers["main"], 1)
    for extension in (ext.LRScheduler(scheduler), ext.ProgressBar(out=io.StringIO())):
        trainer.extend(extension, trigger=(1, "iteration"))
    quiet = ext.EMA(), ext.Throughput(), ext.Timing(), ext.Memory(), ext.NonFiniteGuard()
    for extension in (*quiet, ext.LogReport(), ext.TensorBoard(), ext.Checkpoint()):
        trainer.extend(extension)
    trainer.extend(
        lambda manager: torch.cuda.set_sync_debug_mode("error" if manager.iteration == 3 else 0),
        trigger=ManualScheduleTrigger([3, 49], "iteration"),
    )
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, 0)
        trainer.run(make_loader(400))
    assert [row["iteration"] for row in read_log()] == [50]


def test_checkpoints_are_staged_in_pinned_memory():
    copy = Stage().copy({"weight": torch.arange(5, device="cuda")})["weight"]
    assert copy.is_pinned()
    assert copy.tolist() == [0, 1, 2, 3, 4]
