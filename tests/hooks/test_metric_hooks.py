import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks import hooks
from tests.extensions.clock import Clock
from tests.support import Killed, idle_trainer, kill_at, make_loader, make_trainer, read_log


def right_answers(output, label):
    return (output.argmax(1) == label).sum()


def test_a_metric_hook_records_weighted_means():
    class Size(hooks.MetricHook):
        def after_train_iter(self, trainer, output, label, loss):
            self.record(trainer, "size", len(label))
            self.record(trainer, "unweighted", len(label), count=1)

        after_test_iter = after_train_iter

    trainer = make_trainer(evaluate=True, max_epochs=1, extensions=[Size(0), ext.LogReport()])
    trainer.run(make_loader(5))
    (row,) = read_log()
    assert (row["train/size"], row["train/unweighted"]) == (17 / 5, 5 / 2)
    assert (row["val/size"], row["val/unweighted"]) == (36 / 10, 10 / 3)
    assert trainer.states["metrics"]["train"]["size"] == 1
    assert trainer.states["metrics"]["test"]["size"] == 2


@pytest.mark.parametrize("accumulate", [1, 2])
def test_accuracy_is_right_answers_over_items(accumulate):
    handler = ppx.Handler(F.cross_entropy, accumulate=accumulate, count=lambda b: len(b[1]))
    trainer, metrics = make_trainer(handler), {"expected": ppx.metrics.accuracy}
    trainer.extend(ppx.Evaluator(handler, trainer.models, metrics=metrics, loader=make_loader(10)))
    right = [0, 0]

    def loss_fn(output, label):
        if output.requires_grad:
            right[trainer.epoch] += (output.argmax(1) == label).sum().item()
        return F.cross_entropy(output, label)

    handler.loss_fn = loss_fn
    trainer.extend(hooks.AccuracyHook(right_answers))
    trainer.extend(ext.LogReport())
    trainer.run(make_loader(23))
    for row, count in zip(read_log(), right, strict=True):
        assert 0 < row["train/accuracy"] == pytest.approx(count / 23)
        assert 0 < row["val/accuracy"] == pytest.approx(row["val/expected"])


def test_loss_hook_keeps_the_latest_loss():
    trainer = make_trainer(evaluate=True, extensions=[hooks.LossHook()])
    trainer.run(make_loader(), eval_len=1)
    observation = trainer.manager.observation
    assert trainer.states["metrics"] == {
        "train": {"loss": float(observation["train/loss"])},
        "test": {"loss": observation["val/loss"]},
    }


def test_loss_hook_reports_a_loss_that_nothing_else_does():
    def step(manager, loss):
        manager.outputs = ppx.Outputs(None, None, loss)

    idle_trainer(step, extensions=[hooks.LossHook(), ext.LogReport()]).run([1, 2])
    assert read_log()[0]["train/loss"] == 1.5


@pytest.mark.parametrize(("ignored", "rate"), [(0, 4 / 15), (1, 3 / 7), (3, 1)])
def test_ignored_steps_drops_exactly_that_many(monkeypatch, ignored, rate):
    clock = Clock(monkeypatch)
    trainer = idle_trainer(lambda _, seconds: clock.spend(seconds)(), max_epochs=1)
    trainer.extend(ext.LogReport(), priority=1000)
    trainer.extend(hooks.ThroughputHook(ignored_steps=ignored))
    trainer.run([8, 4, 2, 1])
    assert read_log()[0]["throughput"] == pytest.approx(rate)


def scheduled(*more, **options):
    trainer = idle_trainer(lambda manager, _: manager.optimizers["main"].step(), extensions=more)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(trainer.optimizers["main"], 0.5)
    trainer.extend(hooks.LRSchedulerHook(scheduler, **options))
    trainer.extend(ext.LogReport(), trigger=(1, "iteration"))
    trainer.extend(ext.Checkpoint())
    trainer.run(range(2))
    return trainer


@pytest.mark.parametrize(("by_epoch", "halvings"), [(True, [0, 0, 1, 1]), (False, [0, 1, 2, 3])])
def test_scheduler_by_epoch_or_by_batch_across_a_resume(by_epoch, halvings):
    with pytest.raises(Killed):
        scheduled(kill_at(3), by_epoch=by_epoch)
    trainer = scheduled(by_epoch=by_epoch)
    assert [row["lr"] for row in read_log()] == [0.1 / 2**n for n in halvings]
    assert trainer.states["metrics"]["train"]["lr"] == 0.1 / 2 ** halvings[-1]


def test_the_rate_need_not_be_stored():
    trainer = scheduled(by_epoch=True, store_lr_in_state=False)
    assert trainer.optimizers["main"].param_groups[0]["lr"] == 0.025
    assert "lr" not in read_log()[0]
    assert trainer.states == {}


@pytest.mark.parametrize(
    ("build", "make", "message"),
    [
        (make_trainer, lambda: hooks.AccuracyHook("top1"), "accuracy_func must be"),
        (make_trainer, lambda: hooks.AccuracyHook(lambda *_: 0.75), "how many"),
        (make_trainer, lambda: hooks.AccuracyHook(lambda *_: 75), "how many"),
        (make_trainer, lambda: hooks.AccuracyHook(lambda output, _: output), "how many"),
        (idle_trainer, lambda: hooks.AccuracyHook(right_answers), "manager.outputs"),
        (idle_trainer, lambda: hooks.LossHook(), "got no loss"),
        (make_trainer, lambda: hooks.ThroughputHook(-1), "ignored_steps"),
        (make_trainer, lambda: hooks.LRSchedulerHook(None, "epoch"), "by_epoch"),
        (make_trainer, lambda: hooks.LRSchedulerHook(0.1, True), "torch scheduler"),
    ],
)
def test_wrong_arguments(build, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(extensions=[make()]).run(make_loader())


def test_each_accuracy_hook_has_a_key_of_its_own_and_keeps_to_its_run():
    handler = ppx.Handler(F.cross_entropy, accumulate=2)
    both = [hooks.AccuracyHook(lambda _, label: len(label)), hooks.AccuracyHook(lambda *_: 0)]
    make_trainer(handler, evaluate=True, extensions=[*both, ext.LogReport()]).run(make_loader())
    keys = [f"{part}/accuracy{number}" for part in ("train", "val") for number in ("", "_1")]
    assert [read_log()[0][key] for key in keys] == [1, 0, 1, 0]
    make_trainer(handler, extensions=[ext.LogReport()]).run(make_loader())
    assert "train/accuracy" not in read_log()[0]


def test_accuracy_takes_the_outputs_that_a_step_function_shows():
    def show(manager, batch):
        manager.outputs = ppx.Outputs(F.one_hot(batch[0]), batch[1], None)
        return manager.models["main"][0].bias.sum()

    def step(manager, batch):
        handler.update("main", lambda batch: show(manager, batch))

    handler, ones = ppx.Handler(step=step, accumulate=2), torch.ones(2).long()
    batches = [(ones, ones), (ones, ones - 1)]
    trainer = make_trainer(handler, extensions=[hooks.AccuracyHook(right_answers), ext.LogReport()])
    trainer.extend(ppx.Evaluator(lambda m, b: {"x": show(m, b)}, trainer.models, loader=batches))
    trainer.run(batches)
    assert read_log()[0]["train/accuracy"] == read_log()[0]["val/accuracy"] == 0.5
