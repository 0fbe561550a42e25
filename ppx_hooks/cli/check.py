"""``ppx check``: run a script for a few updates, kill it, resume it, and compare."""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
from typing import Any

import psutil

from ppx_hooks import storage
from ppx_hooks._support.console.messages import printable
from ppx_hooks.cli.rehearsal import verdict
from ppx_hooks.cli.rehearsal.verdict import Trace
from ppx_hooks.storage import Location
from ppx_hooks.storage.diversion import VARIABLE, temporary_folder

_LAST_LINES = 25
_LIVES = {
    "straight": "Training, with a checkpoint half-way and a kill at the end",
    "resumed": "Resuming from that checkpoint",
    "again": "Resuming once more, to tell lost state from chance",
}


class _FailedError(Exception):
    """A life has not come to its end. The arguments are why, and its last lines of output."""


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Return the first difference with its likely cause, or the problem that ended a life."""
    command = [options.script, *options.arguments]
    if options.script.endswith(".py"):
        if not storage.location(options.script).is_file():
            raise FileNotFoundError(f"There is no file {options.script}.")
        command.insert(0, sys.executable)
    plan = {"updates": options.updates, "eval_batches": options.eval_batches}
    result: dict[str, Any] = {"ok": False, "problem": None, "output": None}
    result |= {"difference": None, "cause": None, "suspects": [], "overridden": None}
    with temporary_folder() as folder:
        try:
            return result | _rehearse(command, folder, plan | {"saved_at": None, "ended_at": None})
        except _FailedError as failure:
            return result | {"problem": failure.args[0], "output": failure.args[1]}


def _rehearse(command: list[str], folder: Location, plan: dict[str, Any]) -> dict[str, Any]:
    straight = _live("straight", command, folder, plan)
    span = {key: straight[0][key] for key in ("saved_at", "ended_at")}
    resumed = _live("resumed", command, folder, plan | span)
    difference = verdict.first_difference(straight, resumed)
    difference = difference or verdict.lost_weights(straight, resumed)
    rank = difference["rank"] if difference else 0
    suspects = verdict.suspects(straight[rank], resumed[rank], only_reset=difference is None)
    result = {"ok": difference is None, "ranks": len(straight), "suspects": suspects} | span
    result["ended_at"] = max(map(int, straight[0]["updates"]))
    result["overridden"] = resumed[0]["overridden"]
    if difference is None:
        return result
    again = _live("again", command, folder, plan | span)
    is_repeatable = verdict.first_difference(resumed, again) is None
    cause = verdict.cause(difference, suspects, is_repeatable)
    return result | {"difference": difference, "cause": cause, "repeatable": is_repeatable}


def _live(life: str, command: list[str], folder: Location, plan: dict[str, Any]) -> list[Trace]:
    """Run the script until the rehearsal kills it, and return each rank's notes."""
    print(f"{_LIVES[life]}...", file=sys.stderr, flush=True)
    (folder / "plan.json").write_text(json.dumps(plan | {"life": life}))
    done, log = folder / life / "done", folder / f"{life}.log"
    with log.commit() as file:
        status = _run_until(done, command, _environment(folder), file)
    text = log.read_bytes().decode(errors="replace").replace(f"{folder}/files", "")
    output = "\n".join(text.splitlines()[-_LAST_LINES:])
    if not done.exists():
        if status == 0:
            raise _FailedError("The script ended without training with ppx_hooks.", output)
        when = "" if life == "straight" else " when it was resumed"
        raise _FailedError(f"The script failed{when}, with exit status {status}.", output)
    ranks = range(sum(path.name.startswith("rank_") for path in done.parent.iterdir()))
    traces = [json.loads((done.parent / f"rank_{rank}.json").read_bytes()) for rank in ranks]
    if problem := traces[0]["problem"]:
        raise _FailedError(problem, None)
    return traces


def _environment(folder: Location) -> dict[str, str]:
    """Return variables that divert the run's files, and the script's own calls of a tracker."""
    own = {VARIABLE: str(folder), "PYTHONUNBUFFERED": "1", "WANDB_MODE": "disabled"}
    own |= {"MLFLOW_TRACKING_URI": f"file://{folder}/mlruns", "MLFLOW_ALLOW_FILE_STORE": "true"}
    dropped = ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID")
    return {name: value for name, value in os.environ.items() if name not in dropped} | own


def _run_until(done: Location, command: list[str], environment: dict[str, str], log: Any) -> int:
    process = subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    # The script is in a session of its own, so a signal to this process must end it from here.
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while process.poll() is None and not done.exists():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.05)
    finally:
        signal.signal(signal.SIGTERM, earlier)
        _kill_with_descendants(process)
    return process.wait()


def _kill_with_descendants(process: "subprocess.Popen[bytes]") -> None:
    """Kill a process's group, and descendants that have left it, as torchrun's ranks have."""
    descendants = []
    if process.returncode is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()


def show(result: dict[str, Any], options: argparse.Namespace) -> None:
    """Print the verdict."""
    from ppx_hooks.cli import output

    out, text = output.console(), output.text
    if result["problem"]:
        for line in (result["output"] or "").splitlines():
            print(printable(line.expandtabs()))
        out.print(text("Failed.", "bold red"), text(result["problem"]))
        return
    span = f"from iteration {result['saved_at']} to {result['ended_at']}"
    span += f", on {result['ranks']} ranks" if result["ranks"] > 1 else ""
    if difference := result["difference"]:
        out.print(text("Not exact.", "bold red"), text(f"The resumed run is another run, {span}."))
        rows = [("first difference", _difference_in_words(difference, result["ranks"]))]
        label = "not restored"
    else:
        out.print(text("Exact.", "bold green"), text(f"The resumed run has the same bits, {span}."))
        rows, label = [], "not restored, and without effect so far"
    rows += [("" if n else label, _suspect_in_words(s)) for n, s in enumerate(result["suspects"])]
    rows += [("likely cause", result["cause"])] if difference else []
    if given := result["overridden"]:
        advice = f"The check left out resume={given}. With it, a second start does not resume."
        rows.append(("before the long run", advice))
    for title, words in rows:
        if title:
            out.print(text(f"{title.capitalize()}:", "bold"))
        output.emit(out, output.grid([("", words)]))


def _difference_in_words(difference: dict[str, Any], ranks: int) -> str:
    where = f"At iteration {difference['iteration']}"
    where += f" on rank {difference['rank']}" if ranks > 1 else ""
    what, name = verdict.PARTS[difference["part"]], difference["name"]
    what = name if difference["part"] == "batch" else f"{what} {name}"
    old, new = difference["straight"], difference["resumed"]
    if _are_readable(old, new):
        return f"{where}, {what} is {old} without the kill, and {new} after it."
    return f"{where}, {what} differs."


def _suspect_in_words(suspect: dict[str, Any]) -> str:
    name, old, new = suspect["name"], suspect["saved"], suspect["resumed"]
    if _are_readable(old, new):
        return f"{name} was {old} at the checkpoint, and is {new} after the resume."
    if suspect["reset"]:
        return f"{name} changes in training, and starts again after the resume."
    return f"{name} is not the same after the resume."


def _are_readable(*texts: str | None) -> bool:
    return all(text is not None and not text.startswith("#") for text in texts)
