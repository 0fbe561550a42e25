import copy
import pickle

import pytest
import torch
from torch import nn

from ppx_hooks import extensions as ext
from ppx_hooks.hooks import StateHook
from ppx_hooks.triggers import On
from tests.support import Killed, kill_at, make_loader, make_trainer

X = torch.zeros(1)


class Count(StateHook):
    def hook(self, module):
        module.calls = getattr(module, "calls", 0) + 1
        return "ignored"


def calls(module):
    return getattr(module, "calls", 0)


def test_register_deregister_and_module():
    module = nn.Identity()
    hook = Count(module)
    module(X)
    assert (hook.module, hook.registered, calls(module)) == (module, False, 0)
    hook.register()
    hook.register()
    assert module(X) is X
    hook.deregister()
    hook.deregister()
    module(X)
    assert calls(module) == 1
    with hook:
        module(X)
    assert (calls(module), module._forward_hooks) == (2, {})


@pytest.mark.parametrize("train_update", [True, False])
@pytest.mark.parametrize("eval_update", [True, False])
@pytest.mark.parametrize("training", [True, False])
def test_modes(train_update, eval_update, training):
    module = nn.Identity().train(training)
    with Count(module, train_update, eval_update).train(not training):
        module(X)
    assert calls(module) == (train_update if training else eval_update)


@pytest.mark.parametrize("registered", [True, False])
@pytest.mark.parametrize("in_mode", [True, False])
def test_force_bypasses_only_registration_and_ignore_mode_only_the_mode(registered, in_mode):
    for force, ignore_mode in ((False, False), (True, False), (False, True), (True, True)):
        hook = Count(nn.Identity(), train_update=in_mode)
        if registered:
            hook.register()
        hook(force=force, ignore_mode=ignore_mode)
        assert calls(hook.module) == ((registered or force) and (in_mode or ignore_mode))


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({}, [0, 0]),
        ({"prepend": True}, [0, 1]),
        ({"as_prehook": True}, [0, 1]),
        ({"as_prehook": True, "prepend": True}, [1, 1]),
    ],
)
def test_order(options, seen):
    module, found = nn.Identity(), []
    module.register_forward_pre_hook(lambda *_: found.append(calls(module)))
    module.register_forward_hook(lambda *_: found.append(calls(module)))
    module.forward = lambda x: calls(module)
    with Count(module, **options):
        assert module(X) == options.get("as_prehook", False)
    assert found == seen


@pytest.mark.parametrize("always_call", [True, False])
def test_always_call(always_call):
    module = nn.Linear(2, 2)
    with Count(module, always_call=always_call), pytest.raises(RuntimeError):
        module(X)
    assert calls(module) == always_call


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_a_hook_of_its_own_and_the_state_dict_is_unchanged(clone):
    model = nn.Sequential(nn.Linear(1, 1))
    model.hook = Count(model[0])
    model.hook.register()
    assert list(model.state_dict()) == ["0.weight", "0.bias"]
    other = clone(model)
    other[0](X)
    other.hook.deregister()
    other[0](X)
    assert (calls(model[0]), calls(other[0]), model.hook.registered) == (0, 1, True)


@pytest.mark.parametrize("crash", [None, 3])
def test_a_run_registers_and_removes_it(crash):
    trainer = make_trainer(evaluate=True, max_epochs=1, extensions=[kill_at(crash)])
    model = trainer.models["main"]
    trainer.extend(Count(model))
    with pytest.raises(Killed) if crash else torch.enable_grad():
        trainer.run(make_loader())
    assert (calls(model), model._forward_hooks) == (crash or 6 + 3, {})


def test_a_copy_made_during_a_run_is_free_of_the_hook():
    class Local(Count):
        pass

    trainer, copies = make_trainer(max_iterations=1), []
    model = trainer.models["main"]
    trainer.extend(Local(model))
    trainer.extend(
        lambda _: copies.extend([copy.deepcopy(model), pickle.loads(pickle.dumps(model))])
    )
    trainer.run(make_loader())
    for other in copies:
        other(torch.zeros(4))
    assert list(map(calls, copies)) == [1, 1]


def gated(trigger, *more, **options):
    trainer = make_trainer(max_iterations=10, extensions=more)

    class Note(StateHook):
        def hook(self, module):
            self.updates = torch.cat([self.updates, torch.tensor([trainer.iteration + 1])])[1:]

    hook = Note(trainer.models["main"])
    hook.register_buffer("updates", torch.zeros(10, dtype=torch.int64))
    trainer.extend(hook, trigger=trigger, **options)
    trainer.run(make_loader())
    return [n for n in hook.updates.tolist() if n]


@pytest.mark.parametrize(
    ("trigger", "options", "updates"),
    [
        ((3, "iteration"), {}, [4, 7, 10]),
        ((1, "iteration"), {}, list(range(1, 11))),
        (On("before_train_iter", every=3), {}, [3, 6, 9]),
        (lambda manager: manager.epoch >= 1, {}, [7, 8, 9, 10]),
        (lambda manager: manager.iteration < 3, {"call_before_training": True}, [1, 2, 3]),
    ],
)
def test_a_trigger_gates_it(trigger, options, updates):
    assert gated(trigger, **options) == updates


def test_it_still_acts_in_a_forward_pass_right_after_that_update():
    class Again:
        def after_train_iter(self, manager):
            manager.models["main"](manager.batch[0])

    assert gated((4, "iteration"), Again()) == [5, 6, 9, 10]


def test_the_gate_and_the_hooks_buffers_resume():
    with pytest.raises(Killed):
        gated((3, "iteration"), ext.Checkpoint(), kill_at(8))
    assert gated((3, "iteration"), ext.Checkpoint()) == [4, 7, 10]


def test_wrong_arguments():
    with pytest.raises(TypeError, match="abstract"):
        StateHook(nn.Identity())
    with pytest.raises(NotImplementedError):
        StateHook.hook(Count(nn.Identity()), nn.Identity())
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, not a Tensor"):
        Count(X)
    with pytest.raises(TypeError, match="train_update"):
        Count(nn.Identity(), "weight")


class Remember(StateHook):
    """Notes the iterations that it acts in, in a buffer that starts with no shape."""

    def __init__(self, trainer):
        super().__init__(trainer.models["main"])
        self.register_buffer("seen", None)
        self.now = lambda: torch.tensor([trainer.iteration + 1])

    def hook(self, module):
        self.seen = self.now() if self.seen is None else torch.cat([self.seen, self.now()])


@pytest.mark.parametrize("trigger", [On("after_train_epoch"), On("after_train_iter", every=6)])
def test_an_event_after_an_update_opens_the_next_one_also_across_a_resume(trigger):
    for epochs in (2, 4):
        trainer = make_trainer(max_epochs=epochs, extensions=[ext.Checkpoint()])
        trainer.extend(hook := Remember(trainer), trigger=trigger)
        trainer.run(make_loader())
    assert hook.seen.tolist() == [7, 13, 19]
