"""``ppx compare``."""

import argparse
import concurrent.futures
import fnmatch
import json
import math
import posixpath
from collections.abc import Iterable, Sequence
from typing import Any

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks._support.config import flattened
from ppx_hooks.records import files, status
from ppx_hooks.storage import Location

Run = dict[str, Any]
_AT_ONCE = 16  # Requests to an object store mostly wait.
_MOST_SCORES, _MOST_FROM_ONE_GROUP = 8, 6


def run(options: argparse.Namespace) -> dict[str, Any]:
    """Return the runs, each with the settings that are not the same in all, and its scores."""
    given = [storage.location(where) for where in options.runs]
    sort_key, mode = options.min or options.max, "min" if options.min else "max"
    with concurrent.futures.ThreadPoolExecutor(_AT_ONCE if given[0].is_remote else 1) as pool:
        folders = list(dict.fromkeys(f for found in pool.map(_runs_at, given) for f in found))
        runs = list(pool.map(lambda folder: _read(folder, sort_key, mode), folders))
    known = list(dict.fromkeys(key for r in runs for key in (*r["best"], *r["latest"])))
    if sort_key and not any(sort_key in r["best"] for r in runs):
        lacking = f"No run has a finite value of {sort_key!r} in its {status.LOG} to be sorted by."
        raise ValueError(lacking if sort_key in known else _unknown(sort_key, known))
    keys = _chosen(options.key, known, runs)
    differing = [k for k in _differing([r["config"] for r in runs]) if not _is_out_dir(k, runs)]
    for r, name in zip(runs, _short_names(folders), strict=True):
        r["name"] = name
        r["config"] = {key: r["config"][key] for key in differing if key in r["config"]}
        r["latest"] = {key: r["latest"][key] for key in keys if key in r["latest"]}
        r["best"] = {key: best for key, best in r["best"].items() if key in (*keys, sort_key)}
    if sort_key:
        sign = 1 if mode == "min" else -1
        runs.sort(key=lambda r: sign * r["best"].get(sort_key, {}).get("value", sign * math.inf))
    if options.plot:
        from ppx_hooks.cli import plot

        plot.draw(runs, keys, storage.location(options.plot))
    return {"runs": runs, "settings": differing, "keys": keys, "plot": options.plot}


def _runs_at(folder: Location) -> list[Location]:
    """List the runs in a folder, or the folder if it is one. A URL cannot have wildcards."""
    if folder.is_file():  # A shell's wildcard gives the other files of a sweep too.
        return []
    return [folder] if status.is_run(folder) else status.runs_in(folder) or [folder]


def _read(folder: Location, sort_key: str | None, mode: str) -> Run:
    found = status.summary(folder, files.read(folder, files.RUN), files.read(folder, files.STATUS))
    own: Run = {key: found[key] for key in ("run", "state", "iteration", "latest", "best")}
    own["config"] = flattened(found["config"])
    if commit := found["code"].get("commit"):
        own["config"].setdefault("(commit)", commit[:10] + ("+" if found["code"]["edits"] else ""))
    if sort_key and own["best"].get(sort_key, {}).get("mode") != mode:
        own["best"].pop(sort_key, None)
        own["best"] |= _best_in_log(folder, sort_key, mode)
    return own


def _best_in_log(folder: Location, key: str, mode: str) -> dict[str, Any]:
    rows = status.rows_of(folder, having=key)
    pairs = ((float(row[key]), row["iteration"]) for row in rows if key in row)
    finite = [pair for pair in pairs if math.isfinite(pair[0])]
    if not finite:
        return {}
    value, iteration = (min if mode == "min" else max)(finite, key=lambda pair: pair[0])
    return {key: {"mode": mode, "value": value, "iteration": iteration}}


def _chosen(patterns: Sequence[str] | None, known: list[str], runs: list[Run]) -> list[str]:
    """Return the keys that match, or by default the watched ones and the usual scores."""
    if not runs:
        raise ValueError("These are files. Give the runs' folders.")
    if patterns is None:
        watched = [key for r in runs for key in r["best"]]
        scores = [key for key in known if key.startswith(("val", "test", "eval"))]
        trained = [key for key in known if key.startswith("train/")]
        usual = [*watched, *scores[:_MOST_FROM_ONE_GROUP], *trained] or known
        return list(dict.fromkeys(usual))[:_MOST_SCORES]
    keys = []
    for pattern in patterns:
        found = [key for key in known if key == pattern or fnmatch.fnmatchcase(key, pattern)]
        if not found:
            raise ValueError(_unknown(pattern, known))
        keys += found
    return list(dict.fromkeys(keys))


def _unknown(key: str, known: list[str]) -> str:
    cure = arguments.hint(key, known) or f" Among the keys are {known[:20]}."
    return f"No run has logged {key!r}.{cure}"


def _differing(configs: list[dict[str, Any]]) -> list[str]:
    """List the keys whose values differ. They are compared as JSON, where true is not 1."""
    keys = dict.fromkeys(key for config in configs for key in config)
    return [
        key
        for key in keys
        if len({json.dumps(config[key]) if key in config else None for config in configs}) > 1
    ]


def _is_out_dir(key: str, runs: list[Run]) -> bool:
    """Return whether a setting only repeats each run's own folder."""
    values = [str(r["config"].get(key)).removeprefix("./").rstrip("/") for r in runs]
    paths = [f"/{storage.location(r['run']).resolve()}" for r in runs]
    return all(
        path.endswith(f"/{value}") and "/" in value
        for path, value in zip(paths, values, strict=True)
    )


def _short_names(folders: Iterable[Location]) -> list[str]:
    """Return the paths without the folders that all of them start with."""
    paths = [str(folder.resolve()).split("/") for folder in folders]
    shared = len(posixpath.commonprefix([path[:-1] for path in paths]))
    return ["/".join(path[shared:]) for path in paths]


def show(result: dict[str, Any], options: argparse.Namespace) -> None:
    """Print a row for each run; where that is too wide, a column; and failing that, a block."""
    from ppx_hooks.cli import output
    from ppx_hooks.cli.status import STYLES

    out, runs, text = output.console(), result["runs"], output.text
    columns: list[tuple[str, list[Any]]] = [
        ("run", [text(r["name"], "bold") for r in runs]),
        ("state", [text(r["state"], STYLES.get(r["state"], "")) for r in runs]),
    ]
    for key in result["settings"]:
        values = (output.setting(r["config"].get(key, "-")) for r in runs)
        columns.append((key, [text(value, "cyan") for value in values]))
    first_number = len(columns)
    columns.append(("iteration", [output.number(r["iteration"]) for r in runs]))
    for key in dict.fromkeys(key for r in runs for key in r["best"]):
        bests = [r["best"].get(key, {}).get("value") for r in runs]
        columns.append((f"best {key}", list(map(output.number, bests))))
    for key in result["keys"]:
        columns.append((key, [output.number(r["latest"].get(key)) for r in runs]))
    lines = [[text(title, "bold"), *cells] for title, cells in columns]
    by_row = output.grid(zip(*lines, strict=True), right=range(first_number, len(lines)))
    if not out.is_terminal or output.fits(out, by_row):
        output.emit(out, by_row)
    elif output.fits(out, by_column := output.grid(lines)):
        output.emit(out, by_column)
    else:
        for number in range(1, len(runs) + 1):
            out.line(int(number > 1))
            output.emit(out, output.grid([(line[0], line[number]) for line in lines]))
    if result["plot"]:
        out.print(text(f"The curves are in {result['plot']}."), soft_wrap=True)
