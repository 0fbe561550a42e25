"""Check that the ranks' copies of a model stay the same."""

import itertools
import zlib
from collections.abc import Iterable, Mapping

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support.internals.process_groups import check_reduced
from ppx_hooks._support.models import buffers, layouts, modules
from ppx_hooks._support.serialization.digests import checksums
from ppx_hooks.distributed.topology import Ranks


def check_gradients_exchanged(wrappers: Iterable[nn.parallel.DistributedDataParallel]) -> None:
    """Raise now what DDP would at its next forward pass, since other ranks may be waiting."""
    for wrapper in wrappers:
        try:
            check_reduced(wrapper)
        except RuntimeError as error:
            raise RuntimeError(
                f"A backward pass has left out some parameters of {type(wrapper.module).__name__}, "
                "so DDP has not exchanged the gradients. If a batch may skip layers or experts, or "
                "a part has been frozen, give Distribute find_unused_parameters=True."
            ) from error


def compare(
    models: Mapping[str, nn.Module], optimizers: Mapping[str, Optimizer], ranks: Ranks, when: str
) -> None:
    """Raise on all ranks if two that hold the same part of a trained tensor differ in any bit."""
    tensors = _replicated(models, optimizers)
    parts = {name: modules.local_part(tensor.detach()) for name, tensor in tensors.items()}
    on_devices = {name: checksums(part) for name, part in parts.items() if part.numel()}
    own = {name: sums.tolist() for name, sums in on_devices.items()}
    # Tensor peers each compute the gradient of what they share, and may round it differently.
    place = _short([ranks.peers.rank, [_coordinates(tensor) for tensor in tensors.values()]])
    first_at: dict[int, tuple[int, int]] = {}
    for rank, (at, digest) in enumerate(ranks.exchange("the replicas", (place, _short(own)))):
        first, expected = first_at.setdefault(at, (rank, digest))
        if digest != expected:
            break
    else:
        return
    # Weights that are not finite have their own error, and Recover may heal them.
    if ranks.any("the replicas", not all(part.isfinite().all() for part in parts.values())):
        return
    one, other = (
        ranks.from_first("the replicas", own.copy if ranks.rank == giver else None)
        for giver in (first, rank)
    )
    names = [name for name in one | other if one.get(name) != other.get(name)]
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    raise RuntimeError(
        f"Ranks {first} and {rank} have different weights {when}: {names[0]}{more}. Either some "
        "gradients were not averaged, as when a loss makes backward passes of its own, or code has "
        "changed the weights on each rank apart, as an Embedding's max_norm does. If the replicas "
        "are meant to differ, or the machines round differently, give Distribute "
        "compare_replicas=False."
    )


def _replicated(
    models: Mapping[str, nn.Module], optimizers: Mapping[str, Optimizer]
) -> dict[str, Tensor]:
    """Return by name the trained tensors, without those that DDP was told to keep apart."""
    modules.reshard(models.values())
    apart: set[Tensor] = set()
    for wrapper in modules.replicas(models.values()):
        is_of_all = dist.get_world_size(wrapper.process_group) == dist.get_world_size()
        named = wrapper.module.named_parameters()
        apart.update(p for key, p in named if key in wrapper.parameters_to_ignore or not is_of_all)
    names: dict[Tensor, str] = {
        parameter: f"{modules.plain_name(model, key)} of model {name!r}"
        for name, model in models.items()
        for key, parameter in model.named_parameters()
    }
    of_optimizers = (
        (f"parameter {number} of optimizer {name!r}", parameter)
        for name, optimizer in optimizers.items()
        for number, parameter in enumerate(modules.parameters_of(optimizer))
    )
    trainable = ((name, parameter) for parameter, name in names.items() if parameter.requires_grad)
    return {
        names.get(parameter, name): parameter
        for name, parameter in itertools.chain(trainable, of_optimizers)
        if parameter not in apart and buffers.is_plain(modules.local_part(parameter.detach()))
    }


def _coordinates(tensor: Tensor) -> list[int]:
    """Return which part of a tensor this rank holds."""
    if not modules.is_sharded(tensor):
        return []
    own = tensor.device_mesh.get_coordinate()  # type: ignore[attr-defined]
    return [own[axis] for axis in layouts.cutting_axes(tensor)]


def _short(value: object) -> int:
    return zlib.crc32(repr(value).encode())
