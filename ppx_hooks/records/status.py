"""Read how a run is doing from its folder."""

import contextlib
import io
import json
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ppx_hooks import storage
from ppx_hooks._support.console.secrets import masked
from ppx_hooks.records import files, layout
from ppx_hooks.records.files import Document
from ppx_hooks.records.goodput import goodput
from ppx_hooks.storage import Location, PathOrUrl, lease

LOG, EVENTS = "log.jsonl", "events.jsonl"
COUNTERS = ("epoch", "iteration", "elapsed_time")
_SKIPS = ("non_finite", "spike")
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_TAIL = 1 << 18
_LEAST_SILENCE = 60  # Seconds. The clocks of two machines may differ by a part of this.


def run_status(run: PathOrUrl) -> dict[str, Any]:
    """Return what ``ppx status --json`` prints, for a run that is live or has ended::

        status = run_status("result")
        status["state"], status["iteration"], status["goodput"]["share"]

    It does not import torch. The manual's page on the command lists the keys.
    """
    folder = storage.location(run)
    record, status = files.read(folder, files.RUN), files.read(folder, files.STATUS)
    found = summary(folder, record and files.without_secrets(record), status)
    # What a roll-back has left out belongs to that roll-back, and is no trouble of its own.
    events = [e for e in _lines_as_json(folder / EVENTS) if e.get("kind") != "left_out"]
    saved = own_checkpoints(folder, status)
    found["checkpoints"] = [{"iteration": n, "path": str(path)} for n, path in saved]
    if found["state"] in ("silent", "killed"):
        found |= _after_last_status(folder, found, saved[0][0] if saved else 0)
    found["recoveries"] = dict(Counter(str(event.get("kind")) for event in events))
    found["last_recovery"] = masked(events[-1]) if events else None
    found["goodput"] = goodput(found["lives"], _kept_skips(events)) if found["lives"] else None
    return found


def _after_last_status(folder: Location, found: dict[str, Any], saved: int) -> dict[str, Any]:
    """A killed run may have gone on for a few seconds, as its log or a checkpoint then shows."""
    later: dict[str, Any] = {}
    if (logged := _from_log(folder))["iteration"] and logged["iteration"] > found["iteration"]:
        later = logged | {"latest": found["latest"] | logged["latest"], "budgets": {}}
    if saved > (found | later)["iteration"]:
        later |= {"iteration": saved, "epoch": None, "budgets": {}}
    return later


def summary(folder: Location, record: Document | None, status: Document | None) -> dict[str, Any]:
    """Return the part of `run_status` that needs no further file, if there is a `record`."""
    found: dict[str, Any] = {"run": str(folder), "id": None, "state": "unknown", "reason": None}
    found |= dict.fromkeys(["iteration", "total_iterations", "epoch", "max_epochs"])
    found |= dict.fromkeys(["rate", "seconds_left", "seconds_silent", "seconds_still"])
    found |= {"budgets": {}, "latest": {}, "best": {}, "config": {}, "code": {}, "lives": []}
    if record is None:
        if folder.is_file() or not is_run(folder):
            raise FileNotFoundError(_no_run(folder))
        # A run that is starting, or has failed to, has only empty folders.
        newest = next(iter(layout.listed(folder / "checkpoints")), None)
        logged = _from_log(folder)
        return found | logged | {"iteration": logged["iteration"] or newest}
    lives = files.with_latest_life(record, status)["lives"]
    found |= {key: record[key] for key in ("id", "config", "code")}
    found |= {"lives": lives, "iteration": lives[-1]["iterations"][1]}
    found |= {"state": lives[-1]["outcome"] or "unknown", "reason": lives[-1]["reason"]}
    if status is None:
        return found
    shown = "total_iterations", "epoch", "max_epochs", "budgets", "latest", "best"
    found |= {key: status[key] for key in shown}
    if found["state"] == "unknown" and status["life"]["id"] == lives[-1]["id"]:
        found |= _liveness(folder, status)
    return found


