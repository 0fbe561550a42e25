"""Reads a scalar as a sum of addends, from the torch calls that make it.

Only scalars and short vectors are followed. A linear call is applied to each addend of its
argument, and any other call starts a new addend. All that it finds is a proposal.
"""

import collections
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppx_hooks.step.counting.terms import Addend, Scored, as_one
from ppx_hooks.step.counting.torch_losses import LOSSES, denominator, ignored_class

#: The name of an addend that was made where no call can be seen, as in TorchScript.
UNSEEN = "unseen code"
#: The longest vector that is followed, and the most addends that are kept apart.
MOST_ADDENDS = 64

_SAME_VALUE = frozenset(
    {"bfloat16", "clone", "contiguous", "cpu", "detach", "double", "flatten", "float", "half"}
    | {"reshape", "squeeze", "to", "type", "type_as", "unsqueeze", "view"}
)
_LINEAR = _SAME_VALUE | {"getitem", "mean", "neg", "sum"}
_SUMS = frozenset({"add", "radd", "sub", "rsub"})
_PRODUCTS = frozenset({"dot", "matmul", "mul", "multiply", "rmul"})
_DIVISIONS = frozenset({"div", "divide", "true_divide"})
_IN_PLACE = frozenset({"add_", "sub_", "mul_", "div_"})
_ZEROS = frozenset({"new_zeros", "zeros", "zeros_like"})
_REDUCTIONS = frozenset({"dot", "einsum", "mean", "nanmean", "nansum", "sum", UNSEEN, *LOSSES})

#: The addends of a value, by the call that each began with.
_ByOrigin = dict[Hashable, Addend]


class _Followed(NamedTuple):
    """A followed value, which this keeps alive so that its id stays its own."""

    value: Any
    addends: _ByOrigin
    places: frozenset[str]


