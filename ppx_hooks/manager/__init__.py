"""The manager: entries, their schedule, the state of a run, and the cut."""

from ppx_hooks.manager.entries import Entry
from ppx_hooks.manager.manager import ExtensionsManager

__all__ = ["Entry", "ExtensionsManager"]
