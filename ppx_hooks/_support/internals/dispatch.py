"""Shows each operation that torch runs, with the tensors that it writes to.

A dispatch mode has no public base class, and an operator's schema has no public name.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Operation(NamedTuple):
    """One call of an operator that is about to be made.

    Attributes:
        name: The operator's, as in "aten::mm".
        arguments: All that it is given, without the lists around them.
        written: The tensors among them that it will change.
        run: Makes the call.
    """

    name: str
    arguments: list[Any]
    written: list[Tensor]
    run: Callable[[], Any]


class Intercepting(TorchDispatchMode):
    """While entered, ``function(operation)`` takes the place of each operation, of both passes."""

    supports_higher_order_operators = True

    def __init__(self, function: Callable[[Operation], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._function = function

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A subclass then makes its operations on plain tensors.
        schema = getattr(func, "_schema", None)
        if schema is None:  # It is an operator that takes functions, such as flex_attention.
            return func(*args, **kwargs)
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        names = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        written = [leaf for leaf in tree_leaves(list(map(given.get, names))) if leaf is not None]
        return self._function(
            Operation(schema.name, tree_leaves(given), written, lambda: func(*args, **kwargs))
        )
