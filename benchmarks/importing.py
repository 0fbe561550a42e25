"""The CPU time of a new process that imports a trainer and its usual extensions, beside Ignite."""

import resource
import statistics
import subprocess
import sys

OURS = (
    "from ppx_hooks import Evaluator, Handler, Trainer, metrics, triggers\n"
    "from ppx_hooks.extensions import (Checkpoint, EarlyStopping, KeepBest, LogReport,"
    " LRScheduler, PrintReport, ProgressBar)\n"
)
IGNITE = "import ignite.engine, ignite.handlers, ignite.metrics\n"
# The first optimizer makes torch import its compiler, which Ignite has done by then.
OPTIMIZER = "import torch; torch.optim.SGD(torch.nn.Linear(1, 1).parameters())\n"
PROGRAMS = {
    "ppx_hooks": OURS,
    "Ignite": IGNITE,
    "ppx_hooks, and an optimizer": OURS + OPTIMIZER,
    "Ignite, and an optimizer": IGNITE + OPTIMIZER,
}


def cpu_seconds(program):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", program + "import os; os._exit(0)"], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(rounds=5):
    times = {name: [] for name in PROGRAMS}
    for _ in range(rounds):
        for name, program in PROGRAMS.items():
            times[name].append(cpu_seconds(program))
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        ratio = seconds / medians[name.replace("ppx_hooks", "Ignite")]
        print(f"{name:30} {seconds:5.2f} s  {ratio:4.2f} of Ignite's")


if __name__ == "__main__":
    main()