def _liveness(folder: Location, status: Document) -> dict[str, Any]:
    """Look at the process if it is on this machine, and otherwise at the age of its last sign."""
    silence = max(time.time() - (folder / files.STATUS).modified(), 0.0)
    is_running = lease.is_running(status["process"])
    if is_running is False:
        return {"state": "killed", "seconds_silent": silence}
    if silence > max(_LEAST_SILENCE, 4 * status["period"]):
        return {"state": "silent", "seconds_silent": silence}
    done, rate = status["life"]["iterations"][1], status["rate"]
    # A budget of samples or tokens lasts as long as it would at the mean size of an update.
    ends = [done * limit / used for used, limit in status["budgets"].values() if used]
    ends += [] if status["total_iterations"] is None else [status["total_iterations"]]
    left = max(min(ends) - done, 0) / rate if ends and rate else None
    timing = {"rate": rate, "seconds_left": left, "seconds_still": status["seconds_still"]}
    return {"state": "running", "seconds_silent": silence} | timing


def _from_log(folder: Location) -> dict[str, Any]:
    """Return the progress and the latest values that the end of the log shows."""
    latest: dict[str, Any] = {}
    for row in _rows(_lines_as_json(folder / LOG, last_bytes=_TAIL)):
        latest |= row
    values = {key: value for key, value in latest.items() if key not in COUNTERS}
    return {"iteration": latest.get("iteration"), "epoch": latest.get("epoch"), "latest": values}


def _no_run(folder: Location) -> str:
    if folder.is_file():
        return f"{folder} is a file. Give a run's out_dir."
    if not folder.is_dir():
        return f"There is no folder {folder}. Give a run's out_dir."
    inside = runs_in(folder)
    cure = (
        f"The runs in it are {', '.join(map(str, inside[:5]))}." if inside else "Give an out_dir."
    )
    return f"{folder} is no run's folder: it has no {files.RUN}, {LOG} or checkpoints. {cure}"


def is_run(folder: Location) -> bool:
    """Return whether a run has written to a folder."""
    return any((folder / name).exists() for name in (files.RUN, LOG, "checkpoints"))


def runs_in(parent: Location) -> list[Location]:
    """Return the runs whose folders lie directly in `parent`."""
    return [folder for folder in parent.iterdir() if folder.is_dir() and is_run(folder)]


def own_checkpoints(folder: Location, status: Document | None) -> list[tuple[int, Location]]:
    """List the checkpoints where the run's latest life keeps them, the newest first."""
    places = status["checkpoints"] if status else [["checkpoints", ""]]
    found = (layout.listed(storage.location(place, folder), suffix) for place, suffix in places)
    return sorted((item for listed in found for item in listed.items()), key=lambda item: -item[0])


def rows_of(folder: Location, having: str | None = None) -> Iterator[dict[str, Any]]:
    """Yield the rows of a run's log. Naming a key spares the parsing of most rows without it."""
    return _rows(_lines_as_json(folder / LOG, "" if having is None else json.dumps(having)))


def _rows(items: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Leave out what an edit has spoiled: a row without its step, a value that is no number."""
    for item in items:
        row = {k: v for k, v in item.items() if isinstance(v, int | float) or v in _NOT_FINITE}
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            yield row | {"iteration": int(row["iteration"])}


def _lines_as_json(
    path: Location, needle: str = "", last_bytes: int = sys.maxsize
) -> Iterator[dict[str, Any]]:
    # In an object store, only the journal knows the end of a file that is still growing.
    if (journal := path.journal()).size:
        with io.TextIOWrapper(file := journal.open(), "utf-8-sig", "replace") as lines:
            file.seek(max(journal.size - last_bytes, 0))
            for line in (line for line in lines if needle in line):
                with contextlib.suppress(ValueError):  # A live run may be writing the last line.
                    if isinstance(item := json.loads(line), dict):
                        yield item


def _kept_skips(events: list[dict[str, Any]]) -> int:
    """Count the skipped updates that no roll-back has gone back over."""
    skipped: set[int] = set()
    for event in events:
        if event.get("kind") in _SKIPS and isinstance(event.get("iteration"), int):
            skipped.add(event["iteration"])
        elif event.get("kind") in ("rollback", "new_level") and isinstance(event.get("to"), int):
            skipped = {iteration for iteration in skipped if iteration <= event["to"]}
    return len(skipped)
