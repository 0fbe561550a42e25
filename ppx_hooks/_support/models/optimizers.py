"""An optimizer's state, saved so that each value comes back with its type, dtype and device."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ppx_hooks._support.internals.optimizers import takes_load_hooks
from ppx_hooks._support.models import buffers, layouts, modes, modules
from ppx_hooks._support.serialization import codec

#: The keys of a group that choose an implementation, and are no hyperparameters.
IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")
# The key for what ``state_dict`` does not tell. It is left out when there is nothing to note.
_NOTES = "ppx_notes"


def optimizer_state(optimizer: Any) -> dict[str, Any]:
    """Return ``optimizer.state_dict()``, with the notes that `load_optimizer` needs."""
    state: dict[str, Any] = optimizer.state_dict()
    notes: dict[str, Any] = {}
    if modes.has_modes(optimizer):
        notes["mode"] = modes.mode_of(optimizer)
        notes["training_weights"] = modes.training_weights(optimizer)
    if any(not parameter.is_cpu for parameter in modules.parameters_of(optimizer)):
        notes["on_host"] = [
            (number, key)
            for number, key, value in _values(state.get("state", {}))
            if _is_on_host(value)
        ]
    return {**state, _NOTES: notes} if notes else state


def _values(state: Mapping[Any, Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Yield (parameter's number, key, value). What belongs to no parameter has the key None."""
    for number, own in state.items():
        for key, value in own.items() if isinstance(own, dict) else [(None, own)]:
            yield number, key, value


