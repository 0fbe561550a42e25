"""A run that diverges goes back, and ends the same however often it is killed on the way."""

import math
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.extensions.recovery import thresholds
from ppx_hooks.storage.local import LocalLocation
from tests.recovery.forks import started
from tests.recovery.runs import Run, brief, without
from tests.recovery.test_skipping import HANDLERS, STEADY
from tests.support import Killed, assert_same, read_log

EVERYTHING = {7: "nan", 22: "corrupt", 33: "spike", 50: "poison", 75: "nan gradient"}


def left_out(run):
    return [event["skipped"] for event in run.events("rollback") if event["skipped"]]


@pytest.mark.parametrize("name", ["fp16", "plain function"])
def test_a_divergence_is_rolled_back_and_its_batches_are_left_out(name):
    run = Run("result", {45: "poison"}, batches=70, handler=HANDLERS[name](), model=STEADY).run()
    assert left_out(run) == [[36, 61]]
    oracle = without(range(36, 62), batches=70, handler=HANDLERS[name](), model=STEADY)
    assert_same(run.learned(), oracle.learned())
    assert [event["iteration"] for event in run.events("left_out")] == list(range(36, 62))
    assert 44 * 8 in run.events("left_out")[9]["batches"][0]["samples"]
    last = run.log()[-1]
    assert (last["recover/rollbacks"], last["recover/skipped"]) == (1, 26)


def test_the_end_does_not_depend_on_which_checkpoint_the_run_went_back_to():
    runs = [Run(str(every), EVERYTHING, every=every).evaluate().run() for every in (4, 25, None)]
    assert [run.events("rollback")[0]["to"] for run in runs] == [4, 25, 0]
    for run in runs[1:]:
        assert_same((run.learned(), run.log()), (runs[0].learned(), runs[0].log()))
        assert brief(run.events()) == brief(runs[0].events())


def test_what_the_abandoned_stretch_wrote_is_set_aside():
    others = [ext.KeepBest("val/loss", "min", keep=9)]
    run = Run("result", {45: "poison"}, batches=70, keep=None, extensions=others).evaluate()
    run.trainer.extend(ext.TensorBoard(), trigger=(10, "iteration"))
    run.run()
    assert {"iter_40.pt.old1", "iter_50.pt.old1"} < set(os.listdir("result/checkpoints"))
    assert "iter_50.pt.old1" in os.listdir(run.manager.get_extension("KeepBest").folder.path)
    assert os.listdir("result/tensorboard/old1")
    assert read_log("result/log.jsonl.old1")[-1]["val/loss"] > 1
    assert [row["iteration"] for row in run.log()] == [10, 20, 30, 40, 50, 60, 70]
    assert all(row["val/loss"] < 1 for row in run.log()[1:])


def test_the_best_before_the_abandoned_stretch_is_the_best_again():
    def score(manager):
        is_abandoned = not os.path.exists("result/log.jsonl.old1")
        ppx.report({"score": {20: 2, 40: 1 if is_abandoned else 3}.get(manager.iteration, 4)})

    best = ext.KeepBest("score", "min")
    run = Run("result", {45: "poison"}, batches=70, keep=None, extensions=[best])
    run.trainer.extend(score, trigger=(20, "iteration"), priority=ppx.PRIORITY_WRITER)
    assert run.run().events("rollback")[0]["to"] == 30
    assert sorted(os.listdir("result/best/score")) == ["best.json", "iter_20.pt", "iter_40.pt.old1"]


def test_scores_of_the_stretch_that_is_left_out_spend_no_patience():
    def score(manager):
        ppx.report({"score": -manager.samples})

    stopping = ext.EarlyStopping("score", "min", patience=2)
    run = Run(batches=24, extensions=[once(15, ruin), stopping])
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(run.optimizer, patience=1)
    run.trainer.extend(ext.LRScheduler(plateau, key="score"), "plateau")
    run.trainer.extend(score, priority=ppx.PRIORITY_WRITER)
    assert left_out(run.run()) == [[6, 16]]
    assert run.manager.iteration == 24
    assert run.optimizer.param_groups[0]["lr"] == pytest.approx(0.02 * 0.99**13)


