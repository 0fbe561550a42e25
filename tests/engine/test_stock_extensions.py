"""Each of ppe's local extensions and triggers does the same under both engines."""

import io
import json
import re
from pathlib import Path

import pytest
import pytorch_pfn_extras as ppe
import torch

import ppx_hooks as ppx
from tests.engine.scripts import (
    assert_same_run,
    both,
    build,
    extensions,
    firings,
    log_of,
    run,
    triggers,
)
from tests.support import assert_same, make_loader, make_trainer

schedulers = torch.optim.lr_scheduler
ACCUMULATORS = [name for name in dir(extensions) if name.endswith("Accumulate")]

# By name: how to make it of the model and the optimizer, and a key that it adds to the log.
REPORTERS = {
    "observe_lr": (lambda m, o: extensions.observe_lr(o), "lr"),
    "observe_value": (lambda m, o: extensions.observe_value("at", lambda r: r.epoch_detail), "at"),
    "MicroAverage": (
        lambda m, o: extensions.MicroAverage("main/right", "main/seen", "share"),
        "share",
    ),
    "ParameterStatistics": (
        lambda m, o: extensions.ParameterStatistics(m, prefix="net"),
        "net/body.0.weight/grad/std",
    ),
    "Evaluator": (
        lambda m, o: extensions.Evaluator(
            make_loader(8), m, eval_func=lambda x, t: ppe.reporting.report({"l": m(x, t)["loss"]})
        ),
        "l",
    ),
    **{
        name: (lambda m, o, name=name: getattr(extensions, name)(("main/right", "sum")), "sum")
        for name in ACCUMULATORS
    },
}


def compare(extend, **arguments):
    theirs, ours = both(lambda engine: run(build(engine, extend, **arguments)))
    assert_same_run(theirs, ours)
    return theirs, ours


def files_of(trainer):
    return sorted(path.name for path in Path(trainer.manager.out).iterdir())


def test_every_local_extension_is_covered():
    public = {n for n, v in vars(extensions).items() if callable(v) and not n.startswith("_")}
    networked = {"Slack", "SlackWebhook"}
    aliases = {name for name in public if name.endswith(("CLI", "Mode"))}
    source = "".join(path.read_text() for path in Path(__file__).parent.glob("*.py"))
    used = set(re.findall(r"extensions\.(\w+)\(", source)) | set(ACCUMULATORS)
    assert public - networked - aliases - used == set()


@pytest.mark.parametrize("name", REPORTERS)
def test_reporting_extensions(name):
    make, key = REPORTERS[name]
    _, ours = compare(lambda trainer, model, optimizer: trainer.extend(make(model, optimizer)))
    assert [key in row for row in log_of(ours)] == [True] * 3


def test_ignite_evaluator():
    ignite = pytest.importorskip("ignite.engine")

    def extend(trainer, model, optimizer):
        def step(_, batch):
            ppe.reporting.report({"ignited": model.body[0](batch[0]).mean()})

        trainer.extend(extensions.IgniteEvaluator(ignite.Engine(step), make_loader(8), model))

    assert "ignited" in log_of(compare(extend)[1])[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda o: extensions.LRScheduler(schedulers.StepLR(o, 1, 0.5)),
        lambda o: extensions.LRScheduler(schedulers.StepLR(o, 4), trigger=(1, "iteration")),
        lambda o: extensions.LRScheduler(schedulers.ReduceLROnPlateau(o, patience=0, threshold=1)),
    ],
)
def test_lr_scheduler(make):
    _, ours = compare(lambda trainer, model, optimizer: trainer.extend(make(optimizer)))
    assert ours.optimizers["main"].param_groups[0]["lr"] < 0.1


@pytest.mark.parametrize("filename", ["rows.json", "rows.jsonl", "rows.yaml"])
def test_log_report_formats(filename):
    def extend(trainer, model, optimizer):
        def untimed(row):
            del row["elapsed_time"]

        append = filename != "rows.json"
        report = extensions.LogReport(["train/loss"], (4, "iteration"), untimed, filename, append)
        trainer.extend(report, "rows")

    if filename.endswith("yaml"):
        pytest.importorskip("yaml")
    theirs, ours = (Path(t.manager.out, filename).read_text() for t in compare(extend))
    assert ours == theirs
    assert ours.count("train/loss") == 4


