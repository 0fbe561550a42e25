"""Read how a run is doing from its folder."""

import contextlib
import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ppx_hooks import storage
from ppx_hooks.records import files
from ppx_hooks.records.files import Document
from ppx_hooks.records.goodput import goodput
from ppx_hooks.storage import Location, PathOrUrl, lease

LOG, EVENTS = "log.jsonl", "events.jsonl"
COUNTERS = ("epoch", "iteration", "elapsed_time")
_SKIPS = ("non_finite", "spike")
_TAIL = 1 << 18
_LEAST_SILENCE = 60  # Seconds. The clocks of two machines may differ by a part of this.


def run_status(run: PathOrUrl) -> dict[str, Any]:
    """Return what ``ppx status --json`` prints, for a run that is live or has ended::

        status = run_status("result")
        status["state"], status["iteration"], status["goodput"]["share"]

    It does not import torch. The manual's page on the command lists the keys.
    """
    folder = storage.location(run)
    record, beat = files.read(folder, files.RUN), files.read(folder, files.STATUS)
    found = summary(folder, record, beat)
    # What a roll-back has left out belongs to that roll-back, and is no trouble of its own.
    events = [e for e in _lines_as_json(folder / EVENTS) if e.get("kind") != "left_out"]
    found["checkpoints"] = own_checkpoints(folder, beat)
    if found["state"] in ("running", "silent", "killed"):  # The status may be a few seconds old.
        found["iteration"] = max(item["iteration"] for item in [found, *found["checkpoints"]])
    found["recoveries"] = dict(Counter(str(event.get("kind")) for event in events))
    found["last_recovery"] = events[-1] if events else None
    found["goodput"] = goodput(found["lives"], _kept_skips(events)) if found["lives"] else None
    return found


def summary(folder: Location, record: Document | None, beat: Document | None) -> dict[str, Any]:
    """Return the part of `run_status` that needs no further file, if there is a `record`."""
    found: dict[str, Any] = {"run": str(folder), "id": None, "state": "unknown", "reason": None}
    found |= dict.fromkeys(["iteration", "total_iterations", "epoch", "max_epochs"])
    found |= dict.fromkeys(["rate", "seconds_left", "seconds_silent", "seconds_still"])
    found |= {"budgets": {}, "latest": {}, "best": {}, "config": {}, "code": {}, "lives": []}
    if record is None:
        return found | _from_log(folder)
    lives = files.with_latest_life(record, beat)["lives"]
    found |= {key: record[key] for key in ("id", "config", "code")}
    found |= {"lives": lives, "iteration": lives[-1]["iterations"][1]}
    found |= {"state": lives[-1]["outcome"] or "unknown", "reason": lives[-1]["reason"]}
    if beat is None:
        return found
    found |= {
        key: beat[key]
        for key in ("total_iterations", "epoch", "max_epochs", "budgets", "latest", "best")
    }
    if found["state"] == "unknown" and beat["life"]["id"] == lives[-1]["id"]:
        found |= _liveness(folder, beat)
    return found


def _liveness(folder: Location, beat: Document) -> dict[str, Any]:
    """Look at the process if it is on this machine, and otherwise at the age of its last sign."""
    silence = max(time.time() - (folder / files.STATUS).modified(), 0.0)
    is_running = lease.is_running(beat["process"])
    if is_running is False:
        return {"state": "killed", "seconds_silent": silence}
    if silence > max(_LEAST_SILENCE, 4 * beat["period"]):
        return {"state": "silent", "seconds_silent": silence}
    done, rate = beat["life"]["iterations"][1], beat["rate"]
    # A budget of samples or tokens lasts as long as it would at the mean size of an update.
    ends = [done * limit / used for used, limit in beat["budgets"].values() if used]
    ends += [] if beat["total_iterations"] is None else [beat["total_iterations"]]
    left = max(min(ends) - done, 0) / rate if ends and rate else None
    timing = {"rate": rate, "seconds_left": left, "seconds_still": beat["seconds_still"]}
    return {"state": "running", "seconds_silent": silence} | timing


def _from_log(folder: Location) -> dict[str, Any]:
    """A run of release 0.1 has no record, but its log and its checkpoints tell a part."""
    latest: dict[str, Any] = {}
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file. Give a run's out_dir.")
    if (log := folder / LOG).is_file():
        with log.open() as file:
            file.seek(max(log.size() - _TAIL, 0))
            for row in _parsed(file):
                latest |= row
    elif saved := checkpoints(folder, "checkpoints", ""):
        latest["iteration"] = saved[0]["iteration"]
    elif not is_run(folder):  # A run that is starting, or has failed to, has only empty folders.
        raise FileNotFoundError(_no_run(folder))
    values = {key: value for key, value in latest.items() if key not in COUNTERS}
    return {"iteration": latest.get("iteration"), "epoch": latest.get("epoch"), "latest": values}


def _no_run(folder: Location) -> str:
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


def own_checkpoints(folder: Location, beat: Document | None) -> list[dict[str, Any]]:
    """List the checkpoints where the run's latest life keeps them, the newest first."""
    homes = (beat or {}).get("checkpoints", [["checkpoints", ""]])
    found = [item for home, suffix in homes for item in checkpoints(folder, home, suffix)]
    return sorted(found, key=lambda item: -int(item["iteration"]))


def checkpoints(folder: Location, home: str, suffix: str) -> list[dict[str, Any]]:
    """List the finished checkpoints in `home`, a place within or beside a run, the newest first."""
    paths = set(storage.location(home, folder).iterdir())
    pattern = re.compile(rf"iter_([0-9]+){re.escape(suffix)}\.pt")
    found = [
        {"iteration": int(match[1]), "path": str(path)}
        for path in paths
        if (match := pattern.fullmatch(path.name))
        and (path.unfinished not in paths or path.is_file())
    ]
    return sorted(found, key=lambda item: -int(item["iteration"]))


def rows_of(folder: Location, having: str | None = None) -> Iterator[dict[str, Any]]:
    """Yield the rows of a run's log. Naming a key spares the parsing of most rows without it."""
    return _lines_as_json(folder / LOG, b"" if having is None else json.dumps(having).encode())


def _lines_as_json(path: Location, needle: bytes = b"") -> Iterator[dict[str, Any]]:
    # In an object store, only the journal knows the end of a file that is still growing.
    if (journal := path.journal()).size:
        with journal.open() as file:
            yield from _parsed(line for line in file if needle in line)


def _parsed(lines: Any) -> Iterator[dict[str, Any]]:
    for line in lines:
        with contextlib.suppress(ValueError):  # A live run may be writing the last line.
            if isinstance(item := json.loads(line), dict):
                yield item


def _kept_skips(events: list[dict[str, Any]]) -> int:
    """Count the skipped updates that no roll-back has gone back over."""
    skipped: set[int] = set()
    for event in events:
        if event.get("kind") in _SKIPS:
            skipped.add(event["iteration"])
        elif event.get("kind") in ("rollback", "new_level"):
            skipped = {iteration for iteration in skipped if iteration <= event["to"]}
    return len(skipped)
