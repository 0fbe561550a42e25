"""Loader workers end with a run that is killed, whatever they were doing."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
from torch.utils.data import DataLoader

from ppx_hooks import extensions as ext
from tests.support import child_environment, idle_trainer


def kill_the_run_while_starting(worker):
    """torch notes a worker's parent only after this, and so takes its heir for the run."""
    if worker == 1:
        os.kill(multiprocessing.parent_process().pid, signal.SIGKILL)
    time.sleep(0.3)


def train(moment, method):
    def step(manager, batch):
        time.sleep(0.3)  # The workers fill their pipe.
        os.kill(os.getpid(), signal.SIGKILL)

    init = kill_the_run_while_starting if moment == "starting" else None
    options = {"num_workers": 2, "worker_init_fn": init, "multiprocessing_context": method}
    extensions = [ext.Checkpoint()] if moment == "starting" else []
    idle_trainer(step, extensions=extensions).run(DataLoader(["x" * 200_000] * 20, **options))


@pytest.mark.parametrize(
    ("moment", "method"), [("starting", "fork"), ("sending", "fork"), ("sending", "forkserver")]
)
def test_no_worker_outlives_a_killed_run(moment, method):
    command = [sys.executable, __file__, moment, method]
    options = {"stdout": subprocess.PIPE, "env": child_environment(), "start_new_session": True}
    with subprocess.Popen(command, **options) as run:
        try:
            assert run.wait(120) == -signal.SIGKILL
            run.communicate(timeout=30)  # The pipe closes when the last worker has gone.
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


if __name__ == "__main__":
    train(*sys.argv[1:])
