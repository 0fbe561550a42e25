"""Each new graph is checked against eager code, and the check leaves no trace."""

import random
from functools import partial

import numpy as np
import pytest
import pytorch_pfn_extras
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.internals import compiler
from ppx_hooks.step.compiled import plan
from ppx_hooks.step.compiled.check import Check, Made
from tests.step.compiling import BATCHES, assert_like_eager, at, small_model, train
from tests.support import Killed, assert_same, kill_at, seed

pytestmark = [pytest.mark.xdist_group("compiled"), pytest.mark.usefixtures("graphs")]


class Renormalised(nn.Linear):
    renormalises = True

    def forward(self, inputs):
        if self.renormalises:
            self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.5)
        return super().forward(inputs)


class Drawing(nn.Linear):
    """Its draws change the loss too little to show there."""

    def __init__(self):
        super().__init__(4, 3)
        self.generator = random.Random(0)

    def forward(self, inputs):
        return super().forward(inputs) * self.generator.uniform(1, 1.0001)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_layer_that_assigns_to_its_weight_is_trained(accumulate, notes):
    assert_like_eager(make_model=partial(Renormalised, 4, 3), accumulate=accumulate)
    assert "is compiled in parts, not as one graph" in notes()[-1]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_assignment_to_a_weight_that_changes_nothing_at_first_is_kept(accumulate):
    def make_model():
        model = Renormalised(4, 3)
        nn.init.zeros_(model.weight)
        return model

    rising = [(torch.ones(4, 4), torch.zeros(4, dtype=torch.long))] * 32 * accumulate
    found = assert_like_eager(make_model=make_model, batches=rising, accumulate=accumulate)
    assert found["weights"]["weight"].norm(dim=1).min() > 0.49


def test_a_graph_that_comes_later_in_the_run_is_checked_before_it_updates(notes):
    def make_model():
        model = Renormalised(4, 3)
        model.renormalises = False
        return model

    add = at(7, lambda model, _: setattr(model, "renormalises", True))
    assert_like_eager(make_model=make_model, add=add, epochs=2)
    assert "was not the same" in notes()[0]


def test_a_module_goes_on_drawing_from_its_own_generator():
    states = []
    add = at(6, lambda model, _: states.append(model.generator.getstate()))
    assert_like_eager(make_model=Drawing, add=add)
    assert states[0] == states[1]


def test_layers_that_share_their_weights_data_both_train_it(monkeypatch, notes):
    def make_model():
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 3))
        model[0].weight.data = model[2].weight.data
        return model

    # Like Inductor, this computes each input's new value apart, and writes them all at the end.
    functional = lambda graph, _: torch.no_grad()(torch.func.functionalize(graph))  # noqa: E731
    monkeypatch.setattr(compiler, "compile_graph", functional)
    assert_like_eager(make_model=make_model)
    assert "The step runs without the compiler: in a check, the change of" in notes()[-1]


DROPS = random.Random()
UNSEEN = [random.Random(0)]


class RarelyDropped(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) * (0 if DROPS.random() < 0.2 else 1)


def test_a_rare_branch_on_a_global_generator_is_still_taken():
    def make_model():
        DROPS.seed(0)  # Its 26th draw is the first that drops.
        return RarelyDropped(4, 3)

    assert_like_eager(make_model=make_model, epochs=5)


def test_a_generator_that_cannot_be_put_back_is_not_taken_for_rounding(notes):
    def loss_fn(output, target):
        return F.cross_entropy(output * UNSEEN[0].uniform(0.5, 1.5), target)

    train(True, loss_fn=loss_fn)
    assert "runs without the compiler: in a check" in notes()[-1]


def with_fault(monkeypatch, fault):
    """Have each whole graph call ``fault(inputs, results)``, as a faulty compiler might."""

    def faulty(graph, fakes):
        run = compile_graph(graph, fakes)
        return lambda *inputs: torch.no_grad()(fault)(inputs, list(run(*inputs)))

    compile_graph = compiler.compile_graph
    monkeypatch.setattr(compiler, "compile_graph", faulty)


