"""A `Session` in a process of its own: both the run's end of it, and the process's ``main``.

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

from ppx_hooks.extensions.trackers.services import SERVICES, Service
from ppx_hooks.extensions.trackers.session import Message, Session

_SECONDS_TO_CLOSE, _SECONDS_TO_SET_UP = 5, 120


class SessionProcess:
    """Starts the process at the first message, and anew if it has died."""

    def __init__(self, kind: str, options: Message) -> None:
        self._kind, self._options = kind, options
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._process: subprocess.Popen[bytes] | None = None
        self._turn, self._is_stopped = threading.Lock(), False

    def deliver(self, message: Message) -> Message:
        """Return the session's answer."""
        with self._turn:
            if self._is_stopped:
                return {"error": "The run has ended."}
            if self._process is None or self._process.poll() is not None:
                self._process = self._start()
            process = self._process
        with contextlib.suppress(OSError, EOFError):
            self._pipe.send((self._options, message))
            return self._pipe.recv()  # type: ignore[no-any-return]
        return {"error": f"The client's process has ended with status {process.wait()}."}

    def _start(self) -> "subprocess.Popen[bytes]":
        self._pipe, other_end = multiprocessing.Pipe()
        descriptor = other_end.fileno()
        with other_end:
            # In a session of its own it outlives a signal to the job, and can send the last rows.
            return subprocess.Popen(
                [sys.executable, "-m", __name__, self._kind, str(os.getpid()), str(descriptor)],
                pass_fds=[descriptor],
                stdin=subprocess.DEVNULL,
                stdout=2,
                env=self._environment,
                start_new_session=True,
            )

    def stop(self) -> None:
        """End the process. One that is setting up a store finishes that first, by itself."""
        with self._turn:
            self._is_stopped = True
        if self._process is not None:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)


def _new_service(kind: str, options: Message) -> Service:
    """Make a client, and put off a request to end until that is done.

    MLflow's client creates or migrates a local database, which is of no more use if cut short.
    """
    importlib.import_module(kind)
    asked = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        return SERVICES[kind](options)  # type: ignore[no-any-return]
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
    """Answer each message that comes through the pipe."""
    kind, parent, pipe = sys.argv[1], int(sys.argv[2]), Connection(int(sys.argv[3]))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The script may have had it ignored.
    threading.Thread(target=_leave_with, args=[parent], daemon=True).start()
    session = Session(lambda: _new_service(kind, options))
    with contextlib.suppress(OSError, EOFError):
        # A loader's worker may have inherited the pipe, which then stays open after a kill.
        while os.getppid() == parent:
            if pipe.poll(0.2):
                options, message = pipe.recv()
                pipe.send(session.deliver(message))
    with contextlib.suppress(Exception):
        session.close("killed")
    os._exit(0)


if __name__ == "__main__":
    main()
