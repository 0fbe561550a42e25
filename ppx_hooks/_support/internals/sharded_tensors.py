"""The private parts of torch's sharded tensors and distributed checkpoints."""

from typing import Any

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
