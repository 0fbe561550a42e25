"""Where the adapter for ppe, and ``ppx check``, plug into the layers below them.

Each is found by name when it is needed. Importing all of ppe takes longer than torch does.
"""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from ppx_hooks._support.internals import ppe_core

T = TypeVar("T")


class Adaptable(Generic[T]):
    """Decorates a function of one object, for whose types the adapter may `register` its own."""

    def __init__(self, default: Callable[[Any], T]) -> None:
        self._dispatcher = functools.singledispatch(default)
        self.register = self._dispatcher.register

    def __call__(self, given: Any) -> T:
        if ppe_core.imported():
            importlib.import_module("ppx_hooks.engine.registration")
        return self._dispatcher(given)


def upgrade(manager: Any, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a state that ppe has saved in our format, and any other as it is."""
    snapshots = importlib.import_module("ppx_hooks.engine.snapshots")
    upgraded: Mapping[str, Any] = snapshots.from_ppe_snapshot(manager, state)
    return upgraded


def director(folder: Any) -> Any:
    """Return the extension through which ``ppx check`` steers the rehearsal in `folder`."""
    return importlib.import_module("ppx_hooks.cli.rehearsal.director").Director(folder)
