"""What runs inside a DataLoader's worker processes."""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import forkserver, resource_tracker
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ppx_hooks._support.generators import State, Streams, Touched, owned_generators, reseed

NOTICES = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_DISMISSAL = signal.SIGVTALRM  # Takes the place of SIGTERM. No scheduler sends it.
#: A batch, the worker that made it, and its pickled random state if it has drawn any number.
Parcel = tuple[Any, int, bytes | None]


def start(loader: Iterable[Any]) -> Iterator[Any]:
    """Return ``iter(loader)``, with workers that live as long as this process and no longer.

    A process that handles SIGTERM needs its workers until it has saved, so they outlive a notice
    to the whole process group. If it has no handler, they follow it.
    """
    if not (isinstance(loader, DataLoader) and loader.num_workers):
        return iter(loader)
    # Started in the block below, the tracker would undo the mask, and the server would pass it on
    # to the script's own processes.
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    if method != "fork":
        (forkserver if method == "forkserver" else resource_tracker).ensure_running()
    own, others = loader.worker_init_fn, multiprocessing.active_children()
    # Workers inherit the mask, which protects them from their first instruction on.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*NOTICES, _DISMISSAL))
    try:
        loader.worker_init_fn = _Tether(own)
        return iter(loader)
    finally:
        loader.worker_init_fn = own
        new: Any = set(multiprocessing.active_children()).difference(others)
        for worker in new:  # torch and multiprocessing end one by this call, and then wait for it.
            worker._popen.terminate = functools.partial(_dismiss, worker.pid)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _dismiss(worker: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker, _DISMISSAL)


class _Tether:
    """A worker_init_fn that leaves the end of a worker to its parent."""

    def __init__(self, own: Callable[[int], None] | None) -> None:
        self._own = own

    def __call__(self, worker: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [_DISMISSAL])  # New threads take this over.
        threading.Thread(target=self._await_dismissal, daemon=True).start()
        # Programs that the dataset starts would inherit a mask or SIG_IGN, but no handler.
        for number in NOTICES:
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, NOTICES)
        threading.Thread(target=self._follow_parent, args=[os.getppid()], daemon=True).start()
        if self._own is not None:
            self._own(worker)

    def _follow_parent(self, forked_by: int) -> None:
        # torch's own watch misses a parent that died while the worker was starting, and a worker
        # that it does stop waits for ever to send the batches that nobody reads.
        parent = multiprocessing.parent_process()
        assert parent is not None
        # A later fork of the parent keeps `is_alive` true, and a fork server keeps the ppid.
        while parent.is_alive() and os.getppid() == forked_by:
            parent.join(1)
        os._exit(1)

    def _await_dismissal(self) -> None:
        signal.sigwait([_DISMISSAL])
        os._exit(0)


class Courier:
    """A collate function that sends each batch home with its worker's random state.

    Its `enter` method is the worker_init_fn, which gives a resumed worker its state back. Both
    travel to a worker in one pickle, so they stay one object there.

    Args:
        collate, init: The loader's own collate_fn and worker_init_fn.
        states: By worker, the state that came with its last batch.
        rank: Not 0 if other ranks' workers have the same seeds, from which these must differ.
        fillers: How many workers get a batch that only realigns the round robin.
    """

    def __init__(
        self,
        collate: Callable[[Any], Any],
        init: Callable[[int], None] | None,
        states: dict[int, State],
        rank: int,
        fillers: int,
    ) -> None:
        self._rank = rank
        self._collate, self._init, self._states, self._fillers = collate, init, states, fillers

    def enter(self, worker: int) -> None:
        info = get_worker_info()
        assert info is not None
        if self._rank:
            reseed(info.seed, self._rank)
        if self._init is not None:
            self._init(worker)
        self._worker = worker
        self._streams = Streams(owned_generators([info.dataset, self._collate]))
        self._streams.restore(self._states.get(worker, {}))
        self._touched = Touched(self._streams, self._states.get(worker, {}))
        self._undo = self._streams.capture() if worker < self._fillers else None

    def __call__(self, samples: Any) -> Parcel | None:
        if self._undo is not None:
            self._streams.restore(self._undo)
            self._undo = None
            return None
        batch = self._collate(samples)
        state = self._touched.capture()
        return batch, self._worker, pickle.dumps(state) if state else None
