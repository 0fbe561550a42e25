import math
import threading
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ppx_hooks as ppx
from ppx_hooks.triggers import (
    EpochLastIterTrigger,
    IntervalTrigger,
    ManualScheduleTrigger,
    ManualTrigger,
    MaxValueTrigger,
    MinValueTrigger,
    On,
    OnceTrigger,
    TimeTrigger,
    Trigger,
    Wait,
)
from tests.extensions.clock import Clock
from tests.support import idle_trainer


class Stream:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


def firings(trigger, length=12, iterations=12, step=lambda manager, batch: None, sized=True):
    trainer, fired = idle_trainer(step, max_iterations=iterations), []
    trainer.extend(lambda manager: fired.append(manager.iteration), trigger=trigger)
    trainer.run(range(length) if sized else Stream(length))
    return fired


def test_fractions_are_as_the_user_wrote_them():
    assert firings((0.1, "epoch")) == [2, 3, 4, 5, 6, 8, 9, 10, 11, 12]
    assert firings((1.1, "epoch"), 100, 230) == [110, 220]
    assert firings(ManualScheduleTrigger(0.29, "epoch"), 100, 100) == [29]
    assert firings((1 / 3, "epoch"), 3, 6) == [1, 2, 3, 4, 5, 6]
    assert firings((2 / 3, "epoch"), 3, 6) == [2, 4, 6]
    assert firings((np.float32(0.1), "epoch"), 10, 3) == [1, 2, 3]


@pytest.mark.parametrize(
    "points",
    [[2, 4, 6], (6, 2, 4), {2, 4, 6}, range(2, 7, 2), np.array([2, 4, 6]), torch.tensor([2, 4, 6])],
)
def test_manual_points_in_any_container(points):
    assert firings(ManualScheduleTrigger(points, "iteration")) == [2, 4, 6]


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("epochs", [6]), ("Epoch", [6]), ("step", [2, 4, 6]), ("iterations", [2, 4, 6])],
)
def test_spellings_of_units(unit, expected):
    assert firings((2, unit), 3, 6) == expected


@pytest.mark.parametrize(
    ("trigger", "named"),
    [
        ((0, "epoch"), "not 0"),
        ((-5, "iteration"), "not -5"),
        ((math.nan, "epoch"), "not nan"),
        ((1, "fortnight"), "fortnight"),
        (("epoch", 1), "must be a number"),
        (100, "100 is no trigger"),
        ("before_train", r"On\('before_train'\)"),
        (OnceTrigger, r"OnceTrigger\(...\)"),
    ],
)
def test_a_bad_trigger_fails_at_extend(trigger, named):
    with pytest.raises((ValueError, TypeError), match=named):
        idle_trainer().extend(print, trigger=trigger)


def test_a_misspelt_event_gets_a_hint():
    with pytest.raises(ValueError, match="Did you mean 'after_train_iter'"):
        On("after_train_itr")


periods = st.builds(Fraction, st.integers(1, 40), st.sampled_from([1, 2, 3, 4, 7, 10, 100]))
units = st.sampled_from(["epoch", "iteration"])
leaves = st.tuples(st.just("every"), periods, units) | st.tuples(
    st.just("at"), st.lists(periods, max_size=4), units
)
trees = st.recursive(leaves, lambda t: st.tuples(st.sampled_from("&|"), t, t), max_leaves=4)


def build(tree):
    kind, a, b = tree
    if kind == "every":
        return IntervalTrigger(float(a), b)
    if kind == "at":
        return ManualScheduleTrigger(map(float, a), b)
    return build(a) & build(b) if kind == "&" else build(a) | build(b)


def oracle(tree, length, limit):
    kind, a, b = tree
    if kind in "&|":
        left, right = oracle(a, length, limit), oracle(b, length, limit)
        return left & right if kind == "&" else left | right
    scale = length if b == "epoch" else 1
    points = a if kind == "at" else [a * k for k in range(1, int(limit / (a * scale)) + 1)]
    return {n for point in points if (n := math.ceil(point * scale)) <= limit}


@settings(max_examples=200)
@given(trees, st.integers(1, 13))
def test_triggers_equal_rational_arithmetic(tree, length):
    assert firings(build(tree), length, 40) == sorted(oracle(tree, length, 40))


