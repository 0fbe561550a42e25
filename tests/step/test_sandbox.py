"""A sandbox runs a model for a trial, and leaves it as it was."""

import copy
import random

import torch
from torch import nn

from ppx_hooks._support.models.buffers import BufferBackup
from ppx_hooks._support.models.sandbox import Sandbox
from tests.support import assert_same


class Restless(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.own, self.passes, self.seen = torch.Generator(), 0, []

    def forward(self, inputs):
        self.passes += 1
        self.seen.append(random.random() + torch.rand((), generator=self.own).item())
        self[0].weight.data = self[0].weight.data * 0.9
        return super().forward(inputs).square().sum()


def test_a_trial_leaves_no_trace_in_buffers_modes_gradients_and_random_state():
    def state():
        draws = torch.get_rng_state(), model.own.get_state(), random.getstate()
        own = model.passes, model.seen, [part.training for part in model.modules()]
        return copy.deepcopy([model.state_dict(), [p.grad for p in model.parameters()], own, draws])

    model, inputs = Restless(), torch.randn(5, 4)
    model(inputs).backward()
    model[1].eval()
    sandbox, before = Sandbox([model]), state()
    for _ in range(2):
        with sandbox.undone(training=True):
            assert model[1].training and model[0].weight.grad is None
            model(inputs).backward()
        assert_same(state(), before)


def test_a_backup_follows_a_buffer_that_has_shrunk_since_the_last_one():
    model = nn.Module()
    model.register_buffer("queue", torch.ones(3))
    backup = BufferBackup([model])
    backup.take()
    model.queue.resize_(1)
    backup.take()
    model.queue += 1
    backup.restore()
    assert model.queue.tolist() == [1]