def test_print_report_and_progress_bar():
    def extend(trainer, model, optimizer):
        out = io.StringIO()
        trainer.extend(extensions.PrintReport(["epoch", "train/loss", "val/accuracy"], out=out))
        trainer.extend(extensions.ProgressBar(update_interval=4, out=out))
        return out

    theirs, ours = (re.sub(r".*iters/sec.*", "", t.result.getvalue()) for t in compare(extend))
    assert ours == theirs
    assert "val/accuracy" in ours
    assert "16 iter, 2 epoch / 3 epochs" in ours


def test_best_values():
    def extend(trainer, model, optimizer):
        watchers = [
            extensions.MinValue("val/loss"),
            extensions.MaxValue("train/loss", (2, "iteration")),
            extensions.BestValue("val/accuracy", lambda best, new: new >= best),
        ]
        for watcher in watchers:
            trainer.extend(watcher)
        return watchers

    theirs, ours = compare(extend)
    for left, right in zip(theirs.result, ours.result, strict=True):
        assert (left.best_iteration, left.best_epoch) == (right.best_iteration, right.best_epoch)
        assert left.best_value == pytest.approx(right.best_value)


def test_fail_on_non_number_and_snapshot_on_error():
    def extend(trainer, model, optimizer):
        def spoil(manager):
            model.body[0].bias.data[0] = float("nan")

        trainer.extend(spoil, trigger=(5, "iteration"))
        trainer.extend(extensions.FailOnNonNumber())
        trainer.extend(extensions.snapshot(snapshot_on_error=True))

    for trainer in both(lambda engine: build(engine, extend)):
        with pytest.raises(RuntimeError, match="diverge"):
            run(trainer)
        assert files_of(trainer) == ["snapshot_iter_5"]


def test_plots():
    pytest.importorskip("matplotlib")

    def extend(trainer, model, optimizer):
        trainer.extend(extensions.PlotReport(["train/loss", "main/right"], marker=None))
        trainer.extend(extensions.VariableStatisticsPlot(model, report_grad=False, figsize=(2, 2)))

    theirs, ours = compare(extend, epochs=1)
    for name in ("plot.png", "statistics.png"):
        assert (
            Path(ours.manager.out, name).read_bytes() == Path(theirs.manager.out, name).read_bytes()
        )


def queue_writer(out_dir):
    task = ppe.writing.SimpleWriter(out_dir=out_dir)
    return ppe.writing.ThreadQueueWriter(out_dir=out_dir, task=task)


@pytest.mark.parametrize("writer", [None, ppe.writing.SimpleWriter, queue_writer])
def test_snapshots(writer):
    def script(engine):
        def extend(trainer, model, optimizer):
            trainer.extend(extensions.snapshot(), trigger=(9, "iteration"))
            trainer.extend(extensions.snapshot_object(model, "net_{.epoch}"), trigger=(3, "epoch"))

        given = writer and writer(out_dir=f"written/{engine.__name__}")
        return run(build(engine, extend, writer=given))

    theirs, ours = both(script)
    assert_same_run(theirs, ours)
    assert (
        files_of(ours)
        == files_of(theirs)
        == ["log", "net_3", "snapshot_iter_18", "snapshot_iter_9"]
    )
    left, right = (torch.load(Path(t.manager.out, "snapshot_iter_18")) for t in (theirs, ours))
    assert_same(left["models"], right["models"])
    assert_same(torch.load(Path(ours.manager.out, "net_3")), left["models"]["main"])


def test_snapshot_retains():
    def extend(trainer, model, optimizer):
        trainer.extend(extensions.snapshot(filename="s{.epoch}.pt", n_retains=2))

    theirs, ours = compare(extend)
    assert files_of(ours) == files_of(theirs) == ["log", "s2.pt", "s3.pt"]


