"""The picture of ``ppx compare --plot``: a panel for each key, and in it a curve for each run."""

import collections
import importlib.util
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks._support.console.messages import printable
from ppx_hooks.extensions.logs import curves
from ppx_hooks.records import status
from ppx_hooks.storage import Location

_MOST_COLOURS, _LONGEST_LINE = 10, 32
_GREY = "#cbd5e0"


def draw(runs: Sequence[dict[str, Any]], keys: Sequence[str], target: Location) -> None:
    """Draw the runs' logs. A run has the same colour in every panel."""
    kind = arguments.one_of(
        "The picture's ending", target.name.rpartition(".")[2].lower(), ("png", "svg", "pdf", "jpg")
    )
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("--plot needs matplotlib: pip install matplotlib.")
    panels: dict[str, dict[str, curves.Curve]] = {
        key: collections.defaultdict(curves.Curve) for key in keys
    }
    for run in runs:
        for row in status.rows_of(storage.location(run["run"])):
            for key in panels.keys() & row.keys():
                panels[key][run["name"]].add(row["iteration"], float(row[key]))
    if not (panels := {key: lines for key, lines in panels.items() if lines}):
        raise ValueError(f"The curves come from {status.LOG}, and no run has one with these keys.")
    target.write_bytes(curves.picture_in(kind, _figure_of(panels, [run["name"] for run in runs])))
    target.wait()


def _figure_of(panels: dict[str, dict[str, curves.Curve]], names: list[str]) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    # The first runs are the best ones if the table is sorted. The others stay grey behind them.
    colours = {name: f"C{number}" for number, name in enumerate(names[:_MOST_COLOURS])}
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4 * columns + 1.5, 3 * rows), layout="constrained")
    for number, (key, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.set_title(_label(key), loc="left", fontweight="bold", size=11, parse_math=False)
        axes.set_xlabel("iteration")
        for name, curve in reversed(lines.items()):
            x, y, _, _ = curve.arrays()
            marker = "o" if len(x) <= 30 else None
            axes.plot(x, y, color=colours.get(name, _GREY), marker=marker, markersize=3)
        axes.grid(color="#e2e8f0")
        axes.locator_params("x", nbins=5, integer=True)
        axes.spines[["top", "right"]].set_visible(False)
    if len(names) > len(colours):
        colours[f"{len(names) - len(colours)} more"] = _GREY
    handles = [Line2D([], [], color=colour) for colour in colours.values()]
    labels = list(map(_label, colours))
    legend = figure.legend(handles, labels, loc="outside right upper", frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _label(name: str) -> str:
    """Wrap a long name, which would squeeze the panels or run over its neighbours."""
    return textwrap.fill(printable(name), _LONGEST_LINE, max_lines=4, placeholder="...")
