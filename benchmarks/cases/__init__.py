"""The table of the sweep, and the parts that its rows share.

A row is a function of the scale. It returns two sides: ours, and the one to compare it with. A side
gets an empty folder, does the work once, and returns the CPU seconds that it took.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx


class Case(NamedTuple):
    name: str
    work: str
    build: Callable
    at_most: float | None
    in_bytes: bool


TABLE = {}


def case(name, work, at_most=None, in_bytes=False):
    """Add a row to the table."""

    def add(build):
        TABLE[name] = Case(name, work, build, at_most, in_bytes)
        return build

    return add


def timed(function, *args, **options):
    """Return the CPU seconds of a call, in all threads."""
    start = time.process_time()
    function(*args, **options)
    return time.process_time() - start


class Stopwatch:
    """Times the steps of a loop from its tenth to its last, which leaves start and end out."""

    SKIPPED = 10

    def __init__(self, steps):
        self.steps, self.times = steps, []

    def note(self, manager=None):
        self.times.append(time.process_time())

    def attach(self, owner):
        """Time a Trainer or a manager, whose run must be longer than `steps`."""
        marks = ppx.triggers.ManualScheduleTrigger([self.SKIPPED, self.steps], "iteration")
        owner.extend(self.note, "stopwatch", marks, phase="last")

    def over(self, batches):
        """Time a hand-written loop."""
        batches = iter(batches)
        for count in (self.SKIPPED, self.steps - self.SKIPPED):
            yield from (batch for _, batch in zip(range(count), batches, strict=False))
            self.note()

    @property
    def per_step(self):
        return (self.times[1] - self.times[0]) / (self.steps - self.SKIPPED)


def mlp():
    """Return a small model, on which a trainer's own cost shows, and its optimizer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def many_tensors(count):
    """Return a model of that many small tensors, and its optimizer."""
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(count // 2)))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def batches(count, size=32):
    return [(torch.randn(size, 64), torch.randint(10, (size,))) for _ in range(count)]


def update(model, optimizer, batch):
    """Make one update by hand, and return its loss."""
    optimizer.zero_grad()
    loss = F.cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss


def idle(manager, batch):
    """A step that does nothing."""


def trainer_of(folder, handler=None, parts=None, **options):
    model, optimizer = parts or mlp()
    handler = handler or ppx.Handler(F.cross_entropy)
    return ppx.Trainer(handler, models=model, optimizers=optimizer, out_dir=folder, **options)


def step_time(folder, data, steps, handler=None, parts=None, extensions=()):
    """Return the seconds of a Trainer's step. `extensions` holds (extension, trigger)."""
    trainer, watch = trainer_of(folder, handler, parts, max_iterations=steps + 1), Stopwatch(steps)
    for extension, trigger in extensions:
        trainer.extend(extension, trigger=trigger)
    watch.attach(trainer)
    trainer.run(data)
    return watch.per_step


def step_time_by_hand(data, steps, step):
    watch = Stopwatch(steps)
    for batch in watch.over(data):
        step(batch)
    return watch.per_step
