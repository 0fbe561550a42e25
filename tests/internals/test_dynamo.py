"""A trace can tell compiled code from eager code, and changes nothing in Dynamo."""

import torch
from torch import nn

from ppx_hooks._support.internals import dynamo


def test_a_call_knows_whether_it_would_be_compiled():
    look = dynamo.would_be_compiled
    with dynamo.eagerly():
        assert torch.compile(lambda: look())()
        assert not torch.compiler.disable(lambda: look())()
        assert not look()


def test_both_ways_to_compile_a_module_are_known():
    plain, in_place = nn.Linear(2, 2), nn.Linear(2, 2)
    in_place.compile()
    modules = [plain, in_place, torch.compile(plain)]
    assert list(map(dynamo.is_compiled, modules)) == [False, True, True]


def test_the_innermost_mode_is_known():
    class Mode(torch.overrides.TorchFunctionMode):
        pass

    with Mode() as outer, Mode() as inner:
        assert dynamo.is_innermost(inner) and not dynamo.is_innermost(outer)
