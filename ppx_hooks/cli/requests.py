"""``ppx save`` and ``ppx stop``: leave a request in the run's folder, and wait for the answer."""

import argparse
import time
from typing import Any

from ppx_hooks import storage
from ppx_hooks._support.console.messages import printable
from ppx_hooks.records import files, status
from ppx_hooks.records.files import Request
from ppx_hooks.storage import Location

_ENDED = ("finished", "stopped", "interrupted", "failed", "killed", "unknown")


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Return what has become of the request."""
    folder, kind = storage.location(options.run), options.command
    found, latest = _look(folder)
    if found["state"] == "unknown":
        raise ValueError(
            f"The run in {folder} keeps no status, so it takes no requests, and may be live. "
            "With a Checkpoint, it saves and exits on SIGTERM."
        )
    if found["state"] in _ENDED:
        what = f"The run is not live: its state is {found['state']!r}."
        return {"ok": kind == "stop", "checkpoint": None, "state": found["state"], "message": what}
    if not latest["checkpoints"]:
        raise ValueError(
            f"The run in {folder} has no Checkpoint, so it cannot save. Add ext.Checkpoint() to "
            "its script. To end it and lose its work, end its process."
        )
    request = Request.new(kind, latest["life"]["id"])
    request.path(folder).write_bytes(b"")
    folder.wait()
    return _wait(folder, request, options.timeout, found["state"])


def _look(folder: Location) -> tuple[dict[str, Any], dict[str, Any]]:
    # A life writes its last status before its end, so in this order no answer is missed.
    record = files.read(folder, files.RUN)
    latest = files.read(folder, files.STATUS)
    return status.summary(folder, record, latest), latest or {}


def _wait(folder: Location, request: Request, seconds: float, state: str) -> dict[str, Any]:
    deadline, saved = time.monotonic() + seconds, None
    while time.monotonic() < deadline:
        time.sleep(1 if folder.is_remote else 0.1)
        found, latest = _look(folder)
        state, saved = found["state"], saved or latest.get("answers", {}).get(request.id)
        is_over = state in _ENDED or found["lives"][-1]["id"] != request.life
        result = {"checkpoint": saved, "state": state}
        if saved and (is_over or request.kind == "save"):
            end = "The run has exited." if is_over else "The run goes on."
            return result | {"ok": True, "message": f"Saved {saved}. {end}"}
        if is_over:
            request.path(folder).remove()
            what = f"The run ended before it could answer. Its state is now {state!r}."
            has_stopped = request.kind == "stop" and state in _ENDED
            return result | {"ok": has_stopped or state == "finished", "message": what}
    if saved:
        what = f"Saved {saved}. The run is still closing."
    elif seconds:
        what = f"No answer in {seconds:g} s from a run that is {state}. The request stands."
    else:
        what = "The request has been left. The run answers it after its next update."
    return {"ok": not seconds, "checkpoint": saved, "state": state, "message": what}


def show(result: dict[str, Any], options: argparse.Namespace) -> None:
    """Print what has happened."""
    print(printable(result["message"]))
