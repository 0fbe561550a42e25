"""Turn a notice to stop into a request that waits for the cut."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from ppx_hooks.data.workers import NOTICES


class _CtrlC(SystemExit, KeyboardInterrupt):
    """``except KeyboardInterrupt`` catches it. Uncaught, it exits without a traceback."""


class Notices:
    """Handles SIGTERM, SIGUSR1 and Ctrl-C between `install` and `remove`.

    Attributes:
        received: The number of the first signal that is yet to be obeyed, or 0.
        has_work: Until this is set there is nothing to save, and a signal is obeyed at once.
        impatient: Whether Ctrl-C was pressed while one was waiting.
    """

    def __init__(self, on_notice: Callable[[], None]) -> None:
        self._on_notice = on_notice
        self._earlier: dict[int, Any] = {}
        self.received = 0
        self.impatient = self.has_work = False

    def install(self) -> None:
        """Take over the signals, if this is the main thread. Ignored ones stay ignored."""
        self._process = os.getpid()
        if threading.current_thread() is threading.main_thread():
            for number in NOTICES:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier[number] = signal.signal(number, self._handle)

    def remove(self) -> None:
        """Put the earlier handlers back, unless the script has set new ones since."""
        for number, earlier in self._earlier.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, earlier)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A forked child has no run to save.
            self.remove()
            signal.raise_signal(number)
        elif number == signal.SIGCHLD:
            multiprocessing.active_children()  # Collects the dead ones.
        elif not self.has_work:
            self.obey(number)
        elif not self.received:
            self.received = number
            # torch raises when any loader's worker dies, even one that the run will not need.
            if callable(earlier := signal.getsignal(signal.SIGCHLD)):
                self._earlier.setdefault(signal.SIGCHLD, earlier)
                signal.signal(signal.SIGCHLD, self._handle)
            self._on_notice()
            if number == signal.SIGINT:  # print() is not safe in a signal handler.
                os.write(2, b"\nppx_hooks: Saving after this step. Ctrl-C again stops at once.\n")
        elif number == signal.SIGINT:
            self.impatient = True
            raise KeyboardInterrupt

    def obey(self, number: int) -> NoReturn:
        """Call the earlier handler, and exit as the signal would have had the process do."""
        self.received = 0
        earlier = self._earlier.get(number)
        if callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, None)
        raise (_CtrlC if number == signal.SIGINT else SystemExit)(128 + number)
