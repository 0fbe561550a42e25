"""Curves that take the same room however long a run is, and their picture."""

import collections
import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppx_hooks._support.console import printable

_UNITS = {"time": "time (seconds an iteration)", "memory": "memory (MiB)"}
_COLOURS = ["#2b6cb0", "#dd6b20", "#2f855a", "#c53030", "#6b46c1", "#0987a0", "#b83280", "#718096"]


class Curve:
    """At most `LIMIT` points. When it is full, neighbours are joined in pairs.

    A joined point keeps its lowest and highest value, so that a spike stays in the picture.
    """

    LIMIT = 1000

    def __init__(self) -> None:
        self._span = 1
        self._points: list[list[float]] = []  # Count, sum of x, sum of y, lowest y, highest y.

    def add(self, x: float, y: float) -> None:
        """Add a point. One that is not finite leaves a gap."""
        y = y if math.isfinite(y) else math.nan
        points, new = self._points, [1, x, y, y, y]
        if len(points) == self.LIMIT and points[-1][0] == self._span:
            points[:] = map(_joined, points[::2], points[1::2])
            self._span *= 2
        points.append(_joined(points.pop(), new) if points and points[-1][0] < self._span else new)

    def arrays(self) -> tuple[Any, Any, Any, Any]:
        """Return x, y, and the lowest and highest y."""
        counts, xs, ys, lows, highs = np.array(self._points).T
        return xs / counts, ys / counts, lows, highs


def _joined(a: list[float], b: list[float]) -> list[float]:
    return [a[0] + b[0], a[1] + b[1], a[2] + b[2], min(a[3], b[3]), max(a[4], b[4])]


def place_of(key: str) -> tuple[str, str]:
    """Return a key's panel and its label there. ``train/loss`` and ``val/loss`` share a panel."""
    first, _, rest = key.partition("/")
    if first in ("time", "memory", "lr"):
        return _UNITS.get(first, first), rest.removeprefix("extension/")
    if first in ("weights", "gradients"):
        label, _, statistic = rest.rpartition("/")
        return f"{first}: {statistic}", label
    return (rest, first) if rest else (first, "")


def figure_of(curves: Mapping[str, Curve], x_label: str) -> Any:
    """Return a matplotlib figure with a panel for each kind of value."""
    from matplotlib.figure import Figure  # Not pyplot, which would choose the user's backend.

    panels: dict[str, dict[str, Curve]] = collections.defaultdict(dict)
    for key, curve in curves.items():
        title, label = place_of(key)
        panels[title][label] = curve
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for number, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.set_title(printable(title), loc="left", fontweight="bold", size=11, parse_math=False)
        axes.set_xlabel(printable(x_label), parse_math=False)
        _draw(axes, lines)
        if title == _UNITS["time"] and axes.dataLim.y0 > 0:
            axes.set_yscale("log")  # The parts differ by orders of magnitude.
    return figure


def _draw(axes: Any, lines: dict[str, Curve]) -> None:
    # The highest first, as a legend has room for a few only. Train keeps one colour everywhere.
    arrays = {label: curve.arrays() for label, curve in lines.items()}
    labels = list(arrays)
    if len(labels) > len(_COLOURS):
        labels.sort(key=lambda label: -np.nan_to_num(arrays[label][1]).mean())
    first = int(labels[0] == "val" and "train" not in labels)
    handles = []
    style: dict[str, Any]
    for number, label in enumerate(sorted(labels, key=lambda label: label != "train"), first):
        x, y, low, high = arrays[label]
        colour = _COLOURS[number] if number < len(_COLOURS) else "#cbd5e0"
        style = {
            "marker": "o" if len(x) <= 30 else None,
            "markersize": 3,
            "zorder": 3 - number / 1e6,
        }
        handles += axes.plot(x, y, color=colour, linewidth=1.6, label=printable(label), **style)
        if (low != high).any():
            axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
    axes.grid(color="#e2e8f0")
    axes.set_axisbelow(True)
    axes.locator_params("x", nbins=5, integer=True, steps=[1, 2, 5, 10])
    axes.spines[["top", "right"]].set_visible(False)
    if any(labels):
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "handlelength": 1, "fontsize": 7}
        style = beside if len(labels) > 3 else {"fontsize": 9}
        legend = axes.legend(handles=handles[: len(_COLOURS)], edgecolor="none", **style)
        for text in legend.get_texts():
            text.set_parse_math(False)


def picture_of(curves: Mapping[str, Curve], x_label: str, kind: str) -> bytes:
    """Return the figure as the bytes of a file of that kind, such as "png"."""
    buffer = io.BytesIO()
    figure_of(curves, x_label).savefig(buffer, format=kind, dpi=100)
    return buffer.getvalue()
