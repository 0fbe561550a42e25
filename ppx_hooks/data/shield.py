"""Loader workers that live as long as their process, and no longer.

A process that handles SIGTERM needs its workers until it has saved, so they outlive a signal to
the whole process group. If the process has no handler, they follow it.
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing import resource_tracker
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from ppx_hooks._support.internals import data_loader, processes
from ppx_hooks.data.workers import Briefing

T = TypeVar("T")
NOTICES = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_DISMISSAL = signal.SIGVTALRM  # Takes the place of SIGTERM. No scheduler sends it.


def start(loader: DataLoader[Any], briefing: Briefing, make_iterator: Callable[[], T]) -> T:
    """Call `make_iterator`, which starts the workers of `loader`, and give them a briefing."""
    if not loader.num_workers or isinstance(loader.worker_init_fn, _Tether):
        return make_iterator()
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    if method != "fork":
        resource_tracker.ensure_running()  # Started further down, it would undo the signal mask.
    repeat = briefing.repeat and loader.persistent_workers
    init = _Tether(dataclasses.replace(briefing, init=loader.worker_init_fn, repeat=repeat))
    others = multiprocessing.active_children()
    with contextlib.ExitStack() as stack:
        # Workers inherit the mask, which protects them from their first instruction on.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*NOTICES, _DISMISSAL))
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        stack.callback(_make_dismissable, others)
        stack.enter_context(data_loader.swapped(loader, worker_init_fn=init))
        if method == "forkserver":
            stack.enter_context(processes.separate_fork_server())
        if repeat:
            # Only the first pass of a process draws a seed, which must not depend on when that is.
            seed = (loader.generator or torch.default_generator).initial_seed()
            seeds = torch.Generator().manual_seed(seed)
            stack.enter_context(data_loader.swapped(loader, generator=seeds))
        return make_iterator()


def _make_dismissable(others: list[Any]) -> None:
    started: Any = set(multiprocessing.active_children()).difference(others)
    for worker in started:
        processes.replace_terminate(worker, functools.partial(_dismiss, worker.pid))


def _dismiss(worker: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(worker, _DISMISSAL)


class _Tether:
    """A ``worker_init_fn`` that leaves the end of a worker to its parent."""

    def __init__(self, init: Callable[[int], None]) -> None:
        self._init = init

    def __call__(self, worker: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [_DISMISSAL])  # New threads inherit this.
        threading.Thread(target=self._await_dismissal, daemon=True).start()
        # Programs that the dataset starts would inherit a mask or SIG_IGN, but no handler.
        for number in NOTICES:
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, NOTICES)
        threading.Thread(target=self._follow_parent, args=[os.getppid()], daemon=True).start()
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


class HiddenLoaders:
    """Between `watch` and `stop`, shields the workers of DataLoaders inside other iterables.

    Attributes:
        briefing: What those workers are told.
        most_workers: If given, no loader starts more workers than this.
        is_reading: Whether a loader that starts now is part of the data. Others are only shielded.
        saw_persistent: Whether any of them were persistent.
    """

    def __init__(self, briefing: Briefing, most_workers: int | None = None) -> None:
        self.briefing, self.most_workers, self.saw_persistent = briefing, most_workers, False
        self.is_reading = True

    def watch(self) -> None:
        """Take charge of the loaders that start from now on. The latest watcher has them."""
        if not _watchers:
            _undo.append(data_loader.intercept_new_iterators(_start_hidden))
        _watchers[:] = [*(other for other in _watchers if other is not self), self]

    def stop(self) -> None:
        """Leave new loaders alone again."""
        _watchers[:] = [other for other in _watchers if other is not self]
        if not _watchers and _undo:
            _undo.pop()()


_watchers: list[HiddenLoaders] = []
_undo: list[Callable[[], None]] = []


def _start_hidden(loader: DataLoader[Any], make_iterator: Callable[[], T]) -> T:
    if not _watchers or isinstance(loader.worker_init_fn, _Tether):
        return make_iterator()
    watcher = _watchers[-1]
    if not watcher.is_reading:
        return start(loader, Briefing(), make_iterator)
    watcher.saw_persistent |= loader.persistent_workers
    workers = min(loader.num_workers, watcher.most_workers or loader.num_workers)
    with data_loader.swapped(loader, num_workers=workers):
        return start(loader, watcher.briefing, make_iterator)
