"""Counts of targets on a device are never read. A tensor on torch's meta device cannot be."""

import pytest
import torch

import ppx_hooks as ppx
from tests.step.losses import LOSSES, make_batches, make_model

NAMES = ["lambda", "masked mean", "two entropies", "declared", "smoothed", "auxiliary"]


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", NAMES)
def test_once_the_loss_is_known_an_update_reads_nothing_from_the_device(name, size):
    model, handler = make_model(), ppx.Handler(LOSSES[name], accumulate=size)
    batches, optimizer = (
        make_batches([[2, 3], [6, 1], [4, 4]][:size]),
        torch.optim.SGD(model.parameters()),
    )
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=2)
    trainer.run(batches)
    optimizer.param_groups[0]["params"] = list(model.to("meta").parameters())
    moved = [[part.to("meta") for part in batch] for batch in batches]
    with trainer.manager.reporter:
        result = handler.run(moved, handler.receive(moved, batches, [2] * size))
    assert result.values["train/loss"].is_meta and model[0].weight.grad.is_meta
