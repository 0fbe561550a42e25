"""ppe's extensions and triggers on the plain Trainer and in a hand-written loop."""

import io
import json
import re
from pathlib import Path

import pytest
import pytorch_pfn_extras as ppe
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from tests.engine.scripts import assert_same_run, extensions, firings, log_of, triggers
from tests.support import (
    Killed,
    assert_same,
    kill_at,
    make_loader,
    make_model,
    make_trainer,
    seed,
    weights,
)


class Stream:
    """Data without a length. Pass n has `lengths[n]` batches."""

    def __init__(self, *lengths):
        self.lengths, self.epoch = lengths, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for _ in range(self.lengths[self.epoch]):
            yield torch.randn(4, 4), torch.randint(3, (4,))


class Loop:
    """The usual hand-written loop of ppe, on either manager."""

    def __init__(self, kind, out_dir="result", length=6):
        seed()
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        self.manager = kind(model, optimizer, 3, iters_per_epoch=length, out_dir=out_dir)

    def __getattr__(self, name):
        return getattr(self.manager, name)

    def run(self, loader):
        manager = self.manager
        while not manager.stop_trigger:
            for x, t in loader:
                with manager.run_iteration(step_optimizers=["main"]):
                    loss = F.cross_entropy(manager.models["main"](x), t)
                    ppe.reporting.report({"train/loss": loss})
                    loss.backward()


class ResumableLoop(Loop):
    def __init__(self, out_dir="result"):
        super().__init__(ppx.ExtensionsManager, out_dir, None)

    def run(self, loader):
        super().run(self.manager.resumable(loader))


def trainer(out_dir="result"):
    return make_trainer(max_epochs=3, out_dir=out_dir)


def add_stock(runner):
    out = io.StringIO()
    runner.extend(extensions.LogReport())
    runner.extend(extensions.PrintReport(["epoch", "iteration", "train/loss"], out=out))
    runner.extend(extensions.ProgressBar(update_interval=3, out=out))
    runner.extend(extensions.snapshot(autoload=True, n_retains=2), trigger=(4, "iteration"))
    return out


@pytest.mark.parametrize("make", [trainer, ResumableLoop, lambda: Loop(ppx.ExtensionsManager)])
def test_same_as_on_the_manager_of_ppe(make):
    def script(runner):
        out = add_stock(runner)
        fired = [
            firings(runner, trigger)
            for trigger in (
                triggers.IntervalTrigger(0.5, "epoch"),
                triggers.ManualScheduleTrigger([1, 2.5], "epoch"),
                triggers.MinValueTrigger("train/loss", (2, "iteration")),
                triggers.OnceTrigger(),
            )
        ]
        runner.run(make_loader(shuffle=True))
        files = sorted(path.name for path in Path(runner.manager.out).iterdir())
        return runner, (re.sub(r".*iters/sec.*", "", out.getvalue()), fired, files)

    theirs, expected = script(Loop(ppe.training.ExtensionsManager, "theirs"))
    ours, found = script(make())
    assert_same_run(theirs, ours)
    assert found == expected
    assert found[2] == ["log", "snapshot_iter_12", "snapshot_iter_16"]


@pytest.mark.parametrize("make", [trainer, ResumableLoop])
@pytest.mark.parametrize("lengths", [(5, 5, 5), (3, 7, 4), (1, 1, 2)])
def test_epochs_of_a_stream(make, lengths):
    runner = make()
    out = add_stock(runner)
    each = firings(runner, triggers.IntervalTrigger(1, "epoch"))
    second = firings(runner, triggers.IntervalTrigger(2, "epoch"))
    manual = firings(runner, triggers.ManualScheduleTrigger([1, 3], "epoch"))
    runner.run(Stream(*lengths))
    ends = [sum(lengths[: n + 1]) for n in range(3)]
    assert (each, second, manual) == (ends, [ends[1]], [ends[0], ends[2]])
    assert [(row["epoch"], row["iteration"]) for row in log_of(runner)] == [*enumerate(ends, 1)]
    assert len(re.findall(r"\d +\d+ +[\d.]+ +\n", out.getvalue())) == 3
    assert "/ 3 epochs" in out.getvalue()


@pytest.mark.parametrize(
    ("limit", "shown"),
    [
        ({"max_iterations": 8}, "6 iter, 1 epoch / 8 iterations"),
        ({"stop_trigger": (8, "iteration")}, "75.00%"),
        ({"max_epochs": 2, "max_iterations": 8}, "/ 8 iterations"),
    ],
)
def test_progress_bar_knows_the_limit_of_a_stream(limit, shown):
    runner = make_trainer(**limit)
    out = add_stock(runner)
    runner.run(Stream(5, 5))
    assert shown in out.getvalue()


@pytest.mark.parametrize("make", [trainer, ResumableLoop])
@pytest.mark.parametrize("data", [lambda: make_loader(shuffle=True), lambda: Stream(5, 7, 4)])
@pytest.mark.parametrize("killed_at", [6, 14])
def test_autoload_resumes_exactly(make, data, killed_at):
    def script(out_dir, *more):
        runner = make(out_dir)
        add_stock(runner)
        for extension in more:
            runner.extend(extension)
        fired = firings(runner, (1, "iteration"))
        runner.run(data())
        return runner, fired

    straight, _ = script("straight")
    with pytest.raises(Killed):
        script("result", kill_at(killed_at))
    resumed, fired = script("result")
    assert fired[0] == killed_at // 4 * 4 + 1
    assert_same_run(straight, resumed)
    times = [row["elapsed_time"] for row in json.loads(Path("result/log").read_text())]
    assert times == sorted(times)


def test_a_snapshot_holds_all_that_its_iteration_did():
    def script():
        runner = make_trainer(max_epochs=3, stop_trigger=lambda manager: manager.iteration == 4)
        runner.extend(extensions.snapshot(autoload=True), trigger=(4, "iteration"))
        runner.extend(extensions.snapshot(filename="once"), trigger=triggers.OnceTrigger())
        runner.run(make_loader())
        return runner

    first, again = script(), script()
    assert first.iteration == again.iteration == 4
    assert_same(weights(first), weights(again))
