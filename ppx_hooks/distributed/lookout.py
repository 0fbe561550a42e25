"""The one thread that looks at a run from outside, and the board on which ranks see each other.

A rank that is stuck cannot say so, and its channels to the others may be what is stuck. All that
notices a deadlock, a hang or a slow rank therefore runs here, and talks through torch's store.
"""

import dataclasses
import json
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from ppx_hooks._support.internals.process_groups import (
    collectives_started,
    store_of,
    training_groups,
)
from ppx_hooks.distributed.topology import Ranks


@dataclasses.dataclass(eq=False)
class _Job:
    look: Callable[[], None]
    period: float
    due: float


class _Lookout:
    """Its thread lives only while it has a job."""

    def __init__(self) -> None:
        self._jobs: list[_Job] = []
        self._changed = threading.Condition()

    def every(self, period: float, look: Callable[[], None]) -> Callable[[], None]:
        """Call `look` at each multiple of `period` seconds from now. Return what ends that."""
        job = _Job(look, period, time.monotonic() + period)
        with self._changed:
            if not self._jobs:
                self._jobs = []  # A thread that is just ending keeps its own, empty list.
                self._thread = threading.Thread(
                    target=self._work, args=[self._jobs], name="ppx_hooks lookout", daemon=True
                )
                self._thread.start()
            self._jobs.append(job)
            self._changed.notify_all()
        return lambda: self._cancel(job)

    def _cancel(self, job: _Job) -> None:
        with self._changed:
            self._jobs.remove(job)
            self._changed.notify_all()
            ending = None if self._jobs else self._thread
        if ending is not None:
            ending.join()

    def _work(self, jobs: list[_Job]) -> None:
        with self._changed:
            while jobs:
                job = min(jobs, key=lambda each: each.due)
                if (late := time.monotonic() - job.due) < 0:
                    self._changed.wait(-late)
                    continue
                job.look()
                job.due += job.period * ((time.monotonic() - job.due) // job.period + 1)


every = _Lookout().every


class Board:
    """How far this rank has got, and a place under `topic` where each rank posts a JSON value.

    Ranks send their messages in one order, so the one that has started the fewest is the one that
    the others wait for. The store raises RuntimeError once its host has ended.
    """

    def __init__(self, topic: str, ranks: Ranks, models: Iterable[nn.Module]) -> None:
        self._topic, self._ranks = topic, ranks
        self.store = store_of(ranks.group)
        # A loop that is never finalized must not keep the groups from being destroyed.
        self._groups = {
            (group.group_name, *dist.get_process_group_ranks(group)): weakref.ref(group)
            for group in training_groups(models)
        }

    def collectives(self) -> dict[tuple[int, ...], int]:
        """Return how many of the model's collectives this rank has started, by their ranks."""
        counts: dict[tuple[int, ...], int] = {}
        for key, reference in self._groups.items():
            if (group := reference()) is not None:
                counts[key[1:]] = counts.get(key[1:], 0) + collectives_started(group)
        return counts

    def messages(self) -> int:
        """Return how many of the messages that all ranks take part in this one has started."""
        return self._ranks.tallies + self.collectives().get(tuple(range(self._ranks.size)), 0)

    def post(self, value: Any) -> None:
        """Replace this rank's value."""
        self.store.set(f"{self._topic}/{self._ranks.rank}", json.dumps(value))

    def read(self, ranks: Sequence[int]) -> list[Any] | None:
        """Return the values of these ranks, or None if one has not posted yet."""
        keys = [f"{self._topic}/{rank}" for rank in ranks]
        return list(map(json.loads, self.store.multi_get(keys))) if self.store.check(keys) else None
