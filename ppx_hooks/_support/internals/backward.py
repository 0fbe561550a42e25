"""The start of a backward pass, without the checks of arguments that a scalar loss does not have.

``Tensor.backward`` spends a tenth of a small model's update in Python before it calls the engine.
"""

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.overrides import has_torch_function_unary


def backward_quickly(loss: Tensor, divisor: float = 1) -> None:
    """Do what ``(loss / divisor).backward()`` does, bit for bit."""
    if has_torch_function_unary(loss) or loss.grad_fn is None or loss.ndim or loss.is_complex():
        (loss if divisor == 1 else loss / divisor).backward()  # torch handles or refuses these.
        return
    # This is what the division's own node would pass on, so neither it nor its result is needed.
    seed = torch.ones_like(loss) if divisor == 1 else torch.ones_like(loss).div_(divisor)
    _engine_run_backward(
        (loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True
    )
