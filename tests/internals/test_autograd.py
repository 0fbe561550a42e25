"""The saved fields of autograd's nodes, from which a mean's denominator is read."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from ppx_hooks._support.internals.autograd import denominator_of, ignored_class_of

pytestmark = pytest.mark.skipif(torch.__version__ < "2.7", reason="Each loss is traced there.")
TARGET = torch.tensor([0, 2, -100, 1])


@pytest.mark.parametrize(
    ("loss_of", "count"),
    [
        (lambda x: F.cross_entropy(x, TARGET), 3),
        (lambda x: F.cross_entropy(x, TARGET, torch.tensor([1.0, 2, 4])) / 2, 7),
        (lambda x: F.cross_entropy(x.T[None], TARGET[None]) * 2, 3),
        (lambda x: x.mean(), 12),
        (lambda x: x.sum() / torch.tensor(5), 5),
        *(
            (lambda x, loss=loss: loss(x, torch.ones(4, 3)), 12)
            for loss in (F.mse_loss, F.huber_loss, F.smooth_l1_loss, F.binary_cross_entropy)
        ),
        (lambda x: F.binary_cross_entropy_with_logits(x, torch.ones(4, 3)), 12),
        (lambda x: F.cross_entropy(x, TARGET, reduction="sum"), None),
        (lambda x: x.mean() + x.mean(), None),
        (lambda x: checkpoint(F.cross_entropy, x, TARGET, use_reentrant=False), None),
    ],
)
def test_a_node_shows_its_denominator(loss_of, count):
    found = denominator_of(loss_of(torch.rand(4, 3, requires_grad=True)))
    assert found == count, "torch has changed the name of an autograd node or of a saved field."


@pytest.mark.parametrize("ignored", [-100, -1, 2])
def test_a_node_shows_the_class_that_was_left_out(ignored):
    scores, target = torch.rand(4, 3, requires_grad=True), TARGET.abs() % 3
    assert ignored_class_of(F.cross_entropy(scores, target, ignore_index=ignored)) == ignored
    assert ignored_class_of(scores.mean()) is None
