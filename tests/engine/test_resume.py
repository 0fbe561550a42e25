"""A script of ppe gains exact resume."""

import pytest
import pytorch_pfn_extras as ppe
import torch

import ppx_hooks as ppx
from tests.engine.scripts import (
    assert_same_run,
    assert_same_training,
    build,
    extensions,
    firings,
    make_parts,
    run,
    triggers,
)
from tests.support import Killed, kill_at, make_dataset

SAVERS = {
    "snapshot": lambda: extensions.snapshot(autoload=True, n_retains=1),
    "Checkpoint": lambda: ppx.extensions.Checkpoint(background=False),
}


class Phased(ppe.handler.Logic):
    """Has state of its own, state that it derives from the epoch, and work at an epoch's end."""

    begun = 0

    def train_epoch_begin(self, models, epoch, loader):
        super().train_epoch_begin(models, epoch, loader)
        self.begun += 1
        self.noise = 0.1 * epoch
        models["main"].body[3].train(epoch != 1)

    def train_step(self, models, optimizers, batch_idx, batch):
        x = batch[0] + self.noise * torch.randn(4) + 0.01 * self.begun * batch_idx
        return super().train_step(models, optimizers, batch_idx, [x, batch[1]])

    def train_epoch_end(self, models, epoch):
        super().train_epoch_end(models, epoch)
        models["main"].body[0].weight.data *= 0.9

    def state_dict(self):
        return {"begun": self.begun}

    def load_state_dict(self, state):
        self.begun = state["begun"]


def script(saver, killed_at=None, engine=ppx.engine, **arguments):
    def extend(trainer, model, optimizer):
        trainer.extend(extensions.LRScheduler(torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)))
        trainer.extend(SAVERS[saver](), trigger=(2, "iteration"))
        trainer.extend(kill_at(killed_at))
        trainer.extend(lambda _: model.body[1].eval(), trigger=(7, "iteration"))
        return firings(trainer, (1, "iteration"))

    return run(build(engine, extend, **arguments))


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("killed_at", [3, 7, 9, 17])
def test_a_killed_run_ends_as_the_straight_run_of_ppe(saver, killed_at):
    straight = script("snapshot", engine=ppe.engine, logic=Phased())
    with pytest.raises(Killed):
        script(saver, killed_at, logic=Phased())
    resumed = script(saver, logic=Phased())
    assert resumed.result[0] == killed_at
    assert_same_run(straight, resumed)


class Accumulating(ppe.handler.Logic):
    def train_step(self, models, optimizers, batch_idx, batch):
        outputs = models["main"](*batch)
        outputs["loss"].backward()
        return outputs

    def train_step_optimizers(self, models, optimizers, batch_idx):
        if batch_idx % 3 == 2:
            optimizers["main"].step()
            optimizers["main"].zero_grad()


@pytest.mark.parametrize("saver", SAVERS)
def test_gradients_that_a_logic_accumulates_are_saved(saver):
    with pytest.raises(Killed):
        script(saver, 9, logic=Accumulating())
    straight = script("snapshot", engine=ppe.engine, logic=Accumulating())
    assert_same_run(straight, script(saver, logic=Accumulating()))


def test_gradients_that_were_applied_are_not_saved():
    assert script("snapshot").state_dict()["extensions"]["ppe_gradients"]["extension"] == {}


def test_ppe_itself_does_not_resume_exactly():
    straight = script("snapshot", engine=ppe.engine, out_dir="straight")
    with pytest.raises(Killed):
        script("snapshot", 9, ppe.engine)
    with pytest.raises(AssertionError):
        assert_same_training(straight, script("snapshot", engine=ppe.engine))


@pytest.mark.parametrize("saver", SAVERS)
def test_early_stopping_keeps_its_count(saver):
    def stopping():
        trigger = triggers.EarlyStoppingTrigger((4, "iteration"), "train/loss", patience=2)
        return {"stop_trigger": trigger}

    straight = script("snapshot", engine=ppe.engine, **stopping())
    with pytest.raises(Killed):
        script(saver, straight.iteration - 1, **stopping())
    assert_same_training(straight, script(saver, **stopping()))
    assert script(saver, **stopping()).result == []


def test_raising_the_limit_of_early_stopping_continues():
    for limit in (1, 2):
        trigger = triggers.EarlyStoppingTrigger(monitor="val/loss", max_trigger=(limit, "epoch"))
        assert script("Checkpoint", stop_trigger=trigger).epoch == limit


def test_the_scaler_is_saved(monkeypatch):
    monkeypatch.setattr(ppe.runtime._autocast, "_cuda_amp_available", True)  # Or ppe refuses.

    def scaled(killed_at=None):
        scaler = torch.amp.GradScaler("cpu", init_scale=1, growth_interval=3)
        script("Checkpoint", killed_at, logic=ppe.handler.Logic(options={"grad_scaler": scaler}))
        return scaler.get_scale()

    with pytest.raises(Killed):
        scaled(9)
    assert scaled() == 2**6


def test_the_state_of_a_run_that_stopped_within_an_epoch_goes_on_in_train_mode():
    stopped = run(build(ppx.engine, stop_trigger=(8, "iteration")))
    assert not stopped.models["main"].training
    state = stopped.state_dict()
    resumed = build(ppx.engine)
    resumed.load_state_dict(state)
    assert_same_run(run(resumed), run(build(ppe.engine)))


def test_what_the_logic_tells_the_data_holds_after_a_resume():
    class Data(torch.utils.data.Subset):
        def __getitems__(self, indices):
            return [(x * self.scale, t) for x, t in super().__getitems__(indices)]

    class Curriculum(ppe.handler.Logic):
        def train_epoch_begin(self, models, epoch, loader):
            super().train_epoch_begin(models, epoch, loader)
            loader.dataset.scale = 1 + epoch

    def train(engine, *more):
        trainer = engine.create_trainer(*make_parts(), 2, logic=Curriculum(), extensions=more)
        trainer.run(torch.utils.data.DataLoader(Data(make_dataset(), range(24)), 4, shuffle=True))
        return trainer

    def saver():
        return ppx.ExtensionEntry(SAVERS["Checkpoint"](), trigger=(4, "iteration"))

    with pytest.raises(Killed):
        train(ppx.engine, saver(), kill_at(10))
    assert_same_training(train(ppx.engine, saver()), train(ppe.engine))
