"""How the processes of one run talk to each other."""

import math
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from ppx_hooks.distributed import launch, sums

T = TypeVar("T")
SKIP_TOGETHER = (
    "If only some ranks skip a step, have all decide together, as in "
    "`if manager.ranks.any('skip', is_bad): ...`, or leave it to extensions.Recover()."
)
_TOPICS, _STAMPS = 1 << 24, 1 << 16  # A code holds both, and their sum over the ranks is exact.


class AlarmError(RuntimeError):
    """Another rank has answered a tally with `Ranks.alarm`."""


class Tally:
    """A sum over the ranks that is under way in the background."""

    def __init__(self, ranks: "Ranks", topic: str, values: Sequence[float]) -> None:
        # Every message has one shape and starts with its topic. Ranks that take different paths
        # then meet in a message and get an error, where they would otherwise wait for ever.
        self._topic, self._size, self._count = topic, ranks.size, len(values)
        self._code = zlib.crc32(topic.encode()) % _TOPICS + ranks.stamp % _STAMPS * _TOPICS
        ranks.tallies += 1
        padding = [0.0] * (ranks.width - len(values))
        self._wait = ranks.summer.start([self._code, *values, *padding])

    def result(self) -> list[float]:
        """Wait for the sums."""
        code, *totals = self._wait()
        if code != self._code * self._size:
            raise self._error(code - self._code * self._size)
        return totals[: self._count]

    def _error(self, difference: float) -> RuntimeError:
        if difference == math.inf:
            return AlarmError(f"Stopping because another rank has failed before {self._topic!r}.")
        if not difference % _TOPICS:
            return RuntimeError(
                "The ranks are out of step: they have not all taken as many batches, or stepped "
                f"their optimizers as often. {SKIP_TOGETHER}"
            )
        return RuntimeError(
            f"The ranks are out of step: this one is at {self._topic!r} and another is not. "
            f"{SKIP_TOGETHER} Otherwise, register the same extensions on every rank, report a "
            "watched key on all of them, and keep calls that need every rank out of `if rank == 0`."
        )


