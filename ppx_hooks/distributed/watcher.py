"""The one thread that notices a deadlock, a hang or a slow rank.

All ranks send their messages in one order, so the number that each has started tells who waits for
whom. A rank that is stuck cannot say so, and its channels to the others may be what is stuck. The
watchers therefore compare their numbers through torch's store.
"""

import collections
import contextlib
import itertools
import json
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ppx_hooks._support.internals import process_groups
from ppx_hooks.distributed.topology import SKIP_TOGETHER, Ranks

PERIOD = 1.0
_SAMPLES_A_PERIOD, _MOST_SAMPLES = 4, 256
_LOOKS_AT_A_STANDSTILL = 3
#: The watcher of each run that has one now.
WATCHERS: dict[Ranks, "Watcher"] = {}


class Watcher(contextlib.ExitStack):
    """Until it is closed, breaks a deadlock of the ranks with an error.

    Args:
        optimizers: Those that the script steps itself. Each tally then checks that all ranks have
            stepped them equally often.

    Attributes:
        period: The seconds between two looks.
        on_look: Called in the thread at each look.
        store: None for one process, and once the store's host has died.
    """

    def __init__(
        self, ranks: Ranks, models: Iterable[nn.Module], optimizers: Iterable[Optimizer] = ()
    ) -> None:
        super().__init__()
        self._ranks, self.period = ranks, PERIOD
        self.on_look: Callable[[], None] | None = None
        self.store = process_groups.store_of(ranks.group) if ranks.size > 1 else None
        # A loop that is never finalized must not keep the groups from being destroyed.
        self._groups = [
            (tuple(dist.get_process_group_ranks(group)), weakref.ref(group))
            for group in (process_groups.training_groups(models) if ranks.size > 1 else ())
        ]
        self._latest: collections.deque[Any] = collections.deque(maxlen=_LOOKS_AT_A_STANDSTILL)
        for optimizer in optimizers:
            with contextlib.suppress(AttributeError):  # A wrapper may take no hook.
                self.enter_context(optimizer.register_step_post_hook(self._stamp))
        self.restart_samples()
        self._is_closed = threading.Event()
        thread = threading.Thread(target=self._watch, name="ppx_hooks watcher", daemon=True)
        thread.start()
        WATCHERS[ranks] = self
        self.callback(WATCHERS.pop, ranks, None)
        self.callback(thread.join)
        self.callback(self._is_closed.set)

    def _stamp(self, *_: Any) -> None:
        self._ranks.stamp += 1

    def _watch(self) -> None:
        for number in itertools.count(1):
            gap = self.period / _SAMPLES_A_PERIOD
            if self._is_closed.wait(gap - (time.monotonic() - self._sampling[0]) % gap):
                return
            origin, before, samples = self._sampling
            moment = round((time.monotonic() - origin) / gap)
            samples[moment] = self.messages() - before
            samples.pop(moment - _MOST_SAMPLES, None)
            if number % _SAMPLES_A_PERIOD == 0:
                try:
                    self._break_deadlock()
                    if on_look := self.on_look:
                        on_look()
                except RuntimeError:  # torch would print a trace for each further try.
                    self.store = None

    # How far this rank has got.

    def _collectives(self) -> dict[tuple[int, ...], int]:
        """Return how many of the model's collectives this rank has started, by their ranks."""
        counts: dict[tuple[int, ...], int] = collections.Counter()
        for members, reference in self._groups:
            if (group := reference()) is not None:
                counts[members] += process_groups.collectives_started(group)
        return counts

    def messages(self) -> int:
        """Return how many of the messages that all ranks take part in this one has started."""
        return self._ranks.tallies + self._collectives().get(tuple(range(self._ranks.size)), 0)

    def samples(self) -> dict[int, int]:
        """Return the latest `messages`, by the number of the moment since `restart_samples`."""
        return self._sampling[2].copy()

    def restart_samples(self) -> None:
        """Count moments and messages from now. Ranks that do so together share their moments."""
        self._sampling: tuple[float, int, dict[int, int]] = time.monotonic(), self.messages(), {}

    # What the ranks tell each other.

    def post(self, topic: str, value: Any) -> None:
        """Replace this rank's JSON value under a topic."""
        assert self.store is not None
        self.store.set(f"{topic}/{self._ranks.rank}", json.dumps(value))

    def read(self, topic: str, ranks: Iterable[int]) -> list[Any]:
        """Return the values of some ranks, or nothing if one has not posted yet."""
        assert self.store is not None
        keys = [f"{topic}/{rank}" for rank in ranks]
        return list(map(json.loads, self.store.multi_get(keys))) if self.store.check(keys) else []

    def _break_deadlock(self) -> None:
        """Find a rank that is behind this one in its tallies, and ahead of it in its collectives.

        One of the two has then left a message out, however slow either is.
        """
        own, senders = self._ranks.rank, {self._ranks, self._ranks.data}
        tallies, collectives = now = sum(each.tallies for each in senders), self._collectives()
        self._latest.append(now)
        # Only in a standstill are the two counts sure to be of one moment.
        if self.store is None or self._latest.count(now) < _LOOKS_AT_A_STANDSTILL:
            return
        self.post("standstill", [tallies, {str(key): n for key, n in collectives.items()}])
        # However a group has split, some rank differs from a neighbour.
        for (members, count), side in itertools.product(collectives.items(), (1, -1)):
            other = members[(members.index(own) + side) % len(members)]
            for their_tallies, theirs in self.read("standstill", [other]):
                if tallies > their_tallies and count < theirs.get(str(members), 0):
                    for sender in senders:
                        sender.abort(_out_of_step(own, other))
                    return


def _out_of_step(own: int, other: int) -> str:
    return (
        f"The ranks are out of step: rank {other} waits inside the model, in a collective that "
        f"rank {own} has not joined. {SKIP_TOGETHER} If a forward pass may leave out some "
        "parameters, DDP needs find_unused_parameters=True, and under FSDP all ranks must run the "
        "same sharded modules."
    )
