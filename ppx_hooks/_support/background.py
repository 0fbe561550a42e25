"""Work that goes on beside the training: the worker that does it, and the retry of an outage."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class OutageError(ConnectionError):
    """A service did not answer, or cannot serve the request now. Only this error is retried."""


class Outage(NamedTuple):
    """Attempts that have failed in a row.

    Attributes:
        began: When the first failed, by ``time.monotonic``.
    """

    error: OutageError
    failures: int
    began: float

    @property
    def seconds(self) -> float:
        """How long it has lasted so far."""
        return time.monotonic() - self.began


def retry(
    attempt: Callable[[], T],
    on_failure: Callable[[Outage], None],
    longest_pause: float = 5,
    sleep: Callable[[float], object] = time.sleep,
) -> T:
    """Return what `attempt` gives once it meets no outage. `on_failure` may raise to give up."""
    failures, began, pause = 0, 0.0, longest_pause / 64
    while True:
        try:
            return attempt()
        except OutageError as error:
            failures, began = failures + 1, began if failures else time.monotonic()
            on_failure(Outage(error, failures, began))
        sleep(pause)
        pause = min(2 * pause, longest_pause)


@dataclasses.dataclass(eq=False)
class Task:
    """A call for a `Worker` to make.

    Attributes:
        key: What it works on. Tasks of one key keep their order, whenever they are due.
        due: The ``time.monotonic`` before which it need not run.
    """

    run: Callable[[], None]
    key: str = ""
    due: float = 0.0


class Worker:
    """Runs tasks in order, on a thread that lasts for as long as there are any.

    A task that meets an outage is tried again. Any other error drops the tasks that wait, since
    they may depend on it, and is kept for `raise_failure`.

    Args:
        daemon: Whether the process may exit before the tasks are done.

    Attributes:
        outage: The one that holds the tasks up now, if any.
    """

    def __init__(self, name: str, daemon: bool = True, longest_pause: float = 5) -> None:
        self._name, self._daemon, self._longest_pause = name, daemon, longest_pause
        self._changed = threading.Condition()
        self._tasks: list[Any] = []  # The running one stays here until it is done.
        self._running: Task | None = None
        self._thread: threading.Thread | None = None
        self._hurry = threading.Event()
        self._error: BaseException | None = None
        self.outage: Outage | None = None

    def add(self, task: Task) -> None:
        """Queue a task, unless the same call is waiting already."""
        with self._changed:
            self.raise_failure()
            earlier = [t for t in self._tasks if t.key == task.key and t is not self._running]
            is_waiting = bool(earlier) and earlier[-1].run == task.run
            if is_waiting and earlier[-1].due <= task.due:
                return
            for other in earlier:
                other.due = min(other.due, task.due)
            if self._thread is None:
                name = f"ppx_hooks {self._name}"
                (thread := threading.Thread(None, self._work, name, daemon=self._daemon)).start()
                self._thread = thread
            if not is_waiting:
                self._tasks.append(task)
            self._changed.notify_all()

    def wait_for(
        self,
        matters: Callable[[Task], bool] = lambda task: True,
        gives_up: Callable[[], bool] = lambda: False,
    ) -> bool:
        """Have the tasks that matter run now, and return whether they ended before `gives_up`."""
        with self._changed:
            for task in filter(matters, self._tasks):
                task.due = 0.0
                self._hurry.set()
            self._changed.notify_all()
            while any(task.due == 0 and matters(task) for task in self._tasks):
                if gives_up():
                    return False
                self._changed.wait(0.1)
        return True

    def join(self, seconds: float = math.inf) -> bool:
        """Wait for all tasks, and return whether they have ended within that time."""
        end = time.monotonic() + seconds
        return self.wait_for(gives_up=lambda: time.monotonic() > end)

    def is_own_thread(self) -> bool:
        """Return whether the caller is a task, which must not wait for the others."""
        return threading.current_thread() is self._thread

    def fail(self, error: BaseException) -> None:
        """Drop all tasks. One that is running goes on, but its result no longer counts."""
        with self._changed:
            self._tasks, self._error, self.outage = [], self._error or error, None
            self._hurry.set()
            self._changed.notify_all()

    def raise_failure(self) -> None:
        """Raise the error that has ended the tasks, once."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    def choose(self, due: list[Any]) -> Any:
        """Return which of the tasks that are due is to run next."""
        return due[0]

    def on_outage(self, outage: Outage) -> None:
        """Is called from the thread after each attempt that has met an outage."""

    def on_recovery(self, outage: Outage) -> None:
        """Is called from the thread when a task has succeeded after an outage."""

    def _work(self) -> None:
        while self._await_task():
            retry(self._attempt, self._note_outage, self._longest_pause, self._hurry.wait)

    def _await_task(self) -> bool:
        with self._changed:
            while self._tasks:
                if (left := min(task.due for task in self._tasks) - time.monotonic()) <= 0:
                    return True
                self._changed.wait(left)
            self._thread = None
            return False

    def _attempt(self) -> None:
        """Run a task that is due. After an outage that may be another than before."""
        with self._changed:
            self._hurry.clear()
            due = [task for task in self._tasks if task.due <= time.monotonic()]
            task = self._running = self.choose(due) if due else None
        if task is None:
            return
        try:
            task.run()
        except BaseException as error:
            with self._changed:
                self._running = None
                if task in self._tasks and isinstance(error, OutageError):
                    raise
                if task in self._tasks:
                    self.fail(error)
            return
        if (outage := self.outage) is not None:
            self.on_recovery(outage)
        with self._changed:
            self._tasks = [other for other in self._tasks if other is not task]
            self._running = self.outage = None
            self._changed.notify_all()

    def _note_outage(self, outage: Outage) -> None:
        with self._changed:
            if self._tasks:  # Otherwise they were given up a moment ago.
                self.outage = outage
                self.on_outage(outage)
