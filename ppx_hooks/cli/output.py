"""Numbers, durations and tables for a terminal of any width, or for a pipe."""

import contextlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ppx_hooks._support.console.messages import printable

_UNLIMITED = 1_000_000


def console() -> Console:
    """Return the console. In a pipe it wraps nothing, so that each line stays whole for grep."""
    made = Console(markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = _UNLIMITED
    return made


def text(value: object, style: str = "") -> Text:
    """Return a user's text as text: neither rich nor the terminal reads anything into it."""
    return Text(printable(value), style, overflow="fold")


def emit(out: Console, table: Table) -> None:
    """Print a table without the spaces that pad its last column."""
    for line in out.render_lines(table, pad=False):
        joined = Text.assemble(*((piece.text, piece.style or "") for piece in line))
        joined.rstrip()
        out.print(joined, soft_wrap=True)


def grid(rows: Iterable[Sequence[Any]], right: Sequence[int] = ()) -> Table:
    """Return a table without lines. The columns in `right` hold numbers."""
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text | Table) else text(cell) for cell in row))
    for number, column in enumerate(table.columns):
        column.justify = "right" if number in right else "left"
        column.overflow = "fold"
    return table


def fits(out: Console, table: Table) -> bool:
    """Return whether a table can be shown without wrapping a cell."""
    return out.measure(table, options=out.options.update_width(_UNLIMITED)).maximum <= out.width


def number(value: Any) -> str:
    """Return a reported value with four significant digits, or whole if it is a count."""
    with contextlib.suppress(TypeError, ValueError):
        value = float(value)
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    return "-" if value is None else str(value)


def setting(value: Any) -> str:
    """Return a value of a config, which is never rounded."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def duration(seconds: float) -> str:
    """Return a duration in its two largest units."""
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"


def count(amount: int, noun: str) -> str:
    """Return "1 checkpoint" or "2 checkpoints"."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
