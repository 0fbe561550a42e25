"""Packages whose public names are imported when they are first used."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any


def exports(
    package: str, origins: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a ``__getattr__`` and a ``__dir__`` for the package of that name.

    `origins` gives the module that defines each name. A submodule is its own origin.
    """
    module = sys.modules[package]

    def get(name: str) -> Any:
        if name not in origins:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        origin = importlib.import_module(origins[name])
        value = origin if origins[name] == f"{package}.{name}" else getattr(origin, name)
        setattr(module, name, value)  # The next use is a plain lookup.
        return value

    return get, lambda: sorted({*vars(module), *origins})
