"""How a model is run on a batch for its output alone."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ppx_hooks._support.models import modules
from ppx_hooks.batches.structure import fields_of
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.evaluation.sharded import FreeCalls
from ppx_hooks.step import forward
from ppx_hooks.step.handler import Handler

#: ``fn(model, batch)``, which takes the place of the forward pass.
Predict = Callable[[Any, Any], Any]


def own_function(
    fn: Predict, handler: Any, models: Mapping[str, nn.Module], ranks: Ranks
) -> Callable[[Any], Any]:
    """Return ``fn(model, batch)`` as a function of the batch, in the handler's precision."""
    run = _in_precision(handler, functools.partial(fn, _main_or_all(models)))
    if ranks.size > 1 and modules.sharded_units(models.values()):
        return functools.partial(FreeCalls(models.values(), ranks).call, run)
    return run


def forward_pass(handler: Any, models: Mapping[str, nn.Module]) -> Callable[[Any], Any]:
    """Return a function that gives the model's output for a batch, with a target or without."""
    model = _main_or_all(models)
    if isinstance(handler, Handler) and any(map(handler.overrides, ("forward", "eval_step"))):
        compute = handler.evaluating(models).compute
        return lambda batch: compute(batch).output
    if not isinstance(handler, Handler) or not isinstance(model, nn.Module):
        raise TypeError(
            "This Evaluator has a step function or several models, and so no forward pass of its "
            "own. Give predict() a function fn(model, batch)."
        )
    if handler.loss_fn is None:
        return _in_precision(handler, forward.caller(model, has_target=False))
    return _in_precision(handler, _without_target(model))


def _without_target(model: nn.Module) -> Callable[[Any], Any]:
    """Call a model on batches of ``(inputs, target)``, of which the target may be missing."""
    call, call_whole = forward.caller(model, True), forward.caller(model, False)
    parameters = inspect.signature(modules.unwrap(model).forward).parameters.values()
    needed = sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
    names = {parameter.name for parameter in parameters}

    def run(batch: Any) -> Any:
        if isinstance(batch, Mapping):
            if any(name in batch for name in forward.TARGET_NAMES):
                return call(forward.split(batch)[0])
            return call(next(iter(batch.values())) if len(batch) == 1 else batch)
        parts = batch if (fields := fields_of(batch)) is None else list(fields.values())
        if not isinstance(parts, list | tuple):
            return call(batch)
        is_named = len(parts) == 2 and isinstance(parts[0], Mapping) and names >= set(parts[0])
        if len(parts) <= max(needed, 1) and not is_named:
            return call_whole(parts)
        return call(forward.split(batch)[0])

    return run


def _main_or_all(models: Mapping[str, nn.Module]) -> Any:
    return next(iter(models.values())) if len(models) == 1 else models.get("main", models)


def _in_precision(handler: Any, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    if not isinstance(handler, Handler):
        return function

    def run(batch: Any) -> Any:
        with handler.autocast():
            return function(batch)

    return run
