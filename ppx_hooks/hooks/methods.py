"""What all method-style hooks share: their methods become an extension's."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ppx_hooks._support.internals.ppe_core import Extension
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.entries import Call

# The methods that the base classes of these modules define are empty, and are never called.
_WITH_DEFAULTS = ("ppx_hooks.hooks.base_hook", "ppx_hooks.hooks.xpmir")


class MethodHook:
    """A hook that `extend` turns into an extension. With a ``state_dict``, it is saved too."""

    def _extension(self) -> Any:
        """Return the extension to add the methods to. A preset returns one of `extensions`."""
        return Extension()

    def _listeners(self) -> dict[str, Call]:
        """Return by event what to call with the manager."""
        return {}

    def as_extension(self) -> Any:
        """Return the extension that does this hook's work. `extend` calls this."""
        return self._as_extension

    @functools.cached_property
    def _as_extension(self) -> Any:
        extension = self._extension()
        extension.name = getattr(self, "name", None) or type(self).__name__
        if getattr(self, "needs_all_ranks", False):
            extension.needs_all_ranks = True
        if hasattr(self, "state_dict") and hasattr(self, "load_state_dict"):
            add_method(extension, "after_hook_is_attached", self._have_saved)
        for event, listener in self._listeners().items():
            add_method(extension, event, listener)
        return extension

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_as_extension"}

    def _have_saved(self, manager: ExtensionsManager) -> None:
        manager.state_objects[f"hooks/{manager.entry_of(self).name}"] = self

    def _own(self, name: str, *parameters: str) -> Callable[..., Any] | None:
        """Return the method of that name, unless it is missing or an empty default."""
        method = getattr(self, name, None)
        if not callable(method) or getattr(method, "__module__", None) in _WITH_DEFAULTS:
            return None
        try:
            inspect.signature(method).bind(*parameters)
        except TypeError:
            raise TypeError(
                f"{type(self).__name__}.{name} must take (self, {', '.join(parameters)})."
            ) from None
        return method  # type: ignore[no-any-return]


def add_method(extension: Any, event: str, listener: Call) -> None:
    """Have `extension` call `listener` at an event, after what it does there already."""
    earlier = getattr(extension, event, None)
    if earlier is None:
        setattr(extension, event, listener)
    else:
        setattr(extension, event, lambda manager: (earlier(manager), listener(manager)))