class Trace(TorchFunctionMode):
    """While entered, follows the calls that make scalars, with or without gradients.

    Args:
        keep_scores: Whether to keep the scores that a cross-entropy was given, for metrics.
        most: The most addends to keep apart. With 1, every scalar is one addend.

    Attributes:
        place: The modules that are running. Its owner sets it, to learn where values are made.
        ignored: The whole numbers that tensors were compared with.
    """

    def __init__(self, keep_scores: bool = False, most: int = MOST_ADDENDS) -> None:
        self.place: frozenset[str] = frozenset()
        self.scored: list[Scored] = []
        self.places_of_scores: frozenset[str] = frozenset()
        self.ignored: list[int] = []
        self._keep_scores, self._most = keep_scores, most
        self._sums: dict[int, _Followed] = {}
        # After a sum over the batch, a mean may be one over classes, whose size is no count.
        self._has_pooled = False
        self._of_pooled: set[Hashable] = set()

    def addends_of(self, value: Any) -> dict[str, Addend]:
        """Return the addends of a scalar, each under its call's name and a running number."""
        by_divisor: _ByOrigin = {}
        for key, addend in self._of(value).items():  # Chunks over one count make one mean.
            is_counted = addend.is_quotient and len(addend.counted) == 1 and addend.labels is None
            shared = is_counted and isinstance(addend.counted[0], Tensor)
            _merge(by_divisor, id(addend.counted[0]) if shared else key, addend)
        repeats: collections.Counter[str] = collections.Counter()
        keyed = {}
        for addend in by_divisor.values() or [Addend(value, "zeros")]:
            repeats[addend.call] += 1
            keyed[f"{addend.call} {repeats[addend.call]}"] = addend
        return keyed

    def count_of(self, value: Any) -> Any:
        """Return the divisor of a value that was seen to be one mean, or else None."""
        if (known := self._sums.get(id(value))) is None or known.addends.keys() & self._of_pooled:
            return None
        addend, *others = self.addends_of(value).values()
        return addend.divisor() if addend.call in _REDUCTIONS and not others else None

    def places_of(self, value: Any) -> frozenset[str]:
        """Return the modules in which the calls that made a scalar were made."""
        return self._sums[id(value)].places if id(value) in self._sums else frozenset()

    def on_host(self, tensor: Tensor) -> Tensor:
        """Return a tensor's value on the host if that takes no wait, and else the tensor."""
        return tensor

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        # An operator's overload, such as "mul.Tensor", shows here only under a dispatch mode.
        if name == "__get__" or "." in name or not args:
            return func(*args, **kwargs)
        operands = args
        if (name in _IN_PLACE or name == "__setitem__") and self._is_followed(args[0], args[-1]):
            operands = self._before_writing(args[0]), *args[1:]
        result = func(*args, **kwargs)
        if name == "__setitem__":
            if operands is not args and (id(args[2]) in self._sums or _is_scalar(args[2])):
                self._note(args[0], self._assigned(*operands), operands)
            else:
                self._sums.pop(id(args[0]), None)
        elif isinstance(result, Tensor):
            self._read(name.strip("_"), func, operands, kwargs, result)
        elif name in ("item", "__float__") and id(args[0]) in self._sums:
            self._note(result, self._of(args[0]), args)
        return result

    def _read(self, name: str, func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        if name in LOSSES:
            addends = self._loss(name, args, kwargs, result)
        elif not is_short(result):
            addends = None
        elif name in _ZEROS:
            addends = {}
        elif name in ("stack", "cat"):
            addends, args = self._gathered(args[0]), args[0]
        elif (addends := self._linear(name, func, args, kwargs, result)) is None:
            addends = None if result.ndim else self._new(result, name, args)
        if addends is not None:
            self._note(result, addends, args)
            return
        self._sums.pop(id(result), None)  # A call may have written to it.
        if name in ("ne", "eq") and type(args[-1]) is int and args[-1] not in self.ignored:
            self.ignored.append(args[-1])
        if name in ("mean", "sum") and (args[1:2] or (kwargs.get("dim"),))[0] == 0:
            self._has_pooled = True

    def _note(self, value: Any, addends: _ByOrigin, operands: Any) -> None:
        if len(addends) > self._most or (len(addends) == 1 and isinstance(value, Tensor)):
            addends = {next(iter(addends)): as_one(value, list(addends.values()))}
        places = self.place.union(*map(self.places_of, operands))
        self._sums[id(value)] = _Followed(value, addends, places)

    def _of(self, value: Any) -> _ByOrigin:
        if id(value) not in self._sums:
            return {id(value): Addend(value, UNSEEN)}
        addends = self._sums[id(value)].addends
        if len(addends) > 1 and isinstance(value, Tensor) and not value.requires_grad:
            return {key: each._replace(value=each.value.detach()) for key, each in addends.items()}
        return addends

    def _is_followed(self, target: Any, source: Any) -> bool:
        if not is_short(target):
            return False
        return not target.ndim or id(target) in self._sums or id(source) in self._sums

    def _before_writing(self, tensor: Tensor) -> Tensor:
        """Return a copy of a tensor that is about to change, and make that its addends' value."""
        copy = tensor.clone()
        if (known := self._sums.get(id(tensor))) is not None:
            for each in self._sums.values() if len(known.addends) == 1 else ():
                stale = [key for key, addend in each.addends.items() if addend.value is tensor]
                each.addends.update({key: each.addends[key]._replace(value=copy) for key in stale})
            self._sums[id(copy)] = known._replace(value=copy)
        return copy

    # The calls that start an addend.

    def _new(self, result: Tensor, name: str, args: Any = ()) -> _ByOrigin:
        """Return one addend. A function of a mean, such as `nan_to_num`, keeps its divisors."""
        addend, origin = Addend(result, name), object()
        if name == "mean":
            addend = Addend(result, name, (args[0].numel(),))
            if self._has_pooled:
                self._of_pooled.add(origin)
        elif name == "nanmean":
            addend = Addend(result, name, ((~args[0].isnan()).sum(),))
        else:
            inner = (a for arg in args if id(arg) in self._sums for a in self._of(arg).values())
            mean = next((a for a in inner if a.counted or a.numbers), addend)
            addend = mean._replace(value=result, call=name, is_dummy=False)
        return {origin: addend}

    def _loss(self, name: str, args: Any, kwargs: Any, result: Tensor) -> _ByOrigin | None:
        parameters = LOSSES[name]
        given = parameters | dict(zip(parameters, args, strict=False)) | kwargs
        target = given.get("target")
        if (ignored := ignored_class(given, target)) is not None:
            self.ignored += [ignored] if ignored not in self.ignored else []
            if self._keep_scores and "linear_weight" not in given:
                self.scored.append(Scored(args[0], given["target"], ignored))
                self.places_of_scores |= self.place
        if result.ndim:
            return None
        if ignored is not None and given.get("weight") is None:
            target = self.on_host(given["target"])
        count = denominator(given, args[0].shape, target)
        counted, labels = () if count is None else (count,), None if ignored is None else count
        return {object(): Addend(result, name, counted, labels=labels)}

    # The calls that are linear in the addends of their arguments.

    def _linear(self, name: str, func: Any, args: Any, kwargs: Any, result: Tensor) -> Any:
        """Return the addends of the result, or None if the call is not linear in any."""
        if name in _LINEAR and id(args[0]) in self._sums:
            # DDP may copy a model's loss within an autograd function. Gradients are off there, and
            # the copy joins the graph afterwards, so its addends must stay in the graph too.
            with torch.set_grad_enabled(torch.is_grad_enabled() or name == "clone"):
                return self._each(args[0], lambda value: func(value, *args[1:], **kwargs), result)
        if len(args) != 2 or kwargs.keys() - {"alpha"}:
            return None
        vectors = [arg for arg in args if getattr(arg, "ndim", 0)]
        if vectors and not any(id(vector) in self._sums for vector in vectors):
            return None  # They hold the batch's items, and no terms.
        if name in _SUMS:
            signs = {"sub": (1, -1), "rsub": (-1, 1)}.get(name, (1, 1))
            return self._added(args, (signs[0], signs[1] * kwargs.get("alpha", 1)), result)
        if name in _DIVISIONS and (id(args[0]) in self._sums or not vectors):
            return self._divided(args[0], args[1], result)
        if name in _PRODUCTS:
            return self._multiplied(torch.matmul if name in ("dot", "matmul") else torch.mul, args)
        return None

    def _each(self, tensor: Any, change: Callable[[Any], Any], result: Any = None) -> _ByOrigin:
        addends = self._of(tensor)
        if len(addends) == 1 and result is not None:
            return dict(addends)
        return {key: each._replace(value=change(each.value)) for key, each in addends.items()}

    def _added(self, args: Any, factors: tuple[Any, Any], result: Tensor) -> _ByOrigin | None:
        if result.ndim and not any(id(arg) in self._sums and self._of(arg) for arg in args):
            return None  # Zeros have been added to something else than terms.
        total: _ByOrigin = {}
        for arg, factor in zip(args, factors, strict=True):
            if isinstance(arg, Tensor):
                addends = self._of(arg)
            else:
                is_nothing = isinstance(arg, int | float) and not arg
                addends = (
                    {} if is_nothing else {"": Addend(torch.zeros_like(result) + arg, "number")}
                )
            for key, addend in addends.items():
                value = addend.value if factor == 1 else addend.value * factor
                _merge(total, key, addend._replace(value=_expanded(value, result)))
        return total

    def _multiplied(self, multiply: Any, args: Any) -> _ByOrigin:
        def rank(arg: Any) -> tuple[bool, ...]:
            addends = self._of(arg).values()
            has_mean = any(addend.counted or addend.numbers for addend in addends)
            return isinstance(arg, Tensor), has_mean, id(arg) in self._sums, len(addends) > 1

        # Either factor can be the weight of the other. The one with means in it is the loss.
        left, right = args
        if rank(left) >= rank(right):
            addends, weight = self._each(left, lambda value: multiply(value, right)), right
        else:
            addends, weight = self._each(right, lambda value: multiply(left, value)), left
        if isinstance(weight, int | float) and not weight:
            return {key: addend._replace(is_dummy=True) for key, addend in addends.items()}
        if _is_scalar(weight) and not weight.is_floating_point():  # A mean times a count.
            return {key: each._replace(counted=(), labels=None) for key, each in addends.items()}
        return addends

    def _divided(self, dividend: Any, divisor: Any, result: Tensor) -> _ByOrigin:
        addends = self._each(dividend, lambda value: value / divisor, result)
        if isinstance(divisor, Tensor) and divisor.numel() != 1:
            return addends
        divisor = self.on_host(divisor) if _is_scalar(divisor) else divisor
        counted, numbers = ((divisor,), ()) if isinstance(divisor, Tensor) else ((), (divisor,))
        return {
            key: each._replace(
                counted=each.counted + counted, numbers=each.numbers + numbers, is_quotient=True
            )
            for key, each in addends.items()
        }

    def _gathered(self, items: Any) -> _ByOrigin | None:
        """Return the addends of a stack, each with zeros in the places of the other items."""
        if not any(id(item) in self._sums for item in items):
            return None
        total: _ByOrigin = {}
        before, after = 0, sum(item.numel() for item in items)
        for item in items:
            after -= item.numel()
            for key, addend in self._of(item).items():
                value = F.pad(addend.value.reshape(-1), (before, after))
                _merge(total, key, addend._replace(value=value))
            before += item.numel()
        return total

    def _assigned(self, vector: Tensor, index: Any, item: Any) -> _ByOrigin:
        def written(into: Tensor, value: Any) -> Tensor:
            into[index] = value
            return into

        total = self._each(vector, lambda value: written(value.clone(), 0))
        for key, addend in self._of(item).items():
            value = written(torch.zeros_like(vector), addend.value)
            _merge(total, key, addend._replace(value=value))
        return total


def _merge(total: _ByOrigin, key: Hashable, addend: Addend) -> None:
    if (other := total.get(key)) is not None:
        fuller = max(other, addend, key=lambda each: len(each.counted + each.numbers))
        is_dummy = other.is_dummy and addend.is_dummy
        addend = fuller._replace(value=other.value + addend.value, is_dummy=is_dummy)
    total[key] = addend


def _expanded(value: Tensor, like: Tensor) -> Tensor:
    return value if value.ndim == like.ndim == 0 else value.expand_as(like)


def is_short(value: Any) -> bool:
    """Return whether a value is a scalar, or a vector that may hold the terms of a loss."""
    if not isinstance(value, Tensor) or value.ndim > 1 or value.layout != torch.strided:
        return False
    return not value.ndim or (type(value.shape[0]) is int and value.shape[0] <= MOST_ADDENDS)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.ndim
