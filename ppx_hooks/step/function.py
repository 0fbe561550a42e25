"""A step that is one function of the script."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ppx_hooks.batches.structure import batch_size, shallow_copy
from ppx_hooks.manager import ExtensionsManager, StepResult
from ppx_hooks.step.counting.counter import LossCounter, Setting
from ppx_hooks.step.counting.knowledge import Knowledge
from ppx_hooks.step.counting.terms import MAIN, Piece
from ppx_hooks.step.forward import Computation
from ppx_hooks.step.joining import addends_of

Step = Callable[[ExtensionsManager, Any], Mapping[str, Any] | None]


class StepCounter(LossCounter):
    """Counts the values of a step function, which cannot be run a second time."""

    spares_traces = True


class FunctionStep:
    """Gives ``step(manager, batch)`` the form that the loop calls.

    What its values are means over weights only the logs. Its backward passes are its own.
    """

    accumulate = 1
    runs_own_code = True

    def __init__(self, function: Step) -> None:
        self._function, self._knowledge = function, Knowledge()
        self._on_host: Any = None

    def attach(self, manager: ExtensionsManager) -> None:
        """Join a run whose models are on their device, before its checkpoint is restored."""
        optimizers = [
            o for o in manager.optimizers.values() if hasattr(o, "register_step_pre_hook")
        ]
        compute = functools.partial(self._function, manager)
        self._computation = Computation(compute, optimizers=optimizers)
        models = list(manager.raw_models.values())
        self._counter = StepCounter(Setting(models, manager.device, manager.say, self._knowledge))

    def receive(
        self, batches: Sequence[Any], on_host: Sequence[Any], sizes: Sequence[int | None]
    ) -> Sequence[Any]:
        """Note what the batch was before its move to the device, where reading it is a wait."""
        self._on_host = shallow_copy(on_host[0])
        return sizes

    def run(self, batches: Sequence[Any], sizes: Sequence[Any]) -> StepResult | None:
        """Make one update."""
        (batch,), (size,), on_host, self._on_host = batches, sizes, self._on_host, None
        piece = Piece(batch, batch_size(batch) if size is None else size, on_host)
        measured = self._counter.measure(self._computation, piece)
        if measured.result is None:
            return None
        reported = train_values(measured.result)
        if "train/count" in reported and "train/loss" in reported:
            count = reported.pop("train/count")
            count = 0 if size == 0 else count  # A filler counts for nothing.
            return StepResult(reported, {"train/loss": count}, count)
        if size == 0:
            return StepResult(reported)
        counts = {
            f"train/{k}" if k in measured.result else k: n for k, n in measured.counts.items()
        }
        if measured.loss is None or type(measured.result["loss"]) is tuple:
            return StepResult(reported, counts)
        counts["train/loss"] = measured.terms[MAIN].count
        addends = {"train/loss": own} if (own := addends_of(measured.terms)) else {}
        return StepResult(reported, counts, addends=addends)

    def state_dict(self) -> dict[str, Any]:
        """Return what has been learned of the step's values."""
        return {"losses": {MAIN: self._knowledge.state_dict()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from what `state_dict` gave."""
        self._knowledge.load_state_dict(state.get("losses", {}).get(MAIN, {}))


def train_values(values: Any) -> dict[str, Any]:
    """Return what a step function returned as ``train/<key>``, without its graph."""
    if not isinstance(values, Mapping):
        raise TypeError(
            f"The step function returned a {type(values).__name__}. It must return None or a "
            "mapping of scalars, such as {'loss': loss}."
        )
    return {
        f"train/{key}": value.detach() if getattr(value, "requires_grad", False) else value
        for key, value in values.items()
    }
