"""The call of autograd's engine, which must do what ``Tensor.backward`` does."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from ppx_hooks._support.internals.backward import backward_quickly
from tests.support import assert_same


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("divisor", [1, 4, 3.0, 47 / 13])
def test_it_adds_the_same_bits_and_frees_the_graph(dtype, divisor):
    ours, theirs = (torch.linspace(-1, 2, 7, dtype=dtype).requires_grad_() for _ in range(2))
    for _ in range(2):
        backward_quickly(loss := ours.exp().sum(), divisor)
        (theirs.exp().sum() / divisor).backward()
    assert_same(ours.grad, theirs.grad)
    with pytest.raises(RuntimeError, match="a second time"):
        backward_quickly(loss)


def test_a_mode_sees_the_call_and_a_bad_loss_gets_torchs_error():
    class Listening(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen, weight = [], torch.ones(2, requires_grad=True)
    with Listening():
        backward_quickly(weight.sum())
    assert torch.Tensor.backward in seen
    with pytest.raises(RuntimeError, match="scalar outputs"):
        backward_quickly(weight * 2)
    with pytest.raises(RuntimeError, match="does not require grad"):
        backward_quickly(torch.ones(()))
