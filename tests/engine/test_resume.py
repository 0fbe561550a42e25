"""A script of ppe gains exact resume."""

import copy
from pathlib import Path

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
from tests.support import Killed, assert_same, idle_trainer, kill_at, make_dataset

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
    snapshots = list(Path(script("snapshot").manager.out).glob("snapshot_*"))
    assert snapshots
    assert [torch.load(path)["gradients"] for path in snapshots] == [{}] * len(snapshots)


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


class DrawsForEachEpoch(ppe.handler.Logic):
    def train_epoch_begin(self, models, epoch, loader):
        super().train_epoch_begin(models, epoch, loader)
        self.scale = torch.rand(())

    def train_step(self, models, optimizers, batch_idx, batch):
        return super().train_step(models, optimizers, batch_idx, [batch[0] * self.scale, batch[1]])


class HalvesTheRate(ppe.handler.Handler):
    def train_epoch_begin(self, trainer, loader):
        super().train_epoch_begin(trainer, loader)
        trainer.optimizers["main"].param_groups[0]["lr"] /= 2


class StepsFirst(Accumulating):
    def train_step(self, models, optimizers, batch_idx, batch):
        super().train_step_optimizers(models, optimizers, 2)
        return super().train_step(models, optimizers, batch_idx, batch)

    def train_step_optimizers(self, models, optimizers, batch_idx):
        pass


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"logic": DrawsForEachEpoch()},
        lambda: {"handler_class": HalvesTheRate},
        lambda: {"logic": StepsFirst()},
    ],
)
def test_what_a_handler_does_out_of_turn_is_done_once(arguments):
    straight = script("Checkpoint", out_dir="straight", **arguments())
    with pytest.raises(Killed):
        script("Checkpoint", 9, **arguments())
    assert_same_training(straight, script("Checkpoint", **arguments()))


def test_a_scheduler_waits_for_the_first_step_only_once():
    def extend(trainer, model, optimizer):
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        waiting = {"trigger": (1, "iteration"), "wait_for_first_optimizer_step": True}
        trainer.extend(extensions.LRScheduler(scheduler, **waiting))
        trainer.extend(SAVERS["Checkpoint"]())

    straight = run(build(ppx.engine, extend, 2, logic=Accumulating(), out_dir="straight"))
    run(build(ppx.engine, extend, 1, logic=Accumulating()))
    assert_same_training(straight, run(build(ppx.engine, extend, 2, logic=Accumulating())))


def test_early_stopping_keeps_its_count_under_our_trainer_too():
    def train(*more):
        trigger = triggers.EarlyStoppingTrigger(monitor="train/x", patience=3)
        options = {"stop_trigger": trigger, "extensions": [ppx.extensions.Checkpoint(), *more]}
        trainer = idle_trainer(lambda manager, _: {"x": manager.epoch}, **options)
        trainer.run(range(2))
        return trainer.epoch

    with pytest.raises(Killed):
        train(kill_at(7))
    assert train() == 4


@pytest.mark.filterwarnings(r"ignore:\s*Use of uninitialized")
def test_lazy_layers_of_ppe_load_before_their_first_call():
    def lazy():
        torch.manual_seed(0)
        return torch.nn.Sequential(ppe.nn.LazyLinear(None, 3), ppe.nn.LazyBatchNorm1d(None))

    def train():
        model = lazy()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        handler = ppx.Handler(torch.nn.functional.cross_entropy)
        trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=1)
        trainer.extend(ppx.extensions.Checkpoint())
        trainer.run([make_dataset().tensors])
        return model.state_dict()

    saved, model = train(), lazy()
    assert_same(train(), saved)
    ppx.load_weights(model, "result")
    assert_same(model.state_dict(), saved)


def test_method_hooks_get_the_outputs_of_a_logic():
    right = ppx.hooks.AccuracyHook(lambda output, label: (output["class"] == label).sum())
    model, optimizer = make_parts()
    options = {"evaluator": ppx.engine.create_evaluator(model), "extensions": [right]}
    trainer = ppx.engine.create_trainer(model, optimizer, 1, **options)
    trainer.extend(ppx.hooks.LossHook())
    trainer.run([make_dataset().tensors], [make_dataset().tensors])
    assert [set(part) for part in trainer.states["metrics"].values()] == [{"accuracy", "loss"}] * 2


def test_a_run_of_ppes_handler_can_be_rolled_back_into_an_earlier_epoch():
    class Scaling(ppe.handler.Logic):
        def train_epoch_begin(self, models, epoch, loader):
            super().train_epoch_begin(models, epoch, loader)
            self.scale = 1 + epoch

        def train_step(self, models, optimizers, batch_idx, batch):
            return super().train_step(
                models, optimizers, batch_idx, [batch[0] * self.scale, batch[1]]
            )

    def rolled(back_at):
        saved = []

        def at_cut(manager):
            if manager.iteration == 3 and not saved:
                saved.extend([copy.deepcopy(manager.state_dict()), None])
            elif manager.iteration == back_at and len(saved) == 2:
                manager.load_state_dict(saved.pop(0))

        trainer = build(ppx.engine, logic=Scaling(), out_dir=str(back_at))
        trainer.extend(lambda manager: manager.at_cut(at_cut))
        return run(trainer)

    assert_same_run(rolled(9), rolled(None))
