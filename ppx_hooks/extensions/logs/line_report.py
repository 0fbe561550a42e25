"""LineReport: a run's rows as lines of a standard logger."""

import logging
import sys
from collections.abc import Callable, Iterable
from typing import Any

from tqdm import tqdm

from ppx_hooks._support.console.messages import printable
from ppx_hooks.extensions.logs.print_report import format_value
from ppx_hooks.extensions.logs.rows import COUNTERS, Row, RowWriter
from ppx_hooks.manager import ExtensionsManager


def line_writer(logger: Any) -> Callable[[ExtensionsManager, Iterable[str]], None]:
    """Return a function that gives a logger, or standard output, the counters and some parts."""
    if logger is not None and not callable(getattr(logger, "info", None)):
        raise TypeError(f"logger must be a logging.Logger or None, not {logger!r}.")

    def write(manager: ExtensionsManager, parts: Iterable[str]) -> None:
        counters = f"epoch {manager.epoch}, iteration {manager.iteration}"
        line = printable(f"[{counters}] {' | '.join(parts)}")
        if logger is None:
            tqdm.write(line, file=sys.stdout)
            sys.stdout.flush()
        else:
            logger.info(line)

    return write


class LineReport(RowWriter):
    """Logs a line of means, at level INFO, each time its trigger fires.

    Args:
        logger: A ``logging.Logger``. By default the lines go to standard output.
        keys: The keys to log. By default, all.
    """

    same_on_all_ranks = True
    reads_update = False

    def __init__(
        self, logger: logging.Logger | None = None, *, keys: str | Iterable[str] | None = None
    ) -> None:
        super().__init__(keys)
        self._write_line = line_writer(logger)

    def write(self, manager: ExtensionsManager, row: Row) -> None:
        keys = self.keys or [key for key in row if key not in COUNTERS]
        if parts := [f"{key} = {format_value(row[key])}" for key in keys if key in row]:
            self._write_line(manager, parts)
