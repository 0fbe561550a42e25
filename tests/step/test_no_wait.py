"""Counts of targets on a device are never read. A tensor on torch's meta device cannot be."""

import pytest
import torch
from pytorch_pfn_extras.reporting import Reporter

from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step.accumulation import Passes, accumulate
from ppx_hooks.step.counting.observer import Computation, Observer
from ppx_hooks.step.forward import take_loss
from tests.step.losses import LOSSES, make_batches, make_model


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", ["lambda", "masked mean", "two entropies", "declared", "smoothed"])
def test_an_update_reads_nothing_from_the_device(name, size):
    model, host = make_model().to("meta"), torch.device("cpu")
    batches = [[part.to("meta") for part in batch] for batch in make_batches([[2, 3]] * size)]
    computation = Computation(lambda b: take_loss(LOSSES[name](model(b[0]), b[1]), name)[0])
    observer, optimizer = Observer([model], host), torch.optim.SGD(model.parameters())

    def forward(index):
        return observer.measure(computation, batches[index], 2)

    passes = Passes(
        forward, torch.Tensor.backward, [2] * size, False, [model], [optimizer], Ranks(), host
    )
    with Reporter():
        for _ in range(2):  # The second may go without a trace.
            loss, count, *_ = accumulate(passes)
            assert loss.is_meta and count.is_meta and model[0].weight.grad.is_meta
