"""Have the host's allocator give back the memory that FSDP frees."""

import ctypes
import os
import platform

_M_MMAP_THRESHOLD, _LARGE = -3, 2**20  # From glibc's malloc.h, and in bytes.


def return_large_blocks() -> None:
    """Have glibc map each large block on its own, unless the user has chosen a size for that.

    It would otherwise cut the gathered layers out of its heap, where small tensors between them
    keep them from being reused. One update then takes several times the whole model on each rank.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE)
