"""What counts as a rise and as a spike, on curves that are drawn from a seed."""

import dataclasses
import math
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from ppx_hooks.extensions.recovery.history import LossHistory

CURVES = {
    "draw": st.builds(random.Random, st.integers(0, 999)),
    "noise": st.floats(0, 0.3),
    "scale": st.sampled_from([1e-6, 1, 1e6]),
    "offset": st.sampled_from([0, -0.5, -3]),
}


def falling(draw, noise, scale=1.0, offset=0.0):
    levels = (0.3 + 0.7 * math.exp(-step / 30) for step in range(200))
    return [scale * (level * draw.lognormvariate(0, noise) + offset) for level in levels]


def confirmed_at(losses, older_losses):
    history = LossHistory()
    for now, (loss, older) in enumerate(zip(losses, older_losses, strict=True)):
        is_asked = history.rise is not None and history.rise.needs_answer
        history = LossHistory.from_state(dataclasses.asdict(history))
        history.add(now, loss, 1.0, older if is_asked else None)
        if history.rise is not None and history.rise.is_confirmed:
            return now
    return None


@settings(max_examples=15)
@given(**CURVES, at=st.integers(120, 180))
def test_a_rise_is_confirmed_only_if_older_weights_do_not_share_it(draw, noise, scale, offset, at):
    healthy = falling(draw, noise, scale, offset)
    risen = healthy[:at] + [loss + 10 * scale for loss in healthy[at:]]
    assert at + 10 < confirmed_at(risen, healthy) <= at + 20
    assert confirmed_at(risen, risen) is None
    assert confirmed_at(healthy, [loss - 10 * scale for loss in healthy]) is None


def test_damage_that_training_soon_mends_is_left_alone():
    healthy = falling(random.Random(0), 0.05)
    assert confirmed_at([*healthy[:150], *[9.0] * 12, *healthy[162:]], healthy) is None


def test_one_batch_that_damaged_weights_get_right_does_not_clear_them():
    healthy = falling(random.Random(0), 0.05)
    assert confirmed_at([*healthy[:150], *[9.0] * 8, 0.0, *[9.0] * 41], healthy) == 166
    assert confirmed_at([*healthy[:150], 9.0, 9.0, *[9.0, 9.0, 0.0] * 16], healthy) is None


def test_nan_is_blamed_on_the_weights_only_if_older_ones_are_finite():
    losses = [1.0, *[math.nan] * 20]
    assert confirmed_at(losses, [1.0] * 21) == 8
    assert confirmed_at(losses, losses) is None


def test_a_loss_that_rises_from_zero_as_a_reward_is_found_is_no_divergence():
    assert confirmed_at([0.0] * 100 + [0.3] * 30, [0.0] * 130) is None


def spikes(losses):
    history, found = LossHistory(), []
    for now, loss in enumerate(losses):
        found += [now] if history.spike_in(loss, 1.0) else []
        history.add(now, loss, 1.0, None)
    return found


@settings(max_examples=15)
@given(draw=CURVES["draw"], noise=CURVES["noise"], scale=CURVES["scale"], at=st.integers(8, 199))
def test_only_the_spike_stands_out_at_any_scale(draw, noise, scale, at):
    losses = falling(draw, noise, scale)
    losses[at] = 30 * scale
    assert spikes(losses) == [at]


def test_a_new_level_is_a_spike_for_at_most_a_quarter_of_the_recent_updates():
    assert spikes([1.0] * 100 + [50.0] * 100) == list(range(100, 116))
