"""What a row shows of the values that are no means."""

import threading

import pytest
import torch

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.extensions.far import Far, far
from tests.support import Killed, idle_trainer, kill_at, make_loader, make_trainer, read_log


@pytest.mark.parametrize("form", [float, torch.tensor, far])
@pytest.mark.parametrize("way", ["returned", "reported", "by an extension"])
def test_last_and_sum_survive_a_resume(way, form):
    def values(manager):
        n = manager.batch + 1.0
        return {"last": ppx.Last(form(n)), "sum": ppx.Sum(form(n)), "mean": form(n)}

    def report(manager, *_):
        ppx.report({f"train/{key}": value for key, value in values(manager).items()})

    def run(*extensions):
        steps = {"returned": lambda manager, _: values(manager), "reported": report}
        trainer = idle_trainer(steps.get(way, lambda *_: None), max_epochs=1, extensions=extensions)
        if way not in steps:
            trainer.extend(report, priority=ppx.PRIORITY_WRITER)
        trainer.extend(lambda manager: seen.append(manager.observation["train/sum"]))
        trainer.extend(ext.LogReport(), trigger=(4, "iteration"))
        trainer.extend(ext.Checkpoint(), trigger=(2, "iteration"))
        trainer.run(range(6))

    seen = []
    with pytest.raises(Killed):
        run(kill_at(3))
    run()
    rows = [[row[f"train/{key}"] for key in ("last", "sum", "mean")] for row in read_log()]
    assert rows == [[4, 10, 2.5], [6, 11, 5.5]]
    assert list(map(float, seen)) == [1, 2, 3, 4, 5, 6]


def test_last_and_sum_do_not_wait_for_the_device():
    def step(manager, batch):
        waits.append(Far.waits)
        return {"last": ppx.Last(far(1.0)), "sum": ppx.Sum(far(2.0))}

    waits = []
    idle_trainer(step, max_epochs=1, extensions=[ext.LogReport()]).run(range(5))
    assert len(set(waits)) == 1
    assert read_log()[0]["train/sum"] == 10


def test_last_and_sum_cover_all_micro_batches():
    trainer = make_trainer(ppx.Handler(torch.nn.functional.cross_entropy, accumulate=3))

    def report(module, inputs, output):
        ppx.report({"samples": ppx.Sum(len(output)), "size": ppx.Last(len(output))})

    trainer.models["main"].register_forward_hook(report)
    trainer.extend(ext.LogReport())
    trainer.run(make_loader(23))
    assert [(row["samples"], row["size"]) for row in read_log()] == [(23, 3)] * 2


def test_evaluations_are_never_averaged_with_each_other():
    scores = []
    trainer = make_trainer(evaluate=(2, "iteration"), max_epochs=1, extensions=[ext.LogReport()])
    trainer.extend(lambda m: scores.append(m.observation["val/loss"]), trigger=(2, "iteration"))
    trainer.run(make_loader(32))
    assert len(set(scores)) == 4
    assert [row["val/loss"] for row in read_log()] == scores[-1:]


def test_a_log_that_waits_for_an_epoch_of_unknown_length_says_so(capsys):
    idle_trainer(max_iterations=2, extensions=[ext.LogReport()]).run(iter(int, 1))
    assert "Waiting for the end of an epoch: LogReport." in capsys.readouterr().err
    idle_trainer(max_iterations=2, extensions=[ext.LogReport()]).run(iter(int, 1), train_len=5)
    assert "Waiting" not in capsys.readouterr().err


def test_a_key_that_looks_misspelt_gives_a_hint_and_may_still_come(capsys):
    def step(manager, batch):
        return {"loss2" if manager.iteration == 7 else "loss": 1.0}

    trainer = idle_trainer(step, max_epochs=4, extensions=[ext.EarlyStopping("train/loss2", "min")])
    trainer.run(range(2))
    assert trainer.iteration == 8
    assert capsys.readouterr().err.count("Did you mean 'train/loss'?") == 1


def report_from_a_thread(values):
    """As a gradient hook does on CUDA, whose backward pass has a thread of its own."""
    thread = threading.Thread(target=ppx.report, args=[values])
    thread.start()
    thread.join()


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_report_from_a_gradient_hook_on_another_thread_is_logged_like_any_other(accumulate):
    trainer = make_trainer(ppx.Handler(torch.nn.functional.cross_entropy, accumulate=accumulate))

    def hook(gradient):
        report_from_a_thread({"there": gradient.norm()})
        ppx.report({"here": gradient.norm()})

    trainer.models["main"][0].weight.register_hook(hook)
    trainer.extend(ext.LogReport())
    trainer.run(make_loader(23))
    assert [row["there"] - row["here"] for row in read_log()] == [0, 0]


def test_another_thread_reaches_an_own_loop_only_during_its_update():
    manager = ppx.ExtensionsManager(torch.nn.Linear(1, 1), None, 1, iters_per_epoch=2)
    manager.extend(ext.LogReport())
    while not manager.stop_trigger:
        with manager.run_iteration(count=1):
            report_from_a_thread({"within": manager.iteration})
        report_from_a_thread({"between": 1})
    assert read_log() == [{"epoch": 1, "iteration": 2, "within": 0.5}]
    assert "between" not in manager.observation


def test_the_observation_can_be_assigned_as_in_ppe():
    def replace(manager):
        manager.observation = {**manager.observation, "added": 2.0}

    trainer = make_trainer(max_epochs=1, extensions=[ext.LogReport()])
    trainer.extend(replace, priority=ppx.PRIORITY_WRITER)
    trainer.run(make_loader(23))
    make_trainer(max_epochs=1, extensions=[ext.LogReport()], out_dir="plain").run(make_loader(23))
    assert read_log() == [read_log("plain/log.jsonl")[0] | {"added": 2.0}]
