"""A step that is one function of the script."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ppx_hooks.manager import ExtensionsManager, StepResult

Step = Callable[[ExtensionsManager, Any], Mapping[str, Any] | None]


class FunctionStep:
    """Gives ``step(manager, batch)`` the form that the loop calls."""

    accumulate = 1
    runs_own_code = True

    def __init__(self, function: Step, manager: ExtensionsManager) -> None:
        self._function, self._manager = function, manager

    def run(self, batches: Sequence[Any], sizes: Sequence[Any]) -> StepResult | None:
        """Make one update."""
        values = self._function(self._manager, batches[0])
        return None if values is None else StepResult(train_values(values))


def train_values(values: Any) -> dict[str, Any]:
    """Return what a step function returned as ``train/<key>``, without its graph."""
    if type(values) is not dict and not isinstance(values, Mapping):
        raise TypeError(
            f"The step function returned a {type(values).__name__}. It must return None or a "
            "mapping of scalars, such as {'loss': loss}."
        )
    return {
        f"train/{key}": value.detach() if getattr(value, "requires_grad", False) else value
        for key, value in values.items()
    }
