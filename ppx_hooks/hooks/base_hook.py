"""BaseHook: a hook in the style of ColossalAI, with a method for each event."""

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ppx_hooks._support.events import EVENTS
from ppx_hooks._support.internals.ppe_core import PRIORITY_EDITOR
from ppx_hooks.batches.structure import map_batch
from ppx_hooks.hooks.methods import MethodHook
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.manager.entries import Call
from ppx_hooks.step.forward import Outputs, target_of


class BaseHook(MethodHook):
    """Override the methods that you need. The others cost nothing::

        class Shout(BaseHook):
            def after_train_iter(self, trainer, output, label, loss):
                print(trainer.iteration, float(loss))

        trainer.extend(Shout(priority=10))

    `trainer` is the Trainer, or the manager of a hand-written loop. Its `states` is a dict that
    hooks share and checkpoints hold. A method named after another event, such as
    ``on_exception(trainer)``, is called too.

    Args:
        priority: Small runs first. The manager, where high runs first, gets ``200 - priority``.
    """

    priority: float = 10

    def __init__(self, priority: float = 10) -> None:
        if isinstance(priority, bool) or not isinstance(priority, numbers.Real):
            raise TypeError(f"priority must be a number, not {priority!r}.")
        self.priority = priority

    def after_hook_is_attached(self, trainer: Any) -> None:
        """Run once, when the run starts and before anything else."""

    def before_train(self, trainer: Any) -> None:
        """Run before the first iteration of each process, after any checkpoint is restored."""

    def before_train_epoch(self, trainer: Any) -> None:
        """Run before an epoch's first iteration."""

    def before_train_iter(self, trainer: Any) -> None:
        """Run before each update."""

    def after_train_iter(self, trainer: Any, output: Any, label: Any, loss: Any) -> None:
        """Run after each update, with the model's output, the target and the loss."""

    def after_train_epoch(self, trainer: Any) -> None:
        """Run after an epoch's last update, before its evaluation."""

    def before_test(self, trainer: Any) -> None:
        """Run before an evaluation."""

    def before_test_epoch(self, trainer: Any) -> None:
        """Run before an evaluation's pass over its data."""

    def before_test_iter(self, trainer: Any) -> None:
        """Run before each batch of an evaluation."""

    def after_test_iter(self, trainer: Any, output: Any, label: Any, loss: Any) -> None:
        """Run after each batch of an evaluation, with its output, target and loss."""

    def after_test_epoch(self, trainer: Any) -> None:
        """Run after an evaluation's pass, when its means are in the manager's observation."""

    def after_test(self, trainer: Any) -> None:
        """Run after an evaluation."""

    def after_train(self, trainer: Any) -> None:
        """Run when the run ends without an error."""

    def init_runner_states(self, trainer: Any, key: Any, val: Any) -> None:
        """Set ``trainer.states[key]`` to `val`, unless it has a value, as after a resume."""
        states_of(trainer).setdefault(key, val)

    def as_extension(self) -> Any:
        extension = super().as_extension()
        extension.priority = PRIORITY_EDITOR - self.priority
        return extension

    def _listeners(self) -> dict[str, Call]:
        listeners: dict[str, Call] = {}
        for event in EVENTS:
            more = ("output", "label", "loss") if event in _RESULTS else ()
            if method := self._own(event, "trainer", *more):
                listeners[event] = functools.partial(_call, method, _RESULTS.get(event))
        attached = listeners.get("after_hook_is_attached", lambda manager: None)
        listeners["after_hook_is_attached"] = lambda m: (states_of(m), attached(m))
        return listeners


class Preset(BaseHook):
    """A hook whose work is done by one of `extensions`, with that trigger as its default."""

    def __init__(self, extension: Any, trigger: Any, priority: float) -> None:
        super().__init__(priority)
        self.extension, extension.trigger = extension, trigger

    def _extension(self) -> Any:
        return self.extension


def manager_of(trainer: Any) -> ExtensionsManager:
    """Return the manager behind the `trainer` that a hook's method receives."""
    return getattr(trainer, "manager", trainer)  # type: ignore[no-any-return]


class States(dict[Any, Any]):
    """``trainer.states``. A value that has a ``state_dict`` is saved by that."""

    def __init__(self) -> None:
        super().__init__()
        self._unclaimed: dict[Any, Any] = {}

    def __setitem__(self, key: Any, value: Any) -> None:
        # A hook may make its object in `before_train`, after the checkpoint has been loaded.
        if key in self._unclaimed and hasattr(value, "load_state_dict"):
            value.load_state_dict(self._unclaimed.pop(key))
        super().__setitem__(key, value)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def state_dict(self) -> dict[str, Any]:
        """Return the values, and in place of each that has a ``state_dict``, that state."""
        objects = {k: v.state_dict() for k, v in self.items() if hasattr(v, "state_dict")}
        values = {key: value for key, value in self.items() if key not in objects}
        return {"values": values, "objects": self._unclaimed | objects}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load what `state_dict` gave."""
        self._unclaimed = dict(state["objects"])
        for key, value in [*self.items(), *state["values"].items()]:
            own: Any = self.get(key)
            if own is not value and type(own) is type(value) and isinstance(own, list | dict | set):
                own.clear()  # In place: a hook may hold it too.
                (own.extend if isinstance(own, list) else own.update)(value)
            else:
                self[key] = value


def states_of(trainer: Any) -> States:
    """Return the run's `States`, which the first hook to ask for them creates."""
    manager = manager_of(trainer)
    if "hooks" not in manager.state_objects:
        owner: Any = manager.trainer or manager
        states = manager.state_objects["hooks"] = States()
        states.update(getattr(owner, "states", {}))
        owner.states = states
    return manager.state_objects["hooks"]  # type: ignore[no-any-return]


def _call(
    method: Callable[..., Any], results: Callable[[Any], Any] | None, manager: ExtensionsManager
) -> None:
    method(manager.trainer or manager, *(results(manager) if results else ()))


def _results(manager: ExtensionsManager) -> Outputs:
    outputs = manager.outputs
    if not isinstance(outputs, Outputs):  # A step function shows no output, but may give a loss.
        return Outputs(None, target_of(manager.batch), _loss_in(outputs))
    return outputs._replace(loss=_loss_in(outputs.output)) if outputs.loss is None else outputs


def _loss_in(values: Any) -> Any:
    return values.get("loss") if isinstance(values, Mapping) else None


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _train_results(manager: ExtensionsManager) -> list[Any]:
    output, label, loss = _results(manager)
    loss = manager.observation.get("train/loss", loss)  # That of all the micro-batches.
    # A hook that keeps one must not keep the graph.
    return [map_batch(output, _detached), _detached(label), _detached(loss)]


_RESULTS: dict[str, Callable[[Any], Any]] = {
    "after_train_iter": _train_results,
    "after_test_iter": _results,
}
