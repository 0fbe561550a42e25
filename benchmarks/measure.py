"""Interleaved timing, and rows of ratios."""

import contextlib
import gc
import io
import logging
import statistics
import tempfile
import warnings
from dataclasses import dataclass

import torch


@dataclass
class Row:
    """One figure: a ratio for each round, and what it should be at most or at least."""

    work: str
    ratios: list
    detail: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def median(self):
        return statistics.median(self.ratios)

    @property
    def quartiles(self):
        if len(self.ratios) == 1:
            return self.median, self.median
        low, _, high = statistics.quantiles(self.ratios, method="inclusive")
        return low, high

    @property
    def met(self):
        """Whether the target is met. None if there is none."""
        if self.at_most is not None:
            return self.median <= self.at_most
        return None if self.at_least is None else self.median >= self.at_least


def interleave(contenders, rounds):
    """Call each contender once a round, after a round of warm-up, and list what it returns.

    Each call gets a folder of its own, and the order turns round every time.
    """
    torch.set_num_threads(1)
    results = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in reversed(contenders) if number % 2 else contenders:
            gc.collect()
            with tempfile.TemporaryDirectory() as folder:
                results[name].append(contenders[name](folder))
    return {name: values[1:] for name, values in results.items()}


def ratios(above, below):
    return [a / b for a, b in zip(above, below, strict=True)]


def micros(seconds):
    value = statistics.median(seconds) * 1e6
    return f"{value:.3g} µs" if value < 1000 else f"{value:,.0f} µs"


def millis(seconds):
    value = statistics.median(seconds) * 1e3
    return f"{value:.3g} ms" if value < 1000 else f"{value:,.0f} ms"


class Terminal(io.TextIOBase):
    """Has progress bars draw as they would on a screen, and drops the result."""

    encoding = "utf-8"

    def write(self, text):
        return len(text)

    def isatty(self):
        return True


@contextlib.contextmanager
def quiet():
    logging.disable(logging.WARNING)
    with (
        contextlib.redirect_stdout(Terminal()),
        contextlib.redirect_stderr(Terminal()),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def table(rows):
    lines = ["| Work | Ratio | Quartiles | Target | Medians |", "|---|---|---|---|---|"]
    for row in rows:
        target = (
            f"≤ {row.at_most:.3g}" if row.at_most else f"≥ {row.at_least:g}" if row.at_least else ""
        )
        target += {True: ", met", False: ", **missed**", None: ""}[row.met]
        spread = " to ".join(map(figure, row.quartiles)) if len(row.ratios) > 1 else ""
        lines.append(f"| {row.work} | {figure(row.median)} | {spread} | {target} | {row.detail} |")
    return "\n".join(lines)


def figure(ratio):
    return f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}"
