"""The files through which a run and the command talk. The manual describes their keys.

``run.json`` is written when a life begins and when it ends. ``status.json`` is small, and is
rewritten every few seconds in between. A request is an empty file in ``.requests``.
"""

import contextlib
import json
import re
import uuid
from typing import Any, NamedTuple

from ppx_hooks._support.console.secrets import masked
from ppx_hooks.records.goodput import MEASURED
from ppx_hooks.storage import Location

RUN, STATUS, REQUESTS = "run.json", "status.json", ".requests"
FORMAT = 1
Document = dict[str, Any]

_NUMBER = int | float
_LIFE: Document = {"id": str, "started": _NUMBER, "ended": _NUMBER, "iterations": (int, int)}
_LIFE |= {"kept": (_NUMBER, _NUMBER), "seconds": dict.fromkeys(MEASURED, _NUMBER)}
_ENDING = {"host": str, "outcome": str | None, "reason": str | None}
_SHAPES: dict[str, Document] = {
    RUN: {
        **{"id": str, "config": dict, "command": [str], "ranks": int, "versions": dict},
        "code": {"commit": str | None, "edits": str | None},
        "lives": [_LIFE | _ENDING | {"changes": {...: (object, object)}}],
    },
    STATUS: {
        **{"life": _LIFE, "period": _NUMBER, "seconds_still": _NUMBER, "rate": _NUMBER | None},
        **{"epoch": int, "max_epochs": _NUMBER | None, "total_iterations": int | None},
        **{"budgets": {...: (_NUMBER, _NUMBER)}, "latest": dict, "best": {...: {"value": object}}},
        "process": {"machine": str, "pid": int, "started": _NUMBER},
        **{"checkpoints": [(str, str)], "answers": dict},
    },
}


def fits(value: Any, shape: Any) -> bool:
    """Return whether a JSON value has a shape, so that its reader can rely on that.

    A shape is a type; a dict of the shapes of the keys that must be there, where ``...`` stands
    for every key; a list with the shape of every item; or a tuple with that of each.
    """
    if isinstance(shape, dict) and isinstance(value, dict):
        if ... in shape:
            return all(fits(item, shape[...]) for item in value.values())
        return all(key in value and fits(value[key], part) for key, part in shape.items())
    if isinstance(shape, list | tuple) and isinstance(value, list):
        shapes = shape * len(value) if isinstance(shape, list) else shape
        return len(value) == len(shapes) and all(map(fits, value, shapes))
    return not isinstance(shape, dict | list | tuple) and isinstance(value, shape)


class UnreadableError(ValueError):
    """A file of this name is damaged, is another program's, or is from a later release."""


def read(folder: Location, name: str) -> Document | None:
    """Return `RUN` or `STATUS`, or None if the folder has none."""
    try:
        content = (folder / name).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except IsADirectoryError:
        content = b"a folder"
    if not content.strip(b"\0"):  # That is what a power cut leaves of a file that was not synced.
        return None
    with contextlib.suppress(ValueError):
        found = json.loads(content)
        if fits(found, _SHAPES[name]) and found.get("format") == FORMAT:
            if found.get("lives") != []:
                return found  # type: ignore[no-any-return]
    raise UnreadableError(f"{folder / name} is damaged, or is another program's or release's.")


def write(folder: Location, name: str, document: Document) -> None:
    """Write `RUN`, which people read, or `STATUS`, which is written too often to be synced."""
    content = json.dumps({"format": FORMAT} | document, indent=None if name == STATUS else 1)
    (folder / name).write_record(f"{content}\n".encode(), synced=name != STATUS)


def without_secrets(run: Document) -> Document:
    """Mask a record once more, since the life that wrote it may have known fewer secrets."""
    lives = [life | masked({k: life[k] for k in ("reason", "changes")}) for life in run["lives"]]
    return run | masked({key: run[key] for key in ("config", "command")}) | {"lives": lives}


def with_latest_life(run: Document, status: Document | None) -> Document:
    """Return `run`, with what `status` knows of a life that is going on, or was killed."""
    *earlier, last = run["lives"]
    if status is None or last["outcome"] is not None or status["life"]["id"] != last["id"]:
        return run
    return run | {"lives": [*earlier, last | status["life"]]}


class Request(NamedTuple):
    """A wish to "save" or to "stop". It names a life, so a late one does not stop the next."""

    kind: str
    life: str
    id: str

    @classmethod
    def new(cls, kind: str, life: str) -> "Request":
        """Return a request that has not been made before."""
        return cls(kind, life, uuid.uuid4().hex[:12])

    def path(self, folder: Location) -> Location:
        """Return its file in a run's folder."""
        return folder / REQUESTS / ".".join(self)


def requests_in(folder: Location) -> list[Request]:
    """Return the requests that wait in a run's folder."""
    names = (path.name for path in (folder / REQUESTS).iterdir())
    return [Request(*n.split(".")) for n in names if re.fullmatch(r"(save|stop)\.\w+\.\w+", n)]
