"""Packages whose public names are imported when they are first used."""

import ast
import importlib
import sys
from collections.abc import Callable
from typing import Any


def exports(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a ``__getattr__`` and a ``__dir__`` for the package of that name.

    They offer what it imports under ``if TYPE_CHECKING``, so type checkers and programs share one
    list of where each name lives.
    """
    module: Any = sys.modules[package]
    statements = ast.parse(module.__spec__.loader.get_source(package)).body
    block = next(node for node in statements if isinstance(node, ast.If)).body
    origins = {
        alias.asname or alias.name: (str(node.module), alias.name)
        for node in block
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
    }

    def get(name: str) -> Any:
        if name not in origins:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        origin, inner = origins[name]
        if origin == package:
            value = importlib.import_module(f"{package}.{inner}")
        else:
            value = getattr(importlib.import_module(origin), inner)
        setattr(module, name, value)  # The next use is a plain lookup.
        return value

    return get, lambda: sorted({*vars(module), *origins})
