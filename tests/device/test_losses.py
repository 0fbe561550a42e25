"""A count stays on the device, so no code on the host knows that a mean is over nothing."""

import pytest
import torch

import ppx_hooks as ppx
from tests.device import DEVICE
from tests.step.losses import LOSSES, joined, kept, make_batches, make_model, squares

masked = LOSSES["masked squares"]
EMPTY_MEANS = {
    "a quotient": masked,
    "a product": lambda o, t: (squares(o, t) * kept(t)).sum() * (1 / kept(t).sum()),
    "declared": lambda o, t: (masked(o, t) * 2, kept(t).sum()),
    "in a stack": lambda o, t: torch.stack([masked(o, t), o.square().mean()]).sum(),
}


@pytest.mark.parametrize("loss_fn", EMPTY_MEANS.values(), ids=EMPTY_MEANS)
def test_a_micro_batch_without_labels_adds_no_nan(loss_fn):
    model, batches = make_model(), make_batches([[2, 1], [0, 0], [6, 6, 5]])
    optimizer, handler = torch.optim.SGD(model.parameters(), 0), ppx.Handler(loss_fn, accumulate=3)
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=2, device=DEVICE)
    trainer.run(batches)
    found = [parameter.grad.cpu() for parameter in model.parameters()]
    torch.testing.assert_close(found, joined(loss_fn, batches)[1])
