"""The process that talks to a tracking service, and gives it each step once.

It is a process and not a thread, because a client would take the interpreter from the loop, may
hang at exit, and draws from Python's global random numbers, which would change the run.
"""

import contextlib
import importlib
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from ppx_hooks.extensions.trackers.services import SERVICES, Opened, Point, Service, Steps

Message = dict[str, Any]
TIME = "__time__"  # The key under which a row in the file says when it was written.
_SECONDS_TO_CLOSE, _SECONDS_TO_SET_UP = 5, 120


class Session:
    """Delivers messages to a service. After a failure it asks the service anew what that has."""

    def __init__(self, make: Callable[[], Service]) -> None:
        self._make = make
        self._service: Service | None = None
        self._opened: Opened | None = None
        self._id: str | None = None
        self._steps: Steps = {}

    def deliver(self, message: Message) -> Message:
        """Send a message's ``rows`` and ``notes``, and with an ``outcome`` end the life.

        Returns:
            The run's ``id``, ``where`` it is, and the ``steps`` that it has; or an ``error``.
        """
        try:
            self._service = service = self._service or self._make()
            self._opened = opened = self._opened or self._open(service, message)
            if points := self._unsent(service, message["rows"]):
                service.send(points)
                self._steps |= {key: point.step for point in points for key in point.values}
            for name, text in message["notes"].items():
                service.note(name, text)
            if message["outcome"] is not None:
                self.close(message["outcome"])
        except Exception as error:
            self._opened = None
            return {"error": f"{type(error).__name__}: {error}"}
        return {"id": opened.id, "where": opened.where, "steps": dict(self._steps)}

    def _open(self, service: Service, message: Message) -> Opened:
        opened = service.open(message["key"], message["config"])
        if opened.steps is not None:
            self._steps = opened.steps
        elif opened.id != self._id:
            self._steps = dict(message["steps"]) if opened.id == message["id"] else {}
        self._id = opened.id
        return opened

    def _unsent(self, service: Service, lines: str) -> list[Point]:
        points, steps = [], dict(self._steps)
        for row in map(json.loads, lines.splitlines()):
            step, moment = row.pop("iteration"), row.pop(TIME)
            named = {service.name_of(key): float(value) for key, value in row.items()}
            if values := {key: v for key, v in named.items() if step > steps.get(key, -1)}:
                points.append(Point(step, moment, values))
                steps |= dict.fromkeys(values, step)
        return points

    def close(self, outcome: str) -> None:
        """End this life of the run, if it has been opened."""
        opened, self._opened = self._opened, None
        if opened is not None and self._service is not None:
            self._service.close(outcome)


def _leave_with(parent: int, close: Callable[[], None]) -> None:
    """Exit soon after the run's process has died, even from within a call that hangs."""
    while os.getppid() == parent:
        time.sleep(0.2)
    threading.Thread(target=close, daemon=True).start()
    time.sleep(_SECONDS_TO_CLOSE)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_SECONDS_TO_SET_UP)
    os._exit(0)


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


def main() -> None:
    """Answer each line of the standard input with one line on the standard output."""
    parent, kind = int(sys.argv[1]), sys.argv[2]
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The script may have had it ignored.
    answers, sys.stdout = sys.stdout, sys.stderr  # Whatever a client prints is no answer.
    options = json.loads(sys.stdin.readline() or "null")
    session, turn = Session(lambda: _new_service(kind, options)), threading.Lock()

    def close() -> None:
        with turn, contextlib.suppress(Exception):
            session.close("killed")
        os._exit(0)

    # A loader's worker may have inherited the pipe, which then stays open after a kill.
    threading.Thread(target=_leave_with, args=(parent, close), daemon=True).start()
    with contextlib.suppress(BrokenPipeError, json.JSONDecodeError):
        for line in sys.stdin:
            with turn:
                answer = session.deliver(json.loads(line))
            print(json.dumps(answer), file=answers, flush=True)
    close()


if __name__ == "__main__":
    main()
