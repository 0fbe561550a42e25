"""A job under an elastic torchrun loses machines, and ends as one process. The ranks run this."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import child_environment, make_loader, make_model, seed

HOLDS_AT = {4: 4, 3: 11}  # By the number of ranks, the iteration at which a machine is taken.
#: While the machines are still joining, torchrun starts the job on fewer. Those starts stay idle.
WAIT_FOR_THE_OTHERS = 'while [ $WORLD_SIZE != $(cat wanted) ]; do sleep 0.2; done; exec "$0" "$1"'


def train(*extensions):
    seed()
    model = make_model(dropout=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    handler = ppx.Handler(F.cross_entropy)
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=2)
    for extension in extensions:
        trainer.extend(extension)
    trainer.run(make_loader(58, 7, shuffle=True))
    return model.state_dict()


def job():
    size = int(os.environ["WORLD_SIZE"])

    def hold(manager):
        if manager.iteration >= HOLDS_AT.get(size, 99):
            Path(f"reached{size}").touch()
            while size == int(Path("wanted").read_text()):
                time.sleep(0.2)
            time.sleep(1)  # The notice is on its way.

    result = train(ext.Distribute(batch="global"), ext.Checkpoint(), hold)
    torch.save(result, "weights.pt")


@contextlib.contextmanager
def machine(ranks, port, is_host):
    settings = f"is_host={int(is_host)},last_call_timeout=2,keep_alive_interval=2"
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:3", "--max-restarts=3"]
    command += [f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    command += [f"--rdzv-endpoint=127.0.0.1:{port}", f"--rdzv-conf={settings}", "--rdzv-id=job"]
    environment = child_environment(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    command += ["--no-python", "sh", "-c", WAIT_FOR_THE_OTHERS, sys.executable, __file__]
    with subprocess.Popen(command, env=environment) as agent:
        try:
            yield agent
        finally:
            agent.terminate()


def take_away(agent, ranks_before, ranks_after, host):
    while not Path(f"reached{ranks_before}").exists():
        assert host.poll() is None
        time.sleep(0.2)
    Path("next").write_text(str(ranks_after))
    Path("next").replace("wanted")
    agent.send_signal(signal.SIGTERM)


@pytest.mark.timeout(600)
def test_a_job_that_goes_from_four_ranks_to_three_to_one_is_the_run_of_one_process():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    Path("wanted").write_text("4")
    with (
        machine(1, port, is_host=True) as host,
        machine(2, port, is_host=False) as second,
        machine(1, port, is_host=False) as third,
    ):
        take_away(third, 4, 3, host)
        take_away(second, 3, 1, host)
        assert host.wait() == 0
    torch.testing.assert_close(torch.load("weights.pt"), train(), rtol=1e-5, atol=1e-6)


if __name__ == "__main__":
    job()
