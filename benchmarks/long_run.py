"""300,000 iterations with every stock logger: nothing may grow."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import psutil
import torch
from measure import Row, micros, quiet, table

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

SPAN = 3000


def trainer_for(folder, iterations, extensions=()):
    return ppx.Trainer(
        lambda manager, batch: {"loss": 1 / (1 + manager.iteration), "batch": batch},
        models=torch.nn.Linear(64, 64),
        optimizers={},
        max_iterations=iterations,
        out_dir=folder,
        extensions=extensions,
    )


def rows(rounds):
    marks = [(time.perf_counter(), 0)]
    with tempfile.TemporaryDirectory() as folder, quiet():
        # matplotlib's first drawing loads it, once. That would fall just after the first mark.
        trainer_for(f"{folder}/warm-up", 10, [ext.PlotReport()]).run(range(5))
        trainer = trainer_for(folder, 100 * SPAN)
        for log in (ext.LogReport(), ext.PrintReport(), ext.TensorBoard(), ext.PlotReport()):
            trainer.extend(log, trigger=(100, "iteration"))
        for extension in (ext.ProgressBar(), ext.Throughput(), ext.Timing(), ext.Memory()):
            trainer.extend(extension)
        trainer.extend(ext.Checkpoint(keep=None), trigger=(SPAN, "iteration"))
        process = psutil.Process()
        trainer.extend(
            lambda manager: marks.append((time.perf_counter(), process.memory_info().rss)),
            trigger=(SPAN, "iteration"),
        )
        trainer.run(range(SPAN))
        paths = (Path(folder, f"checkpoints/iter_{n * SPAN}.pt") for n in (10, 100))
        sizes = [path.stat().st_size for path in paths]
    steps = [(b[0] - a[0]) / SPAN for a, b in itertools.pairwise(marks)]
    early, late = steps[5:15], steps[-10:]
    typical = statistics.median(early)
    work = "At iteration 300,000 / at 30,000"
    detail = f"{micros(late)} and {micros(early)}"
    yield Row(f"{work}: time a step", [step / typical for step in late], detail, at_most=1.1)
    memory = marks[10][1], marks[-1][1]
    for name, (then, now), unit in (("memory", memory, "MB"), ("checkpoint size", sizes, "kB")):
        scale = {"MB": 1e6, "kB": 1e3}[unit]
        detail = f"{now / scale:.1f} and {then / scale:.1f} {unit}"
        yield Row(f"{work}: {name}", [now / then], detail, at_most=1.05)


if __name__ == "__main__":
    print(table(rows(1)))
