"""How many items an update had, read between the update and the end of its tick."""

from ppx_hooks.manager import ExtensionsManager


def items_in_batch(manager: ExtensionsManager) -> float:
    """Return the items of `manager.batch`, which is the last micro-batch of the update."""
    handler = getattr(manager.trainer, "handler", None)
    if handler is not None and getattr(handler, "accumulate", 1) > 1:
        return float(handler.count(manager.batch))
    return manager.count
