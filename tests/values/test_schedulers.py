"""When a scheduler is stepped, and that every schedule resumes."""

import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.optim import lr_scheduler as s

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import (
    Killed,
    assert_same,
    kill_at,
    make_loader,
    make_model,
    make_trainer,
    seed,
    weights,
)
from tests.values.parts import OPTIMIZERS, straight_and_resumed, timm_schedulers, trainer_of


def rates_of(build, epochs, length, trigger=None, key=None, stop_at=None):
    """Return the rate of each update."""
    rates = []

    def step(manager, _):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        if len(rates) == stop_at:
            manager.stop()
        return {"score": 1.0}

    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = trainer_of(model, optimizer, step, max_epochs=epochs)
    trainer.extend(ext.LRScheduler(build(optimizer), key=key), trigger=trigger)
    try:
        trainer.run(list(range(length)))
    except ValueError:
        assert not rates
        raise
    return rates


def rates_by_hand(build, epochs, length, after_update, after_epoch):
    optimizer = torch.optim.SGD(make_model().parameters(), lr=0.1)
    scheduler, rates = build(optimizer), []
    for epoch in range(epochs):
        for _ in range(length):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            after_update(scheduler, len(rates))
        after_epoch(scheduler, epoch + 1)
    return rates


def warm_cosine(warm, rest):
    def build(o):
        parts = [s.LinearLR(o, 0.01, total_iters=warm), s.CosineAnnealingLR(o, rest)]
        return s.SequentialLR(o, parts, [warm])

    return build


IN_ITERATIONS = [
    (warm_cosine(30, 270), 3, 100),
    (warm_cosine(3, 15), 3, 6),
    (warm_cosine(30, 1970), 20, 100),
    (lambda o: s.CosineAnnealingLR(o, 300), 3, 100),
    (lambda o: s.CosineAnnealingLR(o, 250), 50, 5),
    (lambda o: s.CosineAnnealingLR(o, 10**5), 3, 100),
    (lambda o: s.CosineAnnealingWarmRestarts(o, 100), 3, 100),
    (lambda o: s.PolynomialLR(o, 300), 30, 10),
    (lambda o: s.LinearLR(o, 0.1, total_iters=50), 10, 100),
    (lambda o: s.StepLR(o, 50), 3, 100),
    (lambda o: s.MultiStepLR(o, [150, 225]), 3, 100),
    (lambda o: s.ExponentialLR(o, 0.999), 3, 100),
    (lambda o: s.LambdaLR(o, lambda n: min((n + 1) / 40, (40 / (n + 1)) ** 0.5)), 3, 100),
    (lambda o: transformers.get_linear_schedule_with_warmup(o, 0, 300), 3, 100),
    (lambda o: transformers.get_cosine_schedule_with_warmup(o, 30, 300), 3, 100),
]
IN_EPOCHS = [
    (lambda o: s.StepLR(o, 1, 0.7), 3, 100),
    (lambda o: s.StepLR(o, 5), 2, 6),
    (lambda o: s.StepLR(o, 30), 90, 10),
    (lambda o: s.StepLR(o, 30), 3, 100),
    (lambda o: s.MultiStepLR(o, [10, 15]), 20, 30),
    (lambda o: s.ExponentialLR(o, 0.95), 2, 6),
    (lambda o: s.ExponentialLR(o, 0.99), 3, 100),
    (lambda o: s.CosineAnnealingLR(o, 20), 20, 30),
    (lambda o: s.CosineAnnealingLR(o, 10), 2, 6),
    (lambda o: s.CosineAnnealingWarmRestarts(o, 6), 3, 6),
    (lambda o: s.LinearLR(o), 3, 20),
    (lambda o: s.LambdaLR(o, lambda n: [1, 0.5, 0.2, 0.1][n]), 3, 20),
    (warm_cosine(5, 45), 50, 10),
]


@pytest.mark.parametrize(("build", "epochs", "length"), IN_ITERATIONS)
def test_a_schedule_in_iterations_needs_its_trigger(build, epochs, length):
    with pytest.raises(ValueError, match=r"\(1, 'iteration'\).*\(1, 'epoch'\)"):
        rates_of(build, epochs, length)
    expected = rates_by_hand(build, epochs, length, lambda it, _: it.step(), lambda *_: None)
    assert rates_of(build, epochs, length, (1, "iteration")) == expected
    assert len(rates_of(build, epochs, length, (1, "epoch"), stop_at=length + 1)) == length + 1


@pytest.mark.parametrize(("build", "epochs", "length"), IN_EPOCHS)
def test_a_schedule_in_epochs_needs_none(build, epochs, length):
    expected = rates_by_hand(build, epochs, length, lambda *_: None, lambda it, _: it.step())
    assert rates_of(build, epochs, length) == expected


def timm(name, *arguments, **options):
    def build(optimizer):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return getattr(timm_schedulers(), name)(optimizer, *arguments, **options)

    return build


PLATEAU = timm("PlateauLRScheduler", patience_t=1, mode="min", warmup_t=1, warmup_lr_init=0.01)


