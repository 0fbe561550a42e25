"""ppx status, compare, verify and export."""

import importlib.metadata
import json
import operator
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
from rich.text import Text

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.cli.main import main
from tests.checkpoints.parts import flip
from tests.runs.parts import answer, at, command, record, train, until
from tests.support import ROOT, assert_same, make_loader, make_trainer, read_log, run_python

FIXTURES = ROOT / "tests/checkpoints/fixtures"


def test_the_status_of_a_live_run_and_of_its_end(monkeypatch):
    def look(manager):
        until(lambda: ppx.run_status("result")["lives"][0]["iterations"][1] == 8)
        seen.extend([answer("status", "result"), command("status", "result")[1]])

    monkeypatch.setenv("PPX_STATUS_SECONDS", "0.05")
    seen = []
    train(at(8, look), saves=ext.Checkpoint(background=False))
    (live, text), ended, rows = seen, answer("status", "result"), read_log()
    assert (live["state"], live["iteration"], live["total_iterations"]) == ("running", 8, 12)
    assert live["seconds_left"] == pytest.approx(4 / live["rate"])
    assert live["latest"]["val/loss"] == rows[0]["val/loss"]
    assert "iteration 8 of 12 (66%), 1 of 2 epochs" in text
    assert (ended["state"], ended["seconds_left"]) == ("finished", None)
    assert [item["iteration"] for item in ended["checkpoints"]] == [12, 6]
    value, iteration = min((row["val/loss"], row["iteration"]) for row in rows)
    assert ended["best"] == {"val/loss": {"mode": "min", "value": value, "iteration": iteration}}


def test_the_time_left_of_a_budget_of_samples(monkeypatch):
    def look(manager):
        # A status that is taken during an update may have one new counter and one old.
        counters = operator.itemgetter("iteration", "budgets")
        until(lambda: counters(ppx.run_status("result")) == (4, {"sample": [16, 40]}))
        seen.extend([answer("status", "result"), command("status", "result")[1]])

    monkeypatch.setenv("PPX_STATUS_SECONDS", "0.05")
    seen = []
    trainer = make_trainer(stop_trigger=(40, "sample"), extensions=[ext.LogReport(), at(4, look)])
    trainer.run(make_loader())
    assert seen[0]["seconds_left"] == pytest.approx(6 / seen[0]["rate"])
    assert "iteration 4, 16 of 40 samples (40%)" in seen[1]


def test_the_status_tells_of_recoveries():
    batches = list(make_loader())
    batches[3] = batches[3][0] * float("nan"), batches[3][1]
    make_trainer(max_epochs=2, extensions=[ext.Recover()]).run(batches)
    status = answer("status", "result")
    assert status["recoveries"] == {"non_finite": 2}
    seconds = status["goodput"]["seconds"]
    assert seconds["skipped"] == pytest.approx(seconds["updates"] * 2 / 10)
    assert "last: Iteration 10:" in command("status", "result")[1]


def test_a_run_whose_process_is_gone_or_silent_is_not_called_running():
    def state_with(**process):
        Path("copy/status.json").write_text(json.dumps(beat | {"process": own | process}))
        return ppx.run_status("copy")["state"]

    train(
        at(
            3,
            lambda _: shutil.copytree("result", "copy", ignore=lambda *_: [".status.json.partial"]),
        )
    )
    beat = json.loads(Path("copy/status.json").read_text())
    own = beat["process"]
    with subprocess.Popen(["true"]) as gone:
        pass
    assert [state_with(), state_with(pid=gone.pid)] == ["running", "killed"]
    assert answer("save", "copy", status=1)["state"] == "killed"
    assert state_with(machine="another") == "running"
    os.utime("copy/status.json", (0, 0))
    assert "no sign from" in command("status", "copy")[1]


@pytest.mark.parametrize("writer", [ext.Checkpoint, ext.LogReport])
def test_a_killed_run_shows_the_epochs_that_it_had_finished(writer, monkeypatch):
    def kill(manager):
        if writer is ext.Checkpoint:
            manager.get_extension("Checkpoint").wait(manager)
        shutil.copytree("result", "killed")

    monkeypatch.setenv("PPX_STATUS_SECONDS", "999")
    make_trainer(max_epochs=4, extensions=[writer(), at(14, kill)]).run(make_loader())
    monkeypatch.setattr("ppx_hooks.storage.lease.is_running", lambda process: False)
    status = answer("status", "killed")
    assert (status["state"], status["epoch"]) == ("killed", 2)
    assert 12 <= status["iteration"] <= 14
    assert "2 of 4 epochs" in command("status", "killed")[1]


