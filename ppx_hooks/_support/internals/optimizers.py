"""Private parts of torch's optimizers and schedulers."""

from typing import Any

#: The attribute in which a scheduler notes that its optimizer has made a step. It is not saved.
OPTIMIZER_STEPPED = "_opt_called"


def inner_schedulers(scheduler: Any) -> list[Any]:
    """List the schedulers that a ``SequentialLR`` or a ``ChainedScheduler`` is made of."""
    return list(getattr(scheduler, "_schedulers", ()))
