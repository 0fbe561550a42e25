"""The private parts of torch's sharded tensors and distributed checkpoints."""

import datetime
from typing import Any

import torch
from torch import Tensor

#: The private names that the pickled metadata of a distributed checkpoint holds. torch reads that
#: file with a plain unpickler, so a reader that runs no code has to know what to allow.
METADATA_GLOBALS = frozenset(
    {
        ("torch.serialization", "_get_layout"),
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    }
)


def with_shard(like: Any, shard: Tensor) -> Any:
    """Return a DTensor that is laid out as `like`, around a shard in host memory.

    The public ``DTensor.from_local`` would move the shard back to the mesh's device.
    """
    return type(like)(shard, like._spec, requires_grad=False)


def is_strided(placement: Any) -> bool:
    """Return whether a placement divides what a later axis of the mesh has divided already.

    FSDP places a parameter so after tensor parallelism, and the class of that is private.
    """
    return getattr(placement, "split_factor", 1) > 1


def set_timeout(group: Any, timeout: datetime.timedelta) -> None:
    """Change how long a process group waits. A device mesh makes its own with torch's default."""
    torch.distributed.distributed_c10d._set_pg_timeout(timeout, group)
