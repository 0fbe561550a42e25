"""A record of the torch calls that turn tensors into a scalar loss."""

import functools
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppx_hooks._support.internals import dynamo
from ppx_hooks.batches.structure import leaves
from ppx_hooks.step.counting.vectors import ASSEMBLING, Vectors

#: The parameters and their defaults, for each of torch's loss functions.
LOSSES: dict[str, dict[str, Any]] = {
    name: {key: parameter.default for key, parameter in parameters.items()}
    for name, function in vars(F).items()
    if inspect.isfunction(function)
    and "reduction" in (parameters := inspect.signature(function).parameters)
}
#: The losses that compare scores with class numbers, and leave some of those out.
CLASS_LOSSES = frozenset(name for name in LOSSES if "ignore_index" in LOSSES[name])
DIVISIONS = frozenset({"div", "div_", "divide", "true_divide"})
_IN_PLACE = frozenset({"add_", "sub_", "mul_", "div_"})
_ROW_TAKERS = frozenset({"__getitem__", "unbind"})
_READS = frozenset({"item", "__float__"})
#: The calls that add up all elements, or all products of two tensors' elements.
SUMMING = frozenset(
    {"count_nonzero", "dot", "einsum", "inner", "matmul", "nansum", "sum", "tensordot", "vdot"}
)
INVERSIONS = frozenset({"__rdiv__", "__rtruediv__", "reciprocal"})
#: Stands for the divisor of a tensor that has been summed over the batch and not divided.
UNDIVIDED = object()
# A tensor's origin: not the batch, only sums or means over the batch, or its items.
_ELSEWHERE, POOLED, _ITEMS = range(3)
# Whatever has called these modules is the same for every loss.
_CALLERS = f"{__package__}.", "ppx_hooks.trainer"
_LINEAR = frozenset(
    {"mul", "mul_", "multiply", "neg", "float", "to", "view", "reshape", "flatten", "sum"}
    | {"masked_fill", "nan_to_num", "where"}  # Scripts put zeros in the place of NaN.
)


