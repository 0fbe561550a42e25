"""A job under an elastic torchrun loses machines, and ends as one process.

The launcher and the ranks run this file. Both are forked, which spares each its import of torch.
"""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.run
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.ranks import forked
from tests.support import make_loader, make_model, seed

FORK = multiprocessing.get_context("fork")
HOLDS_AT = {4: 4, 3: 11}  # By the number of ranks, the iteration at which a machine is taken.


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
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The fork has the handler of its agent.
    # While the machines are joining again, torchrun may start the job on fewer. That stays idle.
    while size != int(Path("wanted").read_text()):
        time.sleep(0.05)

    def hold(manager):
        if manager.iteration >= HOLDS_AT.get(size, 99):
            Path(f"reached{size}").touch()
            while size == int(Path("wanted").read_text()):
                time.sleep(0.05)
            time.sleep(0.5)  # The notice is on its way.

    result = train(ext.Distribute(batch="global"), ext.Checkpoint(), hold)
    torch.save(result, "weights.pt")


@contextlib.contextmanager
def machine(ranks, port, may_join, last_call=2):
    settings = f"is_host=0,last_call_timeout={last_call},keep_alive_interval=2"
    options = ["--nnodes=1:3", "--max-restarts=9", "--rdzv-id=job", f"--rdzv-conf={settings}"]
    options += [f"--nproc-per-node={ranks}", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    options += [f"--rdzv-endpoint=127.0.0.1:{port}", "--start-method=fork", "--run-path", __file__]
    agent = FORK.Process(target=lambda: may_join.wait() and torch.distributed.run.main(options))
    agent.start()
    try:
        yield agent
    finally:
        agent.terminate()
        agent.join()


def take_away(agent, ranks_before, ranks_after, staying):
    while not Path(f"reached{ranks_before}").exists():
        assert staying.is_alive()
        time.sleep(0.05)
    Path("next").write_text(str(ranks_after))
    Path("next").replace("wanted")
    agent.terminate()


def lose_two_machines():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    Path("wanted").write_text("4")
    early, late = FORK.Event(), FORK.Event()
    with (
        machine(1, port, late) as first,
        machine(2, port, late) as second,
        machine(1, port, early, last_call=100) as third,
    ):
        # torchrun can lose a machine that misses the first round. Whichever joins first says how
        # long that round waits, so the patient one does.
        store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True)
        early.set()
        while len(store.get("torch.rendezvous.job")) < 100:  # A marker, until it has joined.
            time.sleep(0.05)
        late.set()
        take_away(third, 4, 3, first)
        take_away(second, 3, 1, first)
        first.join()
    assert first.exitcode == 0


@pytest.mark.timeout(600)
def test_a_job_that_goes_from_four_ranks_to_three_to_one_is_the_run_of_one_process():
    forked(__file__, "machines", GLOO_SOCKET_IFNAME="lo", timeout=200)
    torch.testing.assert_close(torch.load("weights.pt"), train(), rtol=1e-5, atol=1e-6)


if __name__ == "__main__":
    lose_two_machines() if sys.argv[1:] == ["machines"] else job()
