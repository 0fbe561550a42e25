"""What is skipped after an overflow, in one process and on two ranks."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.ranks import rank, results_of, run_scenarios
from tests.support import seed

BATCH = torch.ones(2, 4)


def scale_and_skipped(step, models, optimizers, *extensions):
    handler, skipped = ppx.Handler(step=lambda *_: step(handler), precision="fp16"), []
    trainer = ppx.Trainer(handler, models=models, optimizers=optimizers, max_epochs=1)
    for extension in (*extensions, lambda manager: skipped.append(len(manager.skipped))):
        trainer.extend(extension)
    trainer.run([BATCH])
    return trainer.manager.scalers["main"].get_scale(), skipped


def test_an_optimizer_steps_after_its_overflow_in_one_iteration_and_the_scale_falls():
    weight = nn.ParameterList([torch.zeros(1)])

    def step(handler):
        for factor in (torch.inf, 3.0, 4.0):
            handler.update("main", lambda _, factor=factor: (weight[0] * factor).mean())

    optimizer = torch.optim.SGD(weight.parameters(), lr=1)
    assert scale_and_skipped(step, weight, optimizer) == (2**15, [1])
    assert weight[0].item() == -7


def test_optimizers_of_one_loss_skip_together():
    weights = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
    optimizers = {name: torch.optim.SGD([w], lr=1) for name, w in zip("ab", weights, strict=True)}

    def step(handler):
        handler.backward((weights[0] + weights[1] * torch.inf).mean())
        handler.step(["a", "b"])

    assert scale_and_skipped(step, weights, optimizers) == (2**15, [2])
    assert [weight.item() for weight in weights] == [0, 0]


def test_a_parameter_of_two_optimizers_is_unscaled_once():
    weight = nn.ParameterList([torch.zeros(1)])
    optimizers = {name: torch.optim.SGD(weight.parameters(), lr=1) for name in "ab"}

    def step(handler):
        handler.backward(weight[0].mean())
        handler.step(["a", "b"])

    assert scale_and_skipped(step, weight, optimizers) == (2**16, [0])
    assert weight[0].item() == -2


def overflow_on_one_peer(_):
    seed()
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4))

    def step(handler):
        handler.backward(1e-3 * F.mse_loss(model(BATCH), BATCH))
        if rank() == 1:  # The peers each have all of the norm, so torch compares nothing of it.
            model[0].weight.grad.to_local().fill_(torch.inf)
        handler.step("main")

    plan = {"1": "colwise", "2": "rowwise"}
    distribute = ext.Distribute(mesh={"tensor": 2}, plan=plan, timeout=77)
    outcome = scale_and_skipped(step, model, torch.optim.SGD(model.parameters()), distribute)
    groups = model[1].weight.device_mesh.get_all_groups()
    return outcome, [g._get_backend(torch.device("cpu")).options._timeout.seconds for g in groups]


def test_all_ranks_skip_an_overflow_of_one_and_their_groups_have_the_timeout():
    assert results_of(2, __file__)["peer"] == [((2**15, [1]), [77, 77])] * 2


if __name__ == "__main__":
    run_scenarios({"peer": overflow_on_one_peer}, sys.argv[1:])