class Ranks:
    """The processes of a run: one, until `extensions.Distribute` joins more.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.
        is_main: Whether this is rank 0, which writes the files.
        shard: Whether loaders need dividing among the ranks. None finds out for each loader.
        width: The most numbers in a `tally`.
        tallies: How many this rank has started.
        stamp: A count of what all ranks must do equally often. Each tally checks it.
    """

    def __init__(
        self,
        group: "dist.ProcessGroup | None" = None,
        shard: bool | str | None = None,
        data: "Ranks | None" = None,
        peers: "Ranks | None" = None,
    ) -> None:
        # torch holds the group until it is destroyed. If that did not end its threads, one could
        # still be letting go of a tensor when Python exits, which aborts the process.
        self._group = None if group is None else weakref.ref(group)
        self.shard = shard
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self.is_main = self.rank == 0
        self.width = 8
        self.tallies = self.stamp = 0
        self._data, self._peers = data, peers
        self._summer: sums.Summer | None = None
        self._shared_error: BaseException | None = None

    @property
    def data(self) -> "Ranks":
        """This rank's data-parallel group, whose members get different batches and join means.

        It is all ranks, unless several of them compute one model together.
        """
        return self._data or self

    @property
    def peers(self) -> "Ranks":
        """This rank's tensor peers, which get the same batches and compute one model together.

        It is this rank alone, unless the run's mesh has a tensor axis.
        """
        return self._peers or _ALONE

    @property
    def group(self) -> "dist.ProcessGroup":
        """The gloo group of several ranks."""
        group = None if self._group is None else self._group()
        if group is None:
            raise RuntimeError("The ranks cannot talk: their process group has been destroyed.")
        return group

    @property
    def summer(self) -> sums.Summer:
        """What carries the tallies. The ranks connect it at their first."""
        group = self.group
        if self._summer is None:
            self._summer = sums.connect(group, launch.timeout_seconds())
        return self._summer

    def tally(self, topic: str, values: Sequence[float] = ()) -> Tally:
        """Start summing up to `width` numbers over several ranks, and return at once."""
        return Tally(self, topic, values)

    def alarm(self) -> None:
        """Answer whichever tally the other ranks come to next, so that it raises `AlarmError`."""
        self.tallies += 1
        self.summer.start([math.inf, *[0.0] * self.width])()

    def exchange(self, topic: str, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. All ranks call it with the same `topic`."""
        if self.size == 1:
            return [value]
        self.tally(topic).result()
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def to_main(self, topic: str, value: T) -> list[T]:
        """As `exchange`, for values that are large: only rank 0 gets them, and the others none."""
        if self.size == 1:
            return [value]
        self.tally(topic).result()
        values: list[Any] = [None] * self.size if self.is_main else []
        main = dist.get_global_rank(self.group, 0)
        dist.gather_object(value, values or None, main, self.group)
        return values

    def from_main(self, topic: str, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        if self.size == 1:
            return value
        self.tally(topic).result()
        return self._broadcast(value, 0)

    def from_first(self, topic: str, give: Callable[[], T] | None) -> T:
        """Return on every rank what `give` returns on the first that has one."""
        first = self.exchange(topic, give is not None).index(True)
        value: Any = give() if give is not None and self.rank == first else None
        return value if self.size == 1 else self._broadcast(value, first)  # type: ignore[no-any-return]

    def _broadcast(self, value: T, source: int) -> T:
        values = [value]
        dist.broadcast_object_list(values, dist.get_global_rank(self.group, source), self.group)
        return values[0]

    def on_main(self, topic: str, function: Callable[[], T]) -> T:
        """Call `function` on rank 0. Every rank gets its result, or raises its error."""
        result, has_any = self._attempt(topic, function if self.is_main else lambda: None)
        return self._broadcast(result, 0) if has_any else result  # type: ignore[no-any-return]

    def on_each(self, topic: str, function: Callable[[], T]) -> list[T]:
        """Call `function` on every rank and return the results. If one raises, all do."""
        result, has_any = self._attempt(topic, function)
        return self.exchange(topic, result) if has_any else [result] * self.size

    def _attempt(self, topic: str, function: Callable[[], Any]) -> tuple[Any, bool]:
        """Return this rank's result, and whether any rank has one that the others must be sent."""
        if self.size == 1:
            return function(), False
        try:
            result = function()
        except BaseException as error:
            self.tally(topic, [1, 0]).result()
            cause = f"rank {dist.get_rank()} failed at {topic}: {error!r}"
            self.from_first(topic, lambda: cause)
            self._shared_error = error
            raise
        failures, results = self.tally(topic, [0, result is not None]).result()
        if failures:
            self._shared_error = RuntimeError(f"Stopping because {self.from_first(topic, None)}")
            raise self._shared_error
        return result, bool(results)

    def raised_on_all(self, error: BaseException) -> bool:
        """Return whether every rank is known to have raised together with this one's `error`."""
        # Tensor peers share an error first, and each then shares it with its data-parallel group.
        last = self.data if self.data.size > 1 else self.peers
        return self.size == 1 or error is self._shared_error or error is last._shared_error

    def any(self, topic: str, value: bool) -> bool:
        """Return whether `value` is true on any rank."""
        return bool(value if self.size == 1 else self.tally(topic, [value]).result()[0])


_ALONE = Ranks()
_EVERYONE: "weakref.WeakKeyDictionary[Any, Ranks]" = weakref.WeakKeyDictionary()


def everyone() -> Ranks:
    """Return the processes that the script has joined, for work outside a distributed run."""
    world = dist.group.WORLD
    if world not in _EVERYONE:  # A group holds its sockets and threads until the world ends.
        _EVERYONE[world] = Ranks(launch.host_group())
    return _EVERYONE[world]
