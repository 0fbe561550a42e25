"""PlotReport: a run's curves as a picture."""

import collections
import gc
import importlib.util
from collections.abc import Iterable
from pathlib import PurePosixPath
from time import perf_counter

from ppx_hooks import storage
from ppx_hooks._support import arguments
from ppx_hooks.extensions.base import extensions_of
from ppx_hooks.extensions.logs.curves import Curve, picture_of
from ppx_hooks.extensions.logs.log_report import LogReport
from ppx_hooks.extensions.logs.rows import COUNTERS, Row
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import PathOrUrl

_KINDS = (".png", ".svg", ".pdf", ".jpg")
_LEAST_SECONDS = 5
_MOST_SHARE = 0.02


class PlotReport(LogReport):
    """Adds a point of means to each curve when its trigger fires, and draws ``<out_dir>/plot.png``.

    Keys such as ``train/loss`` and ``val/loss`` share a panel. The picture is drawn at the end,
    and before that as often as 2% of the run's time allows. The points are kept in a hidden file
    beside it, so the curves are whole after a resume.

    Args:
        keys: The keys to draw. By default, all.
        x_key: "iteration", "epoch" or "elapsed_time".
        filename: The picture, within `out_dir`: a .png, .svg, .pdf or .jpg.

    Attributes:
        curves: By key, what is drawn.
    """

    _keeps_abandoned_rows = False

    def __init__(
        self,
        keys: str | Iterable[str] | None = None,
        x_key: str = "iteration",
        filename: PathOrUrl = "plot.png",
    ) -> None:
        if importlib.util.find_spec("matplotlib") is None:
            raise ImportError("PlotReport needs matplotlib: pip install matplotlib.")
        self._x_key = arguments.one_of("x_key", x_key, COUNTERS)
        picture = storage.location(filename)
        self._picture, self._kind = str(picture), PurePosixPath(picture.name).suffix.lower()
        arguments.one_of("The filename's ending", self._kind, _KINDS)
        self.curves: dict[str, Curve] = collections.defaultdict(Curve)
        super().__init__(keys, str(picture.parent / f".{picture.name}.jsonl"))

    def initialize(self, manager: ExtensionsManager) -> None:
        self._target = storage.output(self._picture, manager.out_dir)
        if sum(other._picture == self._picture for other in extensions_of(manager, PlotReport)) > 1:
            raise ValueError(f"Two PlotReports would draw {self._target}. Give a filename.")
        super().initialize(manager)

    def open(self, manager: ExtensionsManager) -> None:
        super().open(manager)
        self._read_curves()
        self._next_drawing = perf_counter() + _LEAST_SECONDS

    def after_rollback(self, manager: ExtensionsManager) -> None:
        super().after_rollback(manager)
        if self.writes(manager):
            self._read_curves()
            if not self.curves:
                self._target.remove()

    def _read_curves(self) -> None:
        self.curves.clear()
        self._is_stale = False
        for row in self._file or ():
            self._add(row)

    def _add(self, row: Row) -> None:
        for key, value in row.items():
            if (key in self.keys) if self.keys else (key not in COUNTERS):
                self.curves[key].add(row[self._x_key], value)
                self._is_stale = True

    def write(self, manager: ExtensionsManager, row: Row) -> None:
        row = row | {"epoch": manager.epoch_detail}
        super().write(manager, row)
        self._add(row)
        if perf_counter() >= self._next_drawing:
            # Drawing waits for the cut, since an error here would have the row written twice.
            manager.at_cut(self._draw_in_training)

    def _draw_in_training(self, manager: ExtensionsManager) -> None:
        start = perf_counter()
        try:
            self._draw()
        except Exception as error:  # Training is unharmed, so the run is saved before it ends.
            manager.interrupt(error)
        gc.collect()  # A figure is full of cycles, and would keep its megabytes for long.
        self._next_drawing = start + max(_LEAST_SECONDS, (perf_counter() - start) / _MOST_SHARE)

    def _draw(self) -> None:
        if self._is_stale:
            self._is_stale, order = False, self.keys or self.curves
            curves = {key: self.curves[key] for key in order if key in self.curves}
            self._target.write_bytes(picture_of(curves, self._x_key, self._kind[1:]))

    def finalize(self, manager: ExtensionsManager) -> None:
        if self._file is not None:
            try:
                self._draw()
            finally:
                super().finalize(manager)
            missing = [key for key in self.keys or () if key not in self.curves]
            for key in missing if manager.error is None else ():
                manager.say(f"{self.name} has no curve of {key!r}, which was never reported.")
