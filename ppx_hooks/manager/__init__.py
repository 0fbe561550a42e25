"""The manager, and the parts behind it. Each part owns its state; `Parts` lists them."""

from ppx_hooks.manager.entries import Entry
from ppx_hooks.manager.manager import ExtensionsManager
from ppx_hooks.manager.update import StepResult

__all__ = ["Entry", "ExtensionsManager", "StepResult"]
