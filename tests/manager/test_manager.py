import functools

import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.events import EVENTS
from ppx_hooks.triggers import On
from tests.support import (
    Killed,
    assert_same,
    idle_trainer,
    kill_at,
    make_loader,
    make_model,
    make_trainer,
    read_log,
    seed,
    weights,
)


class Recorder:
    def __init__(self):
        self.trace = []
        for event in EVENTS:
            setattr(self, event, functools.partial(self.note, event))

    def note(self, what, manager):
        self.trace.append(f"{what} {manager.iteration}/{manager.epoch}")

    def __call__(self, manager):
        self.note("tick", manager)
        manager.at_cut(functools.partial(self.note, "cut"))

    def finalize(self, manager):
        self.note("finalize", manager)


TRACE = """after_hook_is_attached 0/0, before_init 0/0, after_init 0/0, restore 0/0,
before_train 0/0, before_train_epoch 0/0,
before_train_iter 0/0, after_train_iter 1/0, tick 1/0, cut 1/0,
before_train_iter 1/0, after_train_iter 2/0, after_train_epoch 2/1,
before_test 2/1, before_test_epoch 2/1, before_test_iter 2/1, after_test_iter 2/1,
after_test_epoch 2/1, after_test 2/1, tick 2/1, cut 2/1,
before_train_epoch 2/1, before_train_iter 2/1, after_train_iter 3/1, tick 3/1, cut 3/1,
before_test 3/1, before_test_epoch 3/1, before_test_iter 3/1, after_test_iter 3/1,
after_test_epoch 3/1, after_test 3/1, after_train 3/1, finalize 3/1"""


def test_the_exact_event_trace():
    recorder = Recorder()
    trainer = make_trainer(evaluate=True, max_iterations=3, extensions=[recorder])
    trainer.run(make_loader(8), eval_len=1)
    assert recorder.trace == [part.strip() for part in TRACE.split(",")]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_hand_written_loop_has_the_same_trace(wrapped):
    model, recorder, loader = make_model(), Recorder(), make_loader(8)
    manager = ppx.ExtensionsManager(model, {}, iters_per_epoch=2, max_iterations=3)
    manager.extend(ppx.Evaluator(ppx.Handler(F.cross_entropy), model, loader=make_loader(4)))
    manager.extend(recorder)
    loader = manager.resumable(loader) if wrapped else loader
    while not manager.stop_trigger:
        for _ in loader:
            with manager.run_iteration():
                pass
            if manager.stop_trigger:
                break
    assert recorder.trace == [part.strip() for part in TRACE.split(",")]
    with pytest.raises(RuntimeError, match="is over"), manager.run_iteration():
        pass


def test_priority_then_registration_decides_the_order():
    trainer, order = idle_trainer(max_iterations=1), []
    for name, priority in [("a", None), ("b", 0), ("c", 300), ("d", None), ("e", -1)]:
        trainer.extend(lambda manager, name=name: order.append(name), name, priority=priority)
    trainer.run([0])
    assert order == list("cadbe")
    rows = [line.split()[:3] for line in trainer.manager.describe().splitlines()[1:]]
    assert [row[2] for row in rows] == order
    assert rows[3] == ["tick", "0", "b"]


def test_an_entry_of_ppe_keeps_its_settings():
    calls = []
    entry = ppx.ExtensionEntry(
        lambda manager: calls.append(manager.iteration),
        name="mine",
        trigger=(2, "iteration"),
        call_before_training=True,
    )
    trainer = idle_trainer(max_iterations=4, extensions=[entry])
    trainer.run(range(9))
    assert calls == [0, 2, 4]
    assert trainer.manager.get_extension("mine")


class Counter:
    calls = 0

    def __call__(self, manager):
        self.calls += 1

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_a_plain_callable_with_a_state_dict_is_saved():
    first = idle_trainer(max_iterations=3, extensions=[Counter()])
    first.run(range(9))
    second, counter = idle_trainer(max_iterations=5), Counter()
    second.load_state_dict(first.state_dict())
    second.extend(counter)
    assert second.iteration == 3
    second.run(range(9))
    assert counter.calls == 5


def test_loaded_weights_outlast_a_hook_that_initialises_them():
    first = make_trainer()
    first.run(make_loader())
    second = make_trainer()
    second.load_state_dict(first.state_dict())
    second.extend(lambda m: m.models["main"][0].reset_parameters(), trigger=On("after_init"))
    second.run(make_loader())
    assert_same(weights(second), weights(first))


