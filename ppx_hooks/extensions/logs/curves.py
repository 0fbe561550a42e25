"""Curves that take the same room however long a run is, and their picture."""

import collections
import io
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppx_hooks._support.console.messages import printable

MOST_PANELS = 60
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
    stem, _, number = key.rpartition("/")
    if stem and number.isdecimal():  # One value for each class, say.
        title, label = place_of(stem)
        return title, f"{label} {number}".lstrip()
    return (rest, first) if rest else (first, "")


def figure_of(curves: Mapping[str, Curve], x_label: str) -> Any:
    """Return a matplotlib figure with a panel for each kind of value, up to `MOST_PANELS`."""
    from matplotlib.figure import Figure  # Not pyplot, which would choose the user's backend.

    panels: dict[str, dict[str, Curve]] = collections.defaultdict(dict)
    for key, curve in curves.items():
        title, label = place_of(key)
        panels[title][label] = curve
    count = min(len(panels), MOST_PANELS)
    columns = 2 if count == 4 else min(count, 3) if count <= 12 else 5
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for number, (title, lines) in enumerate(itertools.islice(panels.items(), count), 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.set_title(printable(title), loc="left", fontweight="bold", size=11, parse_math=False)
        axes.set_xlabel(printable(x_label), parse_math=False)
        _draw(axes, {label: curve.arrays() for label, curve in lines.items()})
        if title == _UNITS["time"] and axes.dataLim.y0 > 0:
            axes.set_yscale("log")  # The parts differ by orders of magnitude.
    if len(panels) > count:
        note = f"{count} of {len(panels)} panels. Give PlotReport the keys to draw."
        figure.suptitle(note, color=_COLOURS[3])
    return figure


def _draw(axes: Any, arrays: dict[str, Any]) -> None:
    from matplotlib.collections import LineCollection

    # The highest first, as a legend has room for a few only. Train keeps one colour everywhere.
    labels = list(arrays)
    if len(labels) > len(_COLOURS):
        labels.sort(key=lambda label: -np.nan_to_num(arrays[label][1]).mean())
    labels.sort(key=lambda label: label != "train")
    colours = _COLOURS[labels[0] == "val" :]
    if rest := [np.column_stack(arrays[label][:2]) for label in labels[len(colours) :]]:
        axes.add_collection(LineCollection(rest, colors="#cbd5e0", linewidths=1))
    for number, (label, colour) in enumerate(zip(labels, colours, strict=False)):
        x, y, low, high = arrays[label]
        style: dict[str, Any] = {"marker": "o" if len(x) <= 30 else None, "markersize": 3}
        style |= {"zorder": 3 - number / 1e6, "linewidth": 1.6}  # The first lies on top.
        axes.plot(x, y, color=colour, label=printable(label), **style)
        if (low != high).any():
            axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
    axes.grid(color="#e2e8f0")
    axes.set_axisbelow(True)
    axes.locator_params("x", nbins=5, integer=True, steps=[1, 2, 5, 10])
    axes.spines[["top", "right"]].set_visible(False)
    if any(labels):
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "handlelength": 1, "fontsize": 7}
        place = beside if len(labels) > 3 else {"fontsize": 9}
        for text in axes.legend(handles=list(axes.lines), edgecolor="none", **place).get_texts():
            text.set_parse_math(False)


def picture_of(curves: Mapping[str, Curve], x_label: str, kind: str) -> bytes:
    """Return the figure as the bytes of a file of that kind, such as "png"."""
    return picture_in(kind, figure_of(curves, x_label))


def picture_in(kind: str, figure: Any) -> bytes:
    """Return any figure as the bytes of a file of that kind."""
    figure.savefig(buffer := io.BytesIO(), format=kind, dpi=100)
    return buffer.getvalue()
