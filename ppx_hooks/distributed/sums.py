"""Sums of a few numbers over the ranks, cheap enough for several in every step.

gloo's own all-reduce does not suit that. It passes a message through three threads, which takes a
millisecond when no core is spare, and twice round a ring of all ranks.
"""

import contextlib
import functools
import os
import queue
import select
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol

import torch
import torch.distributed as dist

from ppx_hooks.storage.diversion import temporary_folder

#: Waits for the sums, and returns them. Every rank gets the same bits.
Pending = Callable[[], list[float]]
_Job = tuple[Sequence[float], Future[list[float]]]
# Each neighbour writes to every other, which is quicker than a tree only while they are few.
_MOST_NEIGHBOURS = 16
_SECONDS_AWAKE = 0.001


class Summer(Protocol):
    """A way to sum. All ranks start the same sums in the same order, and may wait in any order."""

    def start(self, values: Sequence[float]) -> Pending:
        """Send this rank's numbers, and return at once."""

    def abort(self, why: str) -> None:
        """Have the sums that are under way raise RuntimeError. Any thread may call it."""


def connect(group: "dist.ProcessGroup", timeout: float) -> Summer:
    """Return the quickest way for the group's ranks to sum. All of them must call this."""
    if group.size() <= _MOST_NEIGHBOURS and (sockets := _connect_neighbours(group, timeout)):
        return Neighbours(group.rank(), sockets)
    return Butterfly(group)


class Neighbours:
    """Ranks on one machine, which write their numbers to each other's Unix sockets."""

    def __init__(self, rank: int, sockets: dict[int, socket.socket]) -> None:
        self._rank, self._sockets = rank, sockets
        self._unread: list[tuple[struct.Struct, dict[int, bytes]]] = []
        self._abort_reason: str | None = None
        self._polls = {other: select.poll() for other in sockets}
        for other, poll in self._polls.items():
            poll.register(sockets[other], select.POLLIN)
        weakref.finalize(self, _close, list(sockets.values()))

    def abort(self, why: str) -> None:
        self._abort_reason = why
        for peer in self._sockets.values():
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RD)

    def start(self, values: Sequence[float]) -> Pending:
        layout = struct.Struct(f"{len(values)}d")
        message = layout.pack(*values)
        for peer in self._sockets.values():
            with contextlib.suppress(ConnectionError):  # The wait for that rank will name it.
                peer.sendall(message)
        messages = {self._rank: message}
        self._unread.append(entry := (layout, messages))

        def wait() -> list[float]:
            while any(unread is entry for unread in self._unread):
                self._read(*self._unread[0])
                del self._unread[0]
            rows = (layout.unpack(messages[rank]) for rank in range(len(messages)))
            return list(map(sum, zip(*rows, strict=True)))

        return wait

    def _read(self, layout: struct.Struct, messages: dict[int, bytes]) -> None:
        """Complete `messages`. They keep what has been read if a signal's handler raises."""
        for rank, peer in self._sockets.items():
            while missing := layout.size - len(messages.setdefault(rank, b"")):
                self._wait_awake(rank)
                try:
                    part = peer.recv(missing)
                except TimeoutError:
                    raise RuntimeError(
                        f"Rank {rank} has not answered for {peer.gettimeout():g} s. If it may take "
                        "that long, raise the timeout of Distribute."
                    ) from None
                except ConnectionError:
                    part = b""
                if not part:
                    ended = f"Rank {rank} has ended. Its own output says why."
                    raise RuntimeError(self._abort_reason or ended)
                messages[rank] += part

    def _wait_awake(self, rank: int) -> None:
        """Give a rank a moment to answer. Waking from sleep takes longer than most answers do."""
        has_answered, end = self._polls[rank].poll, time.perf_counter() + _SECONDS_AWAKE
        while not has_answered(0) and time.perf_counter() < end:
            os.sched_yield()


def _connect_neighbours(group: "dist.ProcessGroup", timeout: float) -> dict[int, socket.socket]:
    """Connect each rank to every other. Return nothing if any cannot reach another's socket."""
    rank, size = group.rank(), group.size()
    sockets: dict[int, socket.socket] = {}
    # Only this user can enter the folder, and it is gone once the ranks are connected.
    with temporary_folder() as folder, socket.socket(socket.AF_UNIX) as listener:
        path = str(folder / "s")
        with contextlib.suppress(OSError):  # The others then fail to connect.
            listener.bind(path)
            listener.listen(size)
        paths, reached = _gather(group, path), True
        try:
            for earlier in range(rank):
                sockets[earlier] = socket.socket(socket.AF_UNIX)
                sockets[earlier].connect(paths[earlier])
                sockets[earlier].sendall(bytes([rank]))
        except OSError:
            reached = False
        if not all(_gather(group, reached)):
            _close(list(sockets.values()))
            return {}
        for _ in range(rank + 1, size):
            later = listener.accept()[0]
            sockets[later.recv(1)[0]] = later
    for peer in sockets.values():
        peer.settimeout(timeout)
    return sockets


def _gather(group: "dist.ProcessGroup", value: Any) -> list[Any]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def _close(sockets: Sequence[socket.socket]) -> None:
    for peer in sockets:
        peer.close()


class Butterfly:
    """Ranks on any machines, which swap partial sums in pairs: 10 rounds for 1,024 ranks.

    A thread makes the rounds, since each rank's partners depend on it while it computes.
    """

    def __init__(self, group: "dist.ProcessGroup") -> None:
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        # An executor's thread would hold up the exit of a rank that has failed in mid-sum.
        work = functools.partial(_work_off, self._jobs, weakref.ref(group))
        threading.Thread(target=work, name="ppx_hooks sums", daemon=True).start()
        self._unread: weakref.WeakSet[Future[list[float]]] = weakref.WeakSet()
        weakref.finalize(self, self._jobs.put, None)

    def start(self, values: Sequence[float]) -> Pending:
        sums: Future[list[float]] = Future()
        self._unread.add(sums)
        self._jobs.put((values, sums))
        return sums.result

    def abort(self, why: str) -> None:
        for sums in list(self._unread):
            with contextlib.suppress(InvalidStateError):  # It is done.
                sums.set_exception(RuntimeError(why))


def _work_off(jobs: "queue.SimpleQueue[_Job | None]", group: Callable[[], Any]) -> None:
    for values, sums in iter(jobs.get, None):
        try:
            sums.set_result(_sum_in_pairs(group(), values))
        except Exception as error:
            if not sums.done():  # Otherwise it has been aborted.
                sums.set_exception(error)


def _sum_in_pairs(group: Any, values: Sequence[float]) -> list[float]:
    total = torch.tensor(values, dtype=torch.float64, device="cpu")
    rank, size, other = group.rank(), group.size(), torch.empty_like(total)
    paired = 1 << size.bit_length() - 1  # The ranks past this power of two go through a partner.
    if rank >= paired:
        group.send([total], rank - paired, 0).wait()
        group.recv([other], rank - paired, 0).wait()
        return other.tolist()
    if has_guest := rank + paired < size:
        group.recv([other], rank + paired, 0).wait()
        total += other
    for bit in range(paired.bit_length() - 1):
        partner = rank ^ 1 << bit
        for work in (group.recv([other], partner, 0), group.send([total], partner, 0)):
            work.wait()
        total += other
    if has_guest:
        group.send([total], rank + paired, 0).wait()
    return total.tolist()
