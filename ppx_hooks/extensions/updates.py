"""How many items an update had, read between the update and the end of its tick."""

from ppx_hooks.data.batches import batch_size
from ppx_hooks.manager import ExtensionsManager


def items_in_update(manager: ExtensionsManager) -> float:
    """Return the items of the latest update on this rank, as the handler counts them."""
    if manager.counts:
        return manager.items
    return batch_size(manager.batch) if manager.count is None else manager.count


def items_in_batch(manager: ExtensionsManager) -> float:
    """Return the items of `manager.batch`, which is the last micro-batch of the update."""
    handler = getattr(manager.trainer, "handler", None)
    if handler is not None and getattr(handler, "accumulate", 1) > 1:
        return float(handler.count(manager.batch))
    return items_in_update(manager)
