"""Runs the examples without the seconds that a new interpreter takes to import torch."""

import os
import runpy
import sys
from unittest import mock

import ppx_hooks as ppx
from tests.ranks import on_ranks
from tests.support import ROOT

EXAMPLES = ROOT / "examples"


def run_here(name, *arguments):
    """Run an example in this process, as ``python examples/<name>.py`` would."""
    script = str(EXAMPLES / f"{name}.py")
    with (
        mock.patch.object(sys, "argv", [script, *map(str, arguments)]),
        mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
    ):
        runpy.run_path(script, run_name="__main__")


def run_forked(name, *arguments, ranks=1, signal=0, at=1):
    """Run an example in processes of its own. Their group gets a `signal` at that iteration."""
    return on_ranks(ranks, "-m", __name__, int(signal), at, name, *arguments, check=not signal)


def _signal_at(number, iteration):
    os.setsid()
    run = ppx.Trainer.run

    def run_until_signal(trainer, *loaders):
        trigger = ppx.triggers.ManualScheduleTrigger(iteration, "iteration")
        trainer.extend(lambda _: os.killpg(0, number), trigger=trigger)
        run(trainer, *loaders)

    ppx.Trainer.run = run_until_signal


if __name__ == "__main__":
    if int(sys.argv[1]):
        _signal_at(*map(int, sys.argv[1:3]))
    run_here(*sys.argv[3:])