@pytest.mark.parametrize(
    ("build", "key"),
    [
        (timm("CosineLRScheduler", 6, warmup_t=2), None),
        (timm("CosineLRScheduler", 6, warmup_t=2), "train/score"),
        (timm("CosineLRScheduler", 24, warmup_t=5, t_in_epochs=False), None),
        (timm("CosineLRScheduler", 24, t_in_epochs=False), "train/score"),
        (timm("StepLRScheduler", 2, 0.5, noise_range_t=1), None),
        (PLATEAU, "train/score"),
    ],
)
def test_timms_schedulers_give_the_rates_of_timms_loop(build, key):
    steps = lambda it, n: it.step_update(n), lambda it, n: it.step(n, 1.0)
    expected = rates_by_hand(build, 6, 4, *steps)
    assert rates_of(build, 6, 4, key=key) == expected
    assert len(set(expected)) > 2


class WarmUp(s.LRScheduler):
    """Holds another scheduler, and a function, as many that are published do."""

    def __init__(self, optimizer, after):
        self.after, self.share = after, lambda step: (step + 1) / 3
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 3:
            return [rate * self.share(self.last_epoch) for rate in self.base_lrs]
        self.after.step()
        return self.after.get_last_lr()


def holding(optimizer):
    return WarmUp(optimizer, s.LambdaLR(optimizer, lambda step: 0.8**step))


@pytest.mark.parametrize(
    ("build", "key"),
    [
        (timm("CosineLRScheduler", 18, warmup_t=3, t_in_epochs=False), None),
        (timm("PlateauLRScheduler", patience_t=3, mode="max", decay_rate=0.5), "train/loss"),
        (holding, None),
    ],
)
def test_they_resume_exactly(build, key):
    def scheduled(**options):
        trainer = trainer_of(make_model(), **options)
        scheduler = build(trainer.optimizers["main"])
        trainer.extend(ext.LRScheduler(scheduler, key=key), trigger=(1, "iteration"))
        return trainer

    straight, resumed = straight_and_resumed(scheduled)
    assert_same(weights(resumed), weights(straight))
    assert straight.optimizers["main"].param_groups[0]["lr"] < 0.06


def test_a_plateau_starts_again_on_other_validation_data():
    def run(epochs, eval_len):
        seed()
        model = make_model()
        evaluator = ppx.Evaluator(lambda _, value: {"loss": value}, model)
        trainer = trainer_of(model, evaluator=evaluator, max_epochs=epochs)
        plateau = s.ReduceLROnPlateau(trainer.optimizers["main"], patience=0)
        trainer.extend(ext.LRScheduler(plateau))
        trainer.extend(ext.Checkpoint())
        trainer.run(make_loader(), [0.0, 2.0], eval_len=eval_len)
        return trainer.optimizers["main"].param_groups[0]["lr"]

    assert [run(1, 1), run(2, None), run(3, None)] == pytest.approx([0.1, 0.1, 0.01])


