"""The files through which a run and the command talk. The manual describes their keys.

``run.json`` is written when a life begins and when it ends. ``status.json`` is small, and is
rewritten every few seconds in between. A request is an empty file in ``.requests``.
"""

import contextlib
import json
import re
import uuid
from typing import Any, NamedTuple

from ppx_hooks.storage import Location

RUN, STATUS, REQUESTS = "run.json", "status.json", ".requests"
FORMAT = 1
Document = dict[str, Any]

_REQUIRED = {
    RUN: {"id", "config", "command", "code", "ranks", "versions", "lives"},
    STATUS: {"life", "process", "period"},
}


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
        if isinstance(found, dict) and found.get("format") == FORMAT:
            if _REQUIRED[name] <= found.keys() and found.get("lives") != []:
                return found
    raise UnreadableError(f"{folder / name} is damaged, or is not this release's.")


def write(folder: Location, name: str, document: Document, synced: bool = True) -> None:
    """Write `RUN` or `STATUS`. Unless it is `synced`, a power cut may leave it empty."""
    indent = 1 if name != STATUS else None  # People read the one, and the other is written often.
    content = json.dumps({"format": FORMAT} | document, indent=indent).encode() + b"\n"
    ((folder / name).write_bytes if synced else (folder / name).publish)(content)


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