def test_epochs_of_data_without_a_length():
    assert firings(EpochLastIterTrigger(), 5, 12, sized=False) == [5, 10]
    assert firings((2, "epoch"), 3, 12, sized=False) == [6, 12]
    with pytest.raises(ValueError, match="train_len"):
        firings((0.5, "epoch"), sized=False)


def test_once():
    assert firings(OnceTrigger()) == [1]
    assert firings(OnceTrigger() & (1, "epoch"), 3) == [3]


def test_manual_trigger_fires_once_for_each_call_from_any_thread():
    trigger = ManualTrigger()

    def step(manager, batch):
        if batch in (2, 7):
            thread = threading.Thread(target=trigger.fire)
            thread.start()
            thread.join()

    assert firings(trigger, step=step) == [3, 8]


@pytest.mark.parametrize(("priority", "expected"), [(200, [4]), (0, [5])])
def test_manual_trigger_fired_within_a_tick(priority, expected):
    trainer, trigger, fired = idle_trainer(), ManualTrigger(), []
    at_4 = ManualScheduleTrigger(4, "iteration")
    trainer.extend(lambda manager: trigger.fire(), trigger=at_4, priority=priority)
    trainer.extend(lambda manager: fired.append(manager.iteration), trigger=trigger)
    trainer.run(range(6))
    assert fired == expected


@pytest.fixture
def slow_at(monkeypatch):
    """Makes a step that takes 7 seconds on one batch, and no time on the others."""
    spend = Clock(monkeypatch).spend(7)
    return lambda slow: lambda manager, batch: spend() if batch == slow else None


def test_a_long_step_gives_one_firing_of_the_clock(slow_at):
    assert firings(TimeTrigger(3), 12, 12, slow_at(3)) == [4]
    assert firings((1, "hour")) == []
    assert ppx.triggers.get_trigger((30, "minutes")).seconds == 1800


def test_a_clock_waits_for_the_other_side(slow_at):
    assert firings(TimeTrigger(6) & (5, "iteration"), step=slow_at(1)) == [5]


def test_a_predicate_beside_an_interval_is_asked_only_then():
    asked = []

    def odd(manager):
        asked.append(manager.iteration)
        return manager.iteration % 2

    assert firings(odd & IntervalTrigger(3, "iteration")) == [3, 9]
    assert asked == [3, 6, 9, 12]


def test_a_shared_trigger_is_asked_once_an_iteration():
    asked, fired = [], []

    def predicate(manager):
        asked.append(manager.iteration)
        return True

    trainer, once = idle_trainer(max_iterations=2), OnceTrigger()
    for trigger in (predicate, predicate, once | predicate):
        trainer.extend(lambda manager: None, trigger=trigger)
    for name, trigger in enumerate([once, once, once & (1, "iteration")]):
        trainer.extend(lambda manager, name=name: fired.append(name), trigger=trigger)
    trainer.run(range(5))
    assert asked == [1, 2]
    assert fired == [0, 1, 2]


def test_a_waiting_trigger_is_not_asked():
    asked = []

    class AtNine(Trigger):
        def fires(self, manager):
            asked.append(manager.iteration)
            return True

        def wait(self, manager):
            return Wait(iteration=9) if manager.iteration < 9 else Wait()

    assert firings(AtNine(), 4) == asked == [9]


def test_events_as_triggers():
    assert firings(On("before_train_epoch"), 4) == [0, 4, 8]
    assert firings(On("before_train_iter", every=5)) == [4, 9]
    assert firings(On("before_train") | (1, "epoch"), 6) == [0, 6, 12]
    assert firings(On("after_train_epoch") & (lambda m: m.epoch > 1), 4) == [8, 12]
    with pytest.raises(ValueError, match="never fire"):
        On("before_train") & On("after_train")


def scores(*values):
    return lambda manager, batch: {"score": values[manager.iteration]}


def test_best_value_triggers():
    step = scores(math.nan, 0.5, 0.4, 0.4, 0.9, 0.1)
    assert firings(MinValueTrigger("train/score"), 6, 6, step) == [2, 3, 6]
    assert firings(MaxValueTrigger("train/score"), 6, 6, step) == [2, 5]
    by_epoch = MinValueTrigger("train/score", (1, "epoch"))
    assert firings(by_epoch, 2, 6, scores(1, 3, 0, 6, 2, 1)) == [2, 6]
