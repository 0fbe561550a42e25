"""LRScheduler, EarlyStopping and KeepBest."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import (
    Killed,
    assert_same,
    idle_trainer,
    kill_at,
    make_loader,
    make_model,
    make_trainer,
    read_log,
    weights,
)

SCHEDULERS = {
    "step": (lambda o: schedulers.StepLR(o, 1, 0.5), False),
    "multi": (lambda o: schedulers.MultiStepLR(o, [1, 2]), False),
    "numpy": (lambda o: schedulers.LambdaLR(o, lambda n: np.cos(n / 9)), False),
    "restarts": (lambda o: schedulers.CosineAnnealingWarmRestarts(o, 2), False),
    "sequence": (
        lambda o: schedulers.SequentialLR(
            o, [schedulers.LinearLR(o), schedulers.ExponentialLR(o, 0.5)], [1]
        ),
        False,
    ),
    "one-cycle": (lambda o: schedulers.OneCycleLR(o, 0.5, total_steps=18), True),
    "cyclic": (lambda o: schedulers.CyclicLR(o, 0.01, 0.2, 4), True),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_step_at_the_right_moments_and_resume_exactly(name):
    build, per_iteration = SCHEDULERS[name]

    def run(out_dir, *extensions):
        trainer = make_trainer(max_epochs=3, out_dir=out_dir, extensions=extensions)
        trainer.extend(ext.LRScheduler(build(trainer.optimizers["main"])))
        trainer.extend(ext.LogReport(), trigger=(1, "iteration"))
        trainer.extend(ext.Checkpoint(), trigger=(4, "iteration"))
        trainer.run(make_loader())
        return weights(trainer), read_log(f"{out_dir}/log.jsonl")

    optimizer, used = make_trainer().optimizers["main"], []
    scheduler = build(optimizer)
    for iteration in range(1, 19):
        used.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if per_iteration or iteration % 6 == 0:
            scheduler.step()
    straight = run("straight")
    assert [row["lr"] for row in straight[1]] == used
    with pytest.raises(Killed):
        run("killed", kill_at(10))
    torch.load("killed/checkpoints/iter_8.pt", weights_only=True)
    assert_same(run("killed"), straight)


@pytest.mark.parametrize(("every", "evaluations"), [((2, "epoch"), 2), ((1 / 3, "epoch"), 12)])
def test_plateau_steps_once_for_each_evaluation(every, evaluations):
    trainer = make_trainer(evaluate=every, max_epochs=4)
    scheduler = schedulers.ReduceLROnPlateau(trainer.optimizers["main"])
    trainer.extend(ext.LRScheduler(scheduler))
    trainer.run(make_loader())
    assert scheduler.last_epoch == evaluations


def test_a_scheduler_of_a_foreign_optimizer_is_refused():
    trainer = make_trainer()
    trainer.extend(ext.LRScheduler(schedulers.StepLR(make_trainer().optimizers["main"], 1)))
    with pytest.raises(ValueError, match="not one of this run's"):
        trainer.run(make_loader())


def scored(values, *extensions, priority=ppx.PRIORITY_WRITER):
    trainer = make_trainer(max_epochs=len(values), extensions=extensions)
    report = ext.observe_value("val/score", lambda manager: values[manager.epoch - 1])
    trainer.extend(report, priority=priority)
    trainer.extend(ext.Checkpoint())
    trainer.run(make_loader(8))
    return trainer


def test_early_stopping_counts_on_after_a_resume(capsys):
    values = [5, 1, 2, 3, 4, 5, 6, 7]
    with pytest.raises(Killed):
        scored(values, ext.EarlyStopping("val/score", "min", 3), kill_at(9))
    assert scored(values, ext.EarlyStopping("val/score", "min", 3)).epoch == 5
    assert scored(values, ext.EarlyStopping("val/score", "min", 3)).epoch == 5
    assert "Nothing to do at iteration 10: it stopped early" in capsys.readouterr().err
    assert scored(values, ext.EarlyStopping("val/score", "min", 4)).epoch == 6
    assert scored(values).epoch == 8


def test_a_watcher_sees_a_key_from_an_extension_of_lower_priority():
    assert scored([1, 2, 0, 0], ext.EarlyStopping("val/score", "max", 1), priority=0).epoch == 3


def record():
    return json.loads(Path("result/best/val_score/best.json").read_text())


def best_files():
    return sorted(path.name for path in Path("result/best/val_score").iterdir())


def test_a_nan_is_never_the_best():
    scored([math.nan, 0.5, 0.4, math.nan], ext.KeepBest("val/score", "min"))
    assert (record()["value"], record()["iteration"]) == (0.4, 6)
    assert best_files() == ["best.json", "iter_6.pt"]
    model = make_model()
    ppx.load_weights(model, "result/best")
    assert_same(model.state_dict(), torch.load("result/checkpoints/iter_6.pt")["models"]["main"])


def test_keep_best_survives_a_kill_between_its_file_and_the_next_checkpoint():
    values = [1, 3, 2, 5, 4, 0]

    def crash(manager):
        if manager.iteration == 8:
            manager.at_cut(kill_at(8))

    crash.priority = -60
    with pytest.raises(Killed):
        scored(values, ext.KeepBest("val/score", "max", keep=2), crash)
    assert record()["iteration"] == 8
    scored(values, ext.KeepBest("val/score", "max", keep=2))
    assert [item["value"] for item in record()["kept"]] == [5, 4]
    assert best_files() == ["best.json", "iter_10.pt", "iter_8.pt"]


def test_a_key_stays_text_in_a_folder_name():
    trainer = idle_trainer(extensions=[ext.observe_value("../../x", lambda manager: 1)])
    trainer.extend(ext.KeepBest("../../x", "min"))
    trainer.run([0])
    assert [path.parent.parent for path in Path().rglob("best.json")] == [Path("result/best")]


@pytest.mark.parametrize(
    "watcher", [lambda: ext.KeepBest("val/acc", "max"), lambda: ext.EarlyStopping("val/acc", "max")]
)
def test_a_key_that_never_appears_is_an_early_error(watcher):
    trainer = make_trainer(evaluate=(2, "epoch"), max_epochs=50, extensions=[watcher()])
    with pytest.raises(ValueError, match=r"'val/acc'.*'train/loss', 'val/accuracy', 'val/loss'"):
        trainer.run(make_loader())
    assert trainer.epoch == 2


def test_the_mode_is_never_guessed():
    with pytest.raises(TypeError, match="mode"):
        ext.KeepBest("val/loss")
    with pytest.raises(ValueError, match="'min', 'max'"):
        ext.EarlyStopping("val/loss", "auto")


def test_a_key_that_is_merely_late_is_no_error(capsys):
    def step(manager, batch):
        return {"fid": 1} if manager.iteration == 9 else None

    stopping = ext.EarlyStopping("train/fid", "min")
    idle_trainer(step, extensions=[stopping]).run(range(6))
    assert stopping.best == 1
    smoke = make_trainer(max_iterations=3)
    smoke.extend(lambda _: ppx.report({"val/loss": 1}), "score", (1, "epoch"), ppx.PRIORITY_WRITER)
    smoke.extend(ext.KeepBest("val/loss", "min"))
    smoke.run(make_loader())
    assert "before the turn of score at (1, 'epoch')" in capsys.readouterr().err


def test_set_ups_that_cannot_work_are_refused():
    trainer = make_trainer()
    optimizer = trainer.optimizers["main"]
    with pytest.raises(ValueError, match="key="):
        ext.LRScheduler(schedulers.ReduceLROnPlateau(optimizer, "max"))
    trainer.extend(ext.LRScheduler(schedulers.LambdaLR(optimizer, lambda step: step / 100)))
    with pytest.raises(ValueError, match="whole first epoch"):
        trainer.run(make_loader())
    trainer = make_trainer(evaluate=(4, "iteration"))
    trainer.extend(ext.KeepBest("val/loss", "min"), trigger=(1, "epoch"))
    with pytest.raises(ValueError, match="earlier weights"):
        trainer.run(make_loader())
