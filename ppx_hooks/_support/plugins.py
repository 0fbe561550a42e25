"""The places where higher layers plug into the core, which knows none of them.

The package's ``__init__`` hands over a function that fills them. It runs when the core first needs
them, because the package must load without torch for ``ppx status``.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

T = TypeVar("T")
State = Mapping[str, Any]

#: Functions that register the plug-ins. Each runs once.
loaders: list[Callable[[], None]] = []
#: Each is called with every new manager, and may extend it.
manager_setups: list[Callable[[Any], None]] = []
#: ``convert(manager, state)`` returns another library's state in our format, and ours as it is.
state_converters: list[Callable[[Any, State], State]] = []


def load() -> None:
    """Register the plug-ins, unless that has been done."""
    while loaders:
        loaders[0]()  # It stays in the list if it is interrupted, so the next call tries again.
        del loaders[0]


class Adaptable(Generic[T]):
    """Decorates a function of one object, for whose types a plug-in may `register` its own."""

    def __init__(self, default: Callable[[Any], T]) -> None:
        self._dispatcher = functools.singledispatch(default)
        self.register = self._dispatcher.register

    def __call__(self, given: Any) -> T:
        load()
        return self._dispatcher(given)
