"""Private parts of torch's process groups and of DDP.

torch counts the collectives that a rank has started, for its flight recorder.
Ranks run the same collectives in the same order, so one that has started fewer is the one that
the others wait for. No public call tells that.
"""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn

from ppx_hooks._support.models import modules


def training_groups(models: Iterable[nn.Module]) -> list[Any]:
    """List the world's process group, and those over which the models are sharded."""
    parameters: Any = (p for model in models for p in model.parameters())
    meshes = {p.device_mesh: None for p in parameters if modules.is_sharded(p)}
    groups = [dist.group.WORLD, *(group for mesh in meshes for group in mesh.get_all_groups())]
    return list(dict.fromkeys(groups))


def collectives_started(group: Any) -> int:
    """Return the number of collectives that this rank has started in a group."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # MPI and other vendors' backends do not count them.
        return 0


def forget_forward_pass(wrapper: Any) -> None:
    """Have DDP expect no backward pass, and lay its buckets out anew after the next one.

    After a forward pass that is given up, it would send gradients even within ``no_sync``.
    """
    wrapper.reducer._reset_state()


def store_of(group: Any) -> Any:
    """Return the store through which a group's ranks met. torch 2.6 has no public call for it."""
    return dist.distributed_c10d._get_process_group_store(group)
