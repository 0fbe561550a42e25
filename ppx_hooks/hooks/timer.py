"""MultiTimer: stopwatches by name."""

import contextlib
from collections.abc import Iterator
from time import perf_counter
from typing import Any


class MultiTimer:
    """Stopwatches by name, which `LogTimingByEpochHook` logs beside the parts of the run::

        with timer("augment"):
            images = augment(images)

    Attributes:
        seconds, counts: By name, the total time and the number of intervals in it.
    """

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.counts: dict[str, int] = {}
        self._started: dict[str, float] = {}

    def start(self, name: str) -> None:
        """Start an interval."""
        self._started[name] = perf_counter()

    def stop(self, name: str, keep_in_history: bool = True) -> float:
        """End an interval and return its seconds. Without `keep_in_history` it is not added."""
        if name not in self._started:
            raise ValueError(f"Timer {name!r} is not running. Call start({name!r}) first.")
        seconds = perf_counter() - self._started.pop(name)
        if keep_in_history:
            self.add(name, seconds)
        return seconds

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """Time a block."""
        self.start(name)
        try:
            yield
        finally:
            self.stop(name)

    def add(self, name: str, seconds: float, count: int = 1) -> None:
        """Add `count` intervals that were measured elsewhere, of `seconds` in all."""
        self.seconds[name] = self.seconds.get(name, 0.0) + seconds
        self.counts[name] = self.counts.get(name, 0) + count

    def mean(self, name: str) -> float:
        """Return the seconds of an average interval."""
        return self.seconds[name] / self.counts[name]

    def state_dict(self) -> dict[str, Any]:
        """Return the totals, and the seconds so far of the intervals that are running."""
        running = {name: perf_counter() - start for name, start in self._started.items()}
        return {"seconds": self.seconds, "counts": self.counts, "running": running}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from what `state_dict` gave."""
        self.seconds, self.counts = state["seconds"], state["counts"]
        self._started |= {name: perf_counter() - past for name, past in state["running"].items()}
