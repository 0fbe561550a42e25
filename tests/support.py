"""Small real parts that many tests build on."""

import gc
import json
import os
import random
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ppx_hooks as ppx

ROOT = Path(__file__).parent.parent


class Killed(Exception):
    """Ends a run as a crash would: with no chance to save."""


def kill_at(iteration):
    """An extension that crashes the run in that iteration, before its cut."""

    def kill(manager):
        if manager.iteration == iteration:
            raise Killed

    return kill


def seed(number=0):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def make_model(dropout=0.3):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 3))


def make_dataset(size=24):
    generator = torch.Generator().manual_seed(size)
    inputs = torch.randn(size, 4, generator=generator)
    return TensorDataset(inputs, torch.randint(3, (size,), generator=generator))


def make_loader(size=24, batch_size=4, **options):
    return DataLoader(make_dataset(size), batch_size, **options)


def make_trainer(handler=None, *, evaluate=None, **options):
    """A seeded classifier's trainer. `evaluate` is True, or the trigger of an evaluator."""
    seed()
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    handler = handler or ppx.Handler(F.cross_entropy)
    if evaluate:
        metrics = {"accuracy": ppx.metrics.accuracy}
        loader = make_loader(10, shuffle=True)
        evaluator = ppx.Evaluator(handler, model, metrics=metrics, loader=loader)
        options["evaluator"] = evaluator if evaluate is True else (evaluator, evaluate)
    if not options.keys() & {"max_epochs", "max_iterations", "stop_trigger"}:
        options["max_epochs"] = 2
    return ppx.Trainer(handler, models=model, optimizers=optimizer, **options)


def idle_trainer(step=lambda manager, batch: None, **options):
    """A trainer whose step does no work, for tests of when things happen."""
    return make_trainer(step, **options)


def weights(trainer):
    return {key: value.clone() for key, value in trainer.state_dict()["models"]["main"].items()}


def assert_freed(train):
    """Call a function that returns a model which it has trained, and see its weights go."""
    references = [weakref.ref(parameter) for parameter in train().parameters()]
    gc.collect()
    assert references and not any(reference() is not None for reference in references)


def assert_same(left, right):
    """Nested tensors and numbers are equal, bit for bit."""
    torch.testing.assert_close(left, right, rtol=0, atol=0)


def read_log(path="result/log.jsonl", timed=False):
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    return [{k: v for k, v in row.items() if timed or k != "elapsed_time"} for row in rows]


def signal_own_group(name):
    """Send from another process, as a scheduler does. torch treats a worker's parent apart."""
    kill = ["sh", "-c", f"kill -s {name.removeprefix('SIG')} -- -{os.getpgrp()}"]
    subprocess.run(kill, check=True, start_new_session=True)


def child_environment(**extra):
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **extra}


def run_python(*arguments, check=True, timeout=200, **environment):
    """Run a real child process, and return it with its output."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env=child_environment(**environment),
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def torchrun(ranks, *arguments, restarts=0, **options):
    """Run a script under the real torchrun, on a free port of 127.0.0.1."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher += [f"--max-restarts={restarts}"]
    return run_python(*launcher, *arguments, GLOO_SOCKET_IFNAME="lo", **options)
