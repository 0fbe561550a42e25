"""The ways in which work was lost around the files themselves."""

import contextlib
import copy
import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import schedulefree
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.manager import progress
from ppx_hooks.storage import file_name
from tests.checkpoints.parts import flip, names, run
from tests.extensions.boards import read_board, steps
from tests.support import (
    Killed,
    assert_same,
    idle_trainer,
    kill_at,
    make_loader,
    make_model,
    make_trainer,
    read_log,
    seed,
    weights,
)


def test_by_default_it_saves_every_ten_minutes(monkeypatch):
    def step(manager, batch):
        now[0] += 61

    now = [0.0]
    for module in (progress, ppx.manager.loop, ppx.manager.schedule):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0], raising=False)
    trainer = idle_trainer(step, max_epochs=1, extensions=[ext.Checkpoint(None), kill_at(25)])
    with pytest.raises(Killed):
        trainer.run(range(10**9))
    assert names() == {"iter_10.pt", "iter_20.pt"}


# Starting anew.


def logged(resume, *more, epochs=2):
    parts = [ext.LogReport(), ext.TensorBoard(), *more]
    return run(*parts, checkpoint=ext.Checkpoint(resume=resume), epochs=epochs, evaluate=True)


def test_fresh_sets_the_old_run_aside():
    old, rows = weights(logged(True, ext.KeepBest("val/loss", "min"), epochs=3)), read_log()
    for number in (1, 2):
        assert not logged("fresh", epochs=1).manager.resumed
        assert f"old{number}" in names()
    assert names() == {"iter_6.pt", "old1", "old2"}
    assert (read_log(), read_log("result/log.jsonl.old1")) == (rows[:1], rows)
    assert names("result/best") == {"val_loss.old1"}
    assert steps(read_board(), "train/loss") == [6]
    assert_same(ppx.load_checkpoint("result/checkpoints/old1")["models"]["main"], old)
    assert_same(weights(logged(True, epochs=3)), old)


def test_folds_that_start_fresh_may_differ_in_anything():
    for size in (24, 12, 8):
        trainer = run(checkpoint=ext.Checkpoint(resume="fresh"), loader=make_loader(size), epochs=1)
        assert trainer.iteration == size // 4


@pytest.mark.parametrize(
    ("job", "count"),
    [
        ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    ],
)
def test_a_fresh_run_goes_on_when_its_scheduler_restarts_it(monkeypatch, job, count):
    def resumes(name, restarts):
        monkeypatch.setenv(job, name)
        monkeypatch.setenv(count, str(restarts))
        seen = []
        with pytest.raises(Killed):
            logged("fresh", lambda manager: seen.append(manager.resumed), kill_at(8))
        return seen[0]

    lives = [("a", 0), ("a", 1), ("a", 2), ("b", 1), ("b", 1)]
    assert [resumes(*life) for life in lives] == [False, True, True, False, False]


def test_a_folder_that_is_named_fresh_is_given_as_a_path():
    run(out_dir="fresh", epochs=1)
    assert run(checkpoint=ext.Checkpoint(resume=Path("fresh"))).manager.resumed


def test_start_from_weights_or_an_epoch():
    source = run(out_dir="source", checkpoint=ext.Checkpoint(None, suffix="_a"))
    start = ppx.StartFrom("source", epoch=1, suffix="_a")
    assert_same(weights(run(checkpoint=ext.Checkpoint(resume=start))), weights(source))
    start = ppx.StartFrom("result", weights_only=True)
    tuned = idle_trainer(out_dir="tuned", extensions=[ext.Checkpoint(resume=start)])
    tuned.run([0])
    assert tuned.iteration == 2
    assert_same(weights(tuned), weights(source))


def test_a_loop_of_ones_own_sees_the_restored_counters_before_it_starts():
    def loop(until):
        seed()
        model = make_model()
        manager = ppx.ExtensionsManager(model, [], 4, iters_per_epoch=1)
        manager.extend(ext.LogReport())
        manager.extend(ext.Checkpoint())
        with manager:
            for epoch in range(manager.epoch, until):
                with manager.run_iteration():
                    ppx.report({"x": epoch})

    loop(2), loop(4)
    assert [row["x"] for row in read_log()] == [0, 1, 2, 3]
    assert names("result") == {"checkpoints", "log.jsonl", "run.json", "status.json"}


