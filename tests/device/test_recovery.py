"""Recover on an accelerator."""

import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from tests.device import DEVICE, Waits
from tests.recovery import runs
from tests.recovery.runs import Run, brief, without
from tests.support import Killed, assert_same, kill_at


def test_a_run_with_bad_batches_equals_one_without_them():
    options = {"batches": 12, "model": {"dropout": 0}, "device": DEVICE}
    healed = Run("healed", {3: "nan", 5: "nan gradient", 8: "corrupt"}, **options).run()
    assert [iteration for _, iteration in brief(healed.events())] == [3, 5, 8]
    assert_same(healed.learned(), without({3, 5, 8}, **options).learned())


@pytest.mark.parametrize("where", ["forward"] if DEVICE == "sim" else ["forward", "backward"])
def test_a_batch_that_the_device_has_no_memory_for_is_split(where, monkeypatch):
    def run_out_of_memory():
        if DEVICE == "sim":
            raise torch.OutOfMemoryError("sim is out of memory")
        torch.empty(2**40, device=DEVICE)

    def run(out_dir, **model):
        model |= {"norm": False, "dropout": 0, "where": where}
        return Run(out_dir, batches=4, model=model, device=DEVICE).evaluate(4).run()

    monkeypatch.setattr(runs, "run_out_of_memory", run_out_of_memory)
    split = run("split", fits=3)
    assert split.events("out_of_memory")
    torch.testing.assert_close(split.learned(), run("whole").learned(), rtol=1e-3, atol=1e-5)


def test_a_run_that_is_killed_after_a_roll_back_ends_the_same():
    def run(out_dir, *more):
        return Run(out_dir, {33: "poison"}, batches=60, extensions=more, device=DEVICE).run()

    straight = run("straight")
    assert straight.log()[-1]["recover/rollbacks"] == 1
    with pytest.raises(Killed):
        run("killed", kill_at(55))
    assert_same(run("killed").learned(), straight.learned())


def test_an_overflow_of_fp16_is_left_to_the_scaler():
    handler = ppx.Handler(lambda *pair: 50 * F.cross_entropy(*pair), precision="fp16")
    run = Run(batches=12, handler=handler, device=DEVICE).run()
    assert run.manager.scalers["main"].get_scale() < 2**16
    assert run.events() == []


def test_it_waits_once_in_an_update():
    def waits_with(recover):
        run = Run(str(recover), batches=9, recover=recover, device=DEVICE)
        waits = Waits().between(run.trainer, 4, 8)
        run.run()
        return len(waits)

    assert waits_with(True) - waits_with(False) == 4  # The test's own model and hook wait too.