class Reporting(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(4), *small_model())

    def forward(self, inputs):
        ppx.report({"answer": inputs.new_full((), 42.0) + 0 * inputs.sum()})
        return super().forward(inputs)


def scale_the_report(inputs, results):
    return [r * 1.1 if r.ndim == 0 and r == 42 else r for r in results]


def scale_a_gradient(inputs, results):
    return [r * 1.1 if r.shape == (3, 5) else r for r in results]


def move_a_buffer(inputs, results):
    for counter in (tensor for tensor in inputs if tensor.dtype == torch.int64 and not tensor.ndim):
        counter.add_(1)
    return results


def move_a_weight(inputs, results):
    next(tensor for tensor in inputs if tensor.shape == (3, 5)).add_(1e-3)
    return results


@pytest.mark.parametrize(
    ("fault", "what"),
    [
        (lambda _, results: [r * 1.01 for r in results[:1]] + results[1:], "the loss"),
        (scale_the_report, "the value answer"),
        (scale_a_gradient, "the gradient of 3.weight"),
        (move_a_buffer, "the buffer 0.num_batches_tracked"),
    ],
)
def test_a_fault_in_the_passes_is_named_and_leads_to_parts(fault, what, monkeypatch, notes):
    with_fault(monkeypatch, fault)
    assert_like_eager(make_model=Reporting)
    assert f"is compiled in parts, not as one graph: in a check, {what} was" in notes()[0]


def test_a_fault_in_the_step_leaves_the_passes_compiled(monkeypatch, notes):
    def fault(inputs, results):
        has_step = inputs[-1].dtype == torch.float64
        return move_a_weight(inputs, results) if has_step else results

    with_fault(monkeypatch, fault)
    assert_like_eager()
    update, step = notes()
    assert "one graph for its passes, apart from its step: in a check, the change of 2.w" in update
    assert "The step runs without the compiler: in a check" in step


def test_an_evaluation_is_checked(monkeypatch, notes):
    with_fault(monkeypatch, lambda _, results: [results[0] + 1, *results[1:]])
    model, values = small_model(), []
    for compiles in (True, False):
        values.append(
            ppx.Evaluator(ppx.Handler(F.cross_entropy, compile=compiles), model).run(BATCHES)
        )
    assert values[0] == pytest.approx(values[1])
    assert "in a check, the loss" in notes()[0]


class Stateful(nn.Module):
    """Its forward pass changes all that it can reach."""

    def __init__(self, outside, has_break):
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), *small_model())
        self.teacher = nn.Parameter(torch.zeros(5, 4), requires_grad=False)
        self.register_buffer("last", torch.zeros(()))
        self.seen, self.outside, self.has_break = [torch.zeros(())], outside, has_break
        self.numpy = np.random.default_rng(0)

    def forward(self, inputs):
        inputs.mul_(0.9)
        with torch.no_grad():
            self.teacher.lerp_(self.body[2].weight, 0.1)
            self.outside().add_(1)
        self.last = self.last + inputs.mean()
        self.seen[0] = self.seen[0] + 1
        if self.has_break:
            inputs = inputs + torch.tensor(self.numpy.random()).float()
        return self.body(inputs) * random.uniform(0.9, 1.1)


@pytest.mark.parametrize("form", ["whole", "passes", "parts"])
def test_a_check_that_passes_changes_nothing(form, monkeypatch, notes):
    def run(out_dir):
        total, batches = torch.zeros(()), [(x.clone(), y) for x, y in BATCHES]
        seen = []
        made = train(
            True,
            partial(Stateful, lambda: total, form == "parts"),
            batches=batches,
            add=lambda trainer: seen.append(trainer.models["main"].seen),
            out_dir=out_dir,
            accumulate=2 if form == "passes" else 1,
            clip_norm=0.5,
        )
        return made, total, batches, seen, torch.rand(()), random.random()

    checked = run("checked")
    said = "".join(notes())
    assert ("check" in said, "in parts" in said) == (False, form == "parts")
    monkeypatch.setattr(plan.CompilePlan, "needs_check", lambda *_: False)
    assert_same(checked, run("unchecked"))


