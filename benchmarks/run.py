"""Run every benchmark, print the table and draw the chart."""

import argparse
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from matplotlib.figure import Figure
from measure import figure, table

BENCHMARKS = [
    "overhead",
    "mlp",
    "sweep",
    "importing",
    "command",
    "saving",
    "loading",
    "long_run",
    "two_ranks",
]


def rows_of(name, rounds):
    multiprocessing.set_start_method(None, force=True)  # Loaders get the usual one, not spawn.
    return list(importlib.import_module(name).rows(rounds))


def draw(rows, path):
    chart = Figure(figsize=(11.5, 0.3 * len(rows) + 1), layout="constrained")
    axes = chart.subplots()
    colours = {True: "#2a7f62", False: "#c0392b", None: "#8a8f98"}
    for line, row in enumerate(rows):
        low, high = row.quartiles
        axes.plot([low, high], [line, line], color=colours[row.met], linewidth=3)
        axes.plot(row.median, line, "o", color=colours[row.met])
        if target := row.at_most or row.at_least:
            axes.plot(target, line, "|", color="black", markersize=11)
        edge = max(high, target or 0), line
        axes.annotate(figure(row.median), edge, (8, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(rows)), [row.work for row in rows])
    axes.set(xscale="log", xlabel="median and quartiles; | target; grey: peers")
    axes.margins(x=0.15, y=0.03)
    axes.invert_yaxis()
    axes.grid(axis="y", color="#eeeeee")
    path.parent.mkdir(parents=True, exist_ok=True)
    chart.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, default=Path("result/benchmarks.png"))
    args = parser.parse_args()
    rows = []
    for name in args.only:
        print(f"Running {name}", file=sys.stderr)
        # A process each, so that one benchmark's imports and garbage do not weigh on the next.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            rows += pool.submit(rows_of, name, args.rounds).result()
    print(table(rows))
    draw(rows, args.chart)
    print(f"The chart is {args.chart}", file=sys.stderr)


if __name__ == "__main__":
    main()
