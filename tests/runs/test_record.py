"""run.json: what a run records of each life, and where its time has gone."""

import gc
import json
import os
import shutil
import subprocess
import sys
import types
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.extensions.records import run_record
from ppx_hooks.records import goodput, setup
from tests.extensions.boards import read_board
from tests.runs.parts import GoBack, at, command, record, train, until
from tests.support import Killed, idle_trainer, kill_at, make_loader, make_trainer


def test_a_run_records_its_setup_and_no_secret(monkeypatch):
    monkeypatch.setenv("A_VARIABLE", "of-the-environment")
    monkeypatch.setattr(sys, "orig_argv", ["/bin/python3", "t.py", "--password", "correct-horse"])

    def fail(manager):
        raise ConnectionError("The server has refused correct-horse and battery-staple.")

    config = {"lr": 0.1, "api_key": "battery-staple"}
    with pytest.raises(ConnectionError):
        train(ext.TensorBoard(), at(8, fail), config=config)
    run = record()
    assert run["config"] == ppx.load_checkpoint("result")["config"] == {"lr": 0.1, "api_key": "***"}
    assert run["command"] == ["python", "t.py", "--password", "***"]
    assert run["versions"]["torch"] == sys.modules["torch"].__version__
    (life,) = run["lives"]
    assert (life["iterations"], life["outcome"]) == ([0, 8], "failed")
    assert life["reason"] == "ConnectionError: The server has refused *** and ***."
    written = b"".join(path.read_bytes() for path in Path("result").rglob("*") if path.is_file())
    assert not any(t in written for t in (b"of-the-environment", b"horse", b"battery"))
    (session,) = read_board("result/tensorboard").PluginTagToContent("hparams").values()
    assert b"api_key" in session


def test_a_run_that_writes_nothing_else_leaves_no_record():
    make_trainer(config={"lr": 1}, extensions=[ext.PrintReport()]).run(make_loader())
    assert os.listdir() == []


def test_a_resume_says_what_has_changed(capsys, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "t.py", "--note", "a", "--same"])
    train(epochs=1, config={"data": {"split": 1, "same": 2}, "gone": 0})
    first = record()["id"]
    train(epochs=2, config={"data": {"split": 1, "same": 2}, "gone": 0})
    assert "Changed" not in capsys.readouterr().err
    sys.orig_argv[3] = "b"
    train(epochs=3, config={"data": {"split": 2, "same": 2}})
    said = 'config.data.split 1 -> 2; config.gone 0 -> (not set); command "--note a" -> "--note b".'
    assert f"Changed since the run last started: {said}" in capsys.readouterr().err
    lives = record()["lives"]
    assert [life["iterations"] for life in lives] == [[0, 6], [6, 12], [12, 18]]
    assert (lives[2]["changes"]["config.data.split"], record()["id"]) == ([1, 2], first)


def test_the_commit_and_the_edits_are_those_of_the_scripts_repository(monkeypatch):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", *identity, "-C", "code", *arguments], text=True)

    def described():
        setup._code.cache_clear()
        return setup.describe({}, 1)

    Path("code").mkdir()
    for name in ("code/train.py", "code/model.py"):
        Path(name).write_text("a = 1\n")
    monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__="code/train.py"))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(Path.cwd().parent))
    assert described()["code"]["commit"] is None
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first", "--no-gpg-sign")
    clean = described()
    assert clean["code"]["commit"] == git("rev-parse", "HEAD").strip()
    Path("code/model.py").write_text("a = 2\n")
    edited = described()
    assert (clean["code"]["clean"], edited["code"]["clean"]) == (True, False)
    assert setup.in_words(setup.changes(clean, edited)) == ["the uncommitted edits"]
    monkeypatch.setenv("PATH", "")
    assert described()["code"]["commit"] is None
    setup._code.cache_clear()


def test_starting_a_finished_run_again_leaves_its_record_alone():
    train()
    before = [Path("result", name).read_bytes() for name in ("run.json", "status.json")]
    train()
    assert [Path("result", name).read_bytes() for name in ("run.json", "status.json")] == before


def test_a_new_run_sets_the_record_of_the_last_one_aside():
    train(config={"n": 1})
    train(config={"n": 2}, saves=ext.Checkpoint(resume="fresh"))
    earlier = json.loads(Path("result/run.json.old1").read_text())
    assert (earlier["config"], len(record()["lives"])) == ({"n": 1}, 1)
    assert earlier["id"] != record()["id"]


