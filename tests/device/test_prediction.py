"""Evaluating and predicting on an accelerator."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.metrics import WholeSet, accuracy
from tests.device import DEVICE, Waits
from tests.support import make_dataset, make_loader, make_model, make_trainer, seed


def test_an_evaluation_waits_only_at_its_end_and_equals_that_of_the_host():
    seed()
    model = make_model()
    handler = ppx.Handler(nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])))
    evaluator = ppx.Evaluator(handler, model, metrics={"accuracy": accuracy})
    expected = evaluator.run(make_loader(42))
    model.to(DEVICE)
    evaluator.run(make_loader(8))  # The class weights move.
    with Waits() as few:
        evaluator.run(make_loader(8))
    with Waits() as many:
        found = evaluator.run(make_loader(42))
    assert found == pytest.approx(expected, rel=1e-5)
    assert len(many) == len(few)


def test_predictions_come_to_the_host_in_order_with_one_wait_a_batch():
    model = make_model().to(DEVICE)
    evaluator = ppx.Evaluator(ppx.Handler(F.cross_entropy), model)
    with Waits() as waits:
        found = evaluator.predict(make_loader(22, shuffle=True))
    expected = model.eval()(make_dataset(22).tensors[0].to(DEVICE))
    torch.testing.assert_close(found, expected.cpu())
    assert len(waits) <= 6


@pytest.mark.parametrize("kept", ["best", "averaged"])
def test_other_weights_and_a_metric_of_the_whole_set_agree_with_the_host(kept):
    def run(device):
        seed()
        model, handler = make_model(dropout=0), ppx.Handler(F.cross_entropy)
        spread = WholeSet(lambda scores, target: scores.numpy().std() + target.numpy().sum())
        evaluator = ppx.Evaluator(handler, model, metrics={"spread": spread})
        extensions = ext.KeepBest("val/loss", "max"), ext.EMA(0.5)
        options = {"device": device, "out_dir": device, "max_epochs": 2, "extensions": extensions}
        sgd = torch.optim.SGD(model.parameters(), 0.1)
        trainer = ppx.Trainer(handler, models=model, optimizers=sgd, evaluator=evaluator, **options)
        trainer.run(make_loader(), make_loader(10))
        loader = make_loader(10)
        return evaluator.run(loader, weights=kept), evaluator.predict(loader, weights=kept)

    torch.testing.assert_close(run(DEVICE), run("cpu"), rtol=1e-4, atol=1e-5)


def test_a_range_test_leaves_the_devices_random_state_alone():
    def run(searches):
        trainer = make_trainer(device=DEVICE, out_dir=str(searches))
        if searches:
            ppx.find_lr(trainer, make_loader(), iterations=30)
        trainer.run(make_loader())
        return trainer.models["main"].state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
