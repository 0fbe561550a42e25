"""After a signal, or an error outside the update, the last whole update is saved."""

import functools
import os
import signal
import tempfile
import time

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ppx_hooks import extensions as ext
from tests.manager.rich_run import Fault, RichRun
from tests.support import Killed, assert_same, idle_trainer, make_loader, make_trainer, weights

RAISED = {"error": OSError, "signal": SystemExit, "stall": SystemExit, "Ctrl-C": KeyboardInterrupt}


@pytest.fixture(autouse=True)
def ctrl_c_is_heard():
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A runner may ignore it.
    yield
    signal.signal(signal.SIGINT, earlier)


@functools.cache
def straight_run(**options):
    with tempfile.TemporaryDirectory() as folder:
        return RichRun(folder, **options).run()


@settings(max_examples=60)
@given(
    place=st.sampled_from(["loader", "validation", "metric", "log"]),
    nth=st.integers(1, 24),
    how=st.sampled_from(["error", "signal", "Ctrl-C"]),
    same_process=st.booleans(),
    options=st.fixed_dictionaries(
        {"stream": st.booleans(), "accumulate": st.integers(1, 3), "every": st.integers(1, 2)}
    ),
)
def test_an_interrupted_run_ends_as_the_straight_one(place, nth, how, same_process, options):
    fault = Fault(place, nth % {"log": 2, "metric": 12}.get(place, 24) + 1, how)
    with tempfile.TemporaryDirectory() as folder:
        first = RichRun(f"{folder}/faulty", fault, **options)
        with pytest.raises(RAISED[how]) as caught:
            first.run()
        # Ctrl-C raises a subclass, which ends a script without a traceback.
        assert RAISED[how] in (caught.type.__bases__ if how == "Ctrl-C" else [caught.type])
        assume(fault.at or how != "error")
        (saved,) = os.listdir(f"{folder}/faulty/checkpoints")
        # A signal in a loader that is not stalled lets the update that it fetches for be made.
        late = how != "error" and place == "loader"
        assert saved in [f"iter_{fault.at + more}.pt" for more in range(1 + late)]
        torch.rand(3)
        resumed = (first if same_process else RichRun(f"{folder}/faulty", **options)).run()
        assert_same(resumed, straight_run(**options))


@pytest.mark.parametrize(("stream", "accumulate"), [(False, 2), (True, 1), (True, 3)])
def test_a_corrupt_sample_in_any_batch_costs_no_update(stream, accumulate):
    options = {"stream": stream, "accumulate": accumulate}
    straight = RichRun("straight", **options).run()
    for nth in (13, 14, 15, 19, 23, 27):
        with pytest.raises(OSError, match="loader"):
            RichRun(f"at{nth}", Fault("loader", nth), **options).run()
        assert_same(RichRun(f"at{nth}", **options).run(), straight)


@pytest.mark.parametrize(("place", "stream"), [("loader", 0), ("loader", 1), ("validation", 0)])
def test_a_signal_does_not_wait_for_a_stalled_loader(place, stream):
    fault = Fault(place, 10, "stall")
    with pytest.raises(SystemExit) as caught:
        RichRun("stalled", fault, stream=stream).run()
    assert caught.value.code == 143
    assert time.monotonic() - fault.when < 15  # The loader would take 30 s.
    assert os.listdir("stalled/checkpoints") == [f"iter_{fault.at}.pt"]
    assert_same(RichRun("stalled", stream=stream).run(), RichRun("straight", stream=stream).run())


def test_a_signal_ends_an_evaluation_after_its_batch():
    fault = Fault("metric", 1, "signal")
    with pytest.raises(SystemExit):
        RichRun("result", fault).run()
    assert fault.left == 0  # Each further batch would have counted it down.


def test_an_evaluation_may_be_interrupted_again_and_again():
    for _ in range(3):
        with pytest.raises(OSError, match="metric"):
            RichRun("faulty", Fault("metric", 5)).run()
    assert_same(RichRun("faulty").run(), RichRun("straight").run())


def test_a_fault_before_the_first_update_leaves_no_checkpoint():
    with pytest.raises(OSError, match="loader"):
        RichRun("result", Fault("loader", 1)).run()
    assert os.listdir("result/checkpoints") == []


@pytest.mark.parametrize("where", ["step", "extension"])
def test_an_error_that_may_leave_half_an_update_saves_nothing(where):
    def fail(manager, *_):
        if manager.iteration == 3:
            raise Killed

    trainer = idle_trainer(fail if where == "step" else lambda *_: None)
    trainer.extend(fail if where == "extension" else lambda _: None)
    trainer.extend(ext.Checkpoint())
    with pytest.raises(Killed):
        trainer.run(make_loader())
    assert os.listdir("result/checkpoints") == []
    with pytest.raises(RuntimeError, match="has failed"):
        trainer.run(make_loader())


def test_without_a_checkpoint_a_log_raises_at_once():
    fault = Fault("log")
    with pytest.raises(OSError, match="log"):
        RichRun("result", fault, saves=False).run()
    assert fault.manager.iteration == 3


def test_without_a_checkpoint_a_run_goes_on_after_ctrl_c():
    def press(manager):
        if manager.iteration == 4 and not pressed:
            pressed.append(True)
            raise KeyboardInterrupt

    pressed = []
    trainer = make_trainer(extensions=[press, ext.LogReport(), ext.ProgressBar()])
    with pytest.raises(KeyboardInterrupt):
        trainer.run(make_loader(shuffle=True))
    trainer.run(make_loader(shuffle=True))
    straight = make_trainer(out_dir="straight")
    straight.run(make_loader(shuffle=True))
    assert trainer.iteration == 12
    assert_same(weights(trainer), weights(straight))