def test_a_kill_before_the_first_checkpoint_is_a_life_of_the_same_run():
    with pytest.raises(SystemExit):
        train(at(2, lambda _: sys.exit(143)))
    train()
    found = [(life["iterations"], life["outcome"], life["reason"]) for life in record()["lives"]]
    assert found == [([0, 2], "interrupted", "SIGTERM"), ([0, 12], "finished", None)]


@pytest.mark.parametrize("content", ["{", "[]", '{"made by": "the script"}'])
def test_another_file_of_that_name_is_kept(content):
    train(epochs=1)
    Path("result/run.json").write_text(content)
    train(at(8, lambda _: Path("result/run.json").write_text("written in the run")))
    assert Path("result/run.json.old1").read_text() == content
    assert Path("result/run.json.old2").read_text() == "written in the run"
    assert ppx.run_status("result")["state"] == "finished"


def test_a_status_that_a_power_cut_has_emptied_costs_no_earlier_life():
    train(epochs=1)
    Path("result/status.json").write_bytes(b"")
    assert ppx.run_status("result")["iteration"] == 6
    train()
    assert (len(record()["lives"]), list(Path("result").glob("*.old*"))) == (2, [])


def test_a_record_that_cannot_be_written_does_not_end_the_run(capsys):
    Path("result/.status.json.partial").mkdir(parents=True)
    assert train().iteration == 12
    assert capsys.readouterr().err.count("The record of the run is not up to date") == 1


def test_a_loop_that_is_dropped_half_way_is_not_kept_alive():
    parts = make_trainer()
    manager = ppx.ExtensionsManager(parts.models, [], 9, iters_per_epoch=9)
    manager.extend(ext.LogReport())
    with manager.run_iteration():
        pass
    life = weakref.ref(manager.get_extension("RunRecord")._life)
    del manager
    until(lambda: gc.collect() is not None and life() is None)


class Clock:
    """The record's only time. It moves when the test says so."""

    def __init__(self, monkeypatch):
        self.now = 1000.0
        self.time = self.monotonic = self.perf_counter = lambda: self.now
        for module in (goodput, run_record):
            monkeypatch.setattr(module, "time", self)
        monkeypatch.setattr(run_record.RunRecord, "_is_first_in_process", False)

    def taking(self, seconds, result=None):
        def take(*_):
            self.now += seconds
            return result

        return take

    def train(self, *more, out_dir="result", resume=True):
        """An update takes 1 s, an evaluation 10, a save 100, and each start 1000."""
        trainer = idle_trainer(self.taking(1), max_iterations=12, out_dir=out_dir)
        evaluator = ppx.Evaluator(self.taking(10, {}), trainer.models, loader=[0])
        trainer.extend(evaluator, trigger=(6, "iteration"))
        trainer.extend(ext.Checkpoint(resume=resume), trigger=(4, "iteration"))
        trainer.extend(lambda m: m.at_cut(self.taking(100)), trigger=(4, "iteration"))
        trainer.extend(self.taking(1000), trigger=ppx.triggers.On("before_init"))
        for extension in more:
            trainer.extend(extension)
        trainer.run(range(99))
        return ppx.run_status(out_dir)["goodput"]


def test_goodput_charges_each_second_once_over_a_crash(monkeypatch):
    clock = Clock(monkeypatch)
    with pytest.raises(Killed):
        clock.train(kill_at(7))
    clock.now += 5000
    found = clock.train()
    # The first update of each life is start-up, and updates 5 to 7 were lost.
    assert found["seconds"] == {
        **{"updates": 10, "startup": 2002, "redone": 3, "skipped": 0},
        **{"checkpoints": 300, "evaluation": 30, "down": 5000},
    }
    assert (found["total"], found["share"]) == (clock.now - 1000, 10 / (clock.now - 1000))


def test_goodput_counts_a_roll_back_and_skipped_updates_as_lost(monkeypatch):
    clock = Clock(monkeypatch)
    seconds = clock.train(GoBack(5, to=2, before=clock.taking(50)))["seconds"]
    assert (seconds["updates"], seconds["redone"], seconds["checkpoints"]) == (11, 53, 400)
    events = [("spike", 4), ("rollback", 5), ("non_finite", 9), ("from a later release", 10)]
    lines = [json.dumps({"kind": kind, "iteration": n, "to": 2}) for kind, n in events]
    Path("result/events.jsonl").write_text("\n".join([*lines, '{"kind": "to']))
    status = ppx.run_status("result")
    assert status["goodput"]["seconds"]["skipped"] == pytest.approx(11 / 12)
    assert status["recoveries"] == {kind: 1 for kind, _ in events}


