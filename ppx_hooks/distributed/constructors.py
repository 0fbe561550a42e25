"""Find the writes of a constructor that leave no trace on the meta device.

A write through ``.data`` does not raise a tensor's version, and some of torch's initialisers return
at once there. Only the constructor's code shows them. What is found here is never acted out: the
tensor counts as unset, so that the run asks for its values.
"""

import dis
import inspect
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType

from torch import nn

_SKIP_META = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_READS = {"shape", "size", "dtype", "device", "numel", "clone", "new", "new_zeros", "new_ones"}


def untraced_writes(model: nn.Module, repeated: Collection[str]) -> set[str]:
    """Return the names of the tensors that the modules' constructors may have written to unseen.

    Args:
        repeated: The methods that the run calls again, so that their writes are not lost.
    """
    found: set[str] = set()
    targets_of: dict[type, set[str]] = {}
    for path, module in model.named_modules():
        if (kind := type(module)) not in targets_of:
            functions = _reached(kind, ["__init__"], repeated) - _reached(kind, repeated, ())
            targets_of[kind] = {target for f in functions for target in _targets(f.__code__)}
        for target in targets_of[kind]:
            tensors = [
                *module.named_parameters(path),
                *(module.named_buffers(path) if target else ()),
            ]
            found.update(n for n, _ in tensors if not target or f".{n}".endswith(f".{target}"))
    return found


def _reached(kind: type, methods: Collection[str], stops: Collection[str]) -> set[FunctionType]:
    """Return those methods and the functions that they name, in turn, other than torch's own."""
    found: set[FunctionType] = set()
    waiting = [vars(base).get(name) for name in methods for base in kind.__mro__]
    while waiting:
        member = waiting.pop()
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        function = inspect.unwrap(member) if isinstance(member, FunctionType) else None
        if not isinstance(function, FunctionType) or function in found:
            continue
        if (function.__module__ or "").partition(".")[0] != "torch":
            found.add(function)
            names = {name for code in _with_inner(function.__code__) for name in code.co_names}
            scopes = function.__globals__, *map(vars, kind.__mro__)
            waiting += (scope.get(name) for name in names.difference(stops) for scope in scopes)
    return found


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _targets(function: CodeType) -> Iterator[str]:
    """Yield how the names of the tensors that a function writes to end. "" stands for any."""
    given = function.co_varnames[: function.co_argcount + function.co_kwonlyargcount]
    no_tensors = {"self", *(given if function.co_name == "__init__" else ())}
    for code in _with_inner(function):
        if _SKIP_META.intersection(code.co_names):
            yield ""
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname not in (*_ATTRIBUTE_LOADS, "STORE_ATTR") or step.argval != "data":
                continue
            if steps[at + 1].opname in _ATTRIBUTE_LOADS and steps[at + 1].argval in _READS:
                continue
            start = next(
                n for n in range(at - 1, -1, -1) if steps[n].opname not in _ATTRIBUTE_LOADS
            )
            attributes = [load.argval for load in steps[start + 1 : at]]
            owner = steps[start].argval  # From Python 3.13 on, one step may load two variables.
            owner = owner[-1] if isinstance(owner, tuple) else owner
            if attributes:  # Only under `self` is the path that of named_parameters.
                yield ".".join(attributes) if owner == "self" else attributes[-1]
            elif owner not in no_tensors:
                yield ""
