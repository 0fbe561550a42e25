"""Models seen through their wrappers: torch.compile, DDP, DataParallel and FSDP."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks._support.internals.modules import COMPILED, child, is_compile_wrapper, own_tensors
from ppx_hooks._support.models import layouts

_DETERMINED = "lazy_parmeters_determined"  # ppe spells it so.


def submodules(models: Iterable[nn.Module]) -> list[nn.Module]:
    """List the models and their modules, each once and parents first."""
    return list(dict.fromkeys(part for model in models for part in model.modules()))


def is_parallel(module: nn.Module) -> bool:
    """Return whether a module is a data-parallel wrapper, torch's or ppe's."""
    # A spawned loader worker imports this module, and would need seconds to import ppe.
    ppe = getattr(sys.modules.get("pytorch_pfn_extras.nn.parallel"), "DistributedDataParallel", ())
    return isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel, ppe))


def without_parallel(name: str, model: nn.Module) -> nn.Module:
    """Return the model inside a data-parallel wrapper. This is a Trainer's `transform_model`."""
    return model.get_submodule("module") if is_parallel(model) else model


def inner_name(module: nn.Module) -> str | None:
    """Return the attribute under which a wrapper holds its model. None for any other module."""
    if is_parallel(module):
        return "module"
    return COMPILED if is_compile_wrapper(module) else None


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside all compile and data-parallel wrappers."""
    while name := inner_name(model):
        model = getattr(model, name)
    return model


def plain_name(model: nn.Module, name: str) -> str:
    """Return the dotted `name` as it would be if no part of `model` were wrapped."""
    if "module." not in f"{name}." and COMPILED not in name:
        return name
    kept = []
    module: nn.Module | None = model
    for part in name.split("."):
        if module is None or part != inner_name(module):
            kept.append(part)
        module = None if module is None else child(module, part)
    return ".".join(kept)


def replicas(models: Iterable[nn.Module]) -> list[nn.parallel.DistributedDataParallel]:
    """List torch's DDP wrappers in the models."""
    kind = nn.parallel.DistributedDataParallel
    return [part for part in submodules(models) if isinstance(part, kind)]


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


def joined(value: Any) -> Any:
    """Return a sharded tensor whole, for which all ranks call this, and anything else as it is."""
    if not is_sharded(value):
        return value
    mesh, form = value.device_mesh, {"shape": value.shape, "stride": value.stride()}
    if value.device.type != mesh.device_type:
        # FSDP may keep shards on the host. Their own `to` would sum there, which NCCL refuses.
        shard = value.to_local().to(mesh.device_type)
        value = value.from_local(shard, mesh, value.placements, **form)
    return value.full_tensor()


def laid_out_like(target: Any, value: Any) -> Any:
    """Return a saved tensor whole or sharded, as `target` is. All ranks give the same one."""
    if not is_sharded(target):
        return joined(value)
    if is_sharded(value) and layouts.are_alike(target, value):
        return value
    return layouts.sharded_like(target, joined(value))


def sharded_units(models: Iterable[nn.Module]) -> list[Any]:
    """List the modules that FSDP shards, in the order in which they were registered."""
    models = list(models)
    fsdp = sys.modules.get("torch.distributed.fsdp")  # Slow to import, and rarely needed.
    if fsdp is None or not any(isinstance(part, fsdp.FSDPModule) for part in submodules(models)):
        return []
    return [
        part for model in models for part in model.modules() if isinstance(part, fsdp.FSDPModule)
    ]


def reshard(models: Iterable[nn.Module]) -> None:
    """Shard again the parameters that FSDP leaves whole after a forward pass with no backward."""
    for unit in sharded_units(models):
        unit.reshard()


def is_blank(model: nn.Module) -> bool:
    """Return whether any tensor of a model is on the meta device, and so has no values."""
    return any(tensor.is_meta for tensor in itertools.chain(model.parameters(), model.buffers()))


def is_lazy(module: nn.Module) -> bool:
    """Return whether a lazy layer of torch or of ppe still waits for its first input."""
    determined = True
    if hasattr(type(module), _DETERMINED) or _DETERMINED in vars(module):
        determined = getattr(module, _DETERMINED)
    return not determined or any(map(nn.parameter.is_lazy, own_tensors(module)))


def device_of(models: Iterable[nn.Module]) -> torch.device:
    """Return the device on which the first parameter or buffer is computed with."""
    tensors = (t for model in models for t in itertools.chain(model.parameters(), model.buffers()))
    first: Any = next(tensors, None)
    if is_sharded(first) and first.is_cpu:  # FSDP may keep shards on the host between their uses.
        return torch.device(first.device_mesh.device_type)
    return torch.device("cpu") if first is None else first.device


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """List the parameters that an optimizer trains. A wrapper without groups shows none."""
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def trains(optimizer: torch.optim.Optimizer, model: nn.Module) -> bool:
    """Return whether the optimizer holds any parameter of the model."""
    return not set(parameters_of(optimizer)).isdisjoint(model.parameters())
