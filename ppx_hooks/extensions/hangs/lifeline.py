"""A process that ends its parent if that stops sending signs of life. It runs as a script.

No thread can do that for a process that is stopped, or stuck in C code that holds the GIL. Each
line on standard input gives the seconds to wait for the next. They are counted in short waits, so
that time in which the whole job is suspended does not count.
"""

import os
import select
import signal
import sys
import time

#: Asks the parent's ``faulthandler`` for its stacks. Any other process would ignore it.
DUMP = signal.SIGURG
_PERIOD = 0.25


def _watch(parent: int, name: str) -> None:
    for notice in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # The parent saves on these.
        signal.signal(notice, signal.SIG_IGN)
    allowed, silent = float("inf"), 0.0
    while silent <= allowed:
        if not select.select([0], [], [], _PERIOD)[0]:
            silent += _PERIOD
        elif lines := os.read(0, 1 << 16).split():
            allowed, silent = float(lines[-1]), 0.0
        else:
            return
        if os.getppid() != parent:
            return
    text = f"ppx_hooks: Hang: {name} has run no Python code for {silent:.0f} s. Ending it."
    print(text, file=sys.stderr, flush=True)
    os.kill(parent, DUMP)
    time.sleep(1)
    if os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), sys.argv[2])
