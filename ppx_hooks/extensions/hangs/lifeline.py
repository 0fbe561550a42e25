"""A timer that kills this process, for when the watcher's thread can no longer run.

No thread runs in a process that is stopped, or stuck in C code that holds the GIL. The timer of
``faulthandler`` would also end a job that was only suspended, since it reads a clock. This one is
a child process that counts short waits, and so stands still while the whole job does.
"""

import contextlib
import faulthandler
import os
import select
import signal
import subprocess
import sys
import time

_DUMP_STACKS = signal.SIGURG  # A process that has no handler for it ignores it.
_WAIT = 0.25


class Lifeline:
    """The timer of a process, which it calls by `name`."""

    def __init__(self, name: str) -> None:
        faulthandler.register(_DUMP_STACKS, file=2)
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), name]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)

    def renew(self, seconds: float) -> None:
        """Have the process killed unless this is called again within so many seconds."""
        assert self._child.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # A signal or `close` has ended the child.
            self._child.stdin.write(f"{seconds}\n".encode())

    def close(self) -> None:
        """Cancel the timer."""
        self._child.kill()
        self._child.communicate()
        faulthandler.unregister(_DUMP_STACKS)


def _count_down(parent: int, name: str) -> None:
    for notice in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # The parent saves on these.
        signal.signal(notice, signal.SIG_IGN)
    allowed, silent = float("inf"), 0.0
    while os.getppid() == parent and silent <= allowed:
        if not select.select([0], [], [], _WAIT)[0]:
            silent += _WAIT
        elif lines := os.read(0, 1 << 16).split():
            allowed, silent = float(lines[-1]), 0.0
        else:
            return
    if os.getppid() == parent:
        text = f"ppx_hooks: Hang: {name} has run no Python code for {silent:.0f} s. Ending it."
        print(text, file=sys.stderr, flush=True)
        os.kill(parent, _DUMP_STACKS)
        time.sleep(_WAIT)
    if os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    _count_down(int(sys.argv[1]), sys.argv[2])
