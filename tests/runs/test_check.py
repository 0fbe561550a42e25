"""ppx check. Each life is a real process that is killed."""

import os
import sys
from pathlib import Path

import pytest

from ppx_hooks.cli import check
from tests import ranks
from tests.runs import script
from tests.runs.parts import answer, command
from tests.support import ROOT


@pytest.fixture
def forked(monkeypatch):
    """Fork each life from a process that has imported torch, which spares most of its time."""

    def run_until(done, command, environment, log):
        ended = ranks.forked(*command[1:], check=False, **environment)
        log.write((ended.stdout + ended.stderr).encode())
        return ended.returncode

    monkeypatch.setattr(check, "_run_until", run_until)


def test_a_sound_script_passes_and_leaves_nothing_behind(forked, monkeypatch):
    Path("real").mkdir()
    Path("tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(Path("tmp").absolute()))
    status, text = command("check", script.__file__, "none")
    assert "Exact. The resumed run has the same bits, from iteration 5 to 10." in text
    assert "model.calls was" in text  # It is not saved, though nothing reads it yet.
    assert "The check left out resume='fresh'" in text
    assert (status, sorted(os.listdir()), os.listdir("real")) == (0, ["real", "tmp"], [])
    assert not list(Path("tmp").glob("ppx-*"))


def test_a_counter_that_nobody_saves_is_named(forked):
    status, text = command("check", "--updates", "6", script.__file__, "counter")
    assert status == 1
    assert "At iteration 4, the reported train/loss is" in text
    assert "model.calls was 3 at the checkpoint, and is 0 after the resume." in text
    assert "Nobody saves that state" in text


def test_an_average_that_nobody_saves_fails_although_no_update_reads_it(forked):
    result = answer("check", "--updates", "4", script.__file__, "average", status=1)
    assert result["difference"]["name"] == "average.module.weight"
    assert "Nobody saves that state" in result["cause"]


def test_a_generator_without_a_seed_is_told_from_lost_state(forked):
    result = answer("check", script.__file__, "unseeded", status=1)
    assert (result["repeatable"], result["difference"]["iteration"]) == (False, 6)
    assert "model.noise" in [suspect["name"] for suspect in result["suspects"]]


def test_a_difference_in_the_evaluation_alone_is_found(forked):
    difference = answer("check", script.__file__, "evaluation", status=1)["difference"]
    assert (difference["iteration"], difference["name"]) == (10, "val/loss")


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("unsaved", "Add ext.Checkpoint()"),
        ("dated", "give it a fixed one"),
        ("crash", "a typo in"),
        ("order", "Seed its shuffling"),
    ],
)
def test_what_would_ruin_the_long_run_is_said(forked, fault, said):
    status, text = command("check", script.__file__, fault)
    assert (status, said in text, os.listdir()) == (1, True, [])


def test_a_launcher_is_rehearsed_on_all_its_ranks(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher += ["--run-path", "--start-method=fork"]  # The ranks need not import torch again.
    result = answer("check", *launcher, "--max-restarts=3", script.__file__, "ranks")
    assert (result["ranks"], result["ended_at"], os.listdir()) == (2, 10, [])
