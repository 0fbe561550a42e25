"""The state of any object with a ``state_dict``, saved so that it comes back as it was."""

import functools
import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppx_hooks._support.models import modules
from ppx_hooks._support.serialization import codec, walk

_DEVICES = "__ppx_devices__"
_HELD = "__ppx_held__"
_RUN_DEVICE = "run"
_is_held = walk.marked(_HELD)


def is_scheduler(value: Any) -> bool:
    """Return whether `value` can be stepped, saved and loaded, and has an optimizer."""
    needs = ("step", "state_dict", "load_state_dict")
    return all(hasattr(type(value), name) for name in needs) and hasattr(value, "optimizer")


def capture(member: Any, home: torch.device) -> Any:
    """Return an object's state, with a note of each tensor's device. `home` is the run's."""
    state = state_of(member)
    try:
        tensors = codec.tensors_in(codec.encode(state))
    except TypeError:  # Encoding the whole run's state raises it again, and names the place.
        return state
    if all(tensor.is_cpu for tensor in tensors):
        return state
    # Another rank, or a later process, may have another index for the run's device.
    places = [_RUN_DEVICE if _is_home(t.device, home) else str(t.device) for t in tensors]
    return {_DEVICES: places, "state": state}


def restore(member: Any, saved: Any, home: torch.device) -> None:
    """Load a copy of what `capture` gave, with each tensor on its device."""
    has_places = isinstance(saved, Mapping) and _DEVICES in saved
    places = iter(saved[_DEVICES] if has_places else ())
    copies: dict[int, Tensor] = {}

    def place(tensor: Tensor) -> Tensor:
        device = _device(next(places, "cpu"), home)
        if id(tensor) not in copies:  # What was one tensor stays one.
            stays = modules.is_sharded(tensor) or tensor.is_meta or not has_places
            copies[id(tensor)] = tensor.clone() if stays else tensor.to(device, copy=True)
        return copies[id(tensor)]

    load(member, codec.transformed(saved["state"] if has_places else saved, place))


def _is_home(device: torch.device, home: torch.device) -> bool:
    return device.type == home.type != "cpu" and home.index in (None, device.index)


def _device(name: str, home: torch.device) -> torch.device:
    """Return the device of that name, or the run's if the run is now on another kind."""
    if name == _RUN_DEVICE or name.partition(":")[0] not in ("cpu", home.type):
        return home
    return torch.device(name)


def state_of(member: Any, holders: Sequence[Any] = ()) -> Any:
    """Return ``state_dict()``, in which each scheduler that it holds is replaced by its state."""
    return without_objects(member.state_dict(), [*holders, member], is_scheduler(member))


def without_objects(state: Any, holders: Sequence[Any], of_scheduler: bool) -> Any:
    """Put a mark in place of each object that `load` takes from the script, and not the file."""

    def is_object(value: Any) -> bool:
        # A scheduler's state is all its attributes, with its functions and its optimizer.
        is_built = inspect.isroutine(value) or isinstance(value, torch.optim.Optimizer)
        return is_scheduler(value) or (is_built and of_scheduler)

    def mark(_: walk.Place, value: Any) -> Any:
        has_state = is_scheduler(value) and not any(value is holder for holder in holders)
        return {_HELD: state_of(value, holders) if has_state else None}

    return walk.replaced(state, is_object, mark)


def load(member: Any, state: Any) -> None:
    """Load what `state_of` gave. Each held scheduler stays the script's own object."""
    if holds_objects(state):
        own = member.state_dict()
        state = walk.replaced(state, _is_held, lambda place, mark: _held(own, place, mark))
    member.load_state_dict(state)


def holds_objects(state: Any) -> bool:
    """Return whether a state from `state_of` stands for objects that the script must build."""
    return any(walk.leaves(state, _is_held))


def _held(own: Any, place: walk.Place, mark: dict[str, Any]) -> Any:
    """Return the object at `place` of the member's `own` state, with the saved state loaded."""
    try:
        held = functools.reduce(operator.getitem, place, own)
    except (LookupError, TypeError):
        held = None
    if held is None:
        raise ValueError(
            "The checkpoint has a scheduler inside another object's state, and the script's "
            "object holds none there. Build it before the run, or use another out_dir."
        )
    if _is_held(held):  # A member that has called `state_of` itself will call `load` too.
        return mark
    if mark[_HELD] is not None:
        load(held, mark[_HELD])
    return held
