"""Tests of an accelerator, which are the same for a simulated and a real one."""

import contextlib
import os
import warnings

import torch

DEVICE = os.environ.get("TEST_DEVICE")
if DEVICE == "sim":
    from tests.device import simulated

    simulated.install()
elif DEVICE:
    # Some of a GPU's kernels add in any order, and then no two runs are equal.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True, warn_only=True)


class Waits:
    """Lists the moments at which the host waits for the device, between `start` and `stop`."""

    def __init__(self):
        self._watch, self.found = contextlib.ExitStack(), []

    def start(self, manager=None):
        self._watch.enter_context(_simulated(self.found) if DEVICE == "sim" else _real(self.found))

    def stop(self, manager=None):
        self._watch.close()

    def __enter__(self):
        self.start()
        return self.found

    def __exit__(self, *_):
        self.stop()

    def between(self, trainer, first, last):
        """Watch a run from the end of one iteration to the end of another."""
        from ppx_hooks.triggers import ManualScheduleTrigger

        for name, call, at in (("watch", self.start, first), ("watched", self.stop, last)):
            trainer.extend(call, name, ManualScheduleTrigger([at], "iteration"), phase="last")
        return self.found


@contextlib.contextmanager
def _simulated(found):
    before = len(simulated.waits)
    yield
    found += simulated.waits[before:]


@contextlib.contextmanager
def _real(found):
    if DEVICE != "cuda":
        import pytest

        pytest.skip("Only CUDA tells when the host waits.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        yield
        torch.cuda.set_sync_debug_mode("default")
    found += [f"{w.filename}:{w.lineno}" for w in caught if "a synchronizing" in str(w.message)]
