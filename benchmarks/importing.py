"""The CPU time of a new process that imports a trainer and its usual extensions, beside Ignite."""

import resource
import subprocess
import sys

from measure import Row, interleave, millis, ratios, table

OURS = (
    "from ppx_hooks import Evaluator, Handler, Trainer, metrics, triggers\n"
    "from ppx_hooks.extensions import (Checkpoint, EarlyStopping, KeepBest, LogReport,"
    " LRScheduler, PrintReport, ProgressBar)\n"
)
IGNITE = "import ignite.engine, ignite.handlers, ignite.metrics\n"
# The first optimizer makes torch import its compiler, which Ignite has done by then.
OPTIMIZER = "import torch; torch.optim.SGD(torch.nn.Linear(1, 1).parameters())\n"


def cpu_seconds(program):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", program + "import os; os._exit(0)"], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def rows(rounds):
    sides = {code: lambda _, code=code: cpu_seconds(code + OPTIMIZER) for code in (OURS, IGNITE)}
    ours, theirs = interleave(sides, min(rounds, 3)).values()
    detail = f"{millis(ours)} and {millis(theirs)}"
    work = "Imports and a first optimizer: ppx_hooks / Ignite"
    yield Row(work, ratios(ours, theirs), detail, at_most=1.1)


if __name__ == "__main__":
    print(table(list(rows(5))))
