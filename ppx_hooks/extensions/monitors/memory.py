"""Memory: what the process and its accelerator hold, now and at most."""

import resource
import sys

import psutil
import torch

from ppx_hooks._support.internals.ppe_core import PRIORITY_WRITER
from ppx_hooks._support.models import devices
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager

MIB = 2**20
_RUSAGE_UNIT = 1 if sys.platform == "darwin" else 1024


def measure(device: torch.device) -> dict[str, float]:
    """Return this process's memory in MiB. It does not wait for the device."""
    now = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RUSAGE_UNIT
    found: dict[str, int | None] = {"process": now, "process_peak": max(now, peak)}
    found["device"], found["device_peak"] = devices.memory(device)
    return {f"memory/{key}": value / MIB for key, value in found.items() if value is not None}


class Memory(StockExtension):
    """Puts the memory in use, in MiB, into every row of every log.

    The keys are ``memory/process`` and ``memory/process_peak``, the resident memory without loader
    workers, and on an accelerator ``memory/device`` and ``memory/device_peak``, the tensors there.
    A peak is the most since this process started.

    When its trigger fires it also reports them, for triggers and other extensions, and the ranks
    compare: a row has the most that any rank holds.
    """

    trigger = (1, "epoch")
    priority = PRIORITY_WRITER
    needs_all_ranks = True
    same_on_all_ranks = True

    def __init__(self) -> None:
        self._others: list[dict[str, float]] = []

    def initialize(self, manager: ExtensionsManager) -> None:
        manager.windows.gauges.append(lambda: _most([measure(manager.device), *self._others]))

    def __call__(self, manager: ExtensionsManager) -> None:
        manager.observation.update(self.compare(manager))

    def compare(self, manager: ExtensionsManager) -> dict[str, float]:
        """Measure on all ranks together, and return the most that any holds."""
        everyone = manager.ranks.exchange(self.name, measure(manager.device))
        self._others = [part for rank, part in enumerate(everyone) if rank != manager.ranks.rank]
        return _most(everyone)


def _most(parts: list[dict[str, float]]) -> dict[str, float]:
    return {key: max(part.get(key, 0) for part in parts) for key in parts[0]}
