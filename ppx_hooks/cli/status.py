"""``ppx status``."""

import argparse
import time
from collections.abc import Iterator
from typing import Any

from rich.text import Text

from ppx_hooks.cli import output
from ppx_hooks.cli.output import duration, grid, number, text
from ppx_hooks.records import setup
from ppx_hooks.records.status import run_status

Status = dict[str, Any]
STYLES = {"running": "green", "failed": "red", "killed": "red", "silent": "red"}
_MOST_VALUES, _MOST_LIVES = 12, 3
_LONG_STILL = 60  # Seconds without an update that are worth a mention.
_PARTS = {"startup": "start-up", "redone": "redone work", "skipped": "skipped updates"}


def run(options: argparse.Namespace) -> Status:
    """Return the run's status."""
    return run_status(options.run)


def show(status: Status, options: argparse.Namespace) -> None:
    """Print it as labelled sections, which a narrow terminal gets one below the other."""
    out = output.console()
    sections = [(text(label, "bold"), body) for label, body in _sections(status, options.all)]
    if out.width >= 60:
        table = grid(sections)
        table.columns[0].no_wrap = True
        output.emit(out, table)
        return
    for label, body in sections:
        if label:
            out.print(label)
        output.emit(out, grid([("", body)]))


def _sections(status: Status, everything: bool) -> Iterator[tuple[str, Any]]:
    yield "run", status["run"]
    yield (
        "state",
        Text.assemble(text(status["state"], STYLES.get(status["state"], "")), _why(status)),
    )
    if status["iteration"] is not None:
        yield "progress", _progress(status)
    if status["rate"]:
        left = status["seconds_left"]
        yield "time left", f"{'unknown' if left is None else duration(left)}, at {_rate(status)}"
    if latest := status["latest"]:
        keys = sorted(latest, key=lambda key: (not key.startswith(("train/", "val")), key))
        shown = keys if everything else keys[:_MOST_VALUES]
        yield "latest", grid([(key, number(latest[key])) for key in shown], right=[1])
        if len(shown) < len(keys):
            yield "", f"and {len(keys) - len(shown):,} more: see --all"
    if best := status["best"]:
        yield "best", grid([(key, number(b["value"]), _when(b)) for key, b in best.items()], [1])
    yield "checkpoints", _checkpoints(status, everything)
    yield "recoveries", _recoveries(status)
    if spent := status["goodput"]:
        yield "goodput", f"{spent['share']:.1%} of {duration(spent['total'])}"
        parts = sorted(spent["seconds"].items(), key=lambda item: -item[1])
        shares = [
            (_PARTS.get(p, p), f"{s / spent['total']:.1%}", duration(s)) for p, s in parts if s
        ]
        yield "", grid(shares, right=[1, 2])
    if len(lives := status["lives"]) > 1:
        numbered = list(enumerate(lives, 1))[0 if everything else -_MOST_LIVES :]
        yield "lives", grid([(n, _life(life, status)) for n, life in numbered], right=[0])


def _why(status: Status) -> Text:
    state, life = status["state"], (status["lives"] or [None])[-1]
    if life is None:
        return text(": the folder has no run.json")
    if state == "running":
        still = status["seconds_still"]
        waiting = f", but without an update for {duration(still)}" if still > _LONG_STILL else ""
        return text(f" on {life['host']}{waiting}")
    if state == "silent":
        silence = duration(status["seconds_silent"])
        return text(f": no sign from {life['host']} for {silence}, so it was probably killed")
    ago = f" {duration(max(time.time() - life['ended'], 0))} ago"
    return text(f"{ago}: {status['reason']}" if status["reason"] else ago)


def _progress(status: Status) -> str:
    done, total = status["iteration"], status["total_iterations"]
    words = f"iteration {done:,}" + (f" of {total:,} ({100 * done // total}%)" if total else "")
    for unit, (used, limit) in status["budgets"].items():
        words += f", {used:,} of {limit:,} {unit}s ({min(100 * used // (limit or 1), 100)}%)"
    if None not in (status["epoch"], status["max_epochs"]):
        return f"{words}, {status['epoch']} of {status['max_epochs']:g} epochs"
    return f"{words}, {output.count(status['epoch'], 'epoch')}" if status["epoch"] else words


def _rate(status: Status) -> str:
    rate = status["rate"]
    return f"{number(rate)} iterations a second" if rate >= 1 else f"{1 / rate:.3g} s an iteration"


def _when(best: dict[str, Any]) -> str:
    return f"at {best['iteration']:,}" if "iteration" in best else ""


def _checkpoints(status: Status, everything: bool) -> str:
    names = [item["path"].rpartition("/")[2] for item in status["checkpoints"]]
    if everything or len(names) <= 5:
        return ", ".join(names) or "none"
    return f"{', '.join(names[:4])} and {len(names) - 4:,} more"


def _recoveries(status: Status) -> Any:
    counts = [f"{n:,} {kind.replace('_', ' ')}" for kind, n in status["recoveries"].items()]
    if not counts:
        return "none"
    return grid([(", ".join(counts),), (f"last: {status['last_recovery'].get('message')}",)])


def _life(life: dict[str, Any], status: Status) -> str:
    first, last = life["iterations"]
    words = f"{first:,} to {last:,} on {life['host']}, {life['outcome'] or status['state']}"
    changed = "; ".join(setup.in_words(life["changes"]))
    return f"{words}; changed: {changed}" if changed else words
