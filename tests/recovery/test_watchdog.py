"""A hang ends the process with its rank, its phase and the stacks. Slow work does not."""

import contextlib
import ctypes
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.extensions.hangs.sentry import hang_among
from ppx_hooks.extensions.hangs.stalls import Phase, StallTimer, Status
from ppx_hooks.extensions.hangs.watchdog import lag_shares
from tests.recovery.forks import started
from tests.recovery.runs import events
from tests.support import assert_same, make_loader, make_trainer, weights

STEP, EVALUATION = Phase("step"), Phase("evaluation", "val")


def wait_for_ever():
    threading.Event().wait()


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def job(place, how=wait_for_ever, on_rank=0):
    """Trains for 8 iterations, saves after the 4th, and hangs at `place` after the 5th or 6th."""

    def pass_by(here):
        manager = trainer.manager
        if here == place and manager.iteration >= 5 and manager.ranks.rank == on_rank:
            how()

    def loss(output, target):
        pass_by("step" if torch.is_grad_enabled() else "evaluation")
        return F.cross_entropy(output, target)

    class Batches:
        def __iter__(self):
            return (pass_by("data") or batch for batch in batches)

    def upload(manager):
        pass_by("upload")

    batches = list(make_loader(64))
    trainer = make_trainer(ppx.Handler(loss), evaluate=(2, "iteration"), max_iterations=8)
    trainer.extend(ext.Distribute())
    trainer.extend(upload)
    saves = ppx.triggers.ManualScheduleTrigger([4], "iteration")
    trainer.extend(ext.Checkpoint(background=False), trigger=saves)
    trainer.extend(ext.Watchdog(at_least=1, factor=2) if place else ext.Watchdog())
    trainer.run(Batches())
    return trainer


def stuck_after_an_error():
    class Stuck(ppx.Extension):
        def finalize(self, manager):
            wait_for_ever()

    trainer = make_trainer(lambda *_: 1 / 0, extensions=[Stuck()])
    trainer.extend(ext.Watchdog(at_least=0.5, at_first=0.5))
    trainer.run(make_loader())


def suspended():
    def suspend():
        group = os.getpid()
        script = f"kill -STOP -{group}; sleep 4; kill -CONT -{group}"
        subprocess.run(["sh", "-c", script], start_new_session=True, check=True)

    os.setpgid(0, 0)
    waits = iter([suspend])
    job("upload", lambda: next(waits, lambda: None)())


def patient():
    waits = iter([1.5])
    trainer = make_trainer(evaluate=(2, "iteration"), max_iterations=2)
    trainer.extend(lambda _: time.sleep(next(waits, 0)), trigger=ppx.triggers.On("before_test"))
    trainer.extend(ext.Watchdog(at_least=1))
    trainer.run(make_loader())
    manager = ppx.ExtensionsManager(torch.nn.Linear(1, 1), None, 1, iters_per_epoch=9)
    manager.extend(ext.Watchdog(at_least=1))
    for _ in range(5):
        with manager.run_iteration():
            pass
    time.sleep(1.5)


PLACES = ["data", "step", "evaluation", "upload"]
#: By name, a job and the number of its ranks.
JOBS = {
    "suspended": (suspended, 1),
    "frozen": (partial(job, "step", lambda: time.sleep(0.5) or freeze(), 1), 2),
    "gil": (partial(job, "step", lambda: time.sleep(0.5) or hold_the_gil()), 1),
    "patient": (patient, 1),
    "error": (stuck_after_an_error, 1),
    **{place: (partial(job, place), 1) for place in PLACES},
    **{f"{place} on rank 1": (partial(job, place, on_rank=1), 2) for place in PLACES[:2]},
}


@pytest.fixture(scope="module")
def all_ended(tmp_path_factory):
    """The jobs mostly wait, so they run at the same time."""
    folders = {name: tmp_path_factory.mktemp("hang") for name in JOBS}
    make_trainer()  # The first optimizer imports much of torch, which the jobs then share.
    with contextlib.ExitStack() as stack:
        waits = {name: stack.enter_context(started(*JOBS[name], folders[name])) for name in JOBS}
        return {name: (exit_codes(), folders[name]) for name, exit_codes in waits.items()}


@pytest.fixture
def ended(all_ended, monkeypatch):
    """Go into a job's folder, and give its exit codes and its output."""

    def of(name):
        codes, folder = all_ended[name]
        monkeypatch.chdir(folder)
        return codes, (folder / "stderr").read_text()

    return of


@pytest.mark.parametrize("place", PLACES)
def test_a_hang_is_named_and_a_restart_goes_on(ended, place, capfd):
    codes, printed = ended(place)
    assert codes == [124]
    assert f"rank 0 has stood still in phase '{place}'" in printed
    assert "in wait_for_ever" in printed
    resumed = job(None)
    assert "Resuming from result/checkpoints/iter_4.pt" in capfd.readouterr().err
    assert [(event["kind"], event["phase"]) for event in events("result")] == [("hang", place)]
    os.rename("result", "hung")
    assert_same(weights(resumed), weights(job(None)))


