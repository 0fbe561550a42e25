"""Whether a schedule was written in epochs, told by stepping a copy of its scheduler."""

import copy
import itertools
import math
import types
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ppx_hooks._support.models import modules
from ppx_hooks._support.rng import GlobalGenerators
from ppx_hooks.extensions.training.schedules import parts_of

_FEW = 10  # A schedule of so many steps suits epochs, even in a shorter trial run.
_MANY = 20_000  # No more steps than this are tried out.
_USUAL_EPOCHS = 100


def objection_to_epochs(scheduler: Any, epochs: float | None, iterations: int | None) -> str | None:
    """Try a copy of a scheduler out, and say why a step each epoch looks wrong, if it does.

    `epochs` and `iterations` are the length of the run, as far as that is known.
    """
    if epochs is None:
        epochs = _USUAL_EPOCHS if iterations is None else 1
    if iterations is not None and iterations < 2 * epochs:
        return None
    try:
        twin = _twin(scheduler)
    except (TypeError, RuntimeError):
        return "cannot be copied, to see how long its schedule is"
    with warnings.catch_warnings(), GlobalGenerators().preserved():
        warnings.simplefilter("ignore")  # torch misses the optimizer's steps.
        return _objection(_Rates(twin), math.ceil(epochs), iterations)


def _twin(scheduler: Any) -> Any:
    """Copy a scheduler onto a stand-in for its optimizer, without copying any weights."""
    optimizer = scheduler.optimizer
    held = (value for part in parts_of(scheduler) for value in vars(part).values())
    shared = [*modules.parameters_of(optimizer), *(v for v in held if isinstance(v, nn.Module))]
    copies: dict[int, Any] = {id(value): value for value in shared}
    copies[id(optimizer)] = types.SimpleNamespace(
        param_groups=copy.deepcopy(optimizer.param_groups, copies),
        defaults=dict(getattr(optimizer, "defaults", {})),
        step=lambda: None,
    )
    return copy.deepcopy(scheduler, copies)


class _Rates:
    """The sum of the groups' rates after each number of steps, computed as it is needed."""

    def __init__(self, scheduler: Any) -> None:
        self._known: list[float] = []
        self._rest = self._run(scheduler)

    @staticmethod
    def _run(scheduler: Any) -> Iterator[float]:
        while True:
            rates: list[float | Tensor] = [g["lr"] for g in scheduler.optimizer.param_groups]
            yield (total := sum(map(float, rates)))
            try:
                scheduler.step()
            except Exception:  # The schedule is over. The run may never get this far.
                yield from itertools.repeat(total)

    def __getitem__(self, step: int) -> float:
        self._known += itertools.islice(self._rest, max(0, step + 1 - len(self._known)))
        return self._known[step]

    def changes_at(self, step: int) -> bool:
        return self[step] != self[step - 1]


def _objection(rates: _Rates, epochs: int, iterations: int | None) -> str | None:
    end = max(epochs, _FEW)
    if rates[end + 1] > rates[end] > rates[end - 1] >= max(rates[n] for n in range(end)):
        return "would never leave its warm-up"
    # A schedule for the run's length changes slowly at first, so a longer run's is allowed too.
    soon, peak = max(2 * epochs, _FEW), 0.0
    for step in range(soon + 1):
        peak = max(peak, rates[step])
        if rates[step] <= 0.95 * peak and peak:
            return _spans(rates, epochs, iterations)
    limit = min(iterations or _MANY, _MANY)
    first = next((n for n in range(end + 1, limit) if rates.changes_at(n)), None)
    if first is None:
        return None
    # A single drop is taken for an epoch's if it is nearer to their number than to the iterations'.
    between = soon if iterations is None else math.sqrt(epochs * iterations)
    if rates.changes_at(first + 1) and first <= soon + 1:
        return "would hardly change the rate"
    return f"would wait for step {first} to change the rate" if first > max(between, soon) else None


def _spans(rates: _Rates, epochs: int, iterations: int | None) -> str | None:
    """Object to a decay that ends where the run's iterations do. Only short epochs hide one."""
    if iterations is None or iterations > min(100 * epochs, _MANY):
        return None
    near = range(max(math.ceil(0.85 * iterations), 2 * epochs + 1), int(1.15 * iterations) + 2)
    for step in near:
        ends = rates[step + 1] >= rates[step] < rates[step - 1] < rates[step - 2]
        if ends and rates[step // 2] > 0.1 * max(rates[n] for n in range(step)):
            lowest = rates[step] <= min(rates[n] for n in range(step // 2, step))
            if lowest and all(rates[n] < rates[n - 1] for n in range(step // 2 + 1, step)):
                return f"would stop short of the {step} steps that its schedule lasts"
    return None