def stepping(make):
    """Return a builder of trainers whose step calls what ``make(optimizer)`` gives."""

    def build(**options):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        after_update = make(optimizer)

        def step(manager, batch):
            optimizer.zero_grad()
            (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
            optimizer.step()
            after_update(manager, loss.item())

        return trainer_of(model, optimizer, step, **options)

    return build


def own(build):
    def make(optimizer):
        scheduler = build(optimizer)
        return lambda *_: scheduler.step()

    return make


def own_plateau(optimizer):
    scheduler = s.ReduceLROnPlateau(optimizer, factor=0.5, patience=3)
    return lambda _, loss: scheduler.step(loss)


def two_of_a_kind(optimizer):
    first, second = s.StepLR(optimizer, 3, 0.9), s.StepLR(optimizer, 7, 0.5)
    return lambda manager, _: (first.step(), manager.iteration % 2 and second.step())


class Learner:
    """Counts its calls, but takes the rate from the run's iteration."""

    def __init__(self, optimizer):
        self.optimizer, self.calls = optimizer, 0

    def step(self, manager, loss):
        self.calls += 1
        self.optimizer.param_groups[0]["lr"] = 0.1 / (2 + manager.iteration)


def by_hand(optimizer):
    group = optimizer.param_groups[0]
    return lambda manager, _: group.update(lr=0.1 / (1 + manager.iteration % 4))


def hidden(optimizer):
    """Keeps the scheduler far down, after much data."""
    records = [{"id": n} for n in range(3000)]
    records[-1]["deep"] = [[[[[[[s.LinearLR(optimizer, 1, 0.1, 18)]]]]]]]
    vars(records[-1]["deep"][0][0][0][0][0][0][0])  # From now on, a dict refers to the optimizer.
    return lambda *_: records[-1]["deep"][0][0][0][0][0][0][0].step()


def two_functions(optimizer):
    first = s.MultiplicativeLR(optimizer, lambda step: 1 - step / 100)
    second = s.MultiplicativeLR(optimizer, lambda step: 1 - step / 50)
    return lambda manager, _: (first.step(), manager.iteration % 2 and second.step())


def with_a_later_group(optimizer):
    scheduler, later = s.ExponentialLR(optimizer, 0.9), optimizer.param_groups[0]["params"].pop()

    def after_update(manager, _):
        scheduler.step()
        if manager.iteration == 2:
            optimizer.add_param_group({"params": [later], "lr": 0.05})

    return after_update


@pytest.mark.parametrize(
    "make",
    [
        with_a_later_group,
        hidden,
        two_functions,
        own(warm_cosine(3, 15)),
        own(holding),
        own_plateau,
        two_of_a_kind,
        by_hand,
        lambda o: Learner(o).step,
    ],
)
def test_a_step_that_sets_its_own_rate_resumes_exactly(make):
    straight, resumed = straight_and_resumed(stepping(make))
    assert_same(weights(resumed), weights(straight))
    assert straight.optimizers["main"].param_groups[0]["lr"] < 0.1


def test_a_scheduler_is_found_after_the_script_has_frozen_its_objects():
    def build(**options):
        trainer = stepping(own(warm_cosine(3, 15)))(**options)
        gc.freeze()
        return trainer

    straight, resumed = straight_and_resumed(build)
    assert gc.get_freeze_count() > 1000  # It stays so, as it is for all tests.
    assert_same(weights(resumed), weights(straight))


def test_a_scheduler_of_a_wrapped_optimizer_resumes():
    def build(**options):
        model = make_model()
        wrapper = OPTIMIZERS["wrapper"](model.parameters())
        scheduler = s.CosineAnnealingLR(wrapper.base, 18)
        trainer = trainer_of(model, wrapper, **options)
        trainer.extend(lambda _: scheduler.step())
        return trainer

    straight, resumed = straight_and_resumed(build)
    assert_same(weights(resumed), weights(straight))


def test_an_unused_scheduler_that_only_one_process_has_changes_nothing():
    unused = []

    def make(optimizer):
        if len(unused) < 2:
            unused.append(s.CosineAnnealingLR(optimizer, 10))
        return own(lambda o: s.CosineAnnealingLR(o, 18))(optimizer)

    straight, resumed = straight_and_resumed(stepping(make))
    assert_same(weights(resumed), weights(straight))


def test_two_schedulers_that_cannot_be_told_apart_are_refused_at_the_start():
    def twins(optimizer):
        both = [s.StepLR(optimizer, 3) for _ in range(2)]
        return lambda manager, _: both[manager.iteration % 2].step()

    with pytest.raises(ValueError, match=r"two of StepLR .* state_objects="):
        stepping(twins)(extensions=[ext.Checkpoint()]).run(make_loader())


def test_a_schedule_that_cannot_be_saved_is_refused_in_the_first_run():
    class Noam:
        def __init__(self, optimizer):
            self.optimizer, self.steps = optimizer, 0

        def step(self):
            self.steps += 1
            self.optimizer.param_groups[0]["lr"] = 0.1 / self.steps

    trainer = stepping(own(Noam))(extensions=[ext.Checkpoint()])
    with pytest.raises(ValueError, match=r"Noam .* 'steps'.* state_objects="):
        trainer.run(make_loader())
    assert trainer.iteration == 2


def test_a_scheduler_that_the_step_builds_is_missed_at_the_first_save(capsys):
    def lazily(optimizer):
        built = []

        def step(*_):
            built[:] = built or [s.CosineAnnealingLR(optimizer, 18)]
            built[0].step()

        return step

    def run(*more, **options):
        trainer = stepping(lazily)(extensions=[ext.Checkpoint(**options), *more])
        trainer.run(make_loader())
        return trainer.iteration

    with pytest.raises(Killed):
        run(kill_at(8))
    assert "CosineAnnealingLR was built after the run had started" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"CosineAnnealingLR .* Build it before the run"):
        run()
    assert run(changed="adopt") == 18


def test_a_change_to_the_scripts_own_scheduler_is_named_and_can_be_adopted():
    def run(length, **options):
        build = stepping(own(lambda optimizer: s.CosineAnnealingLR(optimizer, length)))
        trainer = build(max_iterations=length - 6, extensions=[ext.Checkpoint(**options)])
        trainer.run(make_loader())
        return trainer.state_dict()["extensions"]["ScriptSchedulers"]["extension"]["schedulers"]

    run(12)
    with pytest.raises(ValueError, match="T_max of CosineAnnealingLR: 12 in the checkpoint, 18"):
        run(18)
    state = run(18, changed="adopt")["main/CosineAnnealingLR"]["state"]
    assert (state["T_max"], state["last_epoch"]) == (18, 12)


def test_the_heap_is_not_searched_again_at_each_save(monkeypatch):
    trainer, searched_at, search = make_trainer(max_epochs=6), [], gc.get_referrers
    scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizers["main"], 1)
    trainer.extend(ext.LRScheduler(scheduler), trigger=(1, "epoch"))
    trainer.extend(ext.Checkpoint(background=False))
    trainer.extend(lambda _: gc.collect(), trigger=(1, "epoch"))

    def noted(*objects):
        searched_at.append(trainer.epoch)
        return search(*objects)

    monkeypatch.setattr(gc, "get_referrers", noted)
    trainer.run(make_loader())
    assert searched_at and max(searched_at) <= 1
