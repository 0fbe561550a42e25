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
_MOST_LARGE_PANELS = 12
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
    is_crowded = count > _MOST_LARGE_PANELS
    if is_crowded:  # Fitting the layout to the labels would take three times as long as the rest.
        columns, rows = 5, math.ceil(count / 5)
        figure = Figure(figsize=(15, height := 1.9 * rows + 0.7))
        figure.subplots_adjust(0.05, 0.75 / height, 0.99, 1 - 0.35 / height, 0.3, 0.5)
        figure.supxlabel(printable(x_label), y=0.2 / height, size=10, parse_math=False)
    else:
        columns = 2 if count == 4 else min(count, 3)
        rows = math.ceil(count / columns)
        figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for number, (title, lines) in enumerate(itertools.islice(panels.items(), count), 1):
        axes = figure.add_subplot(rows, columns, number)
        style: Any = {"fontweight": "bold", "size": 9 if is_crowded else 11, "parse_math": False}
        axes.set_title(printable(title), loc="left", y=1 if is_crowded else None, **style)
        _draw(axes, lines, is_crowded)
        if is_crowded:
            _make_small(axes)
        else:
            axes.set_xlabel(printable(x_label), parse_math=False)
        if title == _UNITS["time"] and axes.dataLim.y0 > 0:
            axes.set_yscale("log")  # The parts differ by orders of magnitude.
    if len(panels) > count:
        note = f"{count} of {len(panels)} panels. Give PlotReport the keys to draw."
        figure.text(0.99, 0.2 / height, note, ha="right", va="bottom", color=_COLOURS[3])
    return figure


def _make_small(axes: Any) -> None:
    """Leave a panel few ticks, which take most of the time to draw."""
    axes.locator_params("x", nbins=2)
    axes.locator_params("y", nbins=3)
    axes.yaxis.set_major_formatter("{x:g}")  # A common factor would be drawn over the title.
    axes.tick_params(labelsize=8, length=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_label_coords(0, 0)  # Otherwise each tick is measured to place an empty label.


def _draw(axes: Any, lines: dict[str, Curve], is_crowded: bool) -> None:
    from matplotlib.collections import LineCollection

    # The highest first, as a legend has room for a few only. Train keeps one colour everywhere.
    arrays = {label: curve.arrays() for label, curve in lines.items()}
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
        style |= {"zorder": 3 - number / 1e6, "linewidth": 1.6}
        axes.plot(x, y, color=colour, label=printable(label), **style)
        if (low != high).any():
            axes.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
    axes.grid(color="#e2e8f0")
    axes.set_axisbelow(True)
    axes.locator_params("x", nbins=5, integer=True, steps=[1, 2, 5, 10])
    axes.spines[["top", "right"]].set_visible(False)
    if is_crowded and len(labels) == 1:  # The label joins the title, which spares a legend.
        axes.set_title(printable(labels[0]), loc="right", y=1, size=8, parse_math=False)
    elif any(labels):
        if is_crowded:
            style = {"loc": "upper right", "handlelength": 1, "fontsize": 6}
        elif len(labels) > 3:
            style = {"loc": "upper left", "bbox_to_anchor": (1, 1), "handlelength": 1}
            style["fontsize"] = 7
        else:
            style = {"fontsize": 9}
        legend = axes.legend(handles=list(axes.lines), edgecolor="none", **style)
        for text in legend.get_texts():
            text.set_parse_math(False)


def picture_of(curves: Mapping[str, Curve], x_label: str, kind: str) -> bytes:
    """Return the figure as the bytes of a file of that kind, such as "png"."""
    return picture_in(kind, figure_of(curves, x_label))


def picture_in(kind: str, figure: Any) -> bytes:
    """Return any figure as the bytes of a file of that kind."""
    figure.savefig(buffer := io.BytesIO(), format=kind, dpi=100)
    return buffer.getvalue()
