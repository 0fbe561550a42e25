"""PrintReport: a run's rows as a table."""

import collections
import sys
import time
from collections.abc import Iterable
from typing import TextIO

from tqdm import tqdm

from ppx_hooks._support.console import notebook
from ppx_hooks._support.console.messages import printable
from ppx_hooks.extensions.logs.rows import Row, RowWriter
from ppx_hooks.manager import ExtensionsManager

_SHOWN_ROWS = 50
_SECONDS_BETWEEN_DRAWINGS = 0.2


def format_value(value: float) -> str:
    """Return a number in a few characters."""
    return str(value) if isinstance(value, int) else f"{value:.5g}"


class PrintReport(RowWriter):
    """Prints a row of means each time its trigger fires. It needs no LogReport.

    In a notebook it keeps one table of the latest 50 rows up to date.

    Args:
        entries: The columns. By default, the counters and every key that has been reported.
        out: Where to print. By default, standard output.
    """

    same_on_all_ranks = True
    reads_update = False

    def __init__(
        self, entries: str | Iterable[str] | None = None, *, out: TextIO | None = None
    ) -> None:
        super().__init__(entries)
        self._out = out
        self._columns: list[str] = []
        self._table: _LiveTable | None = None

    def open(self, manager: ExtensionsManager) -> None:
        if self._out is None and notebook.in_notebook():
            self._table = _LiveTable(self._table.rows if self._table else ())

    def write(self, manager: ExtensionsManager, row: Row) -> None:
        found = sorted(dict.fromkeys([*self._columns, *row]), key=lambda key: key == "elapsed_time")
        columns = self.keys or found
        if self._table is not None:
            self._columns = columns
            return self._table.add(columns, row)
        lines = [] if columns == self._columns else [[printable(key) for key in columns]]
        lines.append([format_value(row[key]) if key in row else "" for key in columns])
        self._columns = columns
        widths = [max(len(printable(key)), 5 if key == "epoch" else 10) for key in columns]
        out = self._out or sys.stdout
        for cells in lines:
            tqdm.write("  ".join(map(str.rjust, cells, widths)).rstrip(), file=out)
        out.flush()

    def finalize(self, manager: ExtensionsManager) -> None:
        if self._table is not None:
            self._table.draw()


class _LiveTable:
    """The latest rows, in one output of the cell that is running."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = collections.deque(rows, _SHOWN_ROWS)
        self._panel, self._next_drawing = notebook.Panel(), 0.0
        self._columns: list[str] | None = None  # None while the output is up to date.

    def add(self, columns: list[str], row: Row) -> None:
        while self.rows and self.rows[-1]["iteration"] > row["iteration"]:  # The run went back.
            self.rows.pop()
        self.rows.append(row)
        self._columns = columns
        if time.perf_counter() >= self._next_drawing:
            self.draw()

    def draw(self) -> None:
        if (keys := self._columns) is not None:
            head = list(map(printable, keys))
            rows = [[format_value(row[k]) if k in row else "" for k in keys] for row in self.rows]
            text = "\n".join("\t".join(cells) for cells in (head, *rows))
            self._panel.draw(self, notebook.table(head, rows), text)
            self._columns = None
            self._next_drawing = time.perf_counter() + _SECONDS_BETWEEN_DRAWINGS