def test_a_hang_while_the_run_ends_does_not_hide_its_error(ended):
    codes, printed = ended("error")
    assert codes == [124]
    assert "ZeroDivisionError: division by zero" in printed


def test_a_job_that_is_suspended_for_longer_than_its_limit_goes_on(ended):
    assert ended("suspended")[0] == [0]


def test_a_hang_that_holds_the_gil_is_ended_from_outside(ended):
    codes, printed = ended("gil")
    assert codes == [-9]
    assert "rank 0 has run no Python code" in printed
    assert "in hold_the_gil" in printed


@pytest.mark.parametrize("place", PLACES[:2])
def test_the_rank_that_the_others_wait_for_is_named(ended, place):
    codes, printed = ended(f"{place} on rank 1")
    assert 124 in codes
    assert printed.count(f"rank 1 has stood still in phase '{place}'") == 1
    assert "Rank 0, in phase 'collective'" in printed
    assert f"Rank 1, in phase '{place}'" in printed
    assert [(event["rank"], event["phase"]) for event in events("result")] == [(1, place)]


def test_a_rank_that_is_frozen_is_named_and_ended(ended):
    codes, printed = ended("frozen")
    assert codes == [124, -9]
    assert "rank 1 has given no sign of life" in printed


def test_a_first_slow_evaluation_and_a_script_that_has_left_its_loop_are_no_hang(ended):
    assert ended("patient")[0] == [0]


def test_it_leaves_no_thread_behind():
    before = set(threading.enumerate())
    job(None)
    assert [t.name for t in set(threading.enumerate()) - before if "ppx_hooks" in t.name] == []


class Clock:
    """Drives a stopwatch by hand, a second at a time."""

    def __init__(self):
        self.stopwatch = StallTimer(factor=10, at_least=60, at_first=1800)

    def spend(self, phase, seconds, frames=(None,)):
        """Return the seconds after which the phase was overdue, or None."""
        self.stopwatch.enter(phase)
        for frame in itertools.islice(itertools.cycle(frames), seconds + 1):
            if (status := self.stopwatch.look(1, frame, 0, False)).is_overdue:
                return status.seconds
        return None


def frame_in(file, function="work", line=0):
    names = {"sys": sys}
    source = "\n" * line + f"def {function}(): return sys._getframe()"
    exec(compile(source, file, "exec"), names)
    return names[function]()


def test_each_phase_gets_a_limit_of_its_own():
    clock = Clock()
    assert clock.spend(STEP, 900) is None  # The first step compiles, and teaches nothing.
    assert [clock.spend(STEP, 1) for _ in range(5)] == [None] * 5
    assert [clock.spend(EVALUATION, seconds) for seconds in (1700, 19, 19)] == [None] * 3
    assert clock.spend(STEP, 5000) == 61
    assert clock.spend(EVALUATION, 20000) == 17011
    assert clock.spend(Phase("save", "first"), 5000) == 1801


@pytest.mark.parametrize(
    ("frames", "overdue"),
    [
        (lambda: [frame_in("model.py")], 61),
        (lambda: [frame_in("model.py", line=n) for n in range(3)], 63),
        (lambda: [frame_in("model.py", line=n) for n in range(100)], 160),
        (lambda: [frame_in("/lib/torch/_dynamo/convert_frame.py", "_compile")], 1801),
        (lambda: [frame_in("/lib/torch/_dynamo/eval_frame.py", "compile_wrapper")], 61),
        (lambda: [frame_in("/lib/python/bdb.py")], None),
    ],
    ids=["blocked", "polling", "moving", "compiling", "compiled", "debugging"],
)
def test_the_stack_tells_slow_work_from_a_hang(frames, overdue):
    clock = Clock()
    for _ in range(3):
        clock.spend(STEP, 0)
    assert clock.spend(STEP, 1900, frames()) == overdue


def test_a_real_compile_shows_on_the_stack():
    def backend(graph, inputs):
        overdue.append(clock.spend(STEP, 100, [sys._getframe()]))
        return graph.forward

    clock, overdue = Clock(), []
    for _ in range(3):
        clock.spend(STEP, 0)
    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert overdue == [None]


def test_nobody_hangs_while_the_awaited_rank_is_within_its_limit():
    waiting = Status("step", 7, seconds=90, limit=60, messages=5)
    assert hang_among([Status("save", 7, 90, 1800, messages=4), waiting]) is None
    assert hang_among([Status("save", 7, 90, 60, messages=4), waiting])[:2] == (0, "save")
    stuck = Status("step", 7, 90, 60, messages=5, is_in_message=True)
    assert hang_among([stuck, stuck])[:2] == (None, "collective")


def test_ranks_that_take_turns_at_being_last_have_equal_shares():
    ahead = {slot: slot + slot % 2 for slot in range(40)}
    behind = {slot: slot + 1 - slot % 2 for slot in range(40)}
    assert lag_shares([ahead, behind]) == [0.5, 0.5]
    assert lag_shares([ahead, ahead, {slot: slot for slot in ahead}]) == [0, 0, 0.5]
    assert lag_shares([{1: 1}, {1: 0}]) is None