def test_a_branch_is_not_credited_with_the_updates_that_it_starts_from(monkeypatch):
    clock = Clock(monkeypatch)
    clock.train(out_dir="trunk")
    seconds = clock.train(resume="trunk/checkpoints/iter_8.pt")["seconds"]
    assert (seconds["updates"], seconds["redone"]) == (3, 0)


def test_a_loop_of_ones_own_is_recorded_too():
    parts = make_trainer()
    model, extensions = parts.models["main"], [ext.LogReport()]
    manager = ppx.ExtensionsManager(
        model, parts.optimizers, 1, extensions=extensions, config={"own": True}
    )
    for x, y in manager.resumable(make_loader()):
        with manager.run_iteration(step_optimizers=["main"]):
            F.cross_entropy(model(x), y).backward()
    status = ppx.run_status("result")
    assert (status["state"], status["iteration"], status["config"]) == (
        "finished",
        6,
        {"own": True},
    )


def test_a_method_of_the_scripts_that_happens_to_be_called_best_so_far_is_no_best():
    class Own:
        def __call__(self, manager):
            pass

        def best_so_far(self):
            return 0.5

    train(Own(), epochs=1)
    assert list(ppx.run_status("result")["best"]) == ["val/loss"]


def test_the_flag_that_torchrun_adds_is_no_change(monkeypatch):
    for epochs, flags in [(1, ["-u"]), (2, [])]:
        monkeypatch.setattr("sys.orig_argv", ["python", *flags, "train.py"])
        train(epochs=epochs)
    assert [life["changes"] for life in record()["lives"]] == [{}, {}]


def test_a_secret_that_an_earlier_life_has_recorded_is_not_passed_on(capsys):
    train(epochs=1, config={"smtp_pass": "hunter2"})
    Path("result/run.json").write_text(json.dumps(record() | {"config": {"smtp_pass": "hunter2"}}))
    shown = command("status", "--json", "result")[1]
    stop = at(8, lambda manager: manager.stop("https://me:hunter2@host is gone"))
    train(stop, config={"smtp_pass": "hunter2"})
    assert "hunter2" not in shown + capsys.readouterr().err
    assert not any(b"hunter2" in p.read_bytes() for p in Path("result").rglob("*") if p.is_file())


def without_each_key(document):
    """Yield the document with one value missing or of another type, at any depth."""
    for key in document if isinstance(document, dict) else range(len(document)):
        changed = [[]] if document[key] != [] else []
        if isinstance(document[key], dict | list) and key not in ("versions", "command"):
            changed += without_each_key(document[key])
        for value in changed:
            copy = document.copy()
            copy[key] = value
            yield copy
        copy = document.copy()
        del copy[key]
        yield copy


@pytest.mark.parametrize("name", ["run.json", "status.json", "best/x/best.json"])
def test_no_gap_in_a_record_stops_a_resume_or_crashes_the_command(name, monkeypatch):
    def run(epochs, *more):
        parts = [ext.KeepBest("x", "min"), ext.Checkpoint(), *more]
        trainer = idle_trainer(lambda *_: ppx.report({"x": 1}), max_epochs=epochs, extensions=parts)
        trainer.run([0])
        return trainer.iteration

    def copy_as_if_killed(manager):
        manager.get_extension("Checkpoint").wait(manager)
        shutil.copytree("result", "killed", ignore=shutil.ignore_patterns(".*"))

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(setup, "_versions", lambda: {"python": "3"})
    run(2, at(2, copy_as_if_killed))
    statuses = []
    for document in without_each_key(json.loads(Path("killed", name).read_text())):
        Path("killed", name).write_text(json.dumps(document))
        statuses.append(command("status", "killed")[0])
        if statuses[-1] == 2 and statuses.count(2) > 1:  # All that are refused are set aside alike.
            continue
        shutil.rmtree("result")
        shutil.copytree("killed", "result")
        assert run(2) == 2
        assert ppx.run_status("result")["state"] == "finished"


def test_a_secret_in_a_loaders_error_is_stored_and_shown_nowhere(capsys):
    class Remote(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            if index == 5:
                raise OSError(f"{'x' * 270} https://me:hunter2@host/a.jpg?token=open-sesame")
            return super().__getitem__(index)

    loader = torch.utils.data.DataLoader(Remote(*make_loader(240).dataset.tensors), 4)
    make_trainer(max_epochs=1, extensions=[ext.Recover()]).run(loader)
    texts = [path.read_bytes() for path in Path("result").rglob("*") if path.is_file()]
    texts += [command("status", "result")[1].encode(), capsys.readouterr().err.encode()]
    assert b"https://***@host" in Path("result/events.jsonl").read_bytes()
    assert not any(secret in text for text in texts for secret in (b"hunter", b"sesame"))
