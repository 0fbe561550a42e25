"""Private parts of torch's process groups, of gloo and of DDP."""

import contextlib
import datetime
import itertools
import os
from collections.abc import Iterable
from typing import Any

import torch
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
    """Return the number of collectives that this rank has started in a group.

    torch counts them for its flight recorder. No public call tells who waits for whom.
    """
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # MPI and other vendors' backends do not count them.
        return 0


def forget_forward_pass(wrapper: Any) -> None:
    """Have DDP expect no backward pass, and lay its buckets out anew after the next one.

    After a forward pass that is given up, it would send gradients even within ``no_sync``.
    """
    wrapper.reducer._reset_state()


def check_reduced(wrapper: Any) -> None:
    """Raise DDP's own error if a backward pass has ended without some of its gradients."""
    if torch._C._current_graph_task_id() == -1:  # Within a pass, they may still come.
        wrapper._check_reducer_finalized()


def disconnect(group: Any) -> None:
    """Close a gloo group's connections, so that its collectives fail on every rank.

    gloo's ``abort`` does nothing. But a receive that times out closes all connections of its
    network interface, which the tag selects.
    """
    interfaces = len(os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    others = set(range(group.size())) - {group.rank()}
    never_sent = [torch.empty(1, device="cpu")]
    for tag, other in itertools.product(range(interfaces), others):
        with contextlib.suppress(RuntimeError):
            group.recv(never_sent, other, tag).wait(datetime.timedelta(milliseconds=1))


def store_of(group: Any) -> Any:
    """Return the store through which a group's ranks met. torch 2.6 has no public call for it."""
    return dist.distributed_c10d._get_process_group_store(group)