@pytest.mark.parametrize(
    ("limits", "end"),
    [
        ({"max_iterations": 10, "stop_trigger": lambda manager: False}, 10),
        ({"max_iterations": 10, "max_epochs": 2}, 8),
        ({"max_epochs": 1.5}, 6),
        ({"max_epochs": 9, "stop_trigger": (7, "iteration")}, 7),
        ({"stop_trigger": lambda manager: manager.iteration == 5}, 5),
        ({"max_iterations": 1e1}, 10),
        ({"max_epochs": 0}, 0),
    ],
)
def test_the_first_limit_ends_the_run(limits, end):
    trainer = idle_trainer(**limits)
    trainer.run(range(4))
    assert trainer.iteration == end


def test_a_run_past_its_limit_does_no_update_and_says_why(capsys):
    first, steps = idle_trainer(max_iterations=12), []
    first.run(range(5))
    second = idle_trainer(lambda manager, batch: steps.append(batch), max_iterations=10)
    second.load_state_dict(first.state_dict())
    second.run(range(5))
    second.run(range(5))
    assert (steps, second.iteration) == ([], 12)
    assert capsys.readouterr().err.count("limit of 10 iterations") == 2


def test_a_stop_lasts_until_a_limit_is_raised(capsys):
    def run(epochs):
        trainer = idle_trainer(max_epochs=epochs, extensions=[ext.Checkpoint()])
        trainer.extend(lambda manager: manager.iteration == 3 and manager.stop("enough"))
        trainer.run(range(4))
        return trainer.iteration

    assert [run(2), run(2), run(3)] == [3, 3, 12]
    assert "enough" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("then", "expected"), [("is silent", 3), (True, 3), (False, 8), ("is removed", 8)]
)
def test_a_stop_by_an_extension_lasts_while_that_stands_by_it(then, expected):
    def stopper(manager):
        if manager.iteration == 3:
            manager.stop("enough", by="stopper")

    def run(*extensions):
        trainer = idle_trainer(extensions=[ext.Checkpoint(), *extensions])
        trainer.run(range(4))
        return trainer.iteration

    assert run(stopper) == 3
    if isinstance(then, bool):
        stopper.still_stops = lambda: then
    assert (run() if then == "is removed" else run(stopper)) == expected


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, StopIteration])
@pytest.mark.parametrize("source", ["step", "loader", "extension"])
def test_any_error_finalizes_once_and_is_raised_first(source, error, capsys):
    def fail_in(place):
        if place == source:
            raise error("first")

    def data():
        yield 0
        fail_in("loader")

    class Broken(ppx.Extension):
        def finalize(self, manager):
            raise OSError("second")

    recorder = Recorder()
    trainer = idle_trainer(lambda manager, batch: fail_in("step"), extensions=[Broken(), recorder])
    trainer.extend(recorder, trigger=(5, "epoch"))
    trainer.extend(lambda manager: fail_in("extension"))
    # Python itself turns a generator's StopIteration into a RuntimeError.
    with pytest.raises(RuntimeError if (source, error) == ("loader", StopIteration) else error):
        trainer.run(data())
    events = [line.split()[0] for line in recorder.trace]
    assert events[-2:] == ["on_exception", "finalize"]
    assert events.count("finalize") == 1
    assert "after_train" not in events
    assert "OSError: second" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: ppx.Trainer(print, models=make_model(), optimizers={}), "no limit"),
        (lambda: ppx.Trainer(print, models=[], optimizers={}, max_epochs=1), "torch.nn.Module"),
        (lambda: make_trainer(F.cross_entropy), r"Handler\(loss_fn\)"),
        (lambda: idle_trainer(max_epochs=-1), "max_epochs"),
        (lambda: idle_trainer(max_iterations=2.5), "whole number"),
        (lambda: idle_trainer(evaluator="val"), "Evaluator"),
        (lambda: idle_trainer(state_objects={"x": 3}), "state_dict"),
        (lambda: idle_trainer().run([]), "empty"),
        (lambda: idle_trainer().run(iter([])), "empty"),
        (lambda: idle_trainer().run(iter([1])), "used up"),
        (lambda: idle_trainer().run(5), "iterable"),
        (lambda: idle_trainer().run([1], train_len=0), "train_len"),
        (lambda: idle_trainer().extend(ext.LogReport), r"LogReport\(...\)"),
        (lambda: idle_trainer().extend(print, (1, "epoch")), "trigger="),
        (lambda: idle_trainer().extend(lambda: None), "one argument"),
        (lambda: idle_trainer().extend(3), "no extension"),
        (lambda: idle_trainer().extend(print, priority="high"), "priority"),
        (lambda: idle_trainer().get_optimizer("adam"), "'main'"),
        (lambda: idle_trainer(lambda manager, batch: 1.0).run([1]), "mapping"),
        (lambda: ppx.ExtensionsManager(make_model(), {}, 1).stop_trigger, "iters_per_epoch"),
    ],
)
def test_bad_arguments_name_their_cause(call, named):
    with pytest.raises((ValueError, TypeError), match=named):
        call()


