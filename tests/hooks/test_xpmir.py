import pytest
import torch
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks import hooks
from ppx_hooks.manager.manager import lifecycle_of
from tests.support import (
    Killed,
    assert_same,
    idle_trainer,
    kill_at,
    make_loader,
    make_trainer,
    weights,
)


class Notes:
    def __init__(self):
        self.notes = []

    def before(self, context):
        self.notes.append(("before", context.event, context.iteration))

    def after(self, context):
        self.notes.append(("after", context.event, context.iteration))


AT_INIT = [("before", "before_init", 0), ("after", "after_init", 0)]
AT_STEP = [("before", "before_train_iter", 0), ("after", "after_train_iter", 1)]


@pytest.mark.parametrize(
    ("bases", "expected"),
    [
        ([hooks.InitializationHook], AT_INIT),
        ([hooks.InitializationTrainingHook], AT_INIT),
        ([hooks.StepTrainingHook], AT_STEP),
        ([hooks.InitializationTrainingHook, hooks.StepTrainingHook], AT_INIT + AT_STEP),
    ],
)
def test_before_and_after(bases, expected):
    hook = type("Mine", (Notes, *bases), {})()
    idle_trainer(max_epochs=1, extensions=[hook]).run([0])
    assert hook.notes == expected


def test_the_family_and_its_empty_members():
    assert issubclass(hooks.InitializationTrainingHook, hooks.TrainingHook)
    assert issubclass(hooks.DistributedHook, hooks.InitializationHook)
    kinds = hooks.Hook, hooks.TrainingHook, hooks.InitializationHook, hooks.StepTrainingHook
    assert all(issubclass(kind, hooks.Hook) for kind in kinds)
    trainer = idle_trainer(extensions=[kind() for kind in kinds])
    trainer.run([0])
    assert not any(entry.methods or entry.call for entry in trainer.manager.entries)


def test_a_hook_that_initialises_weights_does_not_undo_a_resume():
    class Fill(hooks.InitializationHook):
        def after(self, context):
            nn.init.constant_(context.models["main"][0].weight, 0.1)

    def run(out, *more):
        trainer = make_trainer(out_dir=out, extensions=[Fill(), ext.Checkpoint(), *more])
        trainer.run(make_loader())
        return weights(trainer)

    with pytest.raises(Killed):
        run("killed", kill_at(8))
    assert_same(run("killed"), run("straight"))


class Tower(nn.Module, hooks.DistributableModel):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 3)

    def distribute_models(self, update):
        self.encoder = self.updated = update(self.encoder)


def test_update_gives_the_module_itself_in_one_process():
    model = Tower()
    encoder = model.encoder
    trainer = ppx.Trainer(lambda *_: None, models=model, optimizers={}, max_epochs=1, device="cpu")
    trainer.extend(hooks.DistributedHook(models=[model]))
    trainer.run([0])
    assert model.updated is encoder


def test_the_options_of_distribute_hold_in_one_process_too():
    with torch.device("meta"):
        model = Tower()
    hook = hooks.DistributedHook(models=[model], init=lambda m: nn.init.ones_(m.encoder.bias))
    ppx.Trainer(lambda *_: None, models=model, optimizers={}, max_epochs=1, extensions=[hook]).run(
        [0]
    )
    assert model.encoder.bias.tolist() == [1, 1, 1]


def test_update_gives_data_parallel_with_several_gpus(monkeypatch):
    model = Tower()
    encoder = model.encoder
    manager = ppx.ExtensionsManager(model, {}, 1, iters_per_epoch=1)
    manager.extend(hooks.DistributedHook(models=[model]))

    components = lifecycle_of(manager).parts.components

    def pretend(manager):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        components.device = torch.device("cuda")

    manager.extend(pretend, trigger=ppx.triggers.On("after_init"))
    manager.extend(
        lambda m: setattr(components, "device", torch.device("cpu")),
        trigger=ppx.triggers.On("after_init"),
        priority=0,
        phase="last",
    )
    manager.start()
    assert isinstance(model.updated, nn.DataParallel)
    assert model.updated.module is encoder
    assert "encoder.weight" in manager.state_dict()["models"]["main"]


def test_wrong_arguments():
    with pytest.raises(TypeError, match="no distribute_models"):
        hooks.DistributedHook(models=[nn.Linear(1, 1)])
    with pytest.raises(TypeError, match="abstract"):
        hooks.DistributableModel()
    with pytest.raises(TypeError, match="Nothing would call"):
        idle_trainer(extensions=[type("Mine", (Notes, hooks.TrainingHook), {})()])
    with pytest.raises(TypeError, match=r"Mine.after must take \(self, context\)"):
        idle_trainer(extensions=[type("Mine", (hooks.StepTrainingHook,), {"after": lambda _: 0})()])
