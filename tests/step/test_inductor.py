"""The code that Inductor really generates. Each compile takes seconds, so there are few."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from tests.ranks import forked
from tests.step import killed_job
from tests.step.compiling import BATCHES, assert_like_eager, small_model
from tests.support import assert_same, run_python

pytestmark = [pytest.mark.xdist_group("inductor"), pytest.mark.timeout(600)]


def test_a_killed_run_ends_bit_for_bit_as_the_straight_one_and_agrees_with_eager(capsys):
    """It is killed after its sizes began to vary, so the resume compiles from another batch."""
    straight = killed_job.run(True, "straight")
    assert capsys.readouterr().err.count("Compiled the update") == 1
    assert forked(killed_job.__file__, "killed", 9, check=False, timeout=400).returncode == -9
    logs = {"TORCH_LOGS": "torch._functorch._aot_autograd.autograd_cache"}
    resumed = run_python(killed_job.__file__, "killed", timeout=400, **logs)
    assert "cache hit" in resumed.stderr and "cache miss" not in resumed.stderr
    assert "Resuming" in resumed.stderr and "The update" not in resumed.stderr
    assert_same(torch.load("made.pt"), straight)
    torch.testing.assert_close(straight, killed_job.run(False, "eager"), rtol=1e-3, atol=1e-4)


def test_accumulation_with_buffers_dropout_and_an_evaluation(capsys):
    def make_model():
        model = nn.Sequential(nn.BatchNorm1d(4), small_model(), nn.Dropout(0.5))
        # Dropout gets a transposed tensor, as it does after torch's attention.
        model[1].register_forward_hook(lambda _, __, output: output.T.contiguous().T)
        return model

    def add(trainer):
        metrics = {"accuracy": ppx.metrics.accuracy}
        trainer.extend(
            ppx.Evaluator(trainer.handler, trainer.models, metrics=metrics, loader=BATCHES)
        )

    found = assert_like_eager(
        make_model=make_model,
        make_optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9),
        loss_fn=F.cross_entropy,
        accumulate=2,
        add=add,
    )
    assert "val/accuracy" in found["log"][-1]
    assert capsys.readouterr().err.count("Compiled the") == 3
