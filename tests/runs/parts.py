"""Runs to look at, and the command to look with."""

import concurrent.futures
import contextlib
import copy
import io
import json
import time
from pathlib import Path

from ppx_hooks import extensions as ext
from ppx_hooks.cli import requests
from ppx_hooks.cli.main import main, make_parser
from tests.support import make_loader, make_trainer


def train(*more, out_dir="result", epochs=2, saves=None, **options):
    """Train for epochs of 6 iterations, with a log, a best and checkpoints."""
    usual = [ext.LogReport(), ext.KeepBest("val/loss", "min"), saves or ext.Checkpoint()]
    options |= {"out_dir": out_dir, "max_epochs": epochs, "extensions": [*usual, *more]}
    trainer = make_trainer(evaluate=True, **options)
    trainer.run(make_loader(shuffle=True))
    return trainer


def record(folder="result"):
    return json.loads(Path(folder, "run.json").read_text())


def command(*arguments):
    """Run the command in this process, and return its exit status and its output."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = main(list(map(str, arguments)))
    return status, out.getvalue()


def answer(name, *arguments, status=0):
    """Return what the command prints with --json."""
    found, text = command(name, "--json", *arguments)
    assert found == status, text
    return json.loads(text)


def until(condition):
    """Wait for a condition, however loaded the machine is, and return its value."""
    deadline = time.monotonic() + 200
    while not (value := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)
    return value


def at(iteration, action):
    """An extension that calls `action(manager)` the first time that the run gets there."""
    waiting = [action]

    def act(manager):
        if manager.iteration == iteration and waiting:
            waiting.pop()(manager)

    return act


def asking(kind, run="result"):
    """Return an action that runs the command in a thread, and holds the run until it has heard."""

    def ask(manager):
        if manager.ranks.is_main:
            options = make_parser().parse_args([kind, run])
            ask.result = (
                concurrent.futures.ThreadPoolExecutor(1).submit(requests.run, options).result
            )
            entry = manager.get_extension("RunRecord")
            # The trigger alone may still be raised from an earlier request.
            until(lambda: kind in [request.kind for request in entry._life.waiting()])
            until(lambda: entry._asked.requested(manager))

    return ask


class GoBack:
    """Rolls the run back once, from the cut of one iteration to that of an earlier one."""

    def __init__(self, start, to, before=lambda: None):
        self._start, self._to, self._before, self._saved = start, to, before, None

    def __call__(self, manager):
        manager.at_cut(self._at_cut)

    def _at_cut(self, manager):
        if manager.iteration == self._to and self._saved is None:
            self._saved = copy.deepcopy(manager.state_dict())
        elif manager.iteration == self._start:
            self._start = None
            self._before()
            manager.load_state_dict(self._saved)
