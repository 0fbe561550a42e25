"""LRScheduler with a function, which gets the length of the run."""

import math

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.manager import test_totals
from tests.runs.parts import at
from tests.support import Killed, assert_same, kill_at, make_loader, make_trainer, weights
from tests.values.parts import timm_schedulers


def linear(optimizer, total):
    return LambdaLR(optimizer, lambda step: 1 - step / total)


FACTORIES = {
    "linear": linear,
    "cosine": CosineAnnealingLR,
    "one cycle": lambda o, total: OneCycleLR(o, o.param_groups[0]["lr"], total_steps=total),
    "timm": lambda o, total: timm_schedulers().CosineLRScheduler(o, total, warmup_t=2),
}


def scheduled(scheduler, trigger=None, *, trainer=None, lr=0.1, **options):
    """Return a trainer, and the list of the rates that its updates use."""
    trainer, rates = trainer or make_trainer(**options), []
    group = trainer.optimizers["main"].param_groups[0]
    group["lr"] = lr
    trainer.extend(ext.LRScheduler(scheduler), trigger=trigger)
    note = lambda manager: rates.append(manager.optimizers["main"].param_groups[0]["lr"])  # noqa: E731
    trainer.extend(note, trigger=ppx.triggers.On("before_train_iter"))
    return trainer, rates


@pytest.mark.parametrize(
    ("options", "trigger", "total"),
    [
        ({"max_epochs": 3}, None, 9),
        ({"max_epochs": 3, "max_iterations": 7}, None, 7),
        ({"max_epochs": 3}, (1, "epoch"), 3),
        ({"max_iterations": 7}, (2, "iteration"), 4),
        ({"stop_trigger": (64, "sample")}, (4, "sample"), 16),
    ],
)
def test_the_total_is_the_number_of_steps(options, trigger, total):
    totals, handler = [], ppx.Handler(torch.nn.functional.cross_entropy, accumulate=2)
    trainer = make_trainer(handler, **options)
    scheduled(lambda o, n: totals.append(n) or linear(o, n), trigger, trainer=trainer)
    trainer.run(make_loader())
    assert totals == [total]
    assert trainer.manager.get_extension("LRScheduler").scheduler.last_epoch in (total - 1, total)


def test_a_schedule_in_tokens_follows_the_tokens():
    trainer = test_totals.build(stop_trigger=(100, "token"))
    _, rates = scheduled(linear, (5, "token"), trainer=trainer)
    trainer.run(DataLoader(test_totals.rows(), 4))
    seen = [0, *(tokens for _, tokens in test_totals.totals_by_hand(4))][: trainer.iteration]
    assert rates == pytest.approx([0.1 * (1 - tokens // 5 / 20) for tokens in seen])
    trainer = test_totals.build(stop_trigger=(100, "token"))
    scheduled(FACTORIES["one cycle"], (1, "token"), trainer=trainer)
    trainer.run(DataLoader(test_totals.rows(), 4))  # OneCycleLR refuses a step too many.
    assert trainer.manager.tokens > 100


@pytest.mark.parametrize("name", FACTORIES)
def test_it_equals_a_ready_scheduler_and_resumes_exactly(name):
    make = FACTORIES[name]
    by_hand = make_trainer()
    ready = make(by_hand.optimizers["main"], 12)
    by_hand.extend(ext.LRScheduler(ready), trigger=(1, "iteration"))
    by_hand.run(make_loader())

    def run(*extensions):
        trainer, _ = scheduled(make, extensions=extensions)
        trainer.extend(ext.Checkpoint(keep=9), trigger=(2, "iteration"))
        trainer.run(make_loader())
        return trainer

    with pytest.raises(Killed):
        run(kill_at(7))
    state = ppx.load_checkpoint("result")
    assert_same(weights(run()), weights(by_hand))
    loaded_early, _ = scheduled(make)
    loaded_early.load_state_dict(state)
    loaded_early.run(make_loader())
    assert_same(weights(loaded_early), weights(by_hand))


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_a_changed_plan_is_refused_adopted_or_kept(name):
    def expected(lr, total, step):
        cosine = (1 + math.cos(math.pi * step / total)) / 2
        return pytest.approx(lr * (cosine if name == "cosine" else 1 - step / total))

    def run(changed, out_dir, *extensions, **options):
        trainer, rates = scheduled(FACTORIES[name], out_dir=out_dir, **options)
        trainer.extend(ext.Checkpoint(changed=changed), trigger=(3, "iteration"))
        for extension in extensions:
            trainer.extend(extension)
        trainer.run(make_loader())
        return rates

    for out_dir in "abc":
        with pytest.raises(Killed):
            run("raise", out_dir, kill_at(7), max_iterations=12)
    with pytest.raises(ValueError, match="steps: 12 in the checkpoint, 10 in the script"):
        run("raise", "a", max_iterations=10)
    assert run("adopt", "a", max_iterations=20) == [expected(0.1, 20, n) for n in range(6, 20)]
    assert run("adopt", "b", max_iterations=12, lr=1) == [expected(1, 12, n) for n in range(6, 12)]
    with pytest.raises(Killed):
        run("keep", "c", kill_at(10), max_iterations=11)
    assert run("raise", "c", max_iterations=11) == [expected(0.1, 12, n) for n in (9, 10)]


@pytest.mark.parametrize("name", ["linear", "cosine"])
def test_an_adopted_plan_outlasts_a_rollback_to_before_the_change(name):
    old, _ = scheduled(FACTORIES[name], max_iterations=3)
    old.run(make_loader())

    def go_back(manager):
        manager.load_state_dict(old.state_dict(), changed="adopt")

    trainer, rates = scheduled(FACTORIES[name], max_iterations=8, lr=0.2)
    trainer.load_state_dict(old.state_dict(), changed="adopt")
    trainer.extend(at(6, lambda manager: manager.at_cut(go_back)))
    trainer.run(make_loader())
    straight, expected = scheduled(FACTORIES[name], max_iterations=8, lr=0.2)
    straight.run(make_loader())
    assert rates == pytest.approx(expected[3:6] + expected[3:])


def test_a_plateau_and_a_second_optimizer():
    trainer = make_trainer(lambda manager, batch: {"loss": 1.0}, max_iterations=3)
    other = trainer.optimizers["other"] = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1)
    plateau = lambda optimizer, total: ReduceLROnPlateau(optimizer, patience=0)  # noqa: E731
    trainer.extend(ext.LRScheduler(plateau, key="train/loss", optimizer="other"))
    trainer.run(make_loader())
    assert other.param_groups[0]["lr"] == pytest.approx(0.01)
    assert trainer.optimizers["main"].param_groups[0]["lr"] == 0.1


def test_mistakes_name_their_cause():
    with pytest.raises(TypeError, match="the optimizer and the number of steps"):
        ext.LRScheduler(lambda optimizer: None)
    for make, options, error, cause in [
        (linear, {"stop_trigger": (1e9, "token")}, ValueError, r"such as \(100000, 'token'\)"),
        (linear, {"stop_trigger": (1, "hour")}, ValueError, "max_iterations"),
        (lambda optimizer, total: None, {}, TypeError, "not a NoneType"),
    ]:
        with pytest.raises(error, match=cause):
            scheduled(make, **options)[0].run(make_loader())
