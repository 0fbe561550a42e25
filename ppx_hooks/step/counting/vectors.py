"""Follows the scalars that a script puts into one vector, such as a loss for each task.

To a sum over that vector they would look like the items of a batch. So each operation on the
vector is noted as one operation for each of its elements.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ppx_hooks._support.internals.tensors import version

#: The calls that can make such a vector.
ASSEMBLING = frozenset({"stack", "cat", "concat", "hstack", "__setitem__"})
_LONGEST = 64  # A longer vector holds items, and following each would be slow.
_ARITHMETIC = frozenset({"add", "div", "mul", "neg", "sub"})
_PRODUCTS = frozenset({"dot", "inner", "matmul", "__matmul__"})


class _Trace(Protocol):
    def note(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None: ...
    def origin(self, value: Any) -> int: ...


class Vectors:
    """The vectors of scalars that a trace has seen.

    Attributes:
        known: By id, each vector, its version, and a scalar for each of its elements.
        scalars: The ids of the tensors of one element that stand for a scalar, and not a sample.
    """

    def __init__(self, trace: _Trace) -> None:
        self._trace = trace
        self.known: dict[int, tuple[Tensor, int, list[Tensor]]] = {}
        self.scalars: set[int] = set()

    def note_single(self, args: Any, result: Tensor) -> None:
        """Hear of a result with dimensions, which is a scalar if it was made of such alone."""
        tensors = (value for value in args if isinstance(value, Tensor))
        if result.numel() == 1 and all(map(self._is_scalars, tensors)):
            self.scalars.add(id(result))

    def follow(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
        """Take note of a call that has just been made. Return whether it needs no other note."""
        if name == "__setitem__":
            self._set(*args)
        elif name in ASSEMBLING:
            if args and _is_short(result) and all(map(self._is_scalars, args[0])):
                self._keep(result, [each for part in args[0] for each in self._elements(part)])
        elif vectors := [value for value in args if id(value) in self.known]:
            return self._use(name, args, kwargs, result, vectors[0])
        return False

    def _use(self, name: str, args: Any, kwargs: Any, result: Any, vector: Tensor) -> bool:
        if name == "unbind" or (name == "__getitem__" and type(args[1]) is int):
            elements = self._elements(vector)
            taken = zip(elements, result, strict=True) if name == "unbind" else None
            for element, view in taken or [(elements[args[1]], result)]:
                self._trace.note("clone", (element,), {}, view)
            return True
        if not isinstance(result, Tensor):
            return False
        if name in ("sum", "mean") and not result.ndim:
            self._trace.note("stack", (self._elements(vector),), {}, vector)
        elif not all(self._fits(value, vector) for value in args):
            return False
        elif name in _PRODUCTS and not result.ndim:
            products = args[0] * args[1]
            elements = self._each("mul", args, {}, products)
            self._trace.note("stack", (elements,), {}, products)
            self._trace.note("sum", (products,), {}, result)
            return True
        elif (
            result.shape == vector.shape
            and not name.endswith("_like")
            and "reduction" not in kwargs
        ):
            self._keep(result, self._each(name, args, kwargs, result))
        return False

    def _is_scalars(self, part: Tensor) -> bool:
        return not part.ndim or id(part) in self.scalars or id(part) in self.known

    def _fits(self, value: Any, vector: Tensor) -> bool:
        if not isinstance(value, Tensor) or self._is_scalars(value):
            return True
        return value.shape == vector.shape and not self._trace.origin(value)

    def _keep(self, vector: Tensor, elements: list[Tensor]) -> None:
        if len(elements) == len(vector):
            self.known[id(vector)] = vector, version(vector), elements

    def _elements(self, value: Tensor, is_written: bool = False) -> list[Tensor]:
        """Return a tensor's scalars. `is_written`: the call under way has changed it in place."""
        if id(value) not in self.known:
            return [value] if value.numel() == 1 else self._taken("select", [(value,)], value)
        _, seen, elements = self.known[id(value)]
        if version(value) != seen and not is_written:  # A view of it has been written to.
            elements = self._taken("overwritten", [(each, value) for each in elements], value)
            self._keep(value, elements)
        return elements

    def _each(self, name: str, args: Any, kwargs: Any, result: Tensor) -> list[Tensor]:
        columns = [
            self._elements(value, value is result) if isinstance(value, Tensor) else [value]
            for value in args
        ]
        rows = [tuple(column[n % len(column)] for column in columns) for n in range(len(result))]
        return self._taken(name, rows, result, kwargs)

    def _taken(
        self, name: str, rows: Sequence[Any], vector: Tensor, kwargs: Any = None
    ) -> list[Tensor]:
        """Return a vector's elements as new scalars, each noted as a call with its arguments."""
        elements = []
        for number, row in zip(range(len(vector)), itertools.cycle(rows)):
            if name.rstrip("_") in _ARITHMETIC and not kwargs:
                # A term with a graph of its own gets no NaN from one that is a mean over nothing.
                elements.append(getattr(torch, name.rstrip("_"))(*row).reshape(()))
            else:
                elements.append(vector[number].clone())
            self._trace.note(name, row, kwargs or {}, elements[-1])
        return elements

    def _set(self, vector: Tensor, index: Any, value: Any) -> None:
        is_scalar = isinstance(value, Tensor) and value.numel() == 1 and self._is_scalars(value)
        if type(index) is not int or not _is_short(vector) or not is_scalar:
            return
        if id(vector) in self.known or (
            self._trace.origin(value) and not self._trace.origin(vector)
        ):
            # In ``vector[0] *= 2`` the value is a view, which the next such line would change.
            elements, copy = list(self._elements(vector, is_written=True)), value.clone()
            self._trace.note("overwrite", (value,), {}, copy)
            self._trace.note("clone", (value,), {}, copy)
            elements[index] = copy
            self._keep(vector, elements)


def _is_short(tensor: Tensor) -> bool:
    return tensor.ndim == 1 and 1 < len(tensor) <= _LONGEST
