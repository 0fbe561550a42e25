import pytest

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.extensions.clock import Clock
from tests.support import Killed, idle_trainer, kill_at, read_log


def spent(row):
    return {key: value for key, value in row.items() if key.startswith("time/") and value}


def test_each_second_goes_to_one_part(monkeypatch):
    clock, timing = Clock(monkeypatch), ext.Timing()
    trainer = idle_trainer(clock.spend(2), max_epochs=3, extensions=[timing, ext.LogReport()])
    clock.evaluate(trainer, 40)
    trainer.extend(clock.spend(12), "within", ppx.triggers.On("after_test_iter"))
    trainer.extend(clock.spend(0.5), "early", ppx.triggers.On("before_train_iter"))
    trainer.extend(lambda m: m.at_cut(clock.spend(20)), "saver", (1, "epoch"))
    trainer.run(clock.data(range(4), 1))
    row = spent(read_log()[2])
    assert row == {
        "time/data": 1,
        "time/step": 2,
        "time/evaluation": 10,
        "time/extension/within": 3,
        "time/extension/early": 0.5,
        "time/extension/saver": 5,
    }
    assert timing.totals["time/step"] == 24
    header, slowest, second, *_ = (line.split() for line in timing.summary().splitlines())
    assert header == ["share", "seconds", "ms/iteration", "part"]
    assert slowest[1:] == ["120.000", "10000.000", "evaluation"]
    assert second[1:] == ["60.000", "5000.000", "extension/saver"]


def test_a_waiting_extension_is_not_reported():
    trainer, keys = idle_trainer(extensions=[ext.Timing()], max_epochs=1), []
    trainer.extend(lambda _: None, "rare", (3, "iteration"), priority=300)
    trainer.extend(lambda m: keys.append("time/extension/rare" in m.observation))
    trainer.run(range(6))
    assert keys == [False, False, True, False, False, True]


def test_warm_up_and_totals_across_a_resume(monkeypatch):
    clock = Clock(monkeypatch)

    def run(seconds, *more):
        timing = ext.Timing(warmup=1)
        trainer = idle_trainer(lambda *_: clock.spend(seconds.pop(0))(), max_epochs=1)
        trainer.extend(ext.Checkpoint(), trigger=(2, "iteration"))
        for extension in (timing, ext.LogReport(), *more):
            trainer.extend(extension)
        trainer.run(range(4))
        return timing

    with pytest.raises(Killed):
        run([50, 3, 7], kill_at(3))
    assert run([50, 1]).totals["time/step"] == 4
    assert spent(read_log()[0]) == {"time/step": 2}


@pytest.mark.parametrize(("synchronize", "step", "reader"), [(False, 0, 5), (True, 5, 0)])
def test_synchronize_charges_queued_work_to_the_step(monkeypatch, synchronize, step, reader):
    clock, queue = Clock(monkeypatch), []

    def drain(_):
        while queue:
            clock.now += queue.pop()

    monkeypatch.setattr("ppx_hooks.extensions.monitors.timing.wait_for", drain)
    timing = ext.Timing(synchronize=synchronize)
    trainer = idle_trainer(lambda *_: queue.append(5), max_epochs=1, extensions=[timing])
    trainer.extend(drain, priority=300)
    trainer.run([0])
    assert (timing.totals["time/step"], timing.totals["time/extension/drain"]) == (step, reader)