def test_profile_report_and_timeline_trace():
    def wait_for_times(manager):
        """A thread of ppe adds the times up, and ProfileReport does not wait for it."""
        ppe.profiler.get_time_summary().synchronize()

    def script(engine):
        def extend(trainer, model, optimizer):
            trainer.extend(wait_for_times, priority=1000)
            trainer.extend(extensions.ProfileReport(filename="times"))
            trainer.extend(extensions.TimelineTrace(filename="trace.json"))

        ppe.profiler.clear_tracer()
        trainer = run(build(engine, extend, enable_trace=True))
        events = ppe.profiler.load_chrome_trace_as_json(f"{trainer.manager.out}/trace.json")
        return trainer, [event["name"] for event in events]

    (theirs, their_spans), (ours, our_spans) = both(script)
    assert_same_run(theirs, ours)
    for span in (
        "pytorch_pfn_extras.training.Trainer:train_step",
        "ppe.training.ExtensionsManager.run_extensions:LogReport",
    ):
        assert our_spans.count(span) == their_spans.count(span) == 18
        for trainer in (theirs, ours):
            rows = log_of(trainer, "times")
            assert [row["iteration"] for row in rows if span in row] == [6, 12, 18]


TRIGGERS = {
    "iterations": lambda: (4, "iteration"),
    "epochs": lambda: (2, "epoch"),
    "half epochs": lambda: (0.5, "epoch"),
    "interval": lambda: triggers.IntervalTrigger(0.4, "epoch"),
    "manual iterations": lambda: triggers.ManualScheduleTrigger([1, 7], "iteration"),
    "manual epochs": lambda: triggers.ManualScheduleTrigger([0.3, 2], "epoch"),
    "once": triggers.OnceTrigger,
    "time": lambda: triggers.TimeTrigger(0),
    "min": lambda: triggers.MinValueTrigger("val/loss"),
    "max": lambda: triggers.MaxValueTrigger("train/loss", (2, "iteration")),
    "best": lambda: triggers.BestValueTrigger("val/accuracy", lambda best, new: new >= best),
    "function": lambda: triggers.FunctionTrigger(bool, [1], trigger=(5, "iteration")),
    "predicate": lambda: lambda manager: manager.epoch_detail > 2.5,
}


@pytest.mark.parametrize("name", TRIGGERS)
def test_triggers(name):
    theirs, ours = compare(lambda trainer, model, optimizer: firings(trainer, TRIGGERS[name]()))
    assert ours.result == theirs.result != []


def test_order_of_calls():
    def extend(trainer, model, optimizer):
        calls = []
        for name, priority in [("a", 100), ("b", 300), ("c", 100), ("d", 200), ("e", 400)]:

            @ppe.training.make_extension(
                (1, "epoch"),
                name,
                priority,
                initializer=lambda _, name=name: calls.append(f"initialize {name}"),
                finalizer=lambda _, name=name: calls.append(f"finalize {name}"),
            )
            def note(manager, name=name):
                calls.append((name, manager.iteration, sorted(manager.observation)))

            trainer.extend(note, call_before_training=name == "c")
        return calls

    theirs, ours = compare(extend)
    assert ours.result == theirs.result
    assert len(ours.result) == 5 + 1 + 15 + 5


def test_an_extension_may_write_into_manager_out():
    def script(engine):
        def note(manager):
            Path(manager.out, "note").write_text(str(manager.iteration))

        return run(build(engine, lambda trainer, model, optimizer: trainer.extend(note)))

    assert [Path(t.manager.out, "note").read_text() for t in both(script)] == ["18", "18"]


def test_our_extensions_run_beside_them():
    def extend(trainer, model, optimizer):
        trainer.extend(ppx.extensions.LogReport())
        trainer.extend(ppx.extensions.KeepBest("val/loss", "min"))

    trainer = run(build(ppx.engine, extend))
    lines = Path(trainer.manager.out, "log.jsonl").read_text().splitlines()
    for line, row in zip(lines, log_of(trainer), strict=True):
        assert {key: json.loads(line)[key] for key in row} == pytest.approx(row)


def test_the_evaluator_extension_of_ppe_sees_averaged_weights():
    trainer, seen = make_trainer(max_epochs=1, extensions=[ppx.extensions.EMA(0.9)]), []
    model = trainer.models["main"]

    def look(*batch):
        seen.append(model[0].weight.clone())

    trainer.extend(ppe.training.extensions.Evaluator(make_loader(4), model, eval_func=look))
    trainer.run(make_loader())
    assert not torch.equal(seen[0], model[0].weight)
    with trainer.manager.evaluating():
        assert torch.equal(seen[0], model[0].weight)
