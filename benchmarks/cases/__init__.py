"""The table of the sweep, and the parts that its rows share.

A row is a function that returns two sides: ours, and the one to compare it with. A side gets an
empty folder, does the work once, and returns the CPU seconds that it took.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import models

import ppx_hooks as ppx

#: The steps that are left out at a run's start, and those that are timed after them.
WARM_UP, TIMED = 4, 8
STEPS = WARM_UP + TIMED + 1


class Case(NamedTuple):
    name: str
    work: str
    build: Callable
    at_most: float | None
    in_bytes: bool


TABLE = {}


def case(name, work, at_most=1.1, in_bytes=False):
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
    """Times `TIMED` steps of a loop, which leaves its start and its end out."""

    def __init__(self, warm_up=WARM_UP):
        self.marks, self.times = [warm_up, warm_up + TIMED], []

    def note(self, manager=None):
        self.times.append(time.process_time())

    def attach(self, owner):
        """Time a Trainer or a manager."""
        marks = ppx.triggers.ManualScheduleTrigger(self.marks, "iteration")
        owner.extend(self.note, "stopwatch", marks, phase="last")

    @property
    def per_step(self):
        return (self.times[1] - self.times[0]) / TIMED


def texts(count=STEPS):
    return [models.text() for _ in range(count)]


def parts_of(model):
    return model.train(), models.adamw(model)


def update(model, optimizer, batch):
    """Make one update by hand, and return the model's output."""
    optimizer.zero_grad()
    output = model(**batch)
    output.loss.backward()
    optimizer.step()
    return output


def trainer_of(folder, handler=None, parts=None, **options):
    model, optimizer = parts or parts_of(models.llama())
    handler = handler or ppx.Handler()
    return ppx.Trainer(handler, models=model, optimizers=optimizer, out_dir=folder, **options)


def step_time(folder, data, handler=None, parts=None, extensions=(), warm_up=WARM_UP):
    """Return the seconds of a Trainer's step. `extensions` holds (extension, trigger)."""
    trainer = trainer_of(folder, handler, parts, max_iterations=warm_up + TIMED + 1)
    for extension, trigger in extensions:
        trainer.extend(extension, trigger=trigger)
    (watch := Stopwatch(warm_up)).attach(trainer)
    trainer.run(data)
    return watch.per_step


def step_time_by_hand(data, step):
    """Return the seconds of a fetch and of ``step(batch)``."""
    batches = iter(data)
    step(next(batches))  # The first step makes the optimizer's state.
    start = time.process_time()
    for _ in range(TIMED):
        step(next(batches))
    return (time.process_time() - start) / TIMED


def beside(extensions, after=lambda model: lambda batch, output: None, warm_up=WARM_UP):
    """Return the sides for the Llama with ``extensions()``, and with a function after each update.

    ``after(model)`` prepares that function, which gets the batch and the output.
    """
    data = texts(warm_up + TIMED + 1)

    def by_hand(folder):
        parts = parts_of(models.llama())
        then = after(parts[0])
        return step_time_by_hand(data, lambda batch: then(batch, update(*parts, batch)))

    return lambda f: step_time(f, data, extensions=extensions(), warm_up=warm_up), by_hand
