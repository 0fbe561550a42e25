"""A step that is one function of the script."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from ppx_hooks.batches.structure import batch_size
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager import ExtensionsManager, StepResult
from ppx_hooks.step.counting.observer import unlike_samples
from ppx_hooks.step.counting.terms import SUMS, Expression, counts_of_means
from ppx_hooks.step.joining import addends_of, main_count
from ppx_hooks.step.own_backward import WeightedBackward

Step = Callable[[ExtensionsManager, Any], Mapping[str, Any] | None]
_NUMBERS = frozenset({float, int})
_NOTHING_ELSE = StepResult({})[1:]


class FunctionStep:
    """Gives ``step(manager, batch)`` the form that the loop calls.

    It is traced for as long as it returns a mean over something other than its samples.
    """

    accumulate = 1
    runs_own_code = True

    def __init__(self, function: Step, manager: ExtensionsManager) -> None:
        self._function, self._manager = function, manager
        self._is_traced = True
        self._loops: set[Hashable] = set()

    def run(self, batches: Sequence[Any], sizes: Sequence[Any]) -> StepResult | None:
        """Make one update."""
        if self._is_traced:
            return self._run_traced(batches[0], sizes[0])
        values = self._function(self._manager, batches[0])
        if values is None:
            return None
        reported = train_values(values)
        if "count" in values and (items := _own_count(reported, sizes[0])) is not None:
            return _counted(reported, items)
        # This spares the named tuple's own constructor, which is written in Python.
        return tuple.__new__(StepResult, (reported, *_NOTHING_ELSE))

    def _run_traced(self, batch: Any, size: int | None) -> StepResult | None:
        models, samples = self._manager.raw_models.values(), size or batch_size(batch)
        with WeightedBackward(samples, Ranks(), models, self._loops) as trace:
            values = self._function(self._manager, batch)
        # Compiled code would be compiled anew if it ran without the trace.
        self._is_traced = trace.compiled or size == 0
        if values is None:
            return None
        reported = train_values(values)
        items = _own_count(reported, size)
        if items is not None:
            return _counted(reported, items)
        if size == 0:
            return StepResult(reported)
        named = {f"train/{key}": value for key, value in values.items()}
        seen = Expression(trace, samples, self._loops, models, batch).terms_of_each(named)
        counts, addends = counts_of_means(seen), {}
        self._is_traced |= any(type(n) is not float or n != samples for n in counts.values())
        for key, terms in seen.items():
            own = {name: term.count for name, term in terms.items() if name != SUMS}
            if len(terms) > 1 and unlike_samples(own, batch, samples):
                counts[key], self._is_traced = main_count(terms, samples), True
                addends[key] = addends_of(terms, counts[key])
        return StepResult(reported, counts, addends=addends)


def _counted(reported: dict[str, Any], count: Any) -> StepResult:
    return StepResult(reported, {"train/loss": count}, count)


def _own_count(reported: dict[str, Any], size: int | None) -> Any:
    """Take out the count that a step has returned beside its loss. A filler counts as 0."""
    if "train/count" not in reported or "train/loss" not in reported:
        return None
    count = reported.pop("train/count")
    return 0 if size == 0 else count


def train_values(values: Any) -> dict[str, Any]:
    """Return what a step function returned as ``train/<key>``, without its graph."""
    if type(values) is not dict and not isinstance(values, Mapping):
        raise TypeError(
            f"The step function returned a {type(values).__name__}. It must return None or a "
            "mapping of scalars, such as {'loss': loss}."
        )
    reported = dict(zip(_train_keys(tuple(values)), values.values()))  # noqa: B905
    if not _NUMBERS.issuperset(map(type, values.values())):
        for key, value in reported.items():
            if getattr(value, "requires_grad", False):
                reported[key] = value.detach()
    return reported


@functools.lru_cache(maxsize=16)
def _train_keys(keys: tuple[Any, ...]) -> list[str]:
    return [f"train/{key}" for key in keys]
