"""What moves to an accelerator, what is kept there, and what a resume puts back there."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.batches.structure import mover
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


class Keeper:
    """Takes its saved tensors as they come."""

    def __init__(self):
        self.state = {"far": torch.zeros(2, device=DEVICE), "near": torch.zeros(2)}

    def __call__(self, manager):
        self.state["far"] += manager.observation["train/loss"].expand(2)
        self.state["near"] += 1

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_an_extensions_tensors_and_a_tensor_rate_come_back_where_they_were():
    def run(out_dir, *more):
        seed()
        model, rate, keeper = make_model(), torch.tensor(0.1, device=DEVICE), Keeper()
        optimizer = torch.optim.Adam(model.to(DEVICE).parameters(), rate, fused=True)
        scheduler = ext.LRScheduler(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
        options = {"max_epochs": 3, "extensions": [keeper, scheduler, ext.Checkpoint(), *more]}
        handler = ppx.Handler(F.cross_entropy)
        trainer = ppx.Trainer(
            handler, models=model, optimizers=optimizer, out_dir=out_dir, **options
        )
        trainer.run(make_loader())
        assert optimizer.param_groups[0]["lr"] is rate
        return weights(trainer), keeper.state, rate

    with pytest.raises(Killed):
        run("killed", kill_at(9))
    assert_same(run("killed"), run("straight"))  # It compares the devices too.


def test_a_run_resumes_exactly_on_another_device_and_makes_that_the_current_one():
    if torch.accelerator.device_count() < 2:
        pytest.skip("It needs two devices.")

    def run(index, out_dir, *more):
        trainer = make_trainer(device=f"{DEVICE}:{index}", out_dir=out_dir, extensions=more)
        trainer.extend(ext.Checkpoint(), trigger=(4, "iteration"))
        trainer.run(make_loader(shuffle=True))
        assert torch.accelerator.current_device_index() == index
        assert trainer.models["main"][0].weight.device.index == index
        return {key: value.cpu() for key, value in weights(trainer).items()}

    with pytest.raises(Killed):
        run(0, "killed", kill_at(10))
    assert_same(run(1, "killed"), run(0, "straight"))


def test_a_checkpoint_moves_between_the_host_and_the_device():
    for epochs, device in enumerate(["cpu", DEVICE, "cpu"], 1):
        extensions = ext.Checkpoint(), ext.EMA(), ext.LogReport()
        trainer = make_trainer(device=device, max_epochs=epochs, extensions=extensions)
        trainer.run(make_loader())
        for state in trainer.optimizers["main"].state.values():
            assert state["momentum_buffer"].device.type == device
    assert [row["iteration"] for row in read_log()] == [6, 12, 18]


def test_a_device_whose_to_replaces_parameters_still_trains_them_tied(monkeypatch):
    def run():
        seed()
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {"models": model, "optimizers": optimizer, "max_epochs": 1, "device": DEVICE}
        ppx.Trainer(ppx.Handler(F.cross_entropy), **options).run(make_loader())
        assert model[1].weight is model[0].weight
        return model.state_dict()

    expected = run()
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    assert_same(run(), expected)


@pytest.mark.parametrize("side", [4, 300])  # A large tensor travels on a stream of its own.
def test_batches_keep_their_order_in_memory_and_their_class(side):
    class Marked(torch.Tensor):
        pass

    images = torch.randn(2, 3, side, side).contiguous(memory_format=torch.channels_last)
    batch = [images, torch.arange(3).expand(5, 3), images[:, :, ::2], images.as_subclass(Marked)]
    moved = mover(torch.device(DEVICE))(batch)
    assert moved[0].is_contiguous(memory_format=torch.channels_last)
    assert [(type(part), part.device.type) for part in moved] == [(type(p), DEVICE) for p in batch]
    assert all(torch.equal(part.cpu(), own) for part, own in zip(moved, batch, strict=True))


def test_staged_copies_keep_their_layout_and_save_as_themselves(tmp_path):
    images = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    state = [images, torch.arange(1000), torch.tensor(True), torch.empty(0, 3), images.bfloat16()]
    stage = Stage()
    for _ in range(2):
        copies = stage.copy([tensor.to(DEVICE) for tensor in state])
        torch.save(copies, tmp_path / "state.pt")
        torch.testing.assert_close(torch.load(tmp_path / "state.pt"), state, check_stride=True)
        assert [copy.untyped_storage().nbytes() for copy in copies] == [t.nbytes for t in state]
        stage.recycle()


def test_fp16_waits_once_in_an_update_and_skips_an_overflow():
    handler = ppx.Handler(lambda *pair: F.cross_entropy(*pair) * 20, precision="fp16", clip_norm=1)
    trainer, skipped = make_trainer(handler, device=DEVICE, extensions=[ext.LogReport()]), []
    trainer.extend(lambda manager: skipped.append(bool(manager.skipped)))
    waits = Waits().between(trainer, 7, 11)
    trainer.run(make_loader())
    assert skipped[0] and not skipped[-1]
    assert len(waits) == 4


class Replaying(nn.Module):
    """Gives its loss in the same memory each time, as a model under CUDA graphs does."""

    def __init__(self):
        super().__init__()
        self.layer, self.reuses = nn.Linear(4, 3), False

    def forward(self, inputs, target):
        loss = F.cross_entropy(self.layer(inputs), target)
        if self.reuses:
            loss.data = vars(self).setdefault("memory", loss.detach().clone()).copy_(loss.detach())
        return loss


def two_updates(manager, batch):
    handler, model = manager.trainer.handler, manager.models["main"]
    first = handler.update("main", lambda batch: model(*batch))
    return {"first": first, "loss": handler.update("main", lambda batch: model(*batch))}


@pytest.mark.skipif(DEVICE not in ("sim", "cuda"), reason="Only CUDA replays graphs.")
@pytest.mark.parametrize("step", [None, two_updates])
def test_a_loss_is_logged_although_the_next_replay_overwrites_it(step):
    def run(replays):
        seed()
        model = called = Replaying().to(DEVICE)
        if replays and DEVICE == "sim":
            model.reuses = True
        elif replays:
            called = torch.compile(model, mode="reduce-overhead")
        options = {"optimizers": torch.optim.SGD(model.parameters(), 0.1), "max_epochs": 2}
        trainer = ppx.Trainer(ppx.Handler(step=step), models=called, **options)
        evaluator = ppx.Evaluator(ppx.Handler(), called, loader=make_loader(8))
        trainer.extend(evaluator, trigger=(2, "iteration"))
        trainer.extend(ext.LogReport(), trigger=(2, "iteration"))
        trainer.run(make_loader())
        return read_log()

    torch.testing.assert_close(run(False), run(True), rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(DEVICE not in ("sim", "cuda"), reason="Only CUDA has cuDNN.")
def test_the_dropout_that_cudnn_draws_is_named_at_the_start(monkeypatch):
    def start(dropout):
        model = nn.ModuleDict({"encoder": nn.LSTM(4, 4, 2, dropout=dropout)})
        options = {"device": DEVICE, "extensions": [ext.Checkpoint()], "out_dir": str(dropout)}
        ppx.Trainer(lambda *_: None, models=model, optimizers={}, max_epochs=1, **options).run([0])

    if DEVICE == "sim":
        monkeypatch.setattr("torch.backends.cudnn.is_acceptable", lambda weight: not weight.is_cpu)
    start(0)
    with pytest.raises(ppx.InexactResumeWarning, match="dropout in encoder"):
        start(0.5)


def test_a_frozen_base_goes_from_the_device_straight_into_its_pack():
    model = nn.Sequential(nn.Linear(4, 1100), nn.Linear(1100, 1100).requires_grad_(False))
    expected = model[1].weight.detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"device": DEVICE, "max_epochs": 1, "extensions": [ext.Checkpoint()]}
    ppx.Trainer(lambda *_: None, models=model, optimizers=optimizer, **options).run([0])
    assert "__frozen__" in torch.load("result/checkpoints/iter_1.pt")["models"]["main"]["1.weight"]
    assert torch.equal(ppx.load_checkpoint("result")["models"]["main"]["1.weight"], expected)
