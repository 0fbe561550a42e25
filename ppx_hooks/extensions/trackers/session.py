"""Gives a tracking service each step once."""

import json
from collections.abc import Callable
from typing import Any

from ppx_hooks.extensions.trackers.services import Opened, Point, Service, Steps

Message = dict[str, Any]
TIME = "__time__"  # The key under which a row in the file says when it was written.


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
            An ``error``, or the run's ``id``, ``where`` it is and the ``steps`` that it has.
            ``wants_all`` says that a new run has replaced a deleted one, and needs the first rows.
        """
        try:
            self._service = service = self._service or self._make()
            self._opened = opened = self._opened or self._open(service, message)
            wants_all = opened.id != message["id"] and not message["is_start"]
            if not wants_all:
                self._send(service, message)
        except Exception as error:
            self._opened = None
            return {"error": f"{type(error).__name__}: {error}"}
        run = {"id": opened.id, "where": opened.where, "steps": dict(self._steps)}
        return run | {"wants_all": wants_all}

    def _send(self, service: Service, message: Message) -> None:
        if points := self._unsent(service, message["rows"]):
            service.send(points)
            self._steps |= {key: point.step for point in points for key in point.values}
        for name, text in message["notes"].items():
            service.note(name, text)
        if message["outcome"] is not None:
            self.close(message["outcome"])

    def _open(self, service: Service, message: Message) -> Opened:
        opened = service.open(message["key"], message["id"], message["config"])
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

    def stop(self) -> None:
        """Do nothing: a call in this process cannot be cut short."""
