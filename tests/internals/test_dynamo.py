"""What a TorchFunctionMode needs from Dynamo."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ppx_hooks._support.internals import dynamo


class Recording(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if torch.compiler.is_dynamo_compiling():
            self.seen.append(func.__name__)
        return func(*args, **kwargs or {})


def test_a_mode_sees_a_cross_entropy_that_compiled_code_builds():
    def loss(scores, target):
        return nn.CrossEntropyLoss(None, ignore_index=1, label_smoothing=0.1)(scores, target)

    compiled = torch.compile(loss, backend="eager", fullgraph=True)
    batch = torch.randn(3, 4), torch.tensor([0, 1, 2])
    dynamo.prepare_for_modes()
    with Recording() as mode:
        found = compiled(*batch)
    assert "cross_entropy" in mode.seen
    assert found == compiled(*batch) == F.cross_entropy(*batch, ignore_index=1, label_smoothing=0.1)


def test_a_function_is_compiled_only_within_another():
    def inner(x):
        return x + torch.compiler.is_dynamo_compiling()

    dynamo.compile_only_inlined(inner)
    assert torch.compile(inner, backend="eager")(torch.zeros(())) == 0
    assert torch.compile(lambda x: inner(x), backend="eager")(torch.zeros(())) == 1
