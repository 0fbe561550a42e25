"""What torch does around an optimizer's step, which a compiled step must do as well.

Hooks can be registered but not listed, and a scheduler warns unless its wrapper has seen a step.
"""

import inspect
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ppx_hooks._support.internals.optimizers import OPTIMIZER_STEPPED

_GRADIENT_HOOKS = operator.attrgetter("_backward_hooks")
_ACCUMULATION_HOOKS = operator.attrgetter("_post_accumulate_grad_hooks")


def bare_step(optimizer: Optimizer) -> Callable[[Any], Any] | None:
    """Return the step of one of torch's optimizers without its wrappers, and None for others."""
    step = inspect.unwrap(type(optimizer).step)
    own = vars(optimizer).get("step")
    if own is not None:  # Only a scheduler may have wrapped it.
        inner = getattr(own, "__wrapped__", None)
        if not hasattr(own, "_wrapped_by_lr_sched") or inner is not type(optimizer).step:
            return None
    return step if type(optimizer).__module__.startswith("torch.optim.") else None


def has_hooks_before_step(optimizer: Optimizer) -> bool:
    """Return whether anything must run between the backward pass and the step."""
    return bool(optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks)


def have_gradient_hooks(parameters: Iterable[Tensor]) -> bool:
    """Return whether the backward pass must call a hook of any of the parameters."""
    return any(map(_GRADIENT_HOOKS, parameters)) or any(map(_ACCUMULATION_HOOKS, parameters))


def after_step(optimizer: Optimizer) -> None:
    """Tell schedulers and hooks that the optimizer has stepped."""
    setattr(optimizer, OPTIMIZER_STEPPED, True)
    if optimizer._optimizer_step_post_hooks or _global_optimizer_post_hooks:
        own = optimizer._optimizer_step_post_hooks
        for hook in (*own.values(), *_global_optimizer_post_hooks.values()):
            hook(optimizer, (optimizer,), {})
