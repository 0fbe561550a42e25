"""How the processes of one run talk to each other."""

import contextlib
import datetime
import math
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ppx_hooks._support.internals.process_groups import disconnect
from ppx_hooks.distributed import launch

T = TypeVar("T")
SKIP_TOGETHER = (
    "If only some ranks skip a step, have all decide together, as in "
    "`if manager.ranks.any('skip', is_bad): ...`, or leave it to extensions.Recover()."
)
_BETWEEN_CHECKS = datetime.timedelta(seconds=1)
_BEFORE_LEAVING = datetime.timedelta(seconds=3)


class OutOfStepError(RuntimeError):
    """The ranks have taken different paths, so that a message can never be answered."""


class AlarmError(RuntimeError):
    """Another rank has answered a tally with `Ranks.alarm`."""


class Tally:
    """A sum over the ranks that is under way in the background. All ranks get the same bits.

    Every tally has one shape and starts with its topic. Ranks that take different paths then meet
    in a tally and get an error, where they would otherwise wait for ever.
    """

    def __init__(self, ranks: "Ranks", topic: str, values: Sequence[float]) -> None:
        self._ranks, self._topic, self._count = ranks, topic, len(values)
        self._header = [zlib.crc32(topic.encode()), ranks.stamp]
        row = [*self._header, *values, *[0.0] * (ranks.width - len(values))]
        sent = torch.tensor(row, dtype=torch.float64, device="cpu").repeat(ranks.size, 1)
        self._rows = torch.empty_like(sent)
        # This takes one hop. gloo's all-reduce would go twice round a ring of all ranks.
        self._work: Any = dist.all_to_all_single(self._rows, sent, group=ranks.group, async_op=True)

    @property
    def is_done(self) -> bool:
        """Whether `result` would not wait."""
        return bool(self._work.is_completed())

    def ends_within(self, time: datetime.timedelta) -> bool:
        """Wait for at most that long, and return `is_done`."""
        with contextlib.suppress(RuntimeError):  # The time is up, or `result` will raise it.
            self._work.wait(time)
        return self.is_done

    def result(self) -> list[float]:
        """Wait for the sums."""
        while not self.ends_within(_BETWEEN_CHECKS):
            for check in list(self._ranks.checks):
                check()
        try:
            self._work.wait()
        except RuntimeError as error:
            raise RuntimeError(
                f"Another rank has not answered at {self._topic!r}. If it has ended, its own "
                "output says why. If it may take that long, raise the timeout of Distribute."
            ) from error
        topics, stamps, *columns = zip(*self._rows.tolist(), strict=True)
        if math.inf in stamps:
            raise AlarmError(f"Stopping because another rank has failed before {self._topic!r}.")
        if others := [rank for rank, topic in enumerate(topics) if topic != self._header[0]]:
            raise OutOfStepError(
                f"The ranks are out of step: this one is at {self._topic!r} and rank {others[0]} "
                f"is not. {SKIP_TOGETHER} Otherwise, register the same extensions on every rank, "
                "report a watched key on all of them, and keep calls that need every rank out of "
                "`if rank == 0`."
            )
        if len(set(stamps)) > 1:
            raise OutOfStepError(
                "The ranks are out of step: they have not all taken as many batches, or stepped "
                f"their optimizers as often. {SKIP_TOGETHER}"
            )
        return [sum(column) for column in columns[: self._count]]


class Ranks:
    """The processes of a run: one, until `extensions.Distribute` joins more.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.
        is_main: Whether this is rank 0, which writes the files.
        shard: Whether loaders need dividing among the ranks. None finds out for each loader.
        global_batch: Whether a loader's batch is that of all ranks together.
        width: The most numbers in a `tally`.
        tallies: How many this rank has started.
        stamp: A count of what all ranks must do equally often. Each tally checks it.
        checks: A rank that waits long for a tally calls these once a second. One raises if the
            wait cannot end.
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
        self.shard, self.global_batch = shard, False
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self.is_main = self.rank == 0
        self.width = 8
        self.tallies = 0
        self.stamp: float = 0
        self._data, self._peers = data, peers
        self.checks: list[Callable[[], None]] = []
        self._under_way: list[Tally] = []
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

    def tally(self, topic: str, values: Sequence[float] = ()) -> Tally:
        """Start summing up to `width` numbers over several ranks, and return at once."""
        tally = Tally(self, topic, values)
        self.tallies += 1
        self._under_way = [*(earlier for earlier in self._under_way if not earlier.is_done), tally]
        return tally

    def alarm(self) -> None:
        """Answer whichever tally the other ranks come to next, so that it raises `AlarmError`."""
        stamp, self.stamp = self.stamp, math.inf
        tally, self.stamp = self.tally("an alarm"), stamp
        with contextlib.suppress(AlarmError):
            tally.result()

    def abort(self, why: str) -> None:
        """Have a tally that this rank waits for raise `OutOfStepError`. Any thread may call it."""

        def give_up() -> None:
            raise OutOfStepError(why)

        self.checks.append(give_up)

    def leave(self) -> None:
        """After an error, give up the tallies that the other ranks do not answer.

        A process cannot exit while a collective is under way, so the others would not learn of it.
        """
        for ranks in dict.fromkeys([self, self.data, self.peers]):
            if not all(tally.ends_within(_BEFORE_LEAVING) for tally in ranks._under_way):
                disconnect(ranks.group)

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
            try:
                self.tally(topic, [1, 0]).result()
            except RuntimeError:  # The others cannot be told, and the first error matters more.
                raise error from error.__cause__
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
