"""The length of a run in steps of a scheduler, and whether a schedule fits it."""

import copy
import itertools
import math
import types
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from ppx_hooks._support.models import modules
from ppx_hooks._support.rng import GlobalGenerators
from ppx_hooks.extensions.training.schedules import with_inner_schedulers
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.triggers import IntervalTrigger, Trigger

_FEW = 10  # A schedule of so many steps suits epochs, even in a shorter trial run.
_MANY = 20_000  # No more steps than this are tried out.
_USUAL_EPOCHS = 100  # The length that a run without a limit is taken to have.


def steps_of_run(manager: ExtensionsManager, trigger: Trigger) -> int:
    """Return how often an interval fires in the whole run. Any other trigger counts as updates."""
    interval = trigger if isinstance(trigger, IntervalTrigger) else IntervalTrigger(1, "iteration")
    unit, budgets = interval.unit, manager.totals.limits
    # A budget of samples or tokens may end the run long before its last iteration.
    iterations = None if budgets else manager.total_iterations
    length: Any = {"epoch": _epochs_of(manager), "iteration": iterations, **budgets}.get(unit)
    if length is not None:
        return max(math.ceil(length / interval.period), 1)
    if budgets:
        other, limit = next(iter(budgets.items()))
        step = 10 ** max(int(math.log10(limit)) - 4, 0)
        cure = f"Give extend() a trigger in the unit of its limit, such as ({step}, {other!r})"
    elif unit in ("iteration", "epoch"):
        cure = "Give the Trainer max_iterations, or max_epochs and run() a train_len"
    else:
        cure = f"Give the Trainer a stop_trigger in {unit}s"
    raise ValueError(f"The schedule needs the run's number of {unit}s, which is not known. {cure}.")


def _epochs_of(manager: ExtensionsManager) -> float | None:
    iterations, per_epoch = manager.total_iterations, manager.iters_per_epoch
    return iterations / per_epoch if iterations and per_epoch else manager.max_epochs


def objection_to_epochs(scheduler: Any, manager: ExtensionsManager) -> str | None:
    """Step a copy of a scheduler, and say why a step each epoch looks wrong, if it does."""
    epochs, iterations = _epochs_of(manager), manager.total_iterations
    if epochs is None:
        epochs = _USUAL_EPOCHS if iterations is None else 1
    if iterations is not None and iterations < 2 * epochs:  # Both ways come to about the same.
        return None
    try:
        trial = _copy_without_weights(scheduler)
    except (TypeError, RuntimeError):
        return "cannot be copied, to see how long its schedule is"
    with warnings.catch_warnings(), GlobalGenerators().preserved():
        warnings.simplefilter("ignore")  # torch warns that the optimizer has made no step.
        return _objection(_rates_of(trial), math.ceil(epochs), iterations)


def _copy_without_weights(scheduler: Any) -> Any:
    optimizer = scheduler.optimizer
    held = (value for part in with_inner_schedulers(scheduler) for value in vars(part).values())
    shared = [*modules.parameters_of(optimizer), *(v for v in held if isinstance(v, nn.Module))]
    copies: dict[int, Any] = {id(value): value for value in shared}
    copies[id(optimizer)] = types.SimpleNamespace(
        param_groups=copy.deepcopy(optimizer.param_groups, copies),
        defaults=dict(getattr(optimizer, "defaults", {})),
        step=lambda: None,
    )
    return copy.deepcopy(scheduler, copies)


def _rates_of(scheduler: Any) -> Iterator[float]:
    """Yield the sum of the groups' rates after 0, 1, 2, ... steps."""
    while True:
        yield (total := sum(float(group["lr"]) for group in scheduler.optimizer.param_groups))
        try:
            scheduler.step()
        except Exception:  # The schedule is over. The run may never get this far.
            yield from itertools.repeat(total)


def _objection(trial: Iterator[float], epochs: int, iterations: int | None) -> str | None:
    # A schedule for the run's length changes slowly at first, so it gets twice that long.
    end, soon = max(epochs, _FEW), max(2 * epochs, _FEW)
    rates = list(itertools.islice(trial, soon + 2))
    if rates[end + 1] > rates[end] > rates[end - 1] >= max(rates[:end]):
        return "would never leave its warm-up"
    peaks = np.maximum.accumulate(rates[: soon + 1])
    if ((peaks > 0) & (rates[: soon + 1] <= 0.95 * peaks)).any():
        # It falls soon enough. With short epochs, so does a decay that is meant for iterations.
        if iterations is None or iterations > min(100 * epochs, _MANY):
            return None
        rates += itertools.islice(trial, int(1.15 * iterations) + 3)
        for step in range(max(math.ceil(0.85 * iterations), 2 * epochs + 1), len(rates) - 1):
            if step <= 1.15 * iterations + 1 and _decay_ends_at(rates, step):
                return f"would stop short of the {step} steps that its schedule lasts"
        return None
    later = itertools.chain(rates[end + 1 :], trial)
    steps = range(end + 1, min(iterations or _MANY, _MANY))
    changes = ((step, rate) for step, rate in zip(steps, later, strict=False) if rate != rates[end])
    step, rate = next(changes, (0, 0.0))
    if 0 < step <= soon + 1 and next(later) != rate:
        return "would hardly change the rate"
    # A single drop is taken for an epoch's if it is nearer to their number than to the iterations'.
    is_late = step > max(soon, math.sqrt(epochs * (iterations or 0)))
    return f"would wait for step {step} to change the rate" if is_late else None


def _decay_ends_at(rates: list[float], step: int) -> bool:
    """Return whether the rate is still high half-way to `step`, and falls from there up to it."""
    if not rates[step + 1] >= rates[step] < rates[step - 1] < rates[step - 2]:
        return False
    falls = (np.diff(rates[step // 2 : step + 1]) < 0).all()
    return bool(falls) and rates[step // 2] > 0.1 * max(rates[:step])
