"""A `Service` in a process of its own: both the run's end of it, and the process's ``main``.

A thread would not do. A client takes the interpreter from the loop, may hang at exit, and draws
from Python's global random numbers, which would change the run.
"""

import contextlib
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from ppx_hooks.extensions.trackers.services import Service

_SECONDS_TO_CLOSE, _SECONDS_TO_SET_UP = 5, 120


class ServiceProcess:
    """Calls the methods of a service. The process starts at ``open``, and anew if it has died."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._process: subprocess.Popen[bytes] | None = None
        self._lock, self._is_stopped = threading.Lock(), False

    def call(self, method: str, *arguments: Any) -> Any:
        """Return what the method returns there. Its error is raised as a RuntimeError."""
        with self._lock:
            if self._is_stopped:
                raise RuntimeError("The run has ended.")
            if self._process is None or (method == "open" and self._process.poll() is not None):
                self._process = self._start()
        try:
            self._pipe.send((self._service, method, arguments))
            error, result = self._pipe.recv()
        except (OSError, EOFError):
            error = f"The client's process has ended with status {self._process.wait()}."
        if error is not None:
            raise RuntimeError(error)
        return result

    def _start(self) -> "subprocess.Popen[bytes]":
        self._pipe, other_end = multiprocessing.Pipe()
        with other_end:
            # In a session of its own it outlives a signal to the job, and can send the last rows.
            return subprocess.Popen(
                [sys.executable, "-m", __name__, str(os.getpid()), str(other_end.fileno())],
                pass_fds=[other_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=self._environment,
                start_new_session=True,
            )

    def stop(self) -> None:
        """End the process. One that is setting up a store finishes that first, by itself."""
        with self._lock:
            self._is_stopped = True
        if self._process is not None:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)


def _connected(service: Service) -> Service:
    """Make the service's client, and put off a request to end until that is done.

    MLflow's client creates or migrates a local database, which is of no more use if cut short.
    """
    importlib.import_module(service.package)
    asked = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        service.connect()
        return service
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if asked.is_set():
            os._exit(0)


def _leave_with(parent: int) -> None:
    """Exit soon after the run's process has died, even from within a call that hangs."""
    while os.getppid() == parent:
        time.sleep(0.2)
    time.sleep(_SECONDS_TO_CLOSE)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SECONDS_TO_SET_UP)
    os._exit(0)


def main() -> None:
    """Answer each call that comes through the pipe. If the run is killed, tell the service."""
    parent, pipe = int(sys.argv[1]), Connection(int(sys.argv[2]))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The script may have had it ignored.
    threading.Thread(target=_leave_with, args=[parent], daemon=True).start()
    service, method = None, "close"
    with contextlib.suppress(OSError, EOFError):
        # A loader's worker may have inherited the pipe, which then stays open after a kill.
        while os.getppid() == parent:
            if pipe.poll(0.2):
                unconnected, method, arguments = pipe.recv()
                try:
                    service = service or _connected(unconnected)
                    answer: Any = None, service.call(method, *arguments)
                except Exception as error:
                    answer = f"{type(error).__name__}: {error}", None
                pipe.send(answer)
    if service is not None and method != "close":
        with contextlib.suppress(Exception):
            service.close("killed")
    os._exit(0)


if __name__ == "__main__":
    main()
