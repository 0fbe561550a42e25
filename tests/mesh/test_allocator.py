"""Freed blocks go back to the system, although smaller ones were allocated after them."""

import platform

import pytest

from tests.support import run_python

SCRIPT = """
import sys, psutil
from ppx_hooks.distributed.allocator import return_large_blocks

if sys.argv[1] == "returned":
    return_large_blocks()
bytearray(2**24)  # Once it is freed, glibc by default takes blocks up to this size from its heap.
before = psutil.Process().memory_info().rss
pairs = [(bytearray(2**23), bytearray(2**19)) for _ in range(8)]
pairs = [small for _, small in pairs]
print((psutil.Process().memory_info().rss - before) / 2**26)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is told.")
def test_large_blocks_are_returned(monkeypatch):
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_", raising=False)
    kept, returned = (float(run_python("-c", SCRIPT, how).stdout) for how in ("kept", "returned"))
    assert returned < 0.25 and kept > 0.75
