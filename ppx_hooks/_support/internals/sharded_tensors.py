"""The private part of torch's distributed checkpoints."""

#: The private names that the pickled metadata of a distributed checkpoint holds. torch reads that
#: file with a plain unpickler, so a reader that runs no code has to know what to allow.
METADATA_GLOBALS = frozenset(
    {
        ("torch.serialization", "_get_layout"),
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    }
)
