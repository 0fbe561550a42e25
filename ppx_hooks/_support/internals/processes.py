"""The private parts of multiprocessing that let loader workers outlive a signal to their group."""

import contextlib
import os
from collections.abc import Callable, Iterator
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from typing import Any

_servers: dict[int, Any] = {}


def replace_terminate(process: BaseProcess, terminate: Callable[[], None]) -> None:
    """Change how a process is ended. multiprocessing's exit handler bypasses the public method."""
    process._popen.terminate = terminate  # type: ignore[attr-defined]


def start_fork_server() -> None:
    """Start a second fork server, which keeps the present signal mask.

    A worker counts as dead once its server is, so the server must survive a signal too. The
    script's own server is left alone, since it would pass the mask on to the script's processes.
    """
    server = _servers.setdefault(os.getpid(), forkserver.ForkServer())
    server.set_forkserver_preload(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]
    server.ensure_running()


@contextlib.contextmanager
def separate_fork_server() -> Iterator[None]:
    """Start the block's processes from the server of `start_fork_server`."""
    connect = forkserver.connect_to_new_process
    forkserver.connect_to_new_process = _servers[os.getpid()].connect_to_new_process
    try:
        yield
    finally:
        forkserver.connect_to_new_process = connect
