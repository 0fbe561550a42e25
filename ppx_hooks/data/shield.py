"""Loader workers that live as long as their process, and no longer.

A process that handles SIGTERM needs its workers until it has saved, so they outlive a signal to
the whole process group. If the process has no handler, they follow it.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator
from multiprocessing import resource_tracker
from typing import Any

from torch.utils.data import DataLoader

from ppx_hooks._support.internals import data_loader, processes
from ppx_hooks.data.workers import LoaderWorker, WorkerConfig

NOTICES = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_DISMISSAL = signal.SIGVTALRM  # Takes the place of SIGTERM. No scheduler sends it.


@contextlib.contextmanager
def shielded(loaders: Collection[DataLoader[Any]], config: WorkerConfig) -> Iterator[None]:
    """Shield the workers that these loaders start in the block, and give them `config`."""
    with contextlib.ExitStack() as stack:
        if loaders:
            stack.callback(_make_dismissable, multiprocessing.active_children())
        for loader in loaders:
            method = (loader.multiprocessing_context or multiprocessing).get_start_method()
            if method != "fork":
                resource_tracker.ensure_running()  # Started later, it would undo a signal mask.
            if method == "forkserver":
                with _notices_blocked():
                    processes.start_fork_server()
                stack.enter_context(processes.separate_fork_server())
            init = _WorkerInit(config, loader.worker_init_fn)
            stack.enter_context(data_loader.swapped(loader, worker_init_fn=init))
        yield


def start(loader: DataLoader[Any], config: WorkerConfig) -> Iterator[Any]:
    """Return ``iter(loader)``, with workers that are shielded from their first instruction on."""
    with shielded([loader], config), _notices_blocked():
        return iter(loader)


@contextlib.contextmanager
def _notices_blocked() -> Iterator[None]:
    """Block the signals for the block. A process that starts in it inherits that."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*NOTICES, _DISMISSAL))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _make_dismissable(others: list[Any]) -> None:
    started: Any = set(multiprocessing.active_children()).difference(others)
    for worker in started:
        processes.replace_terminate(worker, functools.partial(_dismiss, worker.pid))


def _dismiss(worker: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker, _DISMISSAL)


class _WorkerInit:
    """A ``worker_init_fn`` that leaves the end of a worker to its parent."""

    def __init__(self, config: WorkerConfig, init: Callable[[int], None] | None) -> None:
        self._config, self._init = config, init

    def __call__(self, worker: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [_DISMISSAL])  # New threads inherit this.
        threading.Thread(target=self._await_dismissal, daemon=True).start()
        # Programs that the dataset starts would inherit a mask or SIG_IGN, but no handler.
        for number in NOTICES:
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, NOTICES)
        threading.Thread(target=self._follow_parent, args=[os.getppid()], daemon=True).start()
        LoaderWorker(self._config)
        if self._init is not None:
            self._init(worker)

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
