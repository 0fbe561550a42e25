"""What holds for all the stock extensions, and the manual's table of them."""

import gc
import inspect
import io
import re
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks import hooks
from ppx_hooks.extensions.logs import curves, plot_report
from tests.support import ROOT, assert_same, idle_trainer, make_loader, make_trainer, weights

TABLE = (ROOT / "docs/extensions.md").read_text().partition("\n## ")[0]
ROWS = {
    cells[0].strip("`"): cells[1:]
    for line in TABLE.splitlines()
    if line.startswith("| `") and (cells := line.strip("| ").split(" | "))
}
ARGUMENTS = {
    "BatchMetrics": lambda _: [{"accuracy": ppx.metrics.accuracy}],
    "EarlyStopping": lambda _: ["val/loss", "min"],
    "KeepBest": lambda _: ["val/loss", "min"],
    "LRScheduler": lambda t: [torch.optim.lr_scheduler.StepLR(t.optimizers["main"], 100)],
    "observe_lr": lambda trainer: [trainer.optimizers["main"]],
    "observe_value": lambda _: ["value", lambda manager: 1],
}
OPTIONS = {"MLflow": {"patience": 0}, "WandB": {"patience": 0}}  # Their clients are slow to start.


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    monkeypatch.setattr(plot_report, "picture_of", lambda *_: b"")


def add(trainer, name, **options):
    extension = getattr(ext, name)(
        *ARGUMENTS.get(name, lambda _: [])(trainer), **OPTIONS.get(name, {})
    )
    trainer.extend(extension, **options)
    return trainer.manager.entry_of(extension)


def test_the_table_lists_every_stock_extension():
    assert sorted(ROWS) == sorted(set(ext.__all__) - {"RowWriter", "TimelineTrace"})


@pytest.mark.parametrize("name", ROWS)
def test_the_tables_trigger_priority_and_keys_are_true_and_training_is_untouched(name, monkeypatch):
    monkeypatch.setattr("torch.accelerator.is_available", lambda: False)  # Or Distribute takes it.
    plain, rows = make_trainer(evaluate=True, out_dir="plain"), []
    plain.run(make_loader(shuffle=True))

    class Rows(ext.RowWriter):
        def write(self, manager, row):
            rows.append(row)

    trainer = make_trainer(evaluate=True, extensions=[Rows()])
    entry = add(trainer, name)
    trainer.run(make_loader(shuffle=True))
    assert_same(weights(trainer), weights(plain))

    _, trigger, priority, keys = ROWS[name]
    shown = repr(entry.trigger).replace("'val/loss'", "key").replace("'", '"')
    assert trigger.strip("`") == (shown.replace("|", r"\|") if entry.call else "none")
    assert int(priority) == entry.priority
    found = set(rows[-1]) - set(plain.manager.observation) - set(ext.logs.rows.COUNTERS)
    patterns = [re.sub("<.*?>", ".+", key) for key in re.findall("`(.*?)`", keys)]
    assert [key for key in found if not any(re.fullmatch(p, key) for p in patterns)] == []
    unseen = [p for p in patterns if not any(re.fullmatch(p, key) for key in found)]
    assert [p for p in unseen if "device" not in p] == []


def test_the_migration_page_names_every_hook_and_argument():
    page = (ROOT / "docs/migrating.md").read_text()
    for name in hooks.__all__:
        parameters = inspect.signature(getattr(hooks, name).__init__).parameters
        wanted = {name, *parameters} - {"self", "args", "kwargs", "kwds", "options"}
        assert [word for word in wanted if not re.search(rf"\b{word}\b", page)] == []


def python_calls_in_a_step(names):
    trainer, calls = idle_trainer(max_iterations=5, out_dir=f"with {len(names)}"), []
    for name in names:
        add(trainer, name, trigger=(1000, "iteration"))

    class Watched:
        def __iter__(self):
            for number in range(9):
                note = lambda frame, event, _: calls.append(frame.f_code.co_name)  # noqa: E731
                sys.setprofile(note if (number, trainer.manager.stage) == (3, "training") else None)
                yield number

    try:
        trainer.run(Watched())
    finally:
        sys.setprofile(None)
    return calls


def test_a_waiting_extension_costs_nothing():
    waiting = ["EMA", "Memory", "ParameterStatistics", "BatchMetrics", "LogReport"]
    waiting += ["TensorBoard", "PlotReport", "LineReport", "PrintReport"]
    assert python_calls_in_a_step(waiting) == python_calls_in_a_step([]) != []
    # A run that can be saved marks its place before each fetch, and does nothing else for that.
    marking = python_calls_in_a_step(["Checkpoint"])
    assert python_calls_in_a_step([*waiting, "Checkpoint"]) == marking
    assert {"tick", "cut", "_poll"}.isdisjoint(marking)


def test_memory_and_checkpoints_stay_flat(monkeypatch):
    monkeypatch.setattr(curves.Curve, "LIMIT", 8)
    trainer, held = idle_trainer(lambda *_: {"loss": 0.5}, max_iterations=300), []
    for name in ("Throughput", "Timing", "Memory", "NonFiniteGuard"):
        add(trainer, name)
    for name in ("LogReport", "TensorBoard", "PlotReport"):
        add(trainer, name, trigger=(2, "iteration"))

    def measure(manager):
        file = io.BytesIO()
        torch.save(manager.state_dict(), file)
        gc.collect()
        ours = tracemalloc.Filter(True, str(Path(ppx.__file__).parent / "*"))
        traces = tracemalloc.take_snapshot().filter_traces([ours]).traces
        held.append((file.tell(), sum(trace.size for trace in traces)))

    trainer.extend(measure, trigger=(100, "iteration"), priority=0)
    tracemalloc.start()
    try:
        trainer.run(range(50))
    finally:
        tracemalloc.stop()
    _, (size, memory), (later_size, later_memory) = held
    assert later_size <= size + 64
    assert later_memory <= memory + 8000  # Its 50 rows have 700 numbers, of 24 bytes each.
