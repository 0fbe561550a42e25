"""Counts on the host what a loss counts on a device, so that checking a formula takes no wait."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support.internals.tensors import version
from ppx_hooks.batches.structure import leaves, map_batch
from ppx_hooks.step.counting.terms import Piece
from ppx_hooks.step.counting.trace import Trace

_COLLECTIVES = ("torch.distributed", "torch._ops._c10d")


class MirroringTrace(Trace):
    """Notes the calls that need only the batch, and repeats those of a divisor on its host copy."""

    def __init__(self, piece: Piece, keep_scores: bool, most: int) -> None:
        super().__init__(keep_scores, most)
        own, twins = ([*filter(torch.is_tensor, leaves(b))] for b in (piece.batch, piece.on_host))
        is_alike = [(x.shape, x.dtype) for x in own] == [(x.shape, x.dtype) for x in twins]
        self._twins = dict(zip(map(id, own), twins, strict=True)) if is_alike else {}
        # By id: a tensor, which this keeps alive, its version, and the call that has made it.
        self._made: dict[int, Any] = {id(x): (x, version(x), None) for x in own if is_alike}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if str(getattr(func, "__module__", "")).startswith(_COLLECTIVES):
            # These write what other ranks have counted, and raise no version.
            written = filter(torch.is_tensor, leaves([args, kwargs]))
            self._made |= {id(x): (x, None, None) for x in written if id(x) in self._made}
        elif isinstance(result, Tensor) and not result.requires_grad:
            operands = leaves([args, kwargs])
            if all(
                id(x) in self._made for x in operands if isinstance(x, Tensor | torch.Generator)
            ):
                call = func, args, kwargs or {}
                self._made.setdefault(id(result), (result, version(result), call))
        return result

    def on_host(self, tensor: Tensor) -> Tensor:
        # The script's calls may raise anything on the host. A draw would be another one there.
        before, twin = torch.get_rng_state(), tensor
        with contextlib.suppress(Exception), torch.device("cpu"):
            twin = self._twin(tensor)
        if not torch.equal(before, torch.get_rng_state()):
            torch.set_rng_state(before)
            self._made.clear()
        return twin if self._made else tensor

    def _twin(self, tensor: Tensor) -> Tensor:
        """Return a tensor's value on the host. Raises unless only the batch has gone into it."""
        _, made_at, call = self._made[id(tensor)]
        if version(tensor) != made_at:
            raise LookupError("It has been written to.")
        if id(tensor) not in self._twins:
            args, kwargs = map_batch(call[1:], self._twin)
            args = ["cpu" if isinstance(arg, torch.device) else arg for arg in args]
            kwargs |= {"device": "cpu"} if "device" in kwargs else {}
            self._twins[id(tensor)] = call[0](*args, **kwargs)
        twin: Tensor = self._twins[id(tensor)]
        return twin
