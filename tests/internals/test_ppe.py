"""The private parts of ppe's engine and extensions are still what its adapter takes them for."""

import pytorch_pfn_extras as ppe
import torch
from torch import nn

from ppx_hooks._support.internals import ppe as private


def test_a_snapshot_shows_its_target():
    whole = ppe.training.extensions.snapshot()
    part = ppe.training.extensions.snapshot_object(nn.Linear(1, 1), "part")
    assert isinstance(whole, private.Snapshot)
    assert (private.saves_the_manager(whole), private.saves_the_manager(part)) == (True, False)


def test_a_trainer_shows_its_logic_and_its_scaler(monkeypatch):
    monkeypatch.setattr(ppe.runtime._autocast, "_cuda_amp_available", True)  # Or ppe refuses.
    model, logic, scaler = (
        nn.Linear(1, 1),
        ppe.handler.Logic(),
        torch.amp.GradScaler("cpu"),
    )
    optimizer, options = torch.optim.SGD(model.parameters()), {"grad_scaler": scaler}
    trainer = ppe.engine.create_trainer(model, optimizer, 1, logic=logic, options=options)
    assert private.logic_of(trainer.handler) is logic
    assert private.scaler_of(trainer.handler) is scaler
    assert list(private.state_objects_of(trainer).values()) == [scaler]


def test_an_evaluator_shows_its_arguments():
    profile, metrics = object(), [lambda batch, outputs: {"twice": 2 * batch}]
    options = {"progress_bar": True, "profile": profile, "metrics": metrics}
    evaluator = ppe.engine.create_evaluator(nn.Linear(1, 1), **options)
    assert (private.wants_bar(evaluator), private.profile_of(evaluator)) == (True, profile)
    assert private.with_metrics(evaluator, 2, {"own": 1}) == {"own": 1, "twice": 4}
    assert issubclass(private.DistributedEvaluator, type(evaluator))


def test_early_stopping_shows_its_sums():
    trigger = ppe.training.triggers.EarlyStoppingTrigger()
    assert isinstance(private.summary_of(trigger), ppe.reporting.DictSummary)
