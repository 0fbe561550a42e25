"""A healthy run ends as it would have without Recover, however odd its losses are."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.extensions.recovery.history import Rise
from tests.recovery.runs import SIZE, Run, Samples, brief, events
from tests.recovery.test_skipping import HANDLERS, with_update
from tests.support import assert_same, seed


@pytest.fixture
def answers(monkeypatch):
    """The losses that older weights have given."""
    heard, hear = [], Rise.hear
    monkeypatch.setattr(Rise, "hear", lambda rise, loss: (heard.append(loss), hear(rise, loss)))
    return heard


@pytest.mark.parametrize(
    "name",
    [
        "generator_with_noisier_labels",
        "sparse_reward",
        "one_class_at_the_end",
        "series_of_many_scales",
        "gan",
    ],
)
def test_an_odd_run_of_the_benchmark_has_the_same_bits(name):
    train = runpy.run_path(Path(__file__).parents[2] / "benchmarks/odd_runs.py")["train"]
    runs = [train(name, 0, "plain")[1], train(name, 0, "healed", ext.Recover())[1]]
    assert_same(*[(run.state_dict()["models"], run.iteration) for run in runs])
    assert events("healed") == []


def harder_from(number):
    samples = Samples(90)
    samples.inputs[number * SIZE :] *= -8
    return torch.utils.data.DataLoader(samples, SIZE)


@pytest.mark.parametrize("name", [*HANDLERS, "accumulated"])
def test_asking_older_weights_leaves_no_trace(name, answers):
    def run(recover):
        handler = HANDLERS.get(name, lambda: ppx.Handler(F.cross_entropy, accumulate=2))()
        metrics = [ext.BatchMetrics({"mean": lambda o, _: o.mean()})] * (name == "default")
        options = {"handler": handler, "loader": harder_from(64), "extensions": metrics}
        done = Run(str(recover), recover=recover, **options).run()
        return done.learned(), done.log()

    assert_same(run(True), run(False))
    assert answers
    assert events("True") == []


class Writer(nn.Linear):
    """Its forward pass writes in place to a frozen parameter, to an attribute and to its input."""

    def __init__(self):
        super().__init__(2, 1)
        self.centre, self.calls = nn.Parameter(torch.zeros(2), False), torch.zeros(())

    def forward(self, inputs):
        self.centre.data.lerp_(inputs.mul_(0.9).mean(0), 0.1)
        return super().forward(inputs - self.centre) + 1e-3 * self.calls.add_(1)


def test_what_a_forward_pass_writes_in_place_is_put_back_after_the_question(answers):
    def train(out_dir, *extensions):
        seed()
        model = Writer()
        options = {"optimizers": torch.optim.SGD(model.parameters(), 0.05), "max_epochs": 1}
        options |= {"models": model, "out_dir": out_dir, "extensions": extensions}
        batches = [(x, x[:, :1] + 9 * (n > 30)) for n, x in enumerate(torch.randn(45, 16, 2))]
        ppx.Trainer(ppx.Handler(F.mse_loss), **options).run(batches)
        return model.state_dict()

    assert_same(train("healed", ext.Recover()), train("plain"))
    assert answers


def test_a_step_function_that_uses_the_handler_is_called_once_an_iteration(answers):
    calls = []
    step = lambda manager, batch: calls.append(0) or with_update(manager, batch)  # noqa: E731
    Run(handler=ppx.Handler(step=step), loader=harder_from(64)).run()
    assert (len(calls), bool(answers)) == (90, True)


def test_what_a_step_keeps_beside_its_model_is_put_back_after_the_question(answers):
    def train(out_dir, *extensions):
        def step(manager, batch):
            (loss := F.mse_loss(model(centre(batch[0])), batch[1])).backward()
            if manager.iteration % 3 == 2:  # It carries gradients from one call to the next.
                sgd.step()
                sgd.zero_grad()
                scheduler.step()
            teacher.weight.lerp_(model.weight.detach(), 0.1)
            ppx.report({"loss": loss.item()})

        seed()
        model, teacher = nn.Linear(2, 1), nn.Linear(2, 1).requires_grad_(False)
        centre, sgd = (
            nn.BatchNorm1d(2, affine=False),
            torch.optim.SGD(model.parameters(), 0.01, 0.5),
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(sgd, 0.9)
        options = {"optimizers": sgd, "state_objects": {"centre": centre}, "max_epochs": 1}
        options |= {"models": {"main": model, "teacher": teacher}, "extensions": extensions}
        batches = [(x, x[:, :1] + 9 * (n > 30)) for n, x in enumerate(torch.randn(45, 16, 2))]
        ppx.Trainer(step, out_dir=out_dir, **options).run(batches)
        return [each.state_dict() for each in (model, teacher, centre, sgd, scheduler)]

    assert_same(train("healed", ext.Recover()), train("plain"))
    assert min(answers) > 50


def test_a_rise_that_leaving_batches_out_does_not_cure_is_trained_through():
    def run(out_dir, recover):
        def restart(manager):  # Like a warm restart, it comes after so many updates.
            if done.scheduler.last_epoch == 40 and not manager.skipped:
                done.model.rest[2].weight.detach().mul_(-30)

        done = Run(out_dir, batches=130, recover=recover, extensions=[restart])
        return done.run()

    healed = run("healed", ext.Recover(rollbacks=2))
    assert [kind for kind, _ in brief(healed.events("rollback", "new_level"))] == [
        *["rollback"] * 2,
        "new_level",
    ]
    assert_same(healed.learned(), run("plain", False).learned())
    assert ppx.run_status("healed")["goodput"]["seconds"]["skipped"] == 0


def test_without_a_budget_a_finite_divergence_is_named_and_ends_no_run():
    run = Run("result", {25: "poison"}, batches=50, recover=ext.Recover(rollbacks=0)).run()
    assert (brief(run.events()), run.manager.iteration) == ([("new_level", 41)], 50)


def test_a_spike_is_trained_on_by_default():
    faults = {30: "spike"}
    runs = [Run(str(r), faults, batches=35, recover=r).run() for r in (ext.Recover(), False)]
    assert_same(*[run.learned() for run in runs])