class Call(NamedTuple):
    """One call. A float tensor that is no scalar is kept as its shape, so that it can be freed.

    Attributes:
        from_batch: The origin of each of `args`, which is 0 if that is not the batch.
        divided_by: What the elements of the first argument have been divided by already, if known.
        site: The places in the script that led to the call.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    from_batch: tuple[int, ...] = ()
    divided_by: Any = None
    site: tuple[Any, ...] = ()


class Trace(TorchFunctionMode):
    """While entered, records each call that gives a scalar, with or without gradients.

    ``torch.compile`` takes the recording into its graph, so a compiled model is seen as well.

    Args:
        inputs: The tensors of the batch, or None if they are not known.
        keep_scores: Whether to keep the scores that a cross-entropy was given, for metrics.
        by_site: Whether to note where each call was made, which compiled code does not show.

    Attributes:
        compiled: Whether compiled code ran.
        knows_origins: Whether it could follow what was computed from the batch.
        took_rows: Whether a tensor of the batch was taken apart along its first dimension.
        possible_means: In compiled code, the shape of each tensor whose sum may be a mean, with
            the scalar that divided it, or None if it was pooled over its rows.
    """

    def __init__(
        self, inputs: Iterable[Any] | None, keep_scores: bool = False, by_site: bool = True
    ) -> None:
        dynamo.prepare_for_modes()
        self.calls: list[Call] = []
        self.possible_means: list[tuple[torch.Size, Tensor | None]] = []
        self._by_site = by_site
        self.compiled = self.took_rows = False
        self.knows_origins, self._keep_scores = inputs is not None, keep_scores
        # By id, which a tensor from code that cannot be watched may take over from a freed one.
        self._origins: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        self._set_origin(inputs or (), _ITEMS)
        self._divided_by: dict[int, Any] = {}
        self._vectors = Vectors(weakref.proxy(self))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            result = func(*args)
            if isinstance(result, Tensor) and not torch.compiler.is_dynamo_compiling():
                self._set_origin((result,), self.origin(args[0]))
            return result
        if name in _IN_PLACE and isinstance(args[0], Tensor) and _is_scalar(args[0]):
            # The scalar is about to be overwritten, and may be a term of its own.
            self.calls.append(Call("overwrite", (args[0],), {}, args[0].clone()))
        result = func(*args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            is_followed = (name in ASSEMBLING or self._vectors.known) and self._vectors.follow(
                name, args, kwargs, result
            )
            if not is_followed:
                self.note(name, args, kwargs, result)
            return result
        self.note_compiled(name, args, kwargs, result)
        return result

    def note_compiled(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Take note of a call in compiled code, where no tensor can be followed."""
        self.compiled, self.knows_origins = True, False
        if not isinstance(result, Tensor):
            return
        if result.ndim == 0 or self._is_needed(name, args):
            self.calls.append(Call(name, self._kept(name, args), dict(kwargs), result))
        elif name in ("mean", "sum") and _reduces_rows(args, kwargs):
            self.possible_means.append((result.shape, None))
        elif name in DIVISIONS and len(args) > 1 and isinstance(args[1], Tensor):
            if args[1].ndim == 0 and not args[1].requires_grad:
                self.possible_means.append((result.shape, args[1]))

    def note(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Take note of a call that has just been made, outside compiled code."""
        if name in _ROW_TAKERS and self.origin(args[0]):
            index = args[1] if name == "__getitem__" else 0
            self.took_rows |= type(index[0] if type(index) is tuple and index else index) is int
        if isinstance(result, Tensor):
            if result.numel() == 1 or self._is_needed(name, args):
                origins = tuple(map(self.origin, args))
                divided_by = self._divisor_among(args)
                kept = self._kept(name, args)
                site = _site() if self._by_site else ()
                self.calls.append(Call(name, kept, kwargs, result, origins, divided_by, site))
                if result.ndim:
                    self._vectors.note_single(args, result)
            origin = self.origin((*args, *kwargs.values()) if kwargs else args)
            pools = name in ("mean", "sum") and _reduces_rows(args, kwargs)
            if self._divided_by or pools or name in DIVISIONS or name in INVERSIONS:
                self._follow_division(name, args, pools, result)
            self._origins[id(result)] = (
                weakref.ref(result),
                min(origin, POOLED) if pools else origin,
            )
        elif name in _READS:
            self.calls.append(Call(name, args, kwargs, result))
        elif name == "__setitem__":
            self._set_origin(args[:1], self.origin(args))
        elif isinstance(result, tuple | list) and result and isinstance(result[0], Tensor):
            self._set_origin(result, self.origin(args))

    def watch(self, function: Callable[[Any, Any], Any], output: Any, target: Any) -> Any:
        """Return ``function(output, target)``, and record only that."""
        inputs = [output, target]
        if type(output) is not Tensor or type(target) is not Tensor:
            inputs = list(leaves(inputs))
        self._set_origin(inputs, _ITEMS)
        with self:
            return function(output, target)

    def origin(self, value: Any) -> int:
        """Return 0 unless `value`, or any part of it, was computed from the batch."""
        if isinstance(value, Tensor):
            known = self._origins.get(id(value))
            if known is not None and known[0]() is value:
                return known[1]
            # Code that cannot be watched, such as TorchScript, is taken to have read the batch.
            return _ITEMS * (value.grad_fn is not None)
        is_sequence = type(value) in (tuple, list)
        return max(map(self.origin, value), default=_ELSEWHERE) if is_sequence else _ELSEWHERE

    def _set_origin(self, values: Iterable[Any], origin: int) -> None:
        for value in values:
            if isinstance(value, Tensor):
                self._origins[id(value)] = weakref.ref(value), origin

    def _is_needed(self, name: str, args: Any) -> bool:
        """Return whether a call is recorded although it gives no scalar."""
        if name == "stack":
            if not args:
                return False
            first = args[0][0]
            return not first.ndim or (_is_one(first) and id(first) in self._vectors.scalars)
        return self._keep_scores and name in CLASS_LOSSES

    def _kept(self, name: str, args: Any) -> tuple[Any, ...]:
        if name in CLASS_LOSSES and args:
            return (args[0] if self._keep_scores else args[0].shape, *args[1:])
        # The count of a nanmean is in its values, and a vector may be a stack of scalars.
        if name == "nanmean" or (name in ("mean", "sum") and args and args[0].ndim == 1):
            return tuple(args)
        return tuple(
            value.shape if isinstance(value, Tensor) and not _is_scalar(value) else value
            for value in args
        )

    def _is_count(self, divisor: Any, quotient: Tensor) -> bool:
        if not isinstance(divisor, Tensor):
            return divisor in (*quotient.shape[:1], quotient.numel())
        is_data = bool(self.origin(divisor)) or not self.knows_origins
        return is_data and not divisor.ndim and not divisor.requires_grad

    def _divisor_among(self, args: Any) -> Any:
        """Return the divisor of the one factor that has any. With two, nothing is linear."""
        held = (value for value in args if id(value) in self._divided_by)
        found = [self._divided_by[id(v)] for v in held if self._origins[id(v)][0]() is v]
        return found[0] if len(found) == 1 else None

    def _follow_division(self, name: str, args: Any, pools: bool, result: Tensor) -> None:
        """Recognise the means that divide first and sum afterwards, as ``x.mean(0).sum()`` does."""
        divisor: Any = None
        if name in INVERSIONS:
            divisor = args[0] if not result.ndim and self._is_count(args[0], result) else None
        elif result.ndim and args:
            if name in DIVISIONS and len(args) > 1 and self._is_count(args[1], result):
                divisor = args[1]
            elif pools and name == "mean":
                divisor = args[0].numel() // max(result.numel(), 1)
            elif name in _LINEAR or name in DIVISIONS:
                divisor = self._divisor_among(args)
                divisor = UNDIVIDED if divisor is None and pools else divisor
        if divisor is None:
            self._divided_by.pop(id(result), None)
        else:
            self._divided_by[id(result)] = divisor


# After a graph break Dynamo would compile it for each call, with guards that do not tell a tensor's
# properties apart: `x.dtype` would give what `x.ndim` gave.
dynamo.compile_only_inlined(Trace.__torch_function__)


def _reduces_rows(args: Any, kwargs: dict[str, Any]) -> bool:
    axes = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
    # The Dynamo of torch 2.6 would break its graph at `tuple | list`.
    return 0 in (axes if isinstance(axes, (tuple, list)) else [axes])


def _is_scalar(tensor: Tensor) -> bool:
    return not tensor.ndim or _is_one(tensor)


def _is_one(tensor: Tensor) -> bool:
    return not torch.compiler.is_dynamo_compiling() and tensor.numel() == 1


def _site() -> tuple[Any, ...]:
    """Return the position in each calling function, apart from torch's and the toolkit's own."""
    positions = []
    frame: Any = inspect.currentframe()
    while frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    frame = frame.f_back
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("torch.", "ppx_hooks.")):
            try:
                positions.append(_position(frame.f_code, frame.f_lasti))
            except TypeError:  # Code that Dynamo has rewritten may hold a dict, and has no hash.
                positions.append(_position.__wrapped__(frame.f_code, frame.f_lasti))
        elif module.startswith(_CALLERS):
            break
        frame = frame.f_back
    return tuple(positions)


@functools.lru_cache(maxsize=4096)
def _position(code: CodeType, offset: int) -> Any:
    if sys.version_info < (3, 11):
        return offset
    # Later versions make one call from several offsets, as they specialise the code.
    return next(itertools.islice(code.co_positions(), offset // 2, None))