def test_a_healthy_checkpoint_is_never_rotated_out(monkeypatch):
    def look(manager):
        saved = [int(path.stem[5:]) for path in Path("result/checkpoints").glob("iter_*.pt")]
        has_start = os.path.exists("result/checkpoints/start.pt")
        furthest = min(len(seen) + 1, 78)
        seen.append((has_start or min(saved) <= furthest - 30, len(saved)))

    monkeypatch.setattr(thresholds, "REACH", 30)
    seen = []
    run = Run("result", {62: "poison"}, every=None, model=STEADY, extensions=[look])
    run.trainer.extend(ext.Checkpoint(keep=1, background=False), trigger=(2, "iteration"))
    assert left_out(run.run()) == [[53, 78]]
    assert all(has_healthy and count <= 3 for has_healthy, count in seen)
    assert not os.path.exists("result/checkpoints/start.pt")
    assert_same(run.learned(), without(range(53, 79), model=STEADY).learned())


def once(iteration, action):
    """An extension that acts the first time that the run gets to an iteration."""
    left = [action]
    return lambda manager: manager.iteration == iteration and left and left.pop()(manager)


def ruin(manager):
    manager.models["main"].first.weight.detach().fill_(math.nan)


@pytest.mark.parametrize("at", [30, 33, 40])
def test_weights_that_become_nan_are_noticed_at_once_and_never_saved(at):
    run = Run(batches=40, model=STEADY, extensions=[once(at, ruin)]).run()
    last = min(at + 1, 40)
    assert left_out(run) == [[at - 9, last]]
    assert_same(run.learned(), without(range(at - 9, last + 1), batches=40, model=STEADY).learned())


def test_damage_just_before_the_end_is_not_kept():
    assert left_out(Run("result", {47: "poison"}, batches=50).run()) == [[38, 50]]


def test_a_damaged_checkpoint_is_passed_over():
    def damage(manager):
        manager.get_extension("Checkpoint").wait(manager)
        os.truncate("result/checkpoints/iter_30.pt", 100)

    run = Run("result", {45: "poison"}, batches=70, keep=None, extensions=[once(47, damage)]).run()
    assert run.events("rollback")[0]["to"] == 20


def test_a_run_that_keeps_diverging_stops_at_its_last_healthy_state():
    def unstable(manager):
        if manager.iteration >= 60 and not manager.skipped:
            manager.models["main"].rest[2].weight.detach().mul_(-300)

    run = Run(batches=150, model=STEADY, recover=ext.Recover(rollbacks=1), extensions=[unstable])
    with pytest.raises(RuntimeError, match="budget of 1 roll-backs is spent") as caught:
        run.run()
    last_healthy = ppx.load_checkpoint("result")["iteration"]
    assert 50 <= last_healthy < 60
    assert f"left out iterations {last_healthy + 1} to " in str(caught.value)
    assert f"iter_{last_healthy}.pt" in str(caught.value)
    mended = Run(batches=150, model=STEADY).run()
    assert_same(mended.learned(), without((), batches=150, model=STEADY).learned())


def test_a_run_whose_updates_are_all_left_out_does_not_pass_for_finished():
    with pytest.raises(RuntimeError, match="left out every update"):
        Run(batches=5, extensions=[once(5, ruin)]).run()


@pytest.mark.parametrize("is_expected", [False, True])
def test_a_rise_that_the_script_expects_is_trained_on(is_expected):
    recover = ext.Recover()
    announce = once(25, lambda _: is_expected and recover.expect_change())
    run = Run("result", {25: "poison"}, batches=45, recover=recover, extensions=[announce]).run()
    assert left_out(run) == ([] if is_expected else [[16, 41]])


