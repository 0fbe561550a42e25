"""Find the writes of a constructor that leave no trace on the meta device.

A write through ``.data`` does not raise a tensor's version, and some of torch's initialisers return
at once there. The constructor has run before the model is handed over, so only its source shows
them. What is found here only makes a tensor count as unset, so that the run asks for its values.
"""

import ast
import inspect
import re
from collections.abc import Collection, Iterator
from types import FunctionType

from torch import nn

from ppx_hooks._support.objects.walk import names_in

_SKIP_META = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}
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
            targets_of[kind] = {target for f in functions for target in _targets(f)}
        for target in targets_of[kind]:
            names = [name for name, _ in module.named_parameters(path)]
            if target:
                names += (name for name, _ in module.named_buffers(path))
            found.update(name for name in names if not target or f".{name}".endswith(f".{target}"))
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
            names = set(names_in(function.__code__)).difference(stops)
            scopes = function.__globals__, *map(vars, kind.__mro__)
            waiting += (scope.get(name) for name in names for scope in scopes)
    return found


def _targets(function: FunctionType) -> Iterator[str]:
    """Yield how the names of the tensors that a function writes to end. "" stands for any."""
    if not _SKIP_META.isdisjoint(names := names_in(function.__code__)):
        yield ""
    try:
        source = inspect.getsource(function) if "data" in names else ""
        tree = ast.parse(f"if True:\n{source}" if source[:1].isspace() else source)  # A method.
    except (OSError, SyntaxError):  # Without its source, the function may write to anything.
        yield ""
        return
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    only_read = {node.value for node in attributes if node.attr in _READS}
    given = inspect.signature(function).parameters if function.__name__ == "__init__" else ()
    for node in attributes:
        if node.attr == "data" and node not in only_read:
            owner, *path = re.split(r"[^\w.]", ast.unparse(node.value))[-1].split(".")
            if path:  # Only under `self` is the path that of named_parameters.
                yield ".".join(path) if owner == "self" else path[-1]
            elif owner != "self" and owner not in given:  # Those are no tensors, but a config.
                yield ""