def test_a_checkpoint_that_serves_one_loop_after_another_looks_into_each_ones_folder():
    checkpoint, starts = ext.Checkpoint(), []
    for out_dir in ("a", "b"):
        manager = ppx.ExtensionsManager(make_model(), [], 2, iters_per_epoch=1, out_dir=out_dir)
        manager.extend(checkpoint)
        starts.append(manager.epoch)
        while not manager.stop_trigger:
            with manager.run_iteration():
                pass
    assert (starts, names("b/checkpoints")) == ([0, 0], {"iter_1.pt", "iter_2.pt"})


def test_a_later_save_of_an_iteration_replaces_the_earlier():
    def save_twice(manager):
        if manager.iteration == 6:
            checkpoint.save(manager)
            manager.models["main"][0].bias.data.fill_(7)
            checkpoint.save(manager)

    checkpoint = ext.Checkpoint(keep=2)
    run(lambda manager: manager.at_cut(save_twice), checkpoint=checkpoint, epochs=2)
    assert names() == {"iter_6.pt", "iter_12.pt"}
    assert ppx.load_checkpoint("result/checkpoints/iter_6.pt")["models"]["main"]["0.bias"][0] == 7


# Optimizers that have gone bad.


def optimized(make, batches, model=None):
    seed()
    model = model or make_model(0)
    trainer = ppx.Trainer(
        ppx.Handler(F.cross_entropy),
        models=model,
        optimizers=make(model.parameters()),
        max_epochs=1,
    )
    trainer.extend(ext.Checkpoint(keep=1), trigger=(2, "iteration"))
    trainer.run(batches)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad])
@pytest.mark.parametrize("at", [0, 3])
def test_an_infinite_optimizer_state_never_replaces_a_good_checkpoint(kind, at):
    batches = list(make_loader())
    batches[at][0] *= 1e25
    with pytest.raises(FloatingPointError, match="of optimizer 'main' holds inf"):
        optimized(kind, batches)
    assert names() == ({"iter_2.pt"} if at else set())


def test_an_infinite_running_variance_never_replaces_a_good_checkpoint():
    batches = list(make_loader())
    batches[3][0][0] *= 1e25
    with pytest.raises(FloatingPointError, match=r"'0\.running_var' of model 'main' holds inf"):
        optimized(torch.optim.Adam, batches, nn.Sequential(nn.BatchNorm1d(4), make_model(0)))
    assert names() == {"iter_2.pt"}


def test_infinities_that_an_optimizer_has_by_design_are_saved():
    class Patient(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0].setdefault("limit", float("inf"))
            for p in self.param_groups[0]["params"]:
                self.state[p].setdefault("least", torch.full_like(p, torch.inf))
                self.state[p]["master"] = p.detach().clone()

    model = make_model(0)
    model.mask = nn.Parameter(torch.tensor([0, -torch.inf]))
    optimized(Patient, make_loader(), model)
    assert names() == {"iter_6.pt"}


# Logs.

