"""A model's state, saved and loaded however the model is wrapped or sharded."""

import collections
import contextlib
import copy
import inspect
import itertools
import weakref
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ppx_hooks._support.internals.modules import (
    COMPILED,
    buffer_slots,
    set_version_notes,
    version_notes,
)
from ppx_hooks._support.models import modules
from ppx_hooks._support.models.modules import laid_out_like, plain_name
from ppx_hooks._support.serialization import codec, walk

#: Objects whose ``forget(tensors)`` is called with the tensors that `load_new_weights` has set.
WEIGHT_FOLLOWERS: "weakref.WeakSet[Any]" = weakref.WeakSet()
_MOST_LISTED = 20


def plain_state(model: nn.Module) -> dict[str, Any]:
    """Return a model's state, with the keys that it has without compile and parallel wrappers."""
    state: dict[str, Any] = model.state_dict()
    for key, value in state.items():
        # Loading copies into the model's own tensors, which keep their classes.
        if isinstance(value, Tensor) and codec.is_thin_subclass(value):
            state[key] = value.as_subclass(Tensor)
    if not any(map(modules.inner_name, model.modules())):
        return state
    renamed = collections.OrderedDict((plain_name(model, k), v) for k, v in state.items())
    notes = version_notes(state) or {}
    set_version_notes(renamed, {plain_name(model, path): note for path, note in notes.items()})
    return renamed


def plain_keys(weights: dict[str, Any], model: nn.Module | None) -> dict[str, Any]:
    """Drop what torch.compile and DDP have added to the keys of weights that others saved."""
    names = {key: key.replace(f"{COMPILED}.", "") for key in weights}
    own = {} if model is None else plain_state(model)
    if not own.keys() & names.values():
        names = {key: name.removeprefix("module.") for key, name in names.items()}
    if all(key == name for key, name in names.items()):
        return weights
    return walk.rebuild(weights, ((names[key], value) for key, value in weights.items()))


def materialize(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Give the saved shapes to what waits for a first input: lazy layers, and empty buffers."""
    for path, part in model.named_modules():
        slots = buffer_slots(part)
        lazy = *getattr(part, "lazy_parameter_names", ()), *getattr(part, "lazy_buffer_names", ())
        for name in dict.fromkeys([*lazy, *slots]):
            own = getattr(part, name)
            value = saved.get(plain_name(model, f"{path}.{name}".lstrip(".")))
            if not isinstance(value, Tensor):
                continue
            if own is None:
                if name in slots:
                    setattr(part, name, value.to(modules.device_of([part, model]), copy=True))
            elif (name in lazy or not nn.parameter.is_lazy(own)) and not own.numel():
                getattr(own, "materialize", own.resize_)(value.shape)


def differences(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, str]:
    """Say for each key that differs how `saved` fails to fit `model`."""
    found = _mismatches(model, saved)
    parameters = {plain_name(model, k) for k, _ in model.named_parameters(remove_duplicate=False)}
    if any(key in saved and key not in parameters for key in found):
        # A module may resize or add its buffers as it loads, as quantization's observers do.
        # One that cannot be copied, as under FSDP, is taken to differ.
        with contextlib.suppress(RuntimeError, TypeError, AssertionError):
            trial = _copy_sharing_parameters(modules.unwrap(model))
            with contextlib.suppress(RuntimeError):  # What did not fit shows below.
                rest = ((key, value) for key, value in saved.items() if key not in parameters)
                load_plain_state(trial, walk.rebuild(dict(saved), rest))
            left = _mismatches(trial, saved)
            found = {key: how for key, how in found.items() if key in left}
    return found


def _mismatches(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, str]:
    own = plain_state(model)
    found = {key: "missing from the checkpoint" for key in own if key not in saved}
    for key, value in saved.items():
        if key not in own:
            found[key] = "not in the model"
        elif isinstance(value, Tensor) and isinstance(own[key], Tensor):
            lazy = nn.parameter.is_lazy(own[key])
            if not lazy and value.shape != own[key].shape:
                shapes = tuple(value.shape), tuple(own[key].shape)
                found[key] = "{} in the checkpoint, {} in the model".format(*shapes)
    return found


def _copy_sharing_parameters(model: nn.Module) -> nn.Module:
    attributes = (value for part in model.modules() for value in vars(part).values())
    shared = [*model.parameters(), *(value for value in attributes if isinstance(value, Tensor))]
    return copy.deepcopy(model, {id(tensor): tensor for tensor in shared})


def list_differences(found: Mapping[str, str]) -> str:
    """Format `differences` for an error message."""
    lines = [f"\n  {key}: {how}" for key, how in itertools.islice(found.items(), _MOST_LISTED)]
    return "".join(lines) + (f"\n  and {more} more" if (more := len(found) - len(lines)) else "")


def dtypes_differ(model: nn.Module, saved: Mapping[str, Any]) -> bool:
    """Return whether a parameter has another dtype than it was saved with."""
    return any(
        getattr(saved.get(plain_name(model, key)), "dtype", own.dtype) != own.dtype
        for key, own in model.named_parameters()
    )


def load_plain_state(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Load the keys that `saved` has into a model, however it is wrapped or sharded."""
    own = model.state_dict()
    keys = {plain_name(model, key): key for key in own}
    if unknown := saved.keys() - keys.keys():  # The module may add them as it loads.
        paths = {plain_name(model, path): path for path, _ in model.named_modules()}
        for name in unknown:
            path, _, attribute = name.rpartition(".")
            keys[name] = f"{paths.get(path, path)}.{attribute}".lstrip(".")
    state = collections.OrderedDict(
        (key, laid_out_like(own.get(key), saved[name]))
        for name, key in keys.items()
        if name in saved
    )
    for key, value in state.items():
        if getattr(own.get(key), "is_meta", False) and not getattr(value, "is_meta", True):
            raise ValueError(
                f"{key!r} is on the meta device, and has no memory to load into. Let the run load "
                "it once it has: with Distribute(init=path), or by a Checkpoint."
            )
    notes = version_notes(saved) or {}
    own_notes = (version_notes(own) or {}).items()
    set_version_notes(state, {p: notes.get(plain_name(model, p), note) for p, note in own_notes})
    if "strict" in inspect.signature(model.load_state_dict).parameters:
        model.load_state_dict(state, strict=False)
    else:  # The model's own method may be strict, so it gets its present values for the rest.
        state.update({key: value for key, value in own.items() if key not in state})
        model.load_state_dict(state)


def load_new_weights(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Load weights that do not continue the run, so that an average of the old ones is dropped."""
    load_plain_state(model, saved)
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    loaded = {tensor for key, tensor in named if plain_name(model, key) in saved}
    for follower in WEIGHT_FOLLOWERS:
        follower.forget(loaded)