@pytest.mark.parametrize("has_break", [False, True])
def test_a_pass_may_take_its_batch_apart(has_break, notes):
    def compute_loss(model, batch):
        target = batch.pop("target")
        if has_break:
            torch._dynamo.graph_break()
        return F.cross_entropy(model(batch["inputs"]), target)

    def run(compiles):
        batches = [{"inputs": inputs, "target": target} for inputs, target in BATCHES]
        return train(compiles, loss_fn=None, batches=batches, compute_loss=compute_loss)

    torch.testing.assert_close(run(True), run(False), rtol=1e-4, atol=1e-5)
    assert not any("check" in note for note in notes())


@given(st.lists(st.sampled_from([(4, 8), (4, 5), (3, 8), (4, 1), (4,)])), st.integers(0, 30))
def test_a_plan_that_is_saved_and_loaded_places_batches_as_before(shapes, kill):
    straight, resumed = plan.CompilePlan(), plan.CompilePlan()
    for number, shape in enumerate(shapes):
        resumed = plan.CompilePlan(**resumed.state_dict()) if number == kill else resumed
        varying = straight.place([torch.empty(shape)])
        assert resumed.place([torch.empty(shape)]) == varying
        if varying is not None:  # The graph must serve the batch.
            pairs = enumerate(zip(shape, shapes[0], strict=True))
            assert all(
                size > 1 if (0, n) in varying else size == first for n, (size, first) in pairs
            )


@pytest.mark.parametrize("kill", [3, 4])
def test_a_run_that_is_killed_between_its_checks_falls_back_at_the_same_update(kill):
    def run(out_dir, kill=None):
        def add(trainer):
            trainer.extend(ext.Checkpoint(), trigger=(1, "iteration"))
            trainer.extend(kill_at(kill))

        made = train(True, Saved, add=add, out_dir=out_dir)
        return made["weights"]["weight"], made["state"], made["log"]

    class Saved(Drawing):
        def get_extra_state(self):
            return self.generator.getstate()

        def set_extra_state(self, state):
            self.generator.setstate(state)

    with pytest.raises(Killed):
        run("killed", kill)
    assert_same(run("killed"), run("straight"))


def deep_model():
    blocks = ([nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()] for _ in range(25))
    return nn.Sequential(*(layer for block in blocks for layer in block))


@pytest.mark.parametrize("has_fault", [False, True])
def test_rounding_that_a_deep_model_amplifies_is_no_mismatch(has_fault):
    """In bf16 this model's gradients have little in common with those in fp32."""
    seed()
    model, inputs, target = deep_model(), torch.randn(16, 32), torch.randint(32, (16,))

    def loss(in_bf16):
        with torch.autocast("cpu", enabled=in_bf16):
            return F.cross_entropy(model(inputs), target)

    low, high = (torch.autograd.grad(loss(each), model[0].weight)[0] for each in (True, False))
    assert (low - high).norm() > 0.3 * high.norm()
    other = lambda: Made.of(loss(False) * (2 if has_fault else 1))  # noqa: E731
    with pytorch_pfn_extras.reporting.Reporter():
        assert bool(Check([model]).of_passes(partial(loss, True), other, True)) == has_fault


def test_code_that_cannot_be_checked_stays_compiled_and_says_so(graphs, notes):
    class Reentrant(nn.Sequential):
        def forward(self, inputs):
            return torch.utils.checkpoint.checkpoint(self[2], self[0](inputs), use_reentrant=True)

    assert_like_eager(make_model=lambda: Reentrant(*small_model()))
    assert "The update cannot be checked against eager code" in notes()[-1] and graphs