def test_a_run_of_the_first_release_has_a_status_too():
    status = answer("status", FIXTURES / "format_1/run")
    assert (status["state"], status["iteration"], status["goodput"]) == ("unknown", 8, None)
    assert "iter_8.pt" in command("status", FIXTURES / "format_1/run")[1]


@pytest.fixture
def sweep():
    for name, noise in [("a", 0.5), ("b", 0.0), ("c", 0.2)]:
        score = ppx.make_extension(priority=300)(
            lambda m, noise=noise: ppx.report({"val/score": noise + m.epoch, "odd": float("nan")})
        )
        config = {"out": f"sweep/{name}", "noise": noise, "model": {"same": 1, "name": f"[{name}]"}}
        train(score, out_dir=f"sweep/{name}", config=config)
    Path("sweep/notes.txt").touch()


def test_compare_shows_what_differs_beside_the_scores(sweep):
    found = answer("compare", "sweep")
    assert (found["settings"], found["keys"][0]) == (["noise", "model.name"], "val/loss")
    assert answer("compare", *sorted(Path("sweep").iterdir())) == found
    ranked = answer("compare", "sweep", "--min", "val/score", "-k", "val/s*", "-k", "odd")
    assert [run["name"] for run in ranked["runs"]] == ["b", "c", "a"]
    best, rows = ranked["runs"][0], read_log("sweep/b/log.jsonl")
    assert best["best"]["val/score"]["value"] == rows[0]["val/score"]
    assert best["latest"] == {"val/score": rows[1]["val/score"], "odd": "nan"}
    header, first, *_ = command("compare", "sweep", "-k", "odd", "--plot", "a.svg")[1].splitlines()
    assert header.split() == ["run", "state", "noise", "model.name", "iteration", "odd"]
    assert first.split() == ["a", "finished", "0.5", "[a]", "12", "nan"]
    assert "<svg" in Path("a.svg").read_text()


def test_a_log_that_another_program_has_saved_is_still_read():
    train()
    rows, expected = read_log(), answer("compare", "result", "--max", "train/loss")
    lines = [json.dumps(row | {"iteration": float(row["iteration"])}) for row in rows]
    lines += ['{"train/loss": 99}', '{"iteration": 3, "train/loss": null}']
    Path("result/log.jsonl").write_text("\r".join(lines), "utf-8-sig")
    assert answer("compare", "result", "--max", "train/loss") == expected


def test_a_trial_that_failed_at_its_start_does_not_hide_the_others():
    train(out_dir="sweep/a", epochs=1)
    failing = make_trainer(out_dir="sweep/b", extensions=[ext.Checkpoint()])
    failing.extend(lambda _: 1 / 0, trigger=ppx.triggers.On("before_train"))
    with pytest.raises(ZeroDivisionError):
        failing.run(make_loader())
    runs = answer("compare", "sweep", "--min", "val/loss", "--plot", "a.png")["runs"]
    assert [(run["state"], run["iteration"]) for run in runs] == [
        ("finished", 6),
        ("unknown", None),
    ]
    assert command("compare", "sweep")[0] == command("status", "sweep/b")[0] == 0


@pytest.mark.parametrize("width", [24, 60, 200])
def test_tables_fit_a_terminal_and_cut_nothing_off(sweep, width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setattr("rich.console.Console.is_terminal", True)
    monkeypatch.setenv("TERM", "xterm")
    for arguments in (["compare", "sweep"], ["status", "sweep/a"], ["verify", "sweep/a"]):
        text = Text.from_ansi(command(*arguments)[1]).plain
        assert max(map(len, text.splitlines())) <= width
        assert "…" not in text


def test_a_users_text_cannot_drive_the_terminal():
    odd = "\x1b[2J[bold]:smile:"
    for name in "ab":
        report = ppx.make_extension(priority=300)(lambda _: ppx.report({f"val/{odd}": 1}))
        train(report, out_dir=f"runs/{name}", epochs=1, config={odd: odd + name})
    for text in (command("status", "runs/a")[1], command("compare", "runs")[1]):
        assert "\x1b" not in text
        assert r"\x1b[2J[bold]:smile:" in text


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        (["status", "nowhere"], "There is no folder nowhere"),
        (["status", "."], "The runs in it are result"),
        (["status", "result/run.json"], "Give a run's out_dir"),
        (["status", "http://127.0.0.1/run"], "not supported"),
        (["compare", "result", "--min", "val/los"], "Did you mean 'val/loss'?"),
        (["compare", "result", "--plot", "a.gif"], "'png'"),
        (["verify", "nowhere"], "no checkpoint"),
        (["export", "result", "result/checkpoints/iter_6.pt"], "end its name in .safetensors"),
        (["export", "result", "a.safetensors", "--model", "mian"], "'main'"),
        (["check", "missing.py"], "no file missing.py"),
    ],
)
def test_bad_input_gets_one_line_with_the_cure(arguments, cure, capsys):
    train(epochs=1)
    assert command(*arguments) == (2, "")
    (line,) = capsys.readouterr().err.splitlines()
    assert cure in line


