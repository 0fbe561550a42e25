"""Private parts of torch's optimizers and schedulers."""

from typing import Any

from torch.autograd import profiler
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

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


_HOOK_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__


def step_quickly(optimizer: Any) -> None:
    """Do what ``optimizer.step()`` does, without torch's wrappers where they would do nothing.

    They label the step for the profiler, call the step hooks, and note the step for the
    schedulers. With no profiler and no hook, that is a tenth of a small model's update.
    """
    step, own = getattr(type(optimizer), "step", None), getattr(optimizer, "__dict__", {})
    patched = own.get("step")
    if (
        getattr(step, "__code__", None) is not _HOOK_WRAPPER
        or own.get("_optimizer_step_pre_hooks", True)
        or own.get("_optimizer_step_post_hooks", True)
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or profiler._is_profiler_enabled
        or (patched is not None and not _is_from_a_scheduler(patched, step))
    ):
        optimizer.step()
        return
    if patched is not None:
        own[OPTIMIZER_STEPPED] = True
    step.__wrapped__(optimizer)  # type: ignore[union-attr]


def _is_from_a_scheduler(patched: Any, step: Any) -> bool:
    return hasattr(patched, "_wrapped_by_lr_sched") and getattr(patched, "__wrapped__", 0) is step
