"""Data that gets harder is no fault: the run ends as it would have without Recover."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.recovery.runs import brief, events
from tests.recovery.test_rolling_back import Crash
from tests.support import Killed, assert_same, seed


def new_class(step, inputs, classes):
    return (inputs + 6 * torch.eye(3)[2], classes * 0 + 2) if step >= 70 else (inputs, classes)


def rare_class(step, inputs, classes):
    return new_class(step, inputs, classes) if step % 7 == 0 else (inputs, classes)


def rising_noise(step, inputs, classes):
    share = min(max(step - 50, 0) / 60, 1)
    return inputs, F.one_hot(classes, 3) * (1 - share) + share / 3


def garbage(step, inputs, classes):
    return (inputs * 100, 1 - classes) if step >= 70 and step % 7 == 0 else (inputs, classes)


def batches_with(change):
    seed()
    classes = torch.arange(32) % 2
    inputs = torch.randn(130, 32, 3) / 2 + 3 * torch.eye(3)[classes]
    return [change(step, each, classes) for step, each in enumerate(inputs, 1)]


def train(batches, out_dir, *extensions, every=40):
    seed()
    model = nn.Linear(3, 3)
    options = {"max_epochs": 1, "out_dir": out_dir, "extensions": extensions}
    sgd = torch.optim.SGD(model.parameters(), 0.2)
    trainer = ppx.Trainer(ppx.Handler(F.cross_entropy), models=model, optimizers=sgd, **options)
    trainer.extend(ext.Checkpoint(), trigger=(every, "iteration"))
    trainer.run(batches)
    return model.state_dict()


@pytest.mark.parametrize("change", [new_class, rare_class, rising_noise])
def test_harder_data_is_trained_on_after_all(change):
    batches = batches_with(change)
    assert_same(train(batches, "healed", ext.Recover()), train(batches, "plain"))
    assert events("healed", "new_level")
    assert ppx.run_status("healed")["goodput"]["seconds"]["skipped"] == 0


def test_spikes_that_keep_coming_and_do_harm_stay_skipped():
    batches = batches_with(garbage)
    good = [batch for batch in batches if batch[0].abs().max() < 50]
    assert_same(train(batches, "healed", ext.Recover()), train(good, "plain"))
    assert [event["kind"] for event in events("healed", "new_level", "rollback")] == [
        "new_level",
        "rollback",
    ]


@pytest.mark.parametrize("change", [new_class, garbage, rising_noise])
def test_a_run_that_is_killed_while_it_finds_that_out_ends_the_same(change):
    batches = batches_with(change)
    straight = train(batches, "straight", ext.Recover())
    for _ in range(3):
        with pytest.raises(Killed):
            train(batches, "killed", ext.Recover(), Crash(62, True), every=25)
    assert_same(train(batches, "killed", ext.Recover(), Crash(-1, True), every=25), straight)
    assert brief(events("killed")) == brief(events("straight"))