def test_extend_after_the_start_is_refused():
    trainer = idle_trainer()
    trainer.extend(lambda manager: manager.extend(print))
    with pytest.raises(RuntimeError, match="has started"):
        trainer.run([1])


def hand_written_run(*extensions):
    seed()
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters())
    loader = make_loader(shuffle=True, num_workers=0)
    manager = ppx.ExtensionsManager(model, optimizer, 3, iters_per_epoch=len(loader))
    manager.extend(ext.LogReport(), trigger=(4, "iteration"))
    manager.extend(ext.Checkpoint(), trigger=(1, "iteration"))
    for extension in extensions:
        manager.extend(extension)
    loader = manager.resumable(loader)
    while not manager.stop_trigger:
        for inputs, target in loader:
            with manager.run_iteration(step_optimizers=["main"]):
                loss = F.cross_entropy(model(inputs), target)
                loss.backward()
                ppx.report({"loss": loss})
    return model.state_dict(), read_log()


def test_a_hand_written_loop_resumes_exactly(tmp_path, monkeypatch):
    straight = hand_written_run()
    (tmp_path / "killed").mkdir()
    monkeypatch.chdir("killed")
    for iteration in (3, 7, 8, 18):
        with pytest.raises(Killed):
            hand_written_run(kill_at(iteration))
    assert_same(hand_written_run(), straight)


def test_a_loop_that_does_not_wrap_its_loader_is_told():
    def manager():
        return ppx.ExtensionsManager(make_model(), {}, 1, iters_per_epoch=3)

    first, second = manager(), manager()
    with first, first.run_iteration():
        pass
    second.load_state_dict(first.state_dict())
    with pytest.warns(ppx.InexactResumeWarning, match="resumable"):
        second.start()


def loop_that_leaves_out_the_last_batch(how, out_dir, *extensions):
    seed()
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    manager = ppx.ExtensionsManager(model, optimizer, 3, out_dir=out_dir, extensions=extensions)
    manager.extend(ppx.Evaluator(ppx.Handler(F.cross_entropy), model, loader=make_loader(4)))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    manager.extend(ext.LRScheduler(scheduler), trigger=(1, "iteration"))
    manager.extend(ext.LogReport())
    manager.extend(ext.Checkpoint(), trigger=(1, "iteration"))
    loader, passes = manager.resumable(make_loader(9, shuffle=True)), 0
    while not manager.stop_trigger:
        passes += 1
        for inputs, target in loader:
            if len(target) > 1:
                with manager.run_iteration(step_optimizers=["main"]):
                    F.cross_entropy(model(inputs), target).backward()
            elif how == "break":
                break
    assert scheduler.last_epoch == manager.iteration
    assert manager.resumed or passes == 3
    return model.state_dict(), read_log(f"{out_dir}/log.jsonl")


@pytest.mark.parametrize("how", ["continue", "break"])
def test_a_pass_ends_its_epoch_also_if_the_last_batch_is_left_out(how):
    run = functools.partial(loop_that_leaves_out_the_last_batch, how)
    straight = run("straight")
    assert [(row["epoch"], row["iteration"]) for row in straight[1]] == [(1, 2), (2, 4), (3, 6)]
    assert all("val/loss" in row for row in straight[1])
    for iteration in (2, 3, 5):
        with pytest.raises(Killed):
            run("killed", kill_at(iteration))
    assert_same(run("killed"), straight)
    assert_same(run("killed"), straight)


def test_two_iterations_on_the_last_batch_end_one_epoch():
    manager, passes = ppx.ExtensionsManager(make_model(), {}, max_iterations=8), []
    loader = manager.resumable(range(2))
    while not manager.stop_trigger:
        for _ in loader:
            for _ in range(2):
                with manager.run_iteration():
                    pass
        passes.append(manager.epoch)
    assert passes == [1, 2]


def test_what_the_run_froze_stays_frozen_after_a_resume():
    def freeze(manager):
        manager.models["main"][0].requires_grad_(False)
        manager.models["main"][2].eval()

    def run(out_dir, *extensions):
        trainer = make_trainer(max_epochs=3, out_dir=out_dir, extensions=extensions)
        trainer.extend(freeze, trigger=ppx.triggers.OnceTrigger())
        trainer.extend(ext.Checkpoint())
        trainer.run(make_loader())
        return weights(trainer)

    with pytest.raises(Killed):
        run("killed", kill_at(8))
    assert_same(run("killed"), run("straight"))


def test_a_key_that_is_no_text_is_refused_in_its_iteration():
    trainer = idle_trainer(lambda *_: ppx.report({0: 1.0}), extensions=[ext.NonFiniteGuard()])
    with pytest.raises(TypeError, match="must be text"):
        trainer.run(range(9))
    assert trainer.iteration == 1
