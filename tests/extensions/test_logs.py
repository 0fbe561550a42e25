import io
import json
import math
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.triggers import On
from tests.support import Killed, idle_trainer, kill_at, make_loader, make_trainer, read_log


def logged(step, data, trigger=(1, "epoch"), **options):
    trainer = idle_trainer(step, **{"max_epochs": 1} | options)
    trainer.extend(ext.LogReport(), trigger=trigger)
    trainer.run(data)
    return read_log()


def echo(manager, batch):
    return {"x": batch}


def test_each_row_is_the_mean_of_its_window_and_the_last_is_partial():
    rows = logged(echo, range(250), (100, "iteration"))
    assert [(r["iteration"], r["train/x"]) for r in rows] == [
        (100, 49.5),
        (200, 149.5),
        (250, 224.5),
    ]
    assert list(read_log(timed=True)[0]) == ["epoch", "iteration", "train/x", "elapsed_time"]


def test_means_are_weighted_by_the_batch_or_by_a_given_count():
    def step(manager, batch):
        return {"x": batch.mean(), "y": (batch.mean(), 1)}

    (row,) = logged(step, [torch.zeros(3), torch.full((1,), 8.0)])
    assert (row["train/x"], row["train/y"]) == (2, 4)


@pytest.mark.parametrize(
    "value",
    [
        *(torch.tensor(2.0).bfloat16(), torch.full((1,), 2.0), torch.tensor(2), torch.tensor([2])),
        *((torch.tensor(2), torch.tensor(3)), np.float16(2), np.array([2]), lambda: 2),
    ],
)
def test_any_scalar_is_counted_in_full_precision(value):
    def step(manager, batch):
        return {"x": value, "text": "left out", "image": torch.ones(2, 2)}

    assert logged(step, range(1000)) == [{"epoch": 1, "iteration": 1000, "train/x": 2.0}]


def test_a_tensor_that_changes_later_is_logged_as_it_was():
    counter = torch.zeros(())
    assert logged(lambda manager, batch: {"x": counter.add_(1)}, range(3))[0]["train/x"] == 2


def test_a_log_with_nan_is_still_json():
    trainer, log = idle_trainer(echo, max_epochs=1), ext.LogReport()
    trainer.extend(log, trigger=(1, "iteration"))
    trainer.run([math.nan, -math.inf])
    for line in Path("result/log.jsonl").read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    assert math.isnan(log.log[0]["train/x"])
    assert log.log[1]["train/x"] == -math.inf


def test_two_logs_never_share_a_file():
    trainer = idle_trainer(echo, extensions=[ext.LogReport()])
    trainer.extend(ext.LogReport(), trigger=(1, "iteration"))
    trainer.run(range(3))
    logs = [e.name for e in trainer.manager.entries if isinstance(e.extension, ext.LogReport)]
    assert logs == ["LogReport", "LogReport_1"]
    assert (len(read_log()), len(read_log("result/log_1.jsonl"))) == (2, 6)
    with pytest.raises(ValueError, match="both write"):
        idle_trainer(extensions=[ext.LogReport(), ext.LogReport(filename="log.jsonl")]).run([0])


def test_a_new_run_keeps_the_old_log_aside():
    first = logged(echo, [1])
    assert logged(echo, [2])[0]["train/x"] == 2
    assert read_log("result/log.jsonl.old1") == first


def test_saved_at_16_and_killed_at_22_logs_each_step_once():
    def run(*extensions):
        trainer = idle_trainer(echo, max_epochs=1, extensions=extensions)
        trainer.extend(ext.LogReport(), trigger=(1, "iteration"))
        trainer.extend(ext.Checkpoint(), trigger=(16, "iteration"))
        trainer.run(range(30))

    with pytest.raises(Killed):
        run(kill_at(22))
    with open("result/log.jsonl", "a") as file:
        file.write('{"epoch": 0, "iter')
    run()
    rows = read_log(timed=True)
    assert [row["iteration"] for row in rows] == list(range(1, 31))
    assert [row["elapsed_time"] for row in rows] == sorted(row["elapsed_time"] for row in rows)