def _is_on_host(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_cpu
    found = codec.tensors_in(value)
    return bool(found) and all(tensor.is_cpu for tensor in found)


def set_hyperparameter(group: dict[str, Any], key: str, value: Any) -> None:
    """Set a group's value. A tensor stays the same object, which a compiled step may hold."""
    own = group.get(key)
    if isinstance(own, Tensor) and own.shape == getattr(value, "shape", ()):
        own.detach().copy_(torch.as_tensor(value, dtype=own.dtype))
    elif type(own) is tuple and any(isinstance(item, Tensor) for item in own):
        items = dict(enumerate(own))  # Adam's betas may be tensors.
        for number, item in enumerate(value):
            set_hyperparameter(items, number, item)  # type: ignore[arg-type]
        group[key] = tuple(items.values())
    else:
        group[key] = value


def copy_hyperparameters(groups: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a copy of each group's values, for `set_hyperparameters`."""
    left_out = ("params", "param_names", *IMPLEMENTATION)
    return [{k: deepcopy(v) for k, v in group.items() if k not in left_out} for group in groups]


def set_hyperparameters(groups: Iterable[dict[str, Any]], values: list[dict[str, Any]]) -> None:
    """Give the first groups copies of these values."""
    for group, own in zip(groups, values, strict=False):
        for key, value in own.items():
            set_hyperparameter(group, key, deepcopy(value))


def load_optimizer(
    optimizer: Any, saved: Mapping[str, Any], *, cast: bool = False, copy: bool = True
) -> None:
    """Load an optimizer's state, placed and sharded as its parameters are.

    Call it after the weights are loaded. With `cast`, the state takes the parameters' dtypes, as
    torch would have it: that is for a model whose dtype is no longer the saved one.
    Without `copy`, the optimizer takes over the tensors that fit, which nobody else may hold.
    """
    notes, parameters = saved.get(_NOTES, {}), modules.parameters_of(optimizer)
    state = {key: _copy(v) for key, v in saved.items() if key not in (_NOTES, "state")}
    groups = list(getattr(optimizer, "param_groups", ()))
    if groups and "state" in saved and "param_groups" in saved:
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        owners = dict(zip(numbers, parameters, strict=True))
        state["state"] = _placed(saved["state"], owners, notes.get("on_host"), copy)
        for group, own in zip(state["param_groups"], groups, strict=False):
            group.update({key: own[key] for key in IMPLEMENTATION if key in own})
    elif "state" in saved:
        state["state"] = _copy(saved["state"])
    with contextlib.ExitStack() as stack:
        for inner in () if cast else _torch_optimizers(optimizer):
            stack.enter_context(_without_casts(inner))
        optimizer.load_state_dict(state)
    _keep_groups(optimizer, groups)
    if "mode" in notes and modes.mode_of(optimizer) != notes["mode"]:
        with buffers.values_kept(parameters):  # They were loaded as they are in that mode.
            modes.set_mode(optimizer, notes["mode"])
    if modes.has_modes(optimizer):
        pairs = zip(notes.get("training_weights", ()), parameters, strict=False)
        modes.keep_training_weights(optimizer, [_fitted(p, p.device, copy, w) for w, p in pairs])


def _copy(value: Any) -> Any:
    return codec.transformed(value, torch.clone)


def _placed(
    state: Mapping[Any, Any], owners: dict[Any, Tensor], on_host: Any, copy: bool
) -> dict[Any, Any]:
    """Put the state on the parameters' devices, apart from what was saved from the host."""
    placed: dict[Any, Any] = {number: {} for number in state}
    first, stays = next(iter(owners.values()), torch.empty(0)), set(on_host or ())
    for number, key, value in _values(state):
        owner = owners.get(number, first)
        # Without notes, torch's rule holds: the step stays, and so does what has no parameter.
        hosted = (
            key == "step" or number not in owners if on_host is None else (number, key) in stays
        )
        device = torch.device("cpu") if hosted else owner.device
        fitted = codec.transformed(value, functools.partial(_fitted, owner, device, copy))
        if key is None:
            placed[number] = fitted
        else:
            placed[number][key] = fitted
    return placed


def _fitted(parameter: Tensor, device: torch.device, copy: bool, tensor: Tensor) -> Tensor:
    """Give a tensor the parameter's order in memory, by which a fused optimizer pairs them."""
    alike = tensor.shape == parameter.shape and tensor.layout == torch.strided and tensor.ndim
    if not alike or not (type(tensor) is Tensor or modules.is_sharded(tensor)):
        return tensor.to(device, copy=copy)
    sharded = modules.is_sharded(parameter) or modules.is_sharded(tensor)
    if not (copy or sharded) and tensor.stride() == parameter.stride():
        return tensor.to(device)
    if not copy and all(map(modules.is_sharded, (parameter, tensor))) and tensor.device == device:
        if layouts.are_alike(parameter, tensor):
            return tensor
    like = parameter if modules.is_sharded(parameter) else parameter.as_subclass(Tensor)
    fitted = torch.empty_like(like, dtype=tensor.dtype, device=device)
    return fitted.copy_(modules.laid_out_like(parameter, tensor))


def _torch_optimizers(optimizer: Any) -> list[Optimizer]:
    """List the optimizer and those that it wraps, as far as torch's own loading serves them."""
    held = [optimizer, *(v for v in vars(optimizer).values() if v is not optimizer)]
    return [inner for inner in held if isinstance(inner, Optimizer) and takes_load_hooks(inner)]


@contextlib.contextmanager
def _without_casts(optimizer: Optimizer) -> Iterator[None]:
    """Undo how torch's loading changes values: it casts tensors, and rebuilds any iterable.

    Hooks do it, so that a subclass's own ``load_state_dict`` still runs before and after them.
    """
    withheld: list[tuple[Tensor, Any, Any]] = []

    def withhold(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
        passed = dict(state["state"])
        for group, own in zip(state["param_groups"], optimizer.param_groups, strict=False):
            steps_on_device = own.get("fused") or own.get("capturable")
            for number, parameter in zip(group["params"], own["params"], strict=False):
                if isinstance(values := passed.get(number), dict):
                    # An optimizer may look at its tensors and numbers while it loads.
                    simple = Tensor | int | float | None
                    passed[number] = {
                        k: v if isinstance(v, simple) else None for k, v in values.items()
                    }
                    withheld.extend(
                        (parameter, key, value)
                        for key, value in values.items()
                        if not isinstance(value, int | float)
                        and not (key == "step" and steps_on_device)
                    )
        return {**state, "state": passed}

    def put_back(_: Optimizer) -> None:
        for parameter, key, value in withheld:
            optimizer.state[parameter][key] = value
        withheld.clear()

    with (
        optimizer.register_load_state_dict_pre_hook(withhold),
        optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
    ):
        yield


def _keep_groups(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    """Move the loaded values into the groups from before the load, which the script may hold."""
    for number, group in enumerate(groups):
        loaded = optimizer.param_groups[number]
        if loaded is not group:
            for key in group.keys() - loaded.keys():
                del group[key]
            for key, value in loaded.items():
                set_hyperparameter(group, key, value)
            optimizer.param_groups[number] = group
