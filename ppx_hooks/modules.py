"""Models seen through their wrappers: torch.compile, DDP, DataParallel and FSDP."""

import collections
import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from pytorch_pfn_extras.nn.parallel import DistributedDataParallel as PpeDataParallel
from torch import Tensor, nn

from ppx_hooks.plain import rebuild

PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel, PpeDataParallel)


def without_parallel(name: str, model: nn.Module) -> nn.Module:
    """Return the model inside a data-parallel wrapper. This is the default `transform_model`."""
    return model.module if isinstance(model, PARALLEL) else model


def _inner_name(module: nn.Module) -> str | None:
    if isinstance(module, PARALLEL):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside all compile and data-parallel wrappers."""
    while name := _inner_name(model):
        model = getattr(model, name)
    return model


def plain_name(model: nn.Module, name: str) -> str:
    """Return the dotted `name` as it would be if no part of `model` were wrapped."""
    kept = []
    module: nn.Module | None = model
    for part in name.split("."):
        if module is None or part != _inner_name(module):
            kept.append(part)
        module = module._modules[part] if module is not None and part in module._modules else None
    return ".".join(kept)


def plain_state(model: nn.Module) -> dict[str, Any]:
    """Return a model's state with the keys of the plain, unwrapped model."""
    state: Any = model.state_dict()
    if not any(map(_inner_name, model.modules())):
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


def replicas(models: Iterable[nn.Module]) -> list[nn.parallel.DistributedDataParallel]:
    """List torch's DDP wrappers in the models."""
    parts = (part for model in models for part in model.modules())
    return [part for part in parts if isinstance(part, nn.parallel.DistributedDataParallel)]


@contextlib.contextmanager
def kept_local(models: Iterable[nn.Module]) -> Iterator[None]:
    """Keep DDP from sending its buffers in the block's calls, which some ranks may not make."""
    due = [wrapper for wrapper in replicas(models) if wrapper.require_forward_param_sync]
    for wrapper in due:
        wrapper.require_forward_param_sync = False
    try:
        yield
    finally:
        for wrapper in due:
            wrapper.require_forward_param_sync = True


def is_sharded(value: Any) -> bool:
    """Return whether `value` is a tensor that is spread over ranks."""
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and rarely needed.
    return module is not None and isinstance(value, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    """Return this rank's shard of a tensor, or all of one that is not sharded."""
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def laid_out_like(target: Any, value: Any) -> Any:
    """Return a saved tensor whole or sharded, as `target` is."""
    if not is_sharded(target):
        return value.full_tensor() if is_sharded(value) else value
    if is_sharded(value):
        return value.redistribute(target.device_mesh, target.placements)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.to(target.device), target.device_mesh, target.placements)


def sharded_units(models: Iterable[nn.Module]) -> list[Any]:
    """List the modules that FSDP shards."""
    modules = (module for model in models for module in model.modules())
    return [module for module in modules if hasattr(type(module), "set_requires_gradient_sync")]


def reshard(models: Iterable[nn.Module]) -> None:
    """Shard again the parameters that FSDP leaves whole after a forward pass with no backward."""
    for unit in sharded_units(models):
        unit.reshard()


def device_of(models: Iterable[nn.Module]) -> torch.device:
    """Return the device of the first parameter or buffer."""
    tensors = (t for model in models for t in itertools.chain(model.parameters(), model.buffers()))
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """List the parameters that an optimizer trains."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trains(optimizer: torch.optim.Optimizer, model: nn.Module) -> bool:
    """Return whether the optimizer holds any parameter of the model."""
    return not set(parameters_of(optimizer)).isdisjoint(model.parameters())


@contextlib.contextmanager
def in_mode(models: Iterable[nn.Module], training: bool) -> Iterator[None]:
    """Put models in train or eval mode, and give each submodule its own mode back afterwards."""
    models = list(models)
    modes = [(module, module.training) for model in models for module in model.modules()]
    try:
        for model in models:
            model.train(training)
        yield
    finally:
        # Parents come first. Going through train() serves modules that override it.
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)


@contextlib.contextmanager
def buffers_kept(models: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
    """Yield the models' buffers, and put their values back afterwards."""
    parts = (part for model in models for part in model.modules())
    places = [(part, *named) for part in parts for named in part.named_buffers(recurse=False)]
    values = [buffer.clone() for _, _, buffer in places]
    try:
        yield [buffer for _, _, buffer in places]
    finally:
        with torch.no_grad():
            for (part, name, buffer), value in zip(places, values, strict=True):
                buffer.copy_(value)
                if getattr(part, name) is not buffer:  # The block has replaced it.
                    setattr(part, name, buffer)