def test_damage_that_was_hidden_for_long_takes_a_longer_way_back():
    def hidden(manager):
        weight = run.model.rest[2].bias.detach()
        if manager.iteration == 50 and not manager.skipped:
            weight[0] += 300  # The loss takes that off again until iteration 63.

    def loss(output, target):
        mask = torch.tensor([float(run.manager.iteration >= 62), 1, 1])
        return F.cross_entropy(output - run.model.rest[2].bias.detach() * (1 - mask), target)

    run = Run(batches=100, handler=ppx.Handler(loss), model=STEADY, extensions=[hidden])
    assert [first for first, _ in left_out(run.run())] == [53, 39]


def test_finite_weights_that_give_only_nan_are_rolled_back():
    def enlarge(manager):
        run.model.first.weight.detach().mul_(1e30)

    run = Run(batches=40, model=STEADY, extensions=[once(25, enlarge)])
    assert left_out(run.run()) == [[16, 33]]


def test_a_stretch_that_is_nan_for_any_weights_costs_no_other_batch():
    def loss(output, target):
        return F.cross_entropy(output, target) / (not 20 <= handler.manager.iteration < 32)

    handler = ppx.Handler(loss)
    run = Run(batches=40, handler=handler, model=STEADY).run()
    assert_same(run.learned(), without(range(21, 33), batches=40, model=STEADY).learned())


class Crash:
    """Ends the run at the n-th of its iterations and roll-backs, counting replays."""

    def __init__(self, nth, is_notice):
        self.left, self.is_notice = nth, is_notice

    def __call__(self, manager):
        self.left -= 1
        if not self.left and self.is_notice:
            manager.interrupt(Killed())
        elif not self.left:
            raise Killed

    after_rollback = __call__


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("straight"), EVERYTHING, model={"fits": 4}).evaluate().run()
    return run.learned(), run.log(), brief(run.events())


def killed(out_dir, kills):
    for nth, is_notice in [*kills, (-1, False)]:
        run = Run(out_dir, EVERYTHING, model={"fits": 4}, extensions=[Crash(nth, is_notice)])
        try:
            run.evaluate().run()
        except Killed:
            continue
        return run
    raise AssertionError


# The roll-back is decided in the 66th iteration, and is itself the 67th moment.
@pytest.mark.parametrize(
    ("nth", "is_notice"), [(53, True), (63, False), (66, True), (67, True), (75, False)]
)
def test_a_run_that_is_killed_in_a_recovery_ends_the_same(straight, nth, is_notice):
    run = killed("result", [(nth, is_notice)])
    assert_same((run.learned(), run.log()), straight[:2])
    assert brief(run.events()) == straight[2]


@settings(max_examples=2)
@given(kills=st.lists(st.tuples(st.integers(2, 45), st.booleans()), min_size=3, max_size=5))
def test_a_run_that_is_killed_anywhere_ends_the_same(straight, tmp_path_factory, kills):
    run = killed(tmp_path_factory.mktemp("killed"), kills)
    assert_same((run.learned(), run.log()), straight[:2])


@pytest.mark.parametrize("moment", ["between two renames", "before the logs go back"])
def test_a_process_that_dies_within_the_roll_back_itself_ends_the_same(
    straight, moment, monkeypatch
):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def doomed():
        run = Run("result", EVERYTHING, model={"fits": 4}, every=4, keep=None).evaluate()
        if moment == "between two renames":
            move = LocalLocation.move
            monkeypatch.setattr(LocalLocation, "move", lambda *paths: die(move(*paths)))
        else:
            run.trainer.extend(die, trigger=ppx.triggers.On("after_rollback"), phase="first")
        run.run()

    with started(doomed) as exit_codes:
        assert exit_codes() == [-signal.SIGKILL]
    run = killed("result", [])
    assert_same((run.learned(), run.log()), straight[:2])
