import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.extensions.clock import Clock
from tests.support import Killed, idle_trainer, kill_at, make_loader, make_trainer, read_log

BATCHES = [torch.zeros(size) for size in (8, 8, 8, 2)]


def rates():
    return [row.get("throughput") for row in read_log()]


@pytest.mark.parametrize("trigger", [None, (1, "epoch")])
def test_items_over_seconds_without_warm_up_and_evaluation(monkeypatch, trigger):
    clock = Clock(monkeypatch)
    seconds = iter([50, 50, 1, 3, 1, 1, 1, 1])
    trainer = idle_trainer(lambda *_: clock.spend(next(seconds))(), extensions=[ext.LogReport()])
    trainer.extend(ext.Throughput(), trigger=trigger)
    clock.evaluate(trainer, 1000)
    trainer.run(clock.data(BATCHES, 0.5))
    assert rates() == pytest.approx([10 / 5, 26 / 6])


def test_counts_the_handlers_items_over_all_micro_batches(monkeypatch):
    clock = Clock(monkeypatch)
    handler = ppx.Handler(F.cross_entropy, accumulate=3, count=lambda batch: 100)
    trainer = make_trainer(handler, max_epochs=1, extensions=[ext.Throughput(0), ext.LogReport()])
    trainer.extend(clock.spend(99), trigger=ppx.triggers.On("before_train"))
    trainer.extend(clock.spend(2), trigger=ppx.triggers.On("before_train_iter"))
    trainer.run(make_loader())
    assert rates() == [150]


def test_a_resume_keeps_the_open_window_and_warms_up_again(monkeypatch):
    clock = Clock(monkeypatch)

    def run(seconds, *more):
        trainer = idle_trainer(lambda *_: clock.spend(seconds.pop(0))(), max_epochs=1)
        trainer.extend(ext.Throughput(1), trigger=(1, "epoch"))
        trainer.extend(ext.Checkpoint(), trigger=(2, "iteration"))
        for extension in (ext.LogReport(), *more):
            trainer.extend(extension)
        trainer.run(BATCHES)

    with pytest.raises(Killed):
        run([50, 3, 7], kill_at(3))
    run([50, 1])
    assert rates() == [(8 + 2) / (3 + 1)]


def test_wrong_warm_up():
    with pytest.raises(ValueError, match="warmup"):
        ext.Throughput(-1)
