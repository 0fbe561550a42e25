import pickle

import pytest
import torch
import torch.nn.functional as F

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.hooks import BaseHook
from tests.support import Killed, idle_trainer, kill_at, make_loader, make_trainer, read_log

METHODS = [name for name in vars(BaseHook) if name.startswith(("before_", "after_"))]


def recorder(calls, names, priority=10):
    def method(name):
        return lambda self, *arguments: calls.append((name, *arguments))

    return type("Recorder", (BaseHook,), {name: method(name) for name in names})(priority)


def test_all_13_methods_in_order_with_the_trainer():
    calls = []
    trainer = make_trainer(evaluate=True, max_epochs=1, extensions=[recorder(calls, METHODS)])
    trainer.run(make_loader(8), eval_len=1)
    assert len(METHODS) == 13
    assert [name for name, *_ in calls] == [
        *("after_hook_is_attached", "before_train", "before_train_epoch"),
        *("before_train_iter", "after_train_iter") * 2,
        *("after_train_epoch", "before_test", "before_test_epoch", "before_test_iter"),
        *("after_test_iter", "after_test_epoch", "after_test", "after_train"),
    ]
    assert all(call[1] is trainer for call in calls)


def test_output_label_and_loss():
    calls = []
    hook = recorder(calls, ["after_train_iter", "after_test_iter"])
    make_trainer(evaluate=True, max_epochs=1, extensions=[hook]).run(make_loader(8))
    assert len(calls) == 2 + 3
    assert torch.equal(calls[1][3], make_loader(8).dataset.tensors[1][4:])
    for _, _, output, label, loss in calls:
        assert loss == F.cross_entropy(output, label)
        assert not output.requires_grad and not loss.requires_grad


def test_the_loss_is_that_of_all_micro_batches():
    calls = []
    trainer = make_trainer(ppx.Handler(F.cross_entropy, accumulate=2), max_epochs=1)
    trainer.extend(recorder(calls, ["after_train_iter"]))
    trainer.extend(ext.LogReport())
    trainer.run(make_loader(8))
    ((_, _, output, label, loss),) = calls
    assert read_log()[0]["train/loss"] == loss != F.cross_entropy(output, label)


def test_a_step_function_and_a_hand_written_loop():
    calls = []
    hook = recorder(calls, ["after_train_iter"])
    trainer = idle_trainer(lambda *_: {"loss": 3}, max_epochs=1, extensions=[hook])
    trainer.run([("x", "y")])
    manager = ppx.ExtensionsManager({}, {}, 1, iters_per_epoch=1)
    manager.extend(recorder(calls, ["after_train_iter"]))
    with manager.run_iteration():
        manager.outputs = ppx.Outputs("out", "label", 4)
    assert [call[1:] for call in calls] == [(trainer, None, "y", 3), (manager, "out", "label", 4)]
    assert manager.states == {}


def test_only_overridden_methods_are_called():
    trainer = idle_trainer(extensions=[recorder([], ["after_test"]), BaseHook(0)])
    trainer.run([0])
    manager = trainer.manager
    used = {event for entry in manager.entries for event in entry.methods}
    assert used == {"after_hook_is_attached", "after_test"}
    assert [entry.call for entry in manager.entries] == [None] * 3  # The first saves the step.


def test_small_priority_runs_first():
    order = []

    class Note(BaseHook):
        def before_train(self, trainer):
            order.append(self.priority)

    trainer = idle_trainer(extensions=[Note(10), Note(priority=0), Note(5)])
    trainer.extend(Note(99), priority=1000)
    trainer.run([0])
    assert order == [99, 0, 5, 10]
    assert [entry.priority for entry in trainer.manager.entries[1:]] == [1000, 200, 195, 190]


def test_states_and_the_hooks_own_state_resume():
    class Sum:
        total = 0

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    class Count(BaseHook, Sum):
        def after_hook_is_attached(self, trainer):
            self.init_runner_states(trainer, "early", Sum())

        def before_train(self, trainer):
            self.init_runner_states(trainer, "steps", [])
            self.init_runner_states(trainer, "late", Sum())

        def after_train_iter(self, trainer, output, label, loss):
            trainer.states["steps"].append(trainer.iteration)
            for counter in (self, trainer.states["early"], trainer.states["late"]):
                counter.total += 1

    with pytest.raises(Killed):
        idle_trainer(extensions=[Count(0), ext.Checkpoint(), kill_at(5)]).run(range(3))
    trainer = idle_trainer(extensions=[hook := Count(0), ext.Checkpoint()])
    trainer.run(range(3))
    assert trainer.states["steps"] == [1, 2, 3, 4, 5, 6]
    assert hook.total == trainer.states["early"].total == trainer.states["late"].total == 6


def test_other_events_work_too():
    calls = []
    trainer = idle_trainer(extensions=[recorder(calls, ["on_exception"]), kill_at(1)])
    with pytest.raises(Killed):
        trainer.run([0])
    assert calls == [("on_exception", trainer)]


def test_wrong_arguments():
    class Short(BaseHook):
        def after_train_iter(self, trainer):
            pass

    with pytest.raises(TypeError, match=r"Short.after_train_iter .*trainer, output, label, loss"):
        idle_trainer(extensions=[Short(0)])
    with pytest.raises(TypeError, match="priority must be a number"):
        BaseHook("high")


class History(BaseHook):
    def after_hook_is_attached(self, trainer):
        self.scores = []
        self.init_runner_states(trainer, "scores", self.scores)

    def after_train_iter(self, trainer, output, label, loss):
        self.scores.append(output["scores"].numpy().sum())  # Only a detached tensor allows this.


def test_a_list_in_the_states_stays_the_hooks_own_and_the_hook_can_be_pickled():
    def step(manager, batch):
        manager.outputs = ppx.Outputs({"scores": torch.ones(batch, requires_grad=True)}, None, None)

    for epochs in (1, 2):
        trainer = idle_trainer(step, max_epochs=epochs, extensions=[hook := History()])
        trainer.extend(ext.Checkpoint())
        trainer.run([1, 2])
    assert trainer.states["scores"] == pickle.loads(pickle.dumps(hook)).scores == [1, 2, 1, 2]
