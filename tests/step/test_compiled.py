"""The traced update does what the eager one does. test_inductor.py adds the generated code."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.step.compiling import (
    BATCHES,
    adamw,
    assert_like_eager,
    at,
    small_model,
    train,
    varying_batches,
)
from tests.step.losses import LOSSES, make_batches, make_model
from tests.support import Killed, assert_same, kill_at, make_dataset, make_loader, seed

pytestmark = [pytest.mark.xdist_group("compiled"), pytest.mark.usefixtures("graphs")]


OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.1),
    "Nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "Adam": partial(optim.Adam, lr=0.01, weight_decay=0.1, amsgrad=True, maximize=True),
    "fused AdamW": partial(optim.AdamW, lr=0.01, fused=True),
    "tensor rate": lambda parameters: optim.Adam(parameters, torch.tensor(0.01)),
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True, weight_decay=0.1),
    "Adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.1, weight_decay=0.1),
    "Adadelta": optim.Adadelta,
    "Adamax": optim.Adamax,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_torchs_optimizers_are_one_graph(name, graphs, notes):
    assert_like_eager(make_optimizer=lambda m: OPTIMIZERS[name](m.parameters()), clip_norm=0.3)
    assert (len(graphs), notes()) == (1, [])


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.unused, self.frozen = (nn.Linear(4, 4) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.rest = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 3))

    def forward(self, inputs, target):
        hidden = self.frozen(self.tied(self.first(inputs).tanh())).tanh()
        logits = self.rest(hidden) * self.scale
        ppx.report({"size": hidden.abs().mean()}, self)
        return {"loss": F.cross_entropy(logits, target), "logits": logits, "top": logits.max()}


def test_groups_optimizers_buffers_reports_and_frozen_unused_and_tied_parameters(graphs, notes):
    def optimizers(model):
        rest = list(model.rest.parameters())
        own = [p for p in model.parameters() if all(p is not other for other in rest)]
        groups = [{"params": own[:3], "lr": 0.03, "betas": (0.5, 0.9)}, {"params": own[3:]}]
        return {"main": optim.AdamW(groups), "rest": optim.SGD(rest, 0.1, momentum=0.9)}

    def add(trainer):
        trainer.extend(ext.BatchMetrics({"accuracy": ppx.metrics.accuracy}))
        trainer.extend(ext.ParameterStatistics(), trigger=(1, "iteration"))
        report = lambda m: ppx.report({"mean": m.outputs.output["logits"].mean()})  # noqa: E731
        trainer.extend(report, priority=ppx.PRIORITY_WRITER)

    found = assert_like_eager(make_model=Odd, make_optimizer=optimizers, loss_fn=None, add=add)
    assert {"main/size", "train/top", "train/accuracy", "mean"} < set(found["log"][-1])
    assert (len(graphs), notes()) == (1, [])


def test_bf16(graphs, notes):
    assert_like_eager(1e-3, precision="bf16")
    assert ("bfloat16" in graphs[0].code, len(graphs), notes()) == (True, 1, [])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["Adam", "Nesterov"])
def test_a_scheduler_changes_the_rate_betas_and_momentum_with_no_new_compile(name, graphs):
    def add(trainer):
        cycle = optim.lr_scheduler.OneCycleLR(trainer.optimizers["main"], 0.1, total_steps=7)
        trainer.extend(ext.LRScheduler(cycle), trigger=(1, "iteration"))

    assert_like_eager(make_optimizer=lambda m: OPTIMIZERS[name](m.parameters()), add=add)
    assert len(graphs) == 1


class Tempered(nn.Sequential):
    temperature, shift = 1.0, (0.0, 1.0, 0.0)

    def __init__(self):
        super().__init__(*small_model(), nn.Dropout(0.5))
        self[0].bias.requires_grad_(False)

    def forward(self, inputs):
        return super().forward(inputs) / self.temperature + torch.tensor(self.shift)


CHANGES = {
    "attribute": lambda model, _: setattr(model, "temperature", 3.0),
    "constant": lambda model, _: setattr(model, "shift", (0.0, 2.0, 0.0)),
    "mode": lambda model, _: model.eval(),
    "frozen": lambda model, _: model[2].requires_grad_(False),
    "thawed": lambda model, _: model.requires_grad_(),
    "module hook": lambda model, _: model[1].register_forward_hook(lambda m, x, y: y * 2),
    "early hook": lambda model, _: model.register_forward_pre_hook(lambda m, x: x[0] + 1),
    "backward hook": lambda model, _: model[2].register_full_backward_hook(
        lambda m, x, y: (x[0] * 0,)
    ),
    "global hook": None,
    "gradient hook": lambda model, _: model[0].weight.register_hook(lambda gradient: -gradient),
    "step hook": lambda model, optimizer: optimizer.register_step_pre_hook(
        lambda *_: model.zero_grad()
    ),
    "after the step": lambda model, o: o.register_step_post_hook(
        lambda *_: model[0].weight.data.mul_(0.5)
    ),
    "layer": lambda model, _: model.__setitem__(1, nn.ReLU()),
    "new data": lambda model, _: setattr(model[0].weight, "data", torch.ones(4, 5).T),
    "no decay": lambda _, optimizer: optimizer.param_groups[0].update(weight_decay=0),
    "maximize": lambda _, optimizer: optimizer.param_groups[0].update(maximize=True),
    "no state": lambda _, optimizer: optimizer.state.clear(),
    "one counter": lambda model, optimizer: optimizer.state[model[0].weight]["step"].zero_(),
    "one moment": lambda model, o: o.state[model[2].bias].update(exp_avg=torch.ones(3)),
    "loaded": lambda _, optimizer: optimizer.load_state_dict(optimizer.state_dict()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_python_state_is_followed(name):
    if name != "global hook":
        assert_like_eager(make_model=Tempered, add=at(3, CHANGES[name]))
        return
    results, hooks = [], []
    register = partial(nn.modules.module.register_module_forward_hook, lambda m, x, y: y * 0.9)
    for compiles in (True, False):
        try:
            results.append(
                train(compiles, Tempered, add=at(3, lambda *_: hooks.append(register())))
            )
        finally:
            hooks.pop().remove()
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_new_parameter_does_not_get_the_step_of_the_one_that_it_replaces():
    add = at(3, lambda model, _: setattr(model[2], "bias", nn.Parameter(torch.ones(3))))
    found, expected = (train(compiles, add=add)["weights"] for compiles in (True, False))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert found["2.bias"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("name", ["weighted", "masked mean", "two entropies", "declared"])
def test_uneven_counts_in_updates_logs_and_evaluations(name, accumulate, notes):
    batches = make_batches([[2, 1], [6, 5], [3, 3], [1, 6], [0, 0], [4, 2], [6]])
    if name == "two entropies":
        del batches[4]  # Its empty terms give a NaN in any form.

    def add(trainer):
        metrics = {"accuracy": ppx.metrics.accuracy}
        evaluator = ppx.Evaluator(trainer.handler, trainer.models, metrics=metrics, loader=batches)
        trainer.extend(evaluator, trigger=(2, "iteration"))

    options = {"loss_fn": LOSSES[name], "batches": batches, "accumulate": accumulate}
    assert "val/loss" in assert_like_eager(make_model=make_model, add=add, **options)["log"][0]
    assert any("graph" in note for note in notes()) == (accumulate > 1)


def test_terms_whose_counts_are_in_proportion_share_one_graph(graphs, notes):
    def loss_fn(output, target):
        return F.cross_entropy(output, target) + output.square().mean(0).sum()

    assert_like_eager(loss_fn=loss_fn, accumulate=2)
    assert len(graphs) == 2 and not any("without the compiler" in note for note in notes())


def test_a_branch_on_a_size_that_varies(notes):
    def loss_fn(output, target):
        return F.cross_entropy(output * (2 if len(output) > 3 else 1), target)

    batches = [(x[: 4 - n % 2], y[: 4 - n % 2]) for n, (x, y) in enumerate(BATCHES * 2)]
    assert_like_eager(loss_fn=loss_fn, batches=batches)
    assert "only for the shapes of its first batch" in notes()[-1]


def test_a_short_last_batch_takes_no_compile(graphs):
    assert_like_eager(batches=make_loader(23, 4), epochs=3)
    assert len(graphs) == 1


@pytest.mark.parametrize("accumulate", [1, 2])
def test_varying_sizes_share_one_graph(accumulate, graphs, notes):
    options = {"loss_fn": LOSSES["lambda"], "batches": varying_batches(), "accumulate": accumulate}
    assert_like_eager(make_model=make_model, **options)
    assert (len(graphs), len(notes())) == (accumulate, accumulate - 1)


def test_the_first_batch_gets_no_graph_of_its_own_if_its_shape_is_rare(graphs):
    inputs, target = make_dataset(40).tensors
    sizes = [30, *range(2, 14), 30, *range(2, 14), 30]
    assert_like_eager(batches=[(inputs[:n].clone(), target[:n].clone()) for n in sizes])
    assert len(graphs) == 1


def test_a_value_that_keeps_changing_ends_the_compiles(graphs, notes, monkeypatch):
    def add(trainer):
        trainer.extend(lambda m: setattr(m.models["main"], "temperature", 1.0 + m.iteration))

    monkeypatch.setattr("ppx_hooks.step.compiled.plan.MOST_VARIANTS", 3)
    assert_like_eager(make_model=Tempered, add=add, epochs=2)
    assert len(graphs) == 3 + 1  # The optimizer's step still has one.
    (note,) = notes()
    assert "runs without the compiler: it has been compiled 3 times" in note


class Breaking(nn.Sequential):
    def forward(self, inputs):
        hidden = self[0](inputs)
        return self[2](hidden.tanh() if hidden.sum() > 0 else hidden.sin())


class Checkpointed(nn.Sequential):
    def forward(self, inputs):
        return self[2](checkpoint(self[0], inputs, use_reentrant=False))


class Counting(optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        super().step()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"make_model": lambda: Breaking(*small_model())}, "Detected data-dependent branching"),
        ({"make_model": lambda: Checkpointed(*small_model())}, "gradient checkpointing"),
        ({"make_optimizer": lambda m: optim.LBFGS(m.parameters(), 0.1, 2)}, "LBFGS computes"),
        ({"make_optimizer": lambda m: Counting(m.parameters())}, "Counting is not torch's own"),
        ({"precision": "fp16", "tolerance": 1e-3}, "the loss is scaled"),
    ],
    ids=["graph break", "checkpointing", "LBFGS", "own optimizer", "fp16"],
)
def test_what_cannot_be_one_graph_is_still_compiled_and_says_so_once(options, cause, graphs, notes):
    assert_like_eager(**options)
    (note,) = [note for note in notes() if "The update" in note]
    assert cause in note and graphs


class Recurrent(nn.Module):
    """Dynamo leaves an LSTM out, and what follows it then has sizes that do not vary."""

    def __init__(self):
        super().__init__()
        self.early = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.lstm = nn.LSTM(4, 3)

    def forward(self, inputs):
        return self.lstm(self.early(inputs))[0]


def test_a_graph_break_with_sizes_that_vary_makes_each_pass_once(notes):
    batches = [(x[: 2 + n % 3], y[: 2 + n % 3]) for n, (x, y) in enumerate(BATCHES * 2)]
    assert_like_eager(make_model=Recurrent, batches=batches)
    assert "only for the shapes of its first batch" in "".join(notes())


def test_without_a_cpp_compiler_everything_is_eager(graphs, notes):
    with torch._inductor.config.patch({"cpp.cxx": ("/no/such/compiler",)}):
        assert_same(train(True), train(False))
    (note,) = notes()
    assert "needs a C++ compiler" in note and not graphs


def test_an_error_of_the_script_is_raised_as_it_is_eagerly():
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes"):
        train(True, batches=[*BATCHES[:2], *[(torch.ones(4, 9), BATCHES[0][1])] * 9])


def test_each_update_of_a_step_function_is_one_graph(graphs, notes):
    def run(compiles):
        def step(manager, batch):
            real = batch[0]

            def fake():
                return G(torch.randn_like(real))

            return {
                "d": handler.update("D", lambda _: F.softplus(D(fake().detach()) - D(real)).mean()),
                "g": handler.update("G", lambda _: F.softplus(-D(fake())).mean()),
            }

        seed()
        G, D = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 2), nn.Tanh(), nn.Linear(2, 1))
        handler, models = ppx.Handler(step=step, compile=compiles), {"G": G, "D": D}
        optimizers = {name: adamw(model) for name, model in models.items()}
        trainer = ppx.Trainer(handler, models=models, optimizers=optimizers, max_epochs=1)
        trainer.run(BATCHES)
        return trainer.state_dict()["models"], trainer.manager.observation

    torch.testing.assert_close(run(True), run(False), rtol=1e-4, atol=1e-5)
    assert (len(graphs), notes()) == (2, [])


def checkpoints(kill=None):
    def add(trainer):
        trainer.extend(ext.Checkpoint(), trigger=(1, "iteration"))
        trainer.extend(kill_at(kill))

    return add


def test_a_resumed_run_takes_the_paths_of_the_straight_one():
    """The traced optimizer rounds otherwise than the eager one, so another path would show."""
    options = {"make_model": make_model, "loss_fn": LOSSES["lambda"], "batches": varying_batches()}
    for kill in (3, 8):
        with pytest.raises(Killed):
            train(True, add=checkpoints(kill), out_dir="killed", **options)
    straight = train(True, **options)
    assert_same(train(True, add=checkpoints(), out_dir="killed", **options), straight)
    with pytest.raises(AssertionError):
        assert_same(train(False, **options)["weights"], straight["weights"])


@pytest.mark.parametrize("first", [True, False])
def test_checkpoints_move_between_compiled_and_eager_runs(first):
    with pytest.raises(Killed):
        train(first, add=checkpoints(4), out_dir="moved")
    moved = train(not first, add=checkpoints(), out_dir="moved")
    torch.testing.assert_close(moved, train(False), rtol=1e-4, atol=1e-5)
