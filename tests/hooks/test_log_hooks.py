import logging
import re

import pytest

from ppx_hooks import extensions as ext
from ppx_hooks import hooks
from tests.extensions.boards import curve, read_board
from tests.extensions.clock import Clock
from tests.support import Killed, idle_trainer, kill_at, make_loader, make_trainer

LOGGER = logging.getLogger("tests.hooks")
LOGGER.setLevel(logging.INFO)


def counting(*extensions, **options):
    return idle_trainer(lambda m, _: {"x": m.iteration + 1}, extensions=extensions, **options)


def test_interval_5_means_after_epochs_5_10_and_15_across_a_resume(caplog):
    def run(*more):
        hook = hooks.LogMetricByEpochHook(LOGGER, interval=5)
        counting(hook, ext.Checkpoint(background=False), *more, max_epochs=17).run(range(2))

    with pytest.raises(Killed):
        run(kill_at(11))
    run()
    assert caplog.messages == [
        f"[epoch {n}, iteration {2 * n}] train/x = {2 * n - 0.5}" for n in (5, 10, 15)
    ]


def test_the_line_has_the_epochs_evaluation_and_needs_no_logger(capsys):
    make_trainer(evaluate=True, extensions=[hooks.LogMetricByEpochHook()]).run(make_loader())
    lines = capsys.readouterr().out.splitlines()
    keys = [re.findall(r"(\S+) =", line) for line in lines]
    assert keys == [["train/loss", "val/loss", "val/accuracy"]] * 2


def test_by_step_and_with_a_trigger(capsys, caplog):
    trainer = counting(hooks.LogMetricByStepHook(), max_epochs=1)
    trainer.extend(hooks.LogMetricByStepHook(logger=LOGGER), trigger=(2, "iteration"))
    trainer.run(range(2))
    assert re.findall("x = (.*)", capsys.readouterr().out) == ["1", "2"]
    assert caplog.messages == ["[epoch 1, iteration 2] train/x = 1.5"]


def test_a_subclass_of_a_preset_gets_its_methods_called_too(capsys):
    class Loud(hooks.LogMetricByEpochHook):
        def after_train(self, trainer):
            print("done")

    counting(Loud(), max_iterations=1).run(range(2))
    assert capsys.readouterr().out == "[epoch 0, iteration 1] train/x = 1\ndone\n"


@pytest.mark.parametrize(
    ("options", "folder"),
    [({}, "tb"), ({"ranks": [0], "parallel_mode": hooks.ParallelMode.DATA}, "tb/rank_0")],
)
def test_tensorboard(options, folder):
    counting(hooks.TensorboardHook("tb", **options), max_epochs=1).run(range(2))
    assert curve(read_board(folder), "train/x") == [(1, 1), (2, 2)]


@pytest.mark.parametrize("log_eval", [True, False])
def test_timing(monkeypatch, caplog, log_eval):
    clock, timer = Clock(monkeypatch), hooks.MultiTimer()

    def step(manager, batch):
        clock.now += 500 if manager.iteration < 1 else 1
        with timer("mine"):
            clock.now += 1

    hook = hooks.LogTimingByEpochHook(timer, LOGGER, 2, log_eval=log_eval, ignore_num_train_steps=1)
    trainer = idle_trainer(step, max_epochs=5, extensions=[hook])
    clock.evaluate(trainer, 15)
    trainer.run(range(2))
    evaluation = "evaluation = 30 s (10 s/iteration) | " * log_eval
    assert [line.partition(",")[0] for line in caplog.messages] == ["[epoch 2", "[epoch 4"]
    assert caplog.messages[0] == (
        f"[epoch 2, iteration 4] {evaluation}step = 6 s (2 s/iteration) | "
        "data = 0 ms (0 ms/iteration) | mine = 4 s so far (1 s each)"
    )
    assert (timer.counts["time/step"], timer.mean("time/step")) == (7, 2)


def test_the_timer_alone_and_across_a_resume(monkeypatch):
    clock = Clock(monkeypatch)

    def run(*more):
        timer = hooks.MultiTimer()

        def step(manager, keep):
            timer.start("a")
            clock.now += 3
            assert timer.stop("a", keep_in_history=keep) == 3

        extensions = [hooks.LogTimingByEpochHook(timer), ext.Checkpoint(), *more]
        idle_trainer(step, extensions=extensions).run([True, False])
        return timer

    with pytest.raises(Killed):
        run(kill_at(3))
    assert run().seconds["a"] == 6
    with pytest.raises(ValueError, match="not running"):
        hooks.MultiTimer().stop("a")


@pytest.mark.parametrize("flag", [True, False])
def test_memory(caplog, flag):
    hook = hooks.LogMemoryByEpochHook(LOGGER, interval=2, log_eval=flag, report_cpu=not flag)
    make_trainer(evaluate=True, max_epochs=3, extensions=[hook]).run(make_loader(4))
    assert [re.findall(r"epoch (\d).*memory (\w+ \w+)", line)[0] for line in caplog.messages] == [
        ("0", "before training"),
        *[("2", "after evaluation")] * flag,
        ("2", "after training"),
    ]
    for line in caplog.messages:
        assert int(re.search(r"process_peak = (\d+) MiB", line)[1]) > 50
        assert ("machine_available" in line) is not flag


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: hooks.LogMetricByEpochHook(interval=0), "interval"),
        (lambda: hooks.LogMetricByEpochHook(5), "logger must be"),
        (lambda: hooks.LogMemoryByEpochHook(interval=1.5), "interval"),
        (lambda: hooks.LogTimingByEpochHook(LOGGER), "timer must be"),
        (lambda: hooks.LogTimingByEpochHook(ignore_num_train_steps=-1), "ignore_num_train_steps"),
        (lambda: hooks.TensorboardHook("tb", parallel_mode="pipe"), "parallel_mode"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("make", "default"),
    [
        (hooks.LogMetricByEpochHook, 10),
        (hooks.LogMetricByStepHook, 10),
        (hooks.LogTimingByEpochHook, 10),
        (hooks.LogMemoryByEpochHook, 10),
        (hooks.ThroughputHook, 10),
        (hooks.SaveCheckpointHook, 10),
        (hooks.LoadCheckpointHook, 0),
        (hooks.LossHook, 0),
        (lambda **options: hooks.AccuracyHook(len, **options), 0),
        (lambda **options: hooks.TensorboardHook("tb", **options), 10),
    ],
)
def test_every_presets_priority_reaches_the_manager(make, default):
    entries = idle_trainer(extensions=[make(), make(priority=50)]).manager.entries[1:]
    assert [entry.priority for entry in entries] == [200 - default, 150]
    assert entries[0].name == type(entries[0].given).__name__


def test_a_running_stopwatch_goes_on_after_a_resume(monkeypatch):
    clock, first, second = Clock(monkeypatch), hooks.MultiTimer(), hooks.MultiTimer()
    first.start("epoch")
    clock.now += 2
    state = first.state_dict()
    clock.now += 100
    second.load_state_dict(state)
    clock.now += 1
    assert second.stop("epoch") == 3