def test_status_and_compare_import_neither_torch_nor_numpy(sweep):
    program = (
        "import sys\n"
        "from ppx_hooks.cli.main import main\n"
        "assert main(['status', 'sweep/a']) == 0\n"
        "assert main(['compare', 'sweep', '--max', 'val/score']) == 0\n"
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    assert "goodput" in run_python("-c", program).stdout
    assert (
        json.loads(run_python("-m", "ppx_hooks", "status", "--json", "sweep/b").stdout)["id"]
        == record("sweep/b")["id"]
    )


def faults(run="result"):
    found = answer("verify", run, status=1)["checkpoints"]
    return {item["path"].removeprefix(f"{run}/") for item in found if item["fault"]}


def test_verify_names_each_damaged_or_missing_file_and_changes_nothing():
    train()
    assert len(answer("verify", "result")["checkpoints"]) == 3
    (best,) = Path("result/best/val_loss").glob("*.pt")
    best.unlink(), flip(Path("result/checkpoints/iter_6.pt"))
    before = sorted(Path().rglob("*"))
    assert faults() == {"checkpoints/iter_6.pt", f"best/val_loss/{best.name}"}
    assert sorted(Path().rglob("*")) == before
    assert answer("verify", "result/checkpoints/iter_12.pt")["ok"]


def test_verify_reads_frozen_tensors_shards_and_other_folders():
    trainer = make_trainer(max_epochs=1, extensions=[ext.Checkpoint(folder="far", suffix="_x")])
    trainer.models["main"].register_buffer("table", torch.rand(1_100_000))
    trainer.run(make_loader())
    assert answer("verify", "result")["ok"]
    flip(*Path("far/frozen_x").iterdir())
    assert [Path(path).name for path in faults()] == ["iter_6_x.pt"]
    shutil.copytree(FIXTURES / "format_2/sharded", "sharded")
    assert answer("verify", "sharded")["ok"]
    shards = (path for path in Path("sharded").rglob("*") if "shards" in path.parent.name)
    flip(max(shards, key=lambda path: path.stat().st_size), 99)
    assert len(faults("sharded")) == 1


def test_export_writes_the_newest_or_the_best_weights():
    worse = ppx.make_extension(priority=300)(lambda m: ppx.report({"val/loss": m.epoch}))
    trainer = make_trainer(extensions=[ext.Checkpoint(), ext.KeepBest("val/loss", "min")])
    trainer.extend(worse, trigger=(1, "epoch"))
    trainer.run(make_loader())
    for options, iteration in [([], 12), (["--best"], 6)]:
        assert f"iter_{iteration}.pt" in command("export", "result", "w.safetensors", *options)[1]
        saved = ppx.load_checkpoint(f"result/checkpoints/iter_{iteration}.pt")["models"]["main"]
        assert_same(safetensors.torch.load_file("w.safetensors"), dict(saved))


def test_export_finds_checkpoints_in_another_folder_and_not_an_earlier_runs():
    train(epochs=1)
    train(saves=ext.Checkpoint(folder="elsewhere", suffix="_a"))
    assert answer("export", "result", "a.safetensors")["checkpoint"].endswith("/iter_12_a.pt")


def test_a_run_without_a_status_is_not_said_to_have_stopped():
    train(epochs=1)
    Path("result/run.json").unlink()
    assert "may be live" in answer("stop", "result", status=2)["error"]


def test_a_key_that_cannot_sort_is_not_called_unknown():
    train(epochs=1)
    Path("result/log.jsonl").unlink()
    assert "finite value" in answer("compare", "result", "--max", "train/loss", status=2)["error"]


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"ppx_hooks {importlib.metadata.version('ppx_hooks')}\n"
