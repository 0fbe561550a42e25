"""Time that the tests' own processes can spare without checking any less."""

import atexit
import contextlib
import ctypes
import gc
import sys
from pathlib import Path

_HUGE_PAGE, _MADV_COLLAPSE = 2 << 20, 25


@contextlib.contextmanager
def importing():
    """Import libraries with the collector off, and prepare the process for many forks."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # A collection in a fork would copy every page that it shares.
        gc.set_threshold(20_000)
        gc.enable()
    _skip_torchs_diagnostics()
    if sys.platform == "linux":
        _use_huge_pages()


def _skip_torchs_diagnostics():
    import torch._dynamo.guards
    from torch.distributed.elastic.rendezvous import dynamic_rendezvous

    # After each compile, torch flushes the CPU's caches to time the guards for a log.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    atexit.unregister(torch._dynamo.utils.dump_compile_times)
    # torchrun labels each event with its caller, for which it searches all modules.
    dynamic_rendezvous.get_method_name = lambda depth=2: sys._getframe(depth).f_code.co_name
    # For each kind of device, a seed is queued with a formatted stack until that is first used.
    for kind in (torch.cuda, torch.xpu, torch.mtia):
        if not kind._is_compiled():  # Asking for a device would keep forks from using it.
            kind.manual_seed_all = lambda seed: None


def _use_huge_pages():
    """Halve the cost of a fork and of its exit, which copy and free an entry for every page.

    Linux before 6.1 refuses, and the forks are then only slower.
    """
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, access, _, _, _, *file = line.split()
        if access == "rw-p" and file in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in addresses.split("-"))
            for page in range(start + -start % _HUGE_PAGE, end - _HUGE_PAGE + 1, _HUGE_PAGE):
                madvise(page, _HUGE_PAGE, _MADV_COLLAPSE)
