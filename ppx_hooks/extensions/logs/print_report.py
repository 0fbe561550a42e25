"""PrintReport: a run's rows as a table."""

import sys
from collections.abc import Iterable
from typing import TextIO

from tqdm.auto import tqdm

from ppx_hooks._support.console import printable
from ppx_hooks.extensions.logs.rows import Row, RowWriter
from ppx_hooks.manager import ExtensionsManager


def format_value(value: float) -> str:
    """Return a number in a few characters."""
    return str(value) if isinstance(value, int) else f"{value:.5g}"


class PrintReport(RowWriter):
    """Prints a row of means each time its trigger fires. It needs no LogReport.

    Args:
        entries: The columns. By default, the counters and every key that has been reported.
        out: Where to print. By default, standard output.
    """

    same_on_all_ranks = True

    def __init__(
        self, entries: str | Iterable[str] | None = None, *, out: TextIO | None = None
    ) -> None:
        super().__init__(entries)
        self._out = out
        self._columns: list[str] = []

    def write(self, manager: ExtensionsManager, row: Row) -> None:
        found = sorted(dict.fromkeys([*self._columns, *row]), key=lambda key: key == "elapsed_time")
        columns = self.keys or found
        lines = [] if columns == self._columns else [[printable(key) for key in columns]]
        lines.append([format_value(row[key]) if key in row else "" for key in columns])
        self._columns = columns
        widths = [max(len(printable(key)), 5 if key == "epoch" else 10) for key in columns]
        out = self._out or sys.stdout
        for cells in lines:
            tqdm.write("  ".join(map(str.rjust, cells, widths)).rstrip(), file=out)
        out.flush()
