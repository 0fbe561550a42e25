import copy
import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks.hooks import Clamp, Normalize
from tests.support import assert_same, make_loader, make_trainer, weights

CASES = [
    (lambda m: Clamp(m, "3.weight", -0.1, 0.1), lambda w: w.clamp(-0.1, 0.1)),
    (lambda m: Clamp(m, "3.weight.data", min=0), lambda w: w.relu()),
    (lambda m: Normalize(m, "3.weight"), lambda w: F.normalize(w, dim=1)),
    (lambda m: Normalize(m, "3.weight", 1, 2, 0), lambda w: 2 * F.normalize(w, 1, 0)),
    (lambda m: Normalize(m, "3.weight", math.inf, dim=None), lambda w: w / w.abs().max()),
]


def by_hand(constrain=None, every=1, prepare=lambda model: None):
    trainer = make_trainer()
    model, optimizer = trainer.models["main"], trainer.optimizers["main"]
    prepare(model)
    for number, (inputs, target) in enumerate(make_loader(), 1):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), target).backward()
        optimizer.step()
        if constrain and number % every == 0:
            model[3].weight.data = constrain(model[3].weight.data)
    return weights(trainer)


@pytest.mark.parametrize(("make", "constrain"), CASES)
@pytest.mark.parametrize("every", [None, 1, 4])
def test_a_trainable_parameter_changes_after_the_step(make, constrain, every):
    trainer = make_trainer(max_epochs=1, evaluate=(1, "iteration"))
    trainer.extend(make(trainer.models["main"]), trigger=every and (every, "iteration"))
    trainer.run(make_loader())
    assert_same(weights(trainer), by_hand(constrain, every or 1))


@pytest.mark.parametrize(("make", "constrain"), CASES)
def test_alone_in_any_loop(make, constrain):
    assert_same(by_hand(prepare=lambda model: make(model).register()), by_hand(constrain))


def test_only_its_own_optimizer_a_registered_hook_and_the_right_mode_count():
    model = nn.Linear(1, 1)
    own, other = (torch.optim.SGD([p], lr=1) for p in (model.weight, model.bias))

    def clamped(optimizer):
        model.weight.data.fill_(5)
        optimizer.step()
        return model.weight.item() == 1

    with Clamp(model, "weight", max=1, eval_update=False):
        assert clamped(own) and not clamped(other)
        model.eval()
        assert not clamped(own)
        model.train()
    assert not clamped(own)


def test_a_copy_is_constrained_too_and_no_model_is_kept_alive():
    model = nn.Linear(1, 1)
    model.weight.data.fill_(5)
    Clamp(model, "weight", max=1).register()
    other = copy.deepcopy(model)
    torch.optim.SGD(other.parameters(), lr=1).step()
    assert (model.weight.item(), other.weight.item()) == (5, 1)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_compiled_model_needs_one_graph():
    graphs = []

    def prepare(model):
        torch.compiler.reset()
        Clamp(model, "3.weight", -0.1, 0.1).register()
        Clamp(model[0], "bias", min=-100).register()
        model.forward = torch.compile(
            model.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
        )

    assert_same(by_hand(prepare=prepare), by_hand(CASES[0][1]))
    assert len(graphs) == 1


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor([3.0, 4.0]))
        self.frozen = nn.Parameter(torch.zeros(2, dtype=torch.float16), requires_grad=False)
        self.voltage = None

    def forward(self, x):
        self.voltage = x * self.scale
        return self.voltage.sum()


def test_other_tensors_change_at_the_forward_pass_and_backward_stays_right():
    model, x = nn.Sequential(Scaled()), torch.ones(2, requires_grad=True)
    Normalize(model, "0.scale").register()
    Clamp(model, "0.voltage", max=3.5).register()
    Clamp(model, "0.frozen", min=-1, as_prehook=True).register()
    model[0].frozen[0] = -5
    model(x).backward()
    assert x.grad.tolist() == [3, 4]
    assert model[0].voltage.tolist() == [3, 3.5]
    assert model[0].frozen.tolist() == [-1, 0]
    assert model.state_dict()["0.scale"].tolist() == pytest.approx([0.6, 0.8])


def test_zeros_stay_zeros_in_half_precision():
    model = Scaled()
    Normalize(model, "frozen")(force=True)
    assert model.frozen.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: Clamp(m, "wieght", 0), "Did you mean 'weight'"),
        (lambda m: Clamp(m, m.weight, 0), "dotted name"),
        (lambda m: Clamp(m, "in_features", 0), "Name a tensor"),
        (lambda m: Clamp(m, "weight"), "min, max or both"),
        (lambda m: Clamp(m, "weight", math.nan), "min, max or both"),
        (lambda m: Clamp(m, "weight", 1, 0), "not be above"),
        (lambda m: Normalize(m, "weight", order=0), "order"),
        (lambda m: Normalize(m, "bias", dim=1), "does not fit"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        make(nn.Linear(2, 2))


def test_a_constrained_buffer_is_put_back_after_an_evaluation_in_train_mode():
    model = nn.Sequential(nn.BatchNorm1d(4))
    with Clamp(model, "0.running_var", min=1e-9):
        ppx.Evaluator(ppx.Handler(F.cross_entropy), model, mode="train").run(make_loader())
    assert model[0].running_var.tolist() == [1] * 4


def test_a_frozen_parameter_is_the_same_in_the_forward_and_the_backward_pass():
    layer, inputs = (
        nn.Linear(1, 1, bias=False).requires_grad_(False),
        torch.ones(1).requires_grad_(),
    )
    layer.weight.fill_(5)
    with Clamp(layer, "weight", max=2):
        (output := layer(inputs)).backward()
    assert output.item() == inputs.grad.item() == 2


def test_a_parametrized_weight_is_refused():
    with pytest.raises(ValueError, match="parametrizations"):
        Clamp(nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)), "weight", max=1)


def test_a_constraint_breaks_no_graph():
    model = nn.Sequential(nn.BatchNorm1d(4))
    with Clamp(model[0], "running_mean", max=0.01):
        torch.compile(model, backend="eager", fullgraph=True)(torch.ones(2, 4))
    assert model[0].running_mean.max() <= 0.01


def test_optimizers_are_left_alone_once_no_constraint_is_registered():
    from torch.optim.optimizer import _global_optimizer_post_hooks as listeners

    gc.collect()  # Other tests have left their constraints registered.
    with Clamp(nn.Linear(1, 1), "weight", max=0):
        assert len(listeners) == 1
    assert not listeners
