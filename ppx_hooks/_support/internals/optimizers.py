"""Private parts of torch's optimizers and schedulers."""

from typing import Any

#: The attribute in which a scheduler notes that its optimizer has made a step. It is not saved.
OPTIMIZER_STEPPED = "_opt_called"
#: The keys of a scheduler's state that tell how far it has come, and are no settings.
SCHEDULER_PROGRESS = ("_schedulers", "_step_count", "_last_lr")


def inner_schedulers(scheduler: Any) -> list[Any]:
    """List the schedulers that a ``SequentialLR`` or a ``ChainedScheduler`` is made of."""
    return list(getattr(scheduler, "_schedulers", ()))


def takes_load_hooks(optimizer: Any) -> bool:
    """Return whether hooks can be registered. A subclass that skips torch's set-up has none."""
    return "_optimizer_load_state_dict_pre_hooks" in vars(optimizer)
