"""Counts the FLOPs of a real update, with the formulas of ``torch.utils.flop_counter``.

torch's own `FlopCounterMode` decomposes operations, which changes how they round, and it counts
optimizers and recomputed activations. A dispatch mode has no public base class, and only the
autograd engine knows whether it is in a backward pass.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import TorchDispatchMode

from ppx_hooks._support.models import modules

#: Returns a true value while a dispatch mode is entered, to which compiled code would be invisible.
is_watched = torch._C._len_torch_dispatch_stack
_ACTIVE: list["FlopCounter"] = []


class FlopCounter(TorchDispatchMode):
    """Adds up the model's FLOPs on this device, in `total`. Each operation runs as it is."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        from torch.utils import flop_counter  # It imports Triton, which takes a while.

        super().__init__()  # type: ignore[no-untyped-call]
        self.total, self.is_repeating = 0, False
        self._formulas, self._is_stepping = flop_counter, False

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        """Count the block's operations. Compiled models run eagerly in it."""
        with (
            register_optimizer_step_pre_hook(lambda *_: setattr(self, "_is_stepping", True)),
            register_optimizer_step_post_hook(lambda *_: setattr(self, "_is_stepping", False)),
            torch.compiler.set_stance("force_eager"),
            self,
        ):
            _ACTIVE.append(self)
            try:
                yield
            finally:
                _ACTIVE.remove(self)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(modules.is_sharded, args)):
            return NotImplemented  # The tensor then makes the operations on its own shard.
        result = func(*args, **kwargs)
        # A sharded tensor tries each new operation on fake tensors first.
        is_real = not any(issubclass(kind, torch._subclasses.FakeTensor) for kind in types)
        if is_real and isinstance(func, torch._ops.OpOverload) and self._is_of_the_model():
            self.total += self._flops(func.overloadpacket, args, kwargs, result)
        return result

    def _is_of_the_model(self) -> bool:
        if torch._C._current_graph_task_id() == -1:
            # LBFGS computes the loss within its step, and enables gradients for that.
            return not self.is_repeating and (torch.is_grad_enabled() or not self._is_stepping)
        # A backward pass enables gradients to recompute activations, or to be differentiated.
        is_kept = torch._C._autograd._get_current_graph_task_keep_graph()
        return is_kept or not torch.is_grad_enabled()

    def _flops(self, operation: Any, args: Any, kwargs: Any, result: Any) -> int:
        formulas: Any = self._formulas
        name = operation.__name__
        kernel, is_backward = name.removesuffix("_backward"), name.endswith("_backward")
        if kernel.startswith("_scaled_dot_product"):  # torch has formulas only for CUDA's kernels.
            # Each head of the queries does the work, also where several share their keys.
            heads = args[0].shape[:-2].numel()
            shapes = [(1, heads, *tensor.shape[-2:]) for tensor in args[: 3 + is_backward]]
            count = formulas.sdpa_backward_flop_count if is_backward else formulas.sdpa_flop_count
            return int(count(*shapes))
        if kernel in ("_cudnn_rnn", "miopen_rnn", "mkldnn_rnn_layer"):  # It has none for these.
            weights = args[1:3] if kernel == "mkldnn_rnn_layer" else args[1]
            products = args[0].shape[:-1].numel() * sum(w.numel() for w in weights if w.ndim == 2)
            return int(products * (4 if is_backward else 2))
        formula = formulas.flop_registry.get(operation)
        return 0 if formula is None else int(formula(*args, **kwargs, out_val=result))


@contextlib.contextmanager
def repeated() -> Iterator[None]:
    """Leave out the block's forward passes, which have been made and counted before."""
    before = [(counter, counter.is_repeating) for counter in _ACTIVE]
    for counter, _ in before:
        counter.is_repeating = True
    try:
        yield
    finally:
        for counter, was_repeating in before:
            counter.is_repeating = was_repeating
