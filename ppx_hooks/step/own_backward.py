"""Weights for the backward passes that a step function or a hand-written loop makes itself."""

import contextlib
import contextvars
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.step.counting.terms import Expression
from ppx_hooks.step.counting.trace import Trace
from ppx_hooks.step.joining import Counts, backward_of_terms

_ENTERED: contextvars.ContextVar["WeightedBackward | None"] = contextvars.ContextVar("entered")
_METHOD, _FUNCTION = Tensor.backward, torch.autograd.backward


@contextlib.contextmanager
def already_weighted() -> Iterator[None]:
    """Leave the backward passes of a block as they are, because the Handler weights those."""
    if (entered := _ENTERED.get(None)) is not None:
        entered.is_paused = True
    try:
        yield
    finally:
        if entered is not None:
            entered.is_paused = False


class WeightedBackward(Trace):
    """While entered, ``loss.backward()`` adds this rank's share of the joined batch's gradient.

    DDP and FSDP give each rank the same share, which is right only if all have the same count.

    Args:
        samples: The size of this rank's batch. With 0, the rank adds nothing.
        loops: As for an `Expression`.
    """

    def __init__(
        self, samples: float, ranks: Ranks, models: Collection[nn.Module], loops: set[Hashable]
    ) -> None:
        super().__init__(None)
        self._samples, self._ranks, self._models, self._loops = samples, ranks, models, loops
        self.is_paused = False

    def __enter__(self) -> "WeightedBackward":
        self._outer = _ENTERED.get(None)
        _ENTERED.set(self)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)  # type: ignore[no-untyped-call]
        _ENTERED.set(self._outer)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (func is _METHOD or func is _FUNCTION) and not torch.compiler.is_dynamo_compiling():
            loss = _differentiated(func, args, kwargs or {})
            if loss is not None and self._ranks.size > 1 and not self.is_paused:
                return self._backward(loss, lambda share: func(share, **kwargs or {}))
        if self.is_paused or not torch.is_grad_enabled():  # An optimizer's step makes no loss.
            return func(*args, **kwargs) if kwargs else func(*args)
        return super().__torch_function__(func, types, args, kwargs)

    def _backward(self, loss: Tensor, backward: Callable[[Tensor], None]) -> None:
        own, terms = Counts(), {}
        if self._samples:
            terms = Expression(self, self._samples, self._loops, self._models).terms_of(loss)
            own.add(terms, self._samples)
        joined = own.over(self._ranks, loss.device)
        if terms:
            joined.backward(backward, terms, self._ranks.size)
        else:
            backward_of_terms(backward, loss, terms)


def _differentiated(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the loss whose backward pass a call starts, or None if it brings its own weights."""
    if func is _METHOD:
        return args[0] if kwargs.get("gradient") is None else None
    return sum(args[0][1:], args[0][0]) if kwargs.get("grad_tensors") is None else None
