"""ProgressBar: where the run is, how fast it goes, and its current values."""

import math
import sys
import time
from typing import Any, TextIO

import torch
from tqdm import tqdm

from ppx_hooks._support import arguments
from ppx_hooks._support.console.messages import printable
from ppx_hooks._support.console.notebook import Panel, in_notebook, new_bar
from ppx_hooks.extensions.base import StockExtension
from ppx_hooks.extensions.logs.rows import COUNTERS
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.reporting.summaries import weigh
from ppx_hooks.triggers import OnceTrigger, TimeTrigger

# The values come last, where a narrow terminal cuts the line.
_LINE = "{desc} |{bar:10}| {n_fmt}/{total_fmt} [{remaining} left, {rate_fmt}]{postfix}"
_OPEN_LINE = "{desc} {n_fmt} [{elapsed}, {rate_fmt}]{postfix}"


class ProgressBar(StockExtension):
    """Shows the epoch, the rate, the time left and the current values, and a bar for evaluations.

    If the run has a limit in samples or tokens, it counts those, and otherwise iterations.
    It redraws ten times a second in a terminal or a notebook. Into a file it writes plain lines.

    Args:
        out: Where to draw. By default, standard error.
        line_every: The seconds between two plain lines.
    """

    same_on_all_ranks = True

    def __init__(self, *, out: TextIO | None = None, line_every: float = 30) -> None:
        self.trigger = OnceTrigger(call_on_resume=True) | TimeTrigger(0.1)
        self._given_out = out
        self._line_every = float(arguments.exact("line_every", line_every, zero=True))
        self._bar: Any = None
        self._test_bar: Any = None
        self._values: dict[str, float] = {}
        self._copies: tuple[Any, dict[str, torch.Tensor]] | None = None  # An event, and values.
        self._began_at = self._began_with = 0.0  # The clock and the place at the first call.
        self._line_at, self._line_iteration = -math.inf, -1  # Those of the last plain line.

    def initialize(self, manager: ExtensionsManager) -> None:
        self._out = self._given_out or sys.stderr
        self._unit = next(iter(manager.totals.limits), None)
        self._panel = Panel() if self._given_out is None and in_notebook() else None
        self._live = manager.ranks.is_main and (self._panel is not None or self._out.isatty())

    def __call__(self, manager: ExtensionsManager) -> None:
        if not manager.ranks.is_main:
            return
        self._read_values(manager)
        now = time.perf_counter()
        if not self._began_at:
            self._began_at, self._began_with = now, self._place(manager)[0]
        if self._live:
            self._draw(manager)
        elif now - self._line_at >= self._line_every:
            self._write_line(manager)

    def _place(self, manager: ExtensionsManager) -> tuple[int, int | None]:
        """Return how far the run is, and where it will end if that is known."""
        if self._unit is None:
            return manager.iteration, manager.total_iterations
        limit = manager.totals.limits[self._unit]
        return min(manager.totals.now(self._unit), limit), limit

    def _read_values(self, manager: ExtensionsManager) -> None:
        """Take the update's values. Those on a device arrive one redraw later, without a wait."""
        own = {key: value for key, value in manager.observation.items() if key in manager.counts}
        values = {key: value for key, value, _ in weigh(own, {})}
        self._values |= {key: v for key, v in values.items() if isinstance(v, float)}
        if self._copies is not None and self._copies[0].query():
            self._values |= {key: copy.item() for key, copy in self._copies[1].items()}
            self._copies = None
        on_device = {key: value for key, value in values.items() if isinstance(value, torch.Tensor)}
        if on_device and self._copies is None:
            copies = {key: value.to("cpu", non_blocking=True) for key, value in on_device.items()}
            arrived = torch.Event(manager.device)
            arrived.record(torch.accelerator.current_stream(manager.device))
            self._copies = arrived, copies

    def _texts(self, manager: ExtensionsManager) -> tuple[str, str]:
        epoch = manager.epoch + (manager.iteration > manager.epoch_start)
        limit = "" if manager.max_epochs is None else f"/{float(manager.max_epochs):g}"
        values = manager.windows.latest | self._values
        # The update's values and the evaluations' come first, as a narrow terminal cuts the line.
        keys = sorted(
            values.keys() - COUNTERS,
            key=lambda k: (not str(k).startswith(("train/", "val")), str(k)),
        )
        texts = (f"{printable(str(key))}={values[key]:.4g}" for key in keys)
        return f"epoch {epoch}{limit}", ", ".join(texts)

    def _draw(self, manager: ExtensionsManager) -> None:
        title, values = self._texts(manager)
        done, total = self._place(manager)
        if self._bar is None:
            unit = {"unit": f" {self._unit}s", "unit_scale": True} if self._unit else {}
            self._bar = self._new_bar(title, total, initial=done, mininterval=0, miniters=0, **unit)
        self._bar.total = total
        self._bar.set_description_str(title, refresh=False)
        self._bar.set_postfix_str(values, refresh=False)
        self._bar.update(done - self._bar.n)

    def _new_bar(self, title: str, total: int | None, **options: Any) -> Any:
        line = _OPEN_LINE if total is None else _LINE
        place = {"file": self._out, "dynamic_ncols": True}
        options |= place if self._panel is None else {"panel": self._panel}
        return new_bar(desc=title, total=total, bar_format=line, smoothing=0.05, **options)

    def _write_line(self, manager: ExtensionsManager) -> None:
        now, (title, values) = time.perf_counter(), self._texts(manager)
        done, total = self._place(manager)
        parts = [title, f"iteration {done}" + (f"/{total}" if total else "")]
        if self._unit:
            parts[1:] = f"iteration {manager.iteration}", f"{done}/{total} {self._unit}s"
        if (made := done - self._began_with) > 0:
            rate = made / (now - self._began_at)
            parts.append(f"{rate:.0f} {self._unit}s/s" if self._unit else f"{rate:.4g} it/s")
            if total:
                parts.append(f"{tqdm.format_interval((total - done) / rate)} left")
        print(", ".join(filter(None, [*parts, values])), file=self._out, flush=True)
        self._line_at, self._line_iteration = now, manager.iteration

    def before_test(self, manager: ExtensionsManager) -> None:
        if self._live:
            if self._bar is None and manager.stage == "training":
                self._draw(manager)  # The run's own bar goes first.
            title, length = printable(manager.evaluator.prefix), manager.evaluator.length
            self._test_bar = self._new_bar(title, length, leave=False, delay=0.2)

    def after_test_iter(self, manager: ExtensionsManager) -> None:
        if self._test_bar is not None:
            self._test_bar.update()

    def after_test(self, manager: ExtensionsManager) -> None:
        if self._test_bar is not None:
            self._test_bar.close()
            self._test_bar = None

    def finalize(self, manager: ExtensionsManager) -> None:
        self.after_test(manager)
        # A log's mean says more about the end of a run than one batch does.
        self._values |= manager.windows.latest if manager.error is None else {}
        if self._bar is not None:
            self._draw(manager)
            self._bar.close()
            self._bar = None
        elif self._began_at and self._line_iteration != manager.iteration:
            self._write_line(manager)
