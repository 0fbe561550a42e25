"""Real processes, real signals."""

import functools
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from ppx_hooks import extensions as ext
from tests.checkpoints import job
from tests.ranks import forked
from tests.support import (
    ROOT,
    assert_same,
    child_environment,
    idle_trainer,
    read_log,
)


def run_job(what, iteration):
    """Run the job in a process of its own, and return its exit status and its output."""
    done = forked(job.__file__, "run", what, iteration, check=False)
    return done.returncode, done.stdout + done.stderr


def saved():
    return sorted(path.name for path in Path("run/checkpoints").iterdir())


@functools.cache
def straight_run():
    job.train("straight")
    return torch.load("straight/final.pt"), read_log("straight/log.jsonl")


def assert_ends_as_the_straight_run():
    job.train("run")
    assert_same((torch.load("run/final.pt"), read_log("run/log.jsonl")), straight_run())
    assert saved() == ["iter_16.pt", "iter_20.pt", "iter_24.pt"]


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 143), ("SIGUSR1", 138), ("SIGINT", 130)])
def test_a_notice_to_the_whole_group_saves_at_the_next_cut(name, code):
    status, output = run_job(name, 6)
    assert (status, "Traceback" in output) == (code, False), output
    assert saved() == ["iter_4.pt", "iter_6.pt"]
    assert ("the earlier handler ran" in output) == (name == "SIGUSR1")
    assert_ends_as_the_straight_run()


def test_a_second_ctrl_c_stops_at_once():
    status, output = run_job("twice", 3)
    assert (status, saved()) == (128 + signal.SIGINT, [])
    assert "in interfere" in output


def test_a_script_can_catch_ctrl_c_and_keeps_its_excepthook():
    before, hook = signal.signal(signal.SIGINT, signal.default_int_handler), sys.excepthook
    trainer = idle_trainer(lambda *_: signal.raise_signal(signal.SIGINT))
    trainer.extend(ext.Checkpoint())
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer.run([0, 1])
    finally:
        signal.signal(signal.SIGINT, before)
    assert (sys.excepthook, Path("result/checkpoints/iter_1.pt").exists()) == (hook, True)


def test_killed_during_a_write():
    assert run_job("mid-write", 12)[0] == -9
    assert any(name.endswith(".partial") for name in saved())
    assert_ends_as_the_straight_run()


def test_a_write_that_the_system_refuses():
    status, output = run_job("limit", 12)
    assert status == 1
    assert "OSError: [Errno 27] File too large: 'run/checkpoints/iter_" in output
    assert saved()[0] == "iter_4.pt"
    assert not any(name.endswith(".partial") for name in saved())


def test_a_live_run_keeps_others_out_and_a_dead_one_does_not():
    holder = "from ppx_hooks.storage import *; lock = location('result').lock(); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder], env=child_environment(), **pipes) as live:
        live.stdout.readline()
        Path("result/log.jsonl").write_text("the live run's\n")
        with pytest.raises(RuntimeError, match="Another live run"):
            idle_trainer(extensions=[ext.LogReport(), ext.Checkpoint()]).run([0])
        assert Path("result/log.jsonl").read_text() == "the live run's\n"
        live.kill()
    idle_trainer(extensions=[ext.Checkpoint()]).run([0])
    assert not Path("result/.lock").exists()


def test_handlers_are_put_back_and_a_thread_needs_none():
    before, during = signal.getsignal(signal.SIGTERM), []

    def run(out_dir):
        def step(manager, batch):
            during.append(signal.getsignal(signal.SIGTERM))

        idle_trainer(step, max_epochs=1, out_dir=out_dir, extensions=[ext.Checkpoint()]).run([0])

    run("main")
    thread = threading.Thread(target=run, args=["thread"])
    thread.start()
    thread.join()
    assert [handler == before for handler in during] == [False, True]
    assert signal.getsignal(signal.SIGTERM) == before
    assert Path("thread/checkpoints/iter_1.pt").exists()


def test_a_short_kill_soak():
    options = "--faults", 18, "--per-run", 3, "--methods", "fork", "--seed", 1
    folder = str(ROOT / "benchmarks")
    program = f"import sys; sys.path.append({folder!r}); import kill_soak; kill_soak.main()"
    done = forked("-c", program, *options)
    assert "bit-identical" in done.stdout


def test_a_notice_during_a_replay_is_obeyed_at_once():
    read = []

    def stream(notice_at=None):
        for number in range(99):
            read.append(number)
            if number == notice_at:
                signal.raise_signal(signal.SIGTERM)
            yield number

    idle_trainer(max_iterations=50, extensions=[ext.Checkpoint()]).run(stream())
    with pytest.raises(SystemExit, match="143"):
        idle_trainer(max_iterations=60, extensions=[ext.Checkpoint()]).run(stream(notice_at=2))
    assert read[-1] == 2
