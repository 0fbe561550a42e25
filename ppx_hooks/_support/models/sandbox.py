"""Runs models for a trial, and leaves them and the random state as they were."""

import collections
import contextlib
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ppx_hooks._support import rng
from ppx_hooks._support.internals.modules import own_tensors
from ppx_hooks._support.models import buffers, modes, modules

_CONTAINERS = frozenset(
    {dict, collections.OrderedDict, collections.defaultdict, collections.Counter}
    | {list, collections.deque}
)


class Sandbox:
    """Undoes what a block does to some models. One sandbox serves any number of blocks.

    It copies buffers, and no weights: a write in place to one of those stands.

    Args:
        owners: The models, and the objects that may hold state beside them, such as a loss.

    Attributes:
        modules, device: The modules among the owners, and where they are.
    """

    def __init__(self, owners: Iterable[Any]) -> None:
        self._owners = list(owners)
        self.modules = [owner for owner in self._owners if isinstance(owner, nn.Module)]
        self.device = modules.device_of(self.modules)

    @functools.cached_property
    def own_generators(self) -> dict[str, rng.Generator]:
        """Those that the owners hold."""
        found = (rng.owned_generators(owner, str(n)) for n, owner in enumerate(self._owners))
        return {path: generator for own in found for path, generator in own.items()}

    @functools.cached_property
    def generators(self) -> rng.GlobalGenerators:
        """All that a block may draw from."""
        return rng.GlobalGenerators(self.own_generators, self.device)

    @contextlib.contextmanager
    def undone(self, training: bool | None = None) -> Iterator[None]:
        """Leave no trace in buffers, attributes, modes, gradients and random state.

        The block begins without gradients, and in the mode `training` unless that is None.
        """
        modules.reshard(self.modules)
        held = [(p, p.grad) for model in self.modules for p in model.parameters()]
        with self.generators.preserved(), modes.in_mode(self.modules, training):
            try:
                for parameter, _ in held:
                    parameter.grad = None
                with self.models_kept():
                    yield
            finally:
                for parameter, gradient in held:
                    parameter.grad = gradient

    @contextlib.contextmanager
    def models_kept(self) -> Iterator[None]:
        """Leave no trace in buffers and attributes. Gradients and random draws stand."""
        parts = modules.submodules(self.modules)
        with contextlib.ExitStack() as stack:
            if self._has_fixed_parameters(parts):
                holders = (h for h in (*parts, *self._owners) if hasattr(h, "__dict__"))
                stack.enter_context(contents_kept([vars(holder) for holder in holders]))
                places = [(p, p.data) for p in filter(buffers.is_plain, self._weights(parts))]
                stack.callback(self._put_in_place, places)
            stack.enter_context(buffers.buffers_kept(self.modules))
            stack.callback(modules.reshard, self.modules)
            yield

    def _weights(self, parts: Sequence[nn.Module]) -> list[Any]:
        return [t for part in parts for t in own_tensors(part) if isinstance(t, nn.Parameter)]

    def _has_fixed_parameters(self, parts: Sequence[nn.Module]) -> bool:
        """Return False under FSDP and for lazy layers, whose passes replace their parameters."""
        return not (modules.sharded_units(self.modules) or any(map(modules.is_lazy, parts)))

    def _put_in_place(self, places: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
        """Undo each assignment to a parameter's ``data``, and return the tensors that are back."""
        moved = [(p, place) for p, place in places if _has_left(p, place)]
        for parameter, place in moved:
            parameter.data = place
        return [place for _, place in moved]


def _has_left(parameter: Tensor, place: Tensor) -> bool:
    return parameter.data_ptr() != place.data_ptr() or parameter.shape != place.shape


@contextlib.contextmanager
def contents_kept(tables: Sequence[Any]) -> Iterator[None]:
    """Put back what some dicts hold, and what the dicts and lists in them hold."""
    inner = [value for table in tables for value in table.values() if type(value) in _CONTAINERS]
    empty = [container for container in inner if not container]  # Each module has a dozen.
    filled = [(container, _contents(container)) for container in (*tables, *filter(None, inner))]
    try:
        yield
    finally:
        for container in filter(None, empty):
            container.clear()
        for container, items in filled:
            now = _contents(container)
            if len(now) != len(items) or not all(map(operator.is_, now, items)):
                _refill(container, items)


def _contents(container: Any) -> list[Any]:
    """List the items of a list, or the keys of a dict and then its values."""
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        container.extend(items)
