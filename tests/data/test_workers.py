"""Loader workers live as long as their run, and no longer."""

import contextlib
import fcntl
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from torch import nn
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.data import parts
from tests.ranks import forked
from tests.support import Killed, idle_trainer, signal_own_group

#: A fork server imports these once, for all of its workers.
PRELOAD = ["tests.data.test_workers", "ppx_hooks.data.shield"]


def hold_a_lock(worker):
    """It is free again once the worker has gone. The file also tells which process that is."""
    lock = os.open(f"{os.getpid()}.worker", os.O_CREAT)
    fcntl.flock(lock, fcntl.LOCK_EX)


def kill_the_run_while_starting(worker):
    """torch notes a worker's parent only after this, and so takes its heir for the run."""
    hold_a_lock(worker)
    if worker == 1:
        os.kill(multiprocessing.parent_process().pid, signal.SIGKILL)
    time.sleep(0.3)


def train(moment, method):
    def step(manager, batch):
        time.sleep(0.3)  # The workers fill their pipe.
        os.kill(os.getpid(), signal.SIGKILL)

    init = kill_the_run_while_starting if moment == "starting" else hold_a_lock
    multiprocessing.set_forkserver_preload(PRELOAD)
    options = {"num_workers": 2, "worker_init_fn": init, "multiprocessing_context": method}
    extensions = [ext.Checkpoint()] if moment == "starting" else []
    idle_trainer(step, extensions=extensions).run(DataLoader(["x" * 200_000] * 20, **options))


@pytest.mark.parametrize(
    ("moment", "method"), [("starting", "fork"), ("sending", "fork"), ("sending", "forkserver")]
)
def test_no_worker_outlives_a_killed_run(moment, method):
    assert forked(__file__, moment, method, check=False).returncode == -signal.SIGKILL
    locks, deadline = list(Path().glob("*.worker")), time.monotonic() + 30
    while (alive := list(filter(is_held, locks))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for lock in alive:
        os.kill(int(lock.stem), signal.SIGKILL)
    assert len(locks) >= 2
    assert not alive


def is_held(lock):
    with open(lock) as file, contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return False
    return True


def collate_with_a_program(samples):
    with subprocess.Popen(["sleep", "60"]) as decoder:
        decoder.terminate()
        return decoder.wait()


def test_a_program_that_a_worker_starts_can_be_terminated():
    codes = []
    trainer = idle_trainer(lambda _, code: codes.append(code), max_epochs=1)
    trainer.extend(ext.Checkpoint())
    trainer.run(DataLoader([0], num_workers=1, collate_fn=collate_with_a_program))
    assert codes == [-signal.SIGTERM]


@pytest.mark.parametrize("data", [range(30), parts.Stream(30)], ids=["map-style", "stream"])
def test_the_workers_of_an_evaluation_that_was_broken_off_are_told_to_end(data):
    """Workers that the run cannot tell are awaited for 5 seconds each, and then terminated."""

    def fail(manager, batch):
        (worker,) = set(multiprocessing.active_children()) - others
        workers.append(worker)
        raise Killed

    def evaluate():
        try:
            ppx.Evaluator(fail, nn.Identity()).run(DataLoader(data, num_workers=1))
        except Killed as error:
            cycle = error  # noqa: F841

    others, workers = set(multiprocessing.active_children()), []
    with mock.patch("ppx_hooks.data.shield._dismiss") as terminate:
        evaluate()
        gc.collect()
    assert (workers[0].is_alive(), terminate.called) == (False, False)


def give_notice_early():
    """After the notice the iteration needs many more batches, and at exit workers are left."""

    def notice(manager):
        if manager.batch == 1:
            signal_own_group("SIGTERM")
            time.sleep(0.3)  # Time for a worker to die, if it is going to.

    os.setpgid(0, 0)
    loader = DataLoader(range(30), num_workers=2, persistent_workers=True)
    evaluator = ppx.Evaluator(lambda manager, batch: {"x": batch}, nn.Identity(), loader=loader)
    evaluator.run()  # Its workers start before there is any handler.
    unshielded = DataLoader(range(9), num_workers=1, persistent_workers=True)
    next(iter(unshielded))  # A look at a batch leaves a worker that the notice will end.
    trainer = idle_trainer(evaluator=(evaluator, (1, "iteration")), extensions=[ext.Checkpoint()])
    trainer.extend(notice, trigger=ppx.triggers.On("after_test_iter"))
    trainer.run([0])


def test_workers_outlive_a_notice_to_the_group_and_do_not_hold_up_the_exit():
    done = forked(__file__, check=False)
    assert done.returncode == 143, done.stderr
    assert os.listdir("result/checkpoints") == ["iter_1.pt"]


def give_notice_to_hidden_workers(method):
    """The workers are inside a WebLoader, and the script has started a fork server of its own."""

    def step(manager, batch):
        if manager.iteration == 2:
            signal_own_group("SIGTERM")
            time.sleep(0.5)  # Time for a worker to die, if it is going to.
            assert len(multiprocessing.active_children()) == 2

    loader = parts.web_loader(range(99), num_workers=2, multiprocessing_context=method)
    with pytest.raises(SystemExit, match="143"):
        idle_trainer(step, out_dir=method, extensions=[ext.Checkpoint()]).run(loader)


def test_hidden_workers_and_those_of_a_fork_server_outlive_a_notice_to_the_group():
    forked(__file__, "hidden")
    assert os.listdir("fork/checkpoints") == os.listdir("forkserver/checkpoints") == ["iter_3.pt"]


if __name__ == "__main__":
    if sys.argv[1:] == ["hidden"]:
        os.setpgid(0, 0)
        multiprocessing.set_forkserver_preload([])
        multiprocessing.forkserver.ensure_running()
        multiprocessing.set_forkserver_preload([*PRELOAD, "webdataset"])
        give_notice_to_hidden_workers("forkserver")
        gc.collect()
        give_notice_to_hidden_workers("fork")
    else:
        train(*sys.argv[1:]) if sys.argv[1:] else give_notice_early()
