"""A run may change its own parts. Each change takes effect and resumes, or is refused or named."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.ranks import results_of
from tests.support import (
    Killed,
    assert_same,
    kill_at,
    make_loader,
    make_model,
    make_trainer,
    read_log,
    seed,
    weights,
)
from tests.values.parts import straight_and_resumed, trainer_of


def at(iteration, action):
    return lambda manager: action(manager) if manager.iteration == iteration else None


# Parameter groups.


def add_group(model, optimizer):
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})


def extend_group(model, optimizer):
    optimizer.param_groups[0]["params"].insert(0, model[0].weight)


def regrouping(change, schedule=None):
    def build(**options):
        model = make_model()
        optimizer = torch.optim.Adam(model[3].parameters(), lr=0.05)
        trainer = trainer_of(model, optimizer, **options)
        trainer.extend(at(4, lambda _: change(model, optimizer)))
        if schedule:
            trainer.extend(ext.LRScheduler(schedule(optimizer)), trigger=(1, "iteration"))
        return trainer

    return build


def falling(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 20)


@pytest.mark.parametrize("change", [add_group, extend_group])
def test_parameters_that_join_an_optimizer_are_trained_and_resume(change, capsys):
    straight, resumed = straight_and_resumed(regrouping(change), kills=(3, 5, 11))
    assert_same(resumed.state_dict()["optimizers"], straight.state_dict()["optimizers"])
    seed()
    model, loader, made = make_model(), make_loader(shuffle=True), 0
    optimizer = torch.optim.Adam(model[3].parameters(), lr=0.05)
    for inputs, target in (batch for _ in range(3) for batch in loader):
        model.zero_grad()
        F.cross_entropy(model(inputs), target).backward()
        optimizer.step()
        if (made := made + 1) == 4:
            change(model, optimizer)
    assert_same(weights(resumed), dict(model.state_dict()))
    assert "cannot load" not in capsys.readouterr().err


@pytest.mark.parametrize("schedule", [falling, lambda o: lr_scheduler.PolynomialLR(o, 20)])
def test_a_group_that_joins_follows_the_schedule_from_its_own_rate(schedule):
    straight, resumed = straight_and_resumed(regrouping(add_group, schedule))
    assert_same(weights(resumed), weights(straight))
    rates = [group["lr"] for group in resumed.optimizers["main"].param_groups]
    assert rates == pytest.approx([0.005, 0.001])
    one_cycle = regrouping(add_group, lambda o: lr_scheduler.OneCycleLR(o, 0.1, 18))
    with pytest.raises(ValueError, match="thaw with requires_grad_"):
        one_cycle().run(make_loader())


def test_in_a_loop_of_ones_own_a_group_joins_the_schedule_before_its_first_update():
    model, used = make_model(), []
    optimizer = torch.optim.SGD(model[3].parameters(), lr=0.1)
    manager = ppx.ExtensionsManager(model, optimizer, 2, iters_per_epoch=2)
    manager.extend(ext.LRScheduler(lr_scheduler.ExponentialLR(optimizer, 0.5)))
    while not manager.stop_trigger:
        if manager.iteration == 2:
            add_group(model, optimizer)
        with manager.run_iteration(step_optimizers=["main"]):
            used.append([group["lr"] for group in optimizer.param_groups])
    assert used == [[0.1], [0.1], [0.05, 0.005], [0.05, 0.005]]


def going_back(trainer, origin, target):
    """Make the run roll back once."""
    states = []

    def save(manager):
        states.append(copy.deepcopy(manager.state_dict()))

    def load(manager):
        if len(states) == 1:
            manager.load_state_dict(states[0])
            states.append(None)

    trainer.extend(at(target, lambda manager: manager.at_cut(save)))
    trainer.extend(at(origin, lambda manager: manager.at_cut(load)))
    return trainer


def finished(build, roll_back=None):
    seed()
    trainer = going_back(build(), *roll_back) if roll_back else build()
    trainer.run(make_loader(shuffle=True))
    return weights(trainer)


def test_a_roll_back_takes_an_added_group_away_again():
    build = regrouping(add_group, falling)
    assert_same(finished(build, (8, 2)), finished(build))


def test_a_script_whose_own_groups_have_changed_is_still_refused():
    regrouping(add_group)(extensions=[ext.Checkpoint()]).run(make_loader())
    adam = torch.optim.Adam((model := make_model()).parameters(), lr=0.05)
    with pytest.raises(ValueError, match=r"groups of \[2, 2\] parameters, now \[4\]"):
        trainer_of(model, adam, extensions=[ext.Checkpoint()]).run(make_loader())


# Changes that a new start could not load.


def grow(trainer):
    trainer.models["main"][3] = nn.Linear(8, 5)


RESTRUCTURINGS = {
    "0.weight_orig is new": lambda t: prune.l1_unstructured(t.models["main"][0], "weight", 0.5),
    r"3.weight was (3, 8) and is (5, 8)": grow,
    "seen is new": lambda t: t.models["main"].register_buffer("seen", torch.ones(1)),
    "was SGD and is Adam": lambda t: t.set_optimizer(
        "main", torch.optim.Adam(t.models["main"].parameters())
    ),
    "in no model": lambda t: t.optimizers["main"].add_param_group({"params": torch.ones(1)}),
}


@pytest.mark.parametrize("words", RESTRUCTURINGS)
def test_the_first_save_that_its_script_could_not_load_says_so(words, capsys):
    change = RESTRUCTURINGS[words]

    def run(*extensions, changed_first=False):
        trainer = make_trainer(max_epochs=3, extensions=[ext.Checkpoint(), *extensions])
        if changed_first:
            change(trainer)
        trainer.run(make_loader())
        return trainer

    with pytest.raises(Killed):
        run(at(8, lambda manager: change(manager.trainer)), kill_at(14))
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot load the state of iteration 12" in line
    assert words in line
    with pytest.raises(ValueError, match="make the same change before the run starts"):
        run()
    assert run(changed_first=True).iteration == 18


def test_tensors_that_load_in_any_shape_are_no_such_change(capsys):
    model = nn.Sequential(nn.LazyLinear(3))
    model.register_buffer("filled", None)
    model.register_buffer("grown", torch.empty(0))
    model.register_buffer("cache", torch.ones(1), persistent=False)

    def fill(_):
        model.filled = model.grown = model.cache = torch.ones(5)

    trainer_of(model, extensions=[ext.Checkpoint(), fill]).run(make_loader())
    assert capsys.readouterr().err == ""


# Assignments.

PLAN = {2: 3, 5: 2, 6: 1}  # After that iteration, so many batches in each.


def growing(**options):
    handler = ppx.Handler(F.cross_entropy)
    trainer = trainer_of(make_model(0), None, handler, **({"max_epochs": 4} | options))

    def follow_plan(manager):
        handler.accumulate = PLAN.get(manager.iteration, handler.accumulate)

    trainer.extend(follow_plan)
    return trainer


def test_an_extension_may_set_accumulate_and_the_run_resumes_and_rolls_back():
    straight, resumed = straight_and_resumed(growing, kills=(3, 5, 7))
    assert_same(weights(resumed), weights(straight))
    for roll_back in ((5, 1), (9, 3)):
        assert_same(finished(growing, roll_back), weights(straight))
    seed()
    model, loader, made, accumulate = make_model(0), make_loader(shuffle=True), 0, 1
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        batches = list(loader)
        while batches:
            taken, batches = batches[:accumulate], batches[accumulate:]
            inputs, target = map(torch.cat, zip(*taken, strict=True))
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), target).backward()
            optimizer.step()
            accumulate = PLAN.get(made := made + 1, accumulate)
    assert (resumed.iteration, resumed.manager.samples) == (made, 96)
    torch.testing.assert_close(weights(resumed), dict(model.state_dict()))


def test_fractions_of_an_epoch_follow_accumulate():
    seen = []
    trainer = growing(max_epochs=1.5, extensions=[lambda m: seen.append(m.epoch_detail)])
    trainer.run(make_loader())
    assert seen == pytest.approx([1 / 6, 2 / 6, 3 / 4, 1, 1.5])


def test_a_schedule_in_updates_says_that_accumulate_has_changed_their_number(capsys):
    growing(extensions=[ext.LRScheduler(lr_scheduler.CosineAnnealingLR)]).run(make_loader())
    (line,) = capsys.readouterr().err.splitlines()
    assert "built for 24 updates" in line


def test_an_assignment_between_ctrl_c_and_going_on_takes_effect():
    def interrupt(manager):
        manager.interrupt(KeyboardInterrupt())

    trainer = growing(max_epochs=1, extensions=[ext.Checkpoint(), at(2, interrupt)])
    with pytest.raises(KeyboardInterrupt):
        trainer.run(make_loader())
    trainer.handler.accumulate = 4
    trainer.run(make_loader())
    assert trainer.iteration == 3


@pytest.mark.parametrize(
    "name",
    [
        "max_epochs",
        "max_epoch",
        "max_iterations",
        "stop_trigger",
        "should_stop",
        "out_dir",
        "handler",
        "evaluator",
        "accumulate",
        "precision",
        "optimizer",
        "epoch",
        "config",
        "device",
    ],
)
def test_an_assignment_that_would_be_ignored_raises(name):
    trainer = make_trainer(evaluate=True)
    owners = [trainer, trainer.manager]
    for owner in owners + ([] if name in ("handler", "epoch") else [trainer.evaluators["val"]]):
        with pytest.raises(AttributeError):
            setattr(owner, name, 3)
        owner.my_own_note = 3


def test_the_settings_of_an_evaluator_take_effect_or_raise():
    def swap_data(manager):
        manager.trainer.evaluators["val"].loader = make_loader()

    trainer = make_trainer(evaluate=True)
    evaluator = trainer.evaluators["val"]
    evaluator.metrics = {**evaluator.metrics, "one": lambda output, target: 1.0}
    with pytest.raises(TypeError):
        evaluator.metrics["two"] = None
    with pytest.raises(ValueError, match="mode must be"):
        evaluator.mode = "test"
    assert set(evaluator.run()) == {"val/loss", "val/accuracy", "val/one"}
    with pytest.raises(AttributeError, match="cannot change during a run"):
        make_trainer(evaluate=True, extensions=[swap_data]).run(make_loader())
    evaluator.trigger = (2, "iteration")
    with pytest.raises(ValueError, match="assigned after it was registered"):
        trainer.run(make_loader())


@pytest.mark.parametrize(("name", "value"), [("clip_norm", 0.5), ("precision", "bf16")])
def test_a_setting_of_the_handler_that_differs_at_a_resume_is_named(name, value, capsys):
    def run(epochs, changed="raise", **settings):
        trainer = make_trainer(ppx.Handler(F.cross_entropy, **settings), max_epochs=epochs)
        trainer.extend(ext.Checkpoint(changed=changed))
        trainer.run(make_loader())
        return getattr(trainer.handler, name)

    first = run(1)
    with pytest.raises(ValueError, match=f"{name}: {first!r} in the checkpoint, {value!r} in the"):
        run(2, **{name: value})
    if name == "clip_norm":
        assert run(2, "keep", clip_norm=value) is run(3, clip_norm=value) is None
    else:
        assert run(2, "keep", precision=value) == value
        assert "goes on with its precision" in capsys.readouterr().err
        assert run(3, "adopt") == first


def test_a_run_saves_an_optimizer_that_has_only_a_state():
    class Saved:
        value = 0

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]

    def run(epochs):
        manager = ppx.ExtensionsManager(make_model(), own := Saved(), epochs, iters_per_epoch=1)
        manager.extend(ext.Checkpoint())
        while not manager.stop_trigger:
            with manager.run_iteration():
                own.value += 1
        return own.value

    assert (run(2), run(3)) == (2, 3)


# Evaluations.


def test_each_evaluation_starts_from_the_same_random_state():
    def noisy(output, target):
        return F.cross_entropy(output + torch.randn_like(output), target)

    trainer = make_trainer(ppx.Handler(noisy), evaluate=True, max_epochs=3)
    trainer.optimizers["main"].param_groups[0]["lr"] = 0
    trainer.extend(ext.LogReport())
    trainer.run(make_loader())
    assert {row["val/loss"] for row in read_log()} == {trainer.evaluators["val"].run()["val/loss"]}
    assert len({row["train/loss"] for row in read_log()}) == 3


def test_a_hook_that_samples_changes_no_weight_and_gets_new_numbers_each_time():
    drawn = {}

    def build(**options):
        def sample(manager):
            for block in range(2):
                with manager.evaluating():
                    drawn[options["out_dir"], manager.iteration, block] = torch.rand(()).item()

        trainer = trainer_of(make_model(), **options)
        trainer.extend(sample)
        return trainer

    straight, _ = straight_and_resumed(build)
    assert_same(weights(straight), finished(lambda: trainer_of(make_model())))
    assert (len(drawn), len(set(drawn.values()))) == (72, 36)


def test_a_step_that_samples_in_eval_mode_draws_as_a_plain_loop_would():
    drawn = []

    def step(manager, _):
        with manager.evaluating():
            drawn.append(torch.rand(()).item())

    trainer = make_trainer(step, max_epochs=1)
    seed()
    trainer.run([0, 1, 2])
    seed()
    assert drawn == [torch.rand(()).item() for _ in range(3)]


@pytest.mark.parametrize("trigger", [True, (5, "iteration")])
def test_a_finished_run_that_is_started_again_has_its_final_scores(trigger):
    def run():
        trainer = make_trainer(evaluate=trigger, extensions=[ext.LogReport(), ext.Checkpoint()])
        trainer.run(make_loader())
        scores = trainer.manager.observation
        return [
            float(scores[key]) for key in ("train/loss", "val/loss", "val/accuracy")
        ], read_log()

    assert run() == run() == run()


def test_on_ranks_a_thawed_group_and_a_larger_batch_resume_and_stay_alike():
    seed()
    frozen = make_model()[0].weight
    for (straight, resumed), (on_other_rank, _) in results_of(
        2, "-m", "tests.changing_on_ranks"
    ).values():
        assert_same(resumed, straight)
        assert_same(on_other_rank, straight)
        assert (straight[0] - frozen).abs().max() > 0.01
