"""An evaluation as part of a run: its own batch and outputs, its events, and its interruption."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from ppx_hooks._support.events import TEST_EVENTS
from ppx_hooks._support.serialization import codec
from ppx_hooks.manager.parts import Parts

T = TypeVar("T")
_END: Any = object()


class Evaluation:
    """What `ExtensionsManager.evaluation` gives to an evaluator.

    Attributes:
        batch, outputs, count: What the manager shows under those names while it lasts.
        emit: Calls what listens to an event.
        has_batch_listeners: Whether anything listens to `before_test_iter` or `after_test_iter`.
        fetching: Whether it is waiting for its loader.
    """

    def __init__(self, parts: Parts, evaluator: Any) -> None:
        self.evaluator, self._interruption = evaluator, parts.interruption
        self.batch: Any = None
        self.outputs: Any = None
        self.count: Any = None
        self.fetching = False
        self.emit: Callable[[str], None] = parts.registry.emit
        listeners = parts.registry.listeners
        self.has_batch_listeners = any(listeners[f"{at}_test_iter"] for at in ("before", "after"))
        self._listener_states = _listener_states(parts) if parts.interruption.savers else []

    def interruptible(self, batches: Iterable[T]) -> Iterator[T]:
        """Yield the batches, and raise between two of them if the run is to be interrupted."""
        iterator, interruption = iter(batches), self._interruption
        while True:
            if interruption.requested is not None:
                interruption.raise_requested()
            self.fetching = True
            try:
                batch = next(iterator, _END)
            finally:
                self.fetching = False
            if batch is _END:
                return
            yield batch

    def undo(self) -> None:
        """Give the listeners their earlier states, because the evaluation will be made again."""
        for owner, state in self._listener_states:
            owner.load_state_dict(codec.decode(state))


def _listener_states(parts: Parts) -> list[tuple[Any, Any]]:
    if not any(parts.registry.listeners[event] for event in TEST_EVENTS):
        return []
    listening = [
        entry
        for entry in parts.registry.entries
        if not TEST_EVENTS.isdisjoint([*entry.methods, *entry.trigger.events])
    ]
    states = [(e, codec.map_tensors(codec.encode(e.state_dict()), torch.clone)) for e in listening]
    if not all(entry.same_on_all_ranks for entry in listening):
        # A hook may keep its state in one of these. Their tensors may be large, and are not copied.
        objects = parts.components.state_objects.values()
        return states + [(thing, codec.encode(thing.state_dict())) for thing in objects]
    return states
