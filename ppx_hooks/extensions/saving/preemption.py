"""Save a run that is told to exit, or that an error has interrupted."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ppx_hooks.data.shield import NOTICES
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.manager import ExtensionsManager

# A loader that has given nothing for this long after a signal is not waited for.
_PATIENCE = 0.5


class Preemption(StockExtension):
    """Turns SIGTERM, SIGUSR1 and Ctrl-C into an interruption, and saves at every interruption.

    Args:
        save: Writes a checkpoint on all ranks, waits for it, and returns where it is.

    Attributes:
        impatient: Whether Ctrl-C was pressed a second time, so that no write is waited for.
    """

    same_on_all_ranks = True
    phase = "last"  # Its handlers stay until the other extensions have finished their files.

    def __init__(self, save: Callable[[ExtensionsManager], object]) -> None:
        self._save = save
        self._earlier_handlers: dict[int, Any] = {}
        self.impatient = False
        self._received = 0  # The first signal.
        self._exit: BaseException | None = None  # The error that is to end the run for it.
        self._is_saving = threading.Event()
        self._reminder: threading.Thread | None = None
        self._reminded = False

    def after_hook_is_attached(self, manager: ExtensionsManager) -> None:
        manager.at_interruption(self._save_interrupted)

    def before_train(self, manager: ExtensionsManager) -> None:
        self._manager, self._process = manager, os.getpid()
        self._is_saving.clear()
        self.impatient = self._reminded = False
        if threading.current_thread() is threading.main_thread():
            for number in NOTICES:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._earlier_handlers[number] = signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A forked child has no run to save.
            self._put_handlers_back()
            signal.raise_signal(number)
        elif number == signal.SIGCHLD:
            multiprocessing.active_children()  # This collects the dead ones.
        elif self._exit is None:
            self._on_first_signal(number)
        elif self._reminded:
            self._reminded = False
            if not self._is_saving.is_set():  # The loader has not come back since the signal.
                self._interrupt(self._exit, stalled=True)
        elif number == signal.SIGINT:
            self.impatient = True
            faulthandler.dump_traceback(2, all_threads=False)  # It shows where a run has hung.
            raise _exit_for(number)

    def _on_first_signal(self, number: int) -> None:
        self._received, self._exit = number, _exit_for(number)
        # torch raises when any loader's worker dies, even one that the run will not need.
        if callable(earlier := signal.getsignal(signal.SIGCHLD)):
            self._earlier_handlers.setdefault(signal.SIGCHLD, earlier)
            signal.signal(signal.SIGCHLD, self._handle)
        self._interrupt(self._exit, stalled=False)
        if number == signal.SIGINT:  # print() is not safe in a signal handler.
            os.write(2, b"\nppx_hooks: Saving after this step. Ctrl-C again stops at once.\n")
        self._reminder = threading.Thread(target=self._remind, daemon=True)
        self._reminder.start()

    def _interrupt(self, error: BaseException, stalled: bool) -> None:
        if self._manager.stage != "ended":  # Extensions that are closing their files may finish.
            self._manager.interrupt(error, stalled=stalled)

    def _remind(self) -> None:
        """Send the signal again, because only a signal gets the main thread out of a loader."""
        while not self._is_saving.wait(_PATIENCE):
            self._reminded = True
            signal.pthread_kill(threading.main_thread().ident or 0, self._received)

    def _save_interrupted(self, manager: ExtensionsManager) -> None:
        self._is_saving.set()
        number = max(manager.ranks.exchange("a signal", self._received))
        if not number and not manager.iteration:
            return  # Nothing is lost, and a checkpoint would tie the folder to the faulty data.
        path = self._save(manager)
        cause = signal.Signals(number).name if number else "After an error"
        manager.say(f"{cause}: saved {path}. Run the script again to go on.")
        if number:
            self._received, self._exit = number, self._exit or _exit_for(number)
            raise self._exit

    def finalize(self, manager: ExtensionsManager) -> None:
        self._is_saving.set()
        if self._reminder is not None:
            self._reminder.join()
        handlers = self._earlier_handlers
        self._put_handlers_back()
        number, error, self._received, self._exit = self._received, self._exit, 0, None
        earlier = handlers.get(number)
        if callable(earlier) and earlier is not signal.default_int_handler:
            earlier(number, None)
        if error is not None and manager.error is None:  # The signal came as the run was closing.
            raise error

    def _put_handlers_back(self) -> None:
        handlers, self._earlier_handlers = self._earlier_handlers, {}
        for number, earlier in handlers.items():
            if signal.getsignal(number) == self._handle:  # The script may have set its own since.
                signal.signal(number, earlier)


class _Interrupt(KeyboardInterrupt, SystemExit):
    """Ctrl-C, which ends a script with its usual status and no traceback, unless it is caught."""


def _exit_for(number: int) -> BaseException:
    """Return the error that ends the process as the signal would have."""
    if number != signal.SIGINT:
        return SystemExit(128 + number)
    if hasattr(sys, "ps1"):  # A prompt or a notebook must live on.
        return KeyboardInterrupt()
    interrupt = _Interrupt()
    interrupt.code = 128 + number
    return interrupt