def test_raising_the_limit_gives_the_log_of_the_longer_run():
    def run(limit, out_dir):
        trainer = idle_trainer(echo, max_iterations=limit, out_dir=out_dir)
        trainer.extend(ext.LogReport(), trigger=(4, "iteration"))
        trainer.extend(ext.Checkpoint())
        trainer.run(range(30))
        return Path(out_dir, "log.jsonl").read_text()

    assert run(6, "short") == run(6, "short")
    run(10, "short"), run(10, "long")
    assert read_log("short/log.jsonl") == read_log("long/log.jsonl")


def test_an_evaluation_before_training_gets_its_own_row():
    trainer = make_trainer(evaluate=On("before_train") | (1, "epoch"), extensions=[ext.LogReport()])
    trainer.run(make_loader())
    rows = read_log()
    assert [row["iteration"] for row in rows] == [0, 6, 12]
    assert rows[-1]["val/loss"] == trainer.manager.observation["val/loss"]


def test_a_value_reported_after_the_log_is_not_lost():
    trainer = idle_trainer(max_epochs=1, extensions=[ext.LogReport()])
    trainer.extend(lambda manager: ppx.report({"late": 5}), trigger=(1, "epoch"))
    with pytest.warns(UserWarning, match="PRIORITY_WRITER"):
        trainer.run(range(2))
    assert read_log()[-1]["late"] == 5


def test_memory_and_checkpoint_size_stay_flat_over_10_000_rows():
    sizes = {}

    def measure(manager):
        if manager.iteration == 4000:
            tracemalloc.start()
        sizes["memory"] = tracemalloc.get_traced_memory()[0]

    trainer = idle_trainer(echo, max_iterations=10_000)
    trainer.extend(ext.LogReport(), trigger=(1, "iteration"))
    trainer.extend(ext.Checkpoint(), trigger=ppx.triggers.ManualScheduleTrigger(1000, "step"))
    trainer.extend(measure, trigger=(1000, "iteration"))
    trainer.run(range(10**6))
    tracemalloc.stop()
    early, late = (Path(f"result/checkpoints/iter_{n}.pt").stat().st_size for n in (1000, 10_000))
    assert len(read_log()) == 10_000
    assert late < early + 500
    assert sizes["memory"] < 30_000  # That is 5 bytes for each row that was traced.


def test_print_report_finds_its_columns_and_escapes_them(capsys):
    def step(manager, batch):
        return {"x": batch} | ({"\x1b[2J": 7} if batch else {})

    trainer = idle_trainer(step, max_epochs=1)
    trainer.extend(ext.observe_lr(trainer.optimizers["main"]), trigger=(1, "iteration"))
    trainer.extend(ext.PrintReport(), trigger=(1, "iteration"))
    trainer.run([0, 1.5, 2])
    lines = [line.split()[:-1] for line in capsys.readouterr().out.splitlines()]
    assert lines == [
        ["epoch", "iteration", "train/x", "lr"],
        ["0", "1", "0", "0.1"],
        ["epoch", "iteration", "train/x", "lr", r"train/\x1b[2J"],
        ["0", "2", "1.5", "0.1", "7"],
        ["1", "3", "2", "0.1", "7"],
    ]


def test_the_progress_bar_writes_few_plain_lines_into_a_file():
    out = io.StringIO()
    make_trainer(evaluate=True, extensions=[ext.ProgressBar(out=out)]).run(make_loader())
    first, last = out.getvalue().splitlines()
    assert first.startswith("epoch 1/2, iteration 1/12, train/loss=")
    assert last.startswith("epoch 2/2, iteration 12/12, ")
    assert all(part in last for part in ("it/s", "left", "val/accuracy="))


def test_the_progress_bar_draws_in_a_terminal():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    out = Terminal()
    make_trainer(evaluate=True, extensions=[ext.ProgressBar(out=out)]).run(make_loader())
    assert out.getvalue().count("\n") == 1
    assert "epoch 2/2 |" in out.getvalue().split("\r")[-1]
    assert "12/12" in out.getvalue().split("\r")[-1]


def test_a_misspelt_key_is_named(capsys):
    make_trainer(extensions=[ext.LogReport(["epoch", "loss"])]).run(make_loader())
    assert capsys.readouterr().err.count("not seen ['loss'] yet. The keys are ['train/loss']") == 1
