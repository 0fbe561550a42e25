"""Time each feature over the best hand-written way to do the same work.

    python benchmarks/sweep.py                  # Every row.
    python benchmarks/sweep.py ema 'report*'    # Some rows, by name or by pattern.
    python benchmarks/sweep.py --scale 10 ema   # At ten times the usual size.

The rows are in `cases/`. The two sides of a row take turns in many short rounds, and are timed in
CPU seconds, so that other work on the machine weighs on both alike.
"""

import argparse
import fnmatch
import gc
import importlib
import pkgutil
import statistics
import sys
import time

import cases
from measure import Row, interleave, micros, millis, quiet, ratios, table

SECONDS, MOST_ROUNDS = 3, 40


def load_cases():
    for module in pkgutil.iter_modules(cases.__path__):
        importlib.import_module(f"cases.{module.name}")
    return cases.TABLE


def measure_case(case, least_rounds, scale, seconds):
    """Give a row at least that many rounds, and more if they fit into a few seconds."""
    sides = dict(enumerate(case.build(scale)))
    gc.collect()
    gc.freeze()  # Otherwise each collection between two rounds walks all of torch.
    with quiet():
        interleave(sides, 0)  # The first call imports and caches what later ones need.
        start = time.process_time()
        interleave(sides, 0)
        fitting = int(seconds / (time.process_time() - start))
        own, other = interleave(sides, max(least_rounds, min(fitting, MOST_ROUNDS))).values()
    gc.unfreeze()
    unit = megabytes if case.in_bytes else millis if min(other) > 0.01 else micros
    detail = f"{unit(own)} and {unit(other)}"
    return Row(f"`{case.name}`: {case.work}", ratios(own, other), detail, at_most=case.at_most)


def megabytes(sizes):
    return f"{statistics.median(sizes) / 1e6:.0f} MB"


def rows(rounds, patterns=("*",), scale=1, seconds=SECONDS):
    for name, case in load_cases().items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            yield measure_case(case, rounds, scale, seconds)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["*"], help="names or patterns")
    parser.add_argument("--rounds", type=int, default=5, help="the least number of rounds")
    parser.add_argument("--scale", type=int, default=1, help="multiplies each row's size")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="CPU time for each row")
    args = parser.parse_args()
    names = list(load_cases())
    for pattern in args.rows:
        if not fnmatch.filter(names, pattern):
            parser.error(f"No row is named {pattern!r}. There are: {', '.join(names)}.")
    print(table([]))
    for row in rows(args.rounds, args.rows, args.scale, args.seconds):
        print(table([row]).splitlines()[-1])
        sys.stdout.flush()


if __name__ == "__main__":
    main()