EDITS = {
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "CR": lambda text: text.replace(b"\n", b"\r"),
    "BOM": lambda text: b"\xef\xbb\xbf" + text,
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n \n"),
    "no last newline": lambda text: text.rstrip(),
    "other spaces": lambda text: text.replace(b": ", b":").replace(b"}", b"}\t"),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("crash", [13, 17])
def test_a_log_that_an_editor_has_saved_goes_on(edit, crash):
    def train(*more, out_dir="result"):
        trainer = make_trainer(max_epochs=3, out_dir=out_dir, extensions=[ext.Checkpoint(), *more])
        trainer.extend(log := ext.LogReport(), trigger=(2, "iteration"))
        trainer.run(make_loader())
        return log

    with pytest.raises(Killed):
        train(kill_at(crash))
    path = Path("result/log.jsonl")
    path.write_bytes(edit(path.read_bytes()))
    log = train()
    train(out_dir="straight")
    assert read_log() == read_log("straight/log.jsonl")
    assert names("result") == {"checkpoints", "log.jsonl", "run.json", "status.json"}
    path.write_bytes(edit(path.read_bytes()))
    assert len(log.log) == 9


@pytest.mark.parametrize("name", ["log.jsonl", "tfevents", "plot.png.jsonl"])
@pytest.mark.parametrize("lasting", [False, True])
def test_a_row_whose_write_fails_half_way_is_written_once(monkeypatch, name, lasting):
    class Failing:
        def __init__(self, file):
            self.file, self.tell = file, file.tell

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

        def write(self, data):
            self.file.write(data[: len(data) // 2])
            fail()

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    def break_the_disk(manager):
        def opening(path, mode="r", real=Path.open, **options):
            file = real(path, mode, **options)
            return Failing(file) if name in path.name and mode == "ab" else file

        if manager.iteration == 9:
            broken.setattr(Path, "open", opening)
            if lasting:
                broken.setattr(os, "truncate", fail)

    def train(*more):
        trainer = make_trainer(extensions=[ext.Checkpoint(), *more])
        for log in (ext.LogReport(), ext.TensorBoard(), plot := ext.PlotReport()):
            trainer.extend(log, trigger=(2, "iteration"))
        monkeypatch.setattr("ppx_hooks.extensions.logs.plot_report.picture_of", lambda *_: b"")
        trainer.run(make_loader())
        return plot

    with pytest.raises(OSError, match="Input/output"), monkeypatch.context() as broken:
        train(break_the_disk)
    assert "iter_10.pt" in names()
    plot, expected = train(), [2, 4, 6, 8, 10, 12]
    assert [row["iteration"] for row in read_log()] == expected
    assert steps(read_board(), "train/loss") == expected
    assert plot.curves["train/loss"].arrays()[0].tolist() == expected


def test_everything_goes_back_on_a_roll_back():
    def at_cut(manager):
        if manager.iteration == 4 and not kept:
            kept.append(copy.deepcopy(manager.state_dict()))
        if manager.iteration == 13 and len(kept) == 1:
            kept.append(None)
            manager.load_state_dict(kept[0])
            assert [item["iteration"] for item in best.kept] == []
            assert not Path("result/best/falling/best.json").exists()

    def step(manager, batch):
        ppx.report({"falling": -manager.iteration - 100 * (len(kept) == 1)})

    kept, best, plot = [], ext.KeepBest("falling", "min"), ext.PlotReport("falling")
    trainer = idle_trainer(step, max_iterations=14, extensions=[lambda m: m.at_cut(at_cut)])
    for part in (ext.LogReport(), ext.TensorBoard(), plot, best):
        trainer.extend(part, trigger=(2, "iteration"))
    trainer.extend(ext.Checkpoint(keep=2), trigger=(3, "iteration"))
    trainer.run(range(99))
    expected = list(range(2, 15, 2))
    assert [row["iteration"] for row in read_log()] == expected
    assert min(row["falling"] for row in read_log()) > -100
    assert steps(read_board(), "falling") == expected
    assert plot.curves["falling"].arrays()[0].tolist() == expected
    assert names() == {"iter_12.pt", "iter_14.pt", "iter_9.pt.old1", "iter_12.pt.old1"}
    assert names("result/best/falling") == {"best.json", "iter_14.pt", "iter_12.pt.old1"}
    assert best.kept[0]["value"] > -100


# The best.


def best_record(key="val/loss"):
    return json.loads(Path("result/best", file_name(key), "best.json").read_text())


@pytest.mark.parametrize("key", ["验证集损失" * 6, "é" * 42, "k" * 999])
def test_a_long_key(key):
    def train(epochs, resume=True):
        parts = [ext.KeepBest(key, "min"), ext.Checkpoint(resume=resume)]
        step = lambda manager, _: ppx.report({key: abs(manager.iteration - 1)})  # noqa: E731
        idle_trainer(step, max_epochs=epochs, extensions=parts).run([0])

    train(3), train(5)
    assert (best_record(key)["key"], best_record(key)["iteration"]) == (key, 2)
    train(1, "fresh")
    assert ppx.load_checkpoint("result/best")["iteration"] == 1


def test_folders_of_the_first_format_keep_their_names():
    assert file_name("val/损失") == "val_%E6%8D%9F%E5%A4%B1"
    assert file_name("失" * 28) == "%E5%A4%B1" * 28


@pytest.mark.parametrize(("harm", "word"), [(flip, "damaged"), (Path.unlink, "missing")])
def test_a_damaged_best_is_named_at_the_resume(capsys, harm, word):
    def train():
        run(ext.KeepBest("val/loss", "min", keep=2), evaluate=True)

    train()
    first, second = best_record()["kept"]
    harm(Path("result/best/val_loss", first["file"]))
    train()
    assert f"{first['file']} is {word}" in capsys.readouterr().err
    assert best_record()["kept"] == [second]


def test_values_of_another_basis_are_never_compared(capsys):
    def train(epochs, basis, value):
        def evaluate(manager):
            ppx.report({"val/loss": value})

        evaluate.validation_basis = lambda: ("val", basis)
        trainer = idle_trainer(max_epochs=epochs, extensions=[ext.KeepBest("val/loss", "min")])
        trainer.extend(evaluate, priority=300)
        trainer.extend(ext.Checkpoint())
        trainer.run([0])
        return best_record()["value"]

    lives = [(1, "trial", 0.0), (2, "real", 5.0), (3, "real", 6.0), (4, "real", 4.0)]
    assert [train(*life) for life in lives] == [0, 5, 5, 4]
    assert "other validation data: renamed val_loss.old1" in capsys.readouterr().err


def test_a_trial_never_stays_the_best_and_unseeded_augmentation_is_no_other_data():
    class Augmented(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            inputs, target = super().__getitem__(index)
            return inputs + np.random.default_rng().normal(scale=1e-3), target

    def train(epochs, **options):
        parts = [ext.KeepBest("val/loss", "min", keep=9), ext.Checkpoint()]
        trainer = make_trainer(max_epochs=epochs, evaluate=True, extensions=parts)
        data = torch.utils.data.DataLoader(Augmented(*make_loader(10).dataset.tensors), 4)
        trainer.run(make_loader(), data, **options)
        return sorted(item["epoch"] for item in best_record()["kept"])

    assert [train(1, eval_len=1), train(2), train(3)] == [[1], [2], [2, 3]]


def test_a_best_and_a_checkpoint_of_one_cut_take_one_state_and_swap_no_weights(monkeypatch):
    class Counter:
        states = 0

        def state_dict(self):
            self.states += 1

        def load_state_dict(self, state):
            pass

    counter, parts = Counter(), [ext.EMA(), ext.KeepBest("train/loss", "min"), ext.Checkpoint()]
    trainer = make_trainer(max_iterations=1, state_objects={"counter": counter}, extensions=parts)
    monkeypatch.setattr(ppx.ExtensionsManager, "evaluating", None)
    trainer.run(make_loader())
    assert counter.states == 1
    assert "training_models" in ppx.load_checkpoint("result/best")


def test_the_closing_evaluation_can_be_the_best():
    parts = [ext.KeepBest("val/loss", "min", keep=2), ext.Checkpoint()]
    make_trainer(max_iterations=8, evaluate=True, extensions=parts).run(make_loader())
    assert names("result/best/val_loss") == {"best.json", "iter_6.pt", "iter_8.pt"}


def test_a_value_from_the_end_of_the_run_is_kept():
    trainer = make_trainer(max_iterations=8, extensions=[ext.KeepBest("val/loss", "min")])
    score = lambda manager: ppx.report({"val/loss": 1 / manager.iteration})  # noqa: E731
    trainer.extend(score, trigger=ppx.triggers.On("after_train") | (1, "epoch"), priority=300)
    trainer.run(make_loader())
    assert names("result/best/val_loss") == {"best.json", "iter_8.pt"}
    assert_same(ppx.load_checkpoint("result/best")["models"]["main"], weights(trainer))


@pytest.mark.parametrize("how", ["EMA", "EMA and a context", "schedule-free"])
def test_the_best_file_holds_the_weights_that_were_scored(how):
    def train(out_dir, epochs, resume=True):
        seed()
        model, handler = make_model(), ppx.Handler(F.cross_entropy)
        kind = torch.optim.AdamW if "EMA" in how else schedulefree.AdamWScheduleFree
        parts = [ext.KeepBest("val/loss", "min"), ext.Checkpoint(resume=resume)]
        trainer = ppx.Trainer(
            handler,
            models=model,
            optimizers=kind(model.parameters(), lr=0.05),
            evaluator=ppx.Evaluator(handler, model, loader=make_loader()),
            extensions=parts + [ext.EMA(0.9)] * ("EMA" in how),
            max_epochs=epochs,
            out_dir=out_dir,
        )
        if "context" in how:  # It does not say what it replaces, so the models are looked at.
            trainer.manager.evaluation_contexts.append(contextlib.nullcontext)
        trainer.run(make_loader())
        return weights(trainer)

    train("result", 2)
    ppx.load_weights(model := make_model().eval(), "result/best")
    inputs, targets = make_loader().dataset.tensors
    assert F.cross_entropy(model(inputs), targets).item() == pytest.approx(best_record()["value"])
    shutil.rmtree("result/checkpoints")
    assert_same(train("from_best", 3, "result/best"), train("straight", 3))
