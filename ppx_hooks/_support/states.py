"""The states of models and optimizers, saved and loaded however they are wrapped or sharded."""

import collections
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks._support import codec
from ppx_hooks._support.codec import rebuild
from ppx_hooks._support.modules import inner_name, laid_out_like, parameters_of, plain_name


def plain_state(model: nn.Module) -> dict[str, Any]:
    """Return a model's state with the keys of the plain, unwrapped model."""
    state: Any = model.state_dict()
    if not any(map(inner_name, model.modules())):
        return state  # type: ignore[no-any-return]
    plain: Any = collections.OrderedDict((plain_name(model, k), v) for k, v in state.items())
    plain._metadata = {plain_name(model, k): v for k, v in getattr(state, "_metadata", {}).items()}
    return plain  # type: ignore[no-any-return]


def plain_keys(weights: dict[str, Any], model: nn.Module | None) -> dict[str, Any]:
    """Drop what torch.compile and DDP have added to the keys of weights that others saved."""
    names = {key: key.replace("_orig_mod.", "") for key in weights}
    own = {} if model is None else plain_state(model)
    if not own.keys() & names.values():
        names = {key: name.removeprefix("module.") for key, name in names.items()}
    if all(key == name for key, name in names.items()):
        return weights
    return rebuild(weights, ((names[key], value) for key, value in weights.items()))


def materialize(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Give ppe's lazy layers their saved shapes. Until then they have no usable ``state_dict``."""
    for path, part in model.named_modules():
        lazy = *getattr(part, "lazy_parameter_names", ()), *getattr(part, "lazy_buffer_names", ())
        for name in lazy:
            own = getattr(part, name)
            value = saved.get(plain_name(model, f"{path}.{name}".lstrip(".")))
            if value is not None and own is not None and not own.numel():
                getattr(own, "materialize", own.resize_)(value.shape)


def differences(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, str]:
    """Say for each key that differs how `saved` fails to fit `model`."""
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


def list_differences(found: Mapping[str, str], most: int = 20) -> str:
    """Format `differences` for an error message."""
    lines = [f"\n  {key}: {how}" for key, how in itertools.islice(found.items(), most)]
    return "".join(lines) + (f"\n  and {len(found) - most} more" if len(found) > most else "")


def load_plain_state(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Load the keys that `saved` has into a model, however it is wrapped or sharded."""
    own: Any = model.state_dict()
    names = {key: plain_name(model, key) for key in own}
    state: Any = collections.OrderedDict(
        (key, laid_out_like(own[key], saved[name])) for key, name in names.items() if name in saved
    )
    # Without the notes of a version, modules would take the state for an old format.
    notes = getattr(saved, "_metadata", {})
    state._metadata = {
        key: notes.get(plain_name(model, key), note)
        for key, note in getattr(own, "_metadata", {}).items()
    }
    model.load_state_dict(state, strict=False)


def load_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Load an optimizer's state, sharded as its parameters are."""
    parameters = parameters_of(optimizer)
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    state = dict(saved["state"])
    for number, parameter in zip(numbers, parameters, strict=True):

        def fit(tensor: torch.Tensor, like: torch.Tensor = parameter) -> Any:
            # A copy, or training would change the caller's state. It gets the parameter's order in
            # memory, by which a fused optimizer pairs the two.
            if tensor.shape != like.shape or tensor.layout != torch.strided or not like.ndim:
                return tensor.clone()
            copy = torch.empty_like(like, dtype=tensor.dtype)
            return copy.copy_(laid_out_like(like, tensor))

        if number in state:
            state[number] = codec.map_tensors(state[number], fit)
    optimizer.load_state_dict({**saved, "state": state})
