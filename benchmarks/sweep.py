"""Time each feature over the best hand-written way to do the same work.

    python benchmarks/sweep.py                    # Every row.
    python benchmarks/sweep.py ema 'evaluate*'    # Some rows, by name or by pattern.

The rows are in `cases/`, and train the Llama of `models.py` unless they name another model. The two
sides of a row take turns, and are timed in CPU seconds, so that other work weighs on both alike.
"""

import argparse
import fnmatch
import gc
import importlib
import pkgutil
import statistics
import sys

import cases
from measure import Row, interleave, millis, quiet, ratios, table


def load_cases():
    for module in pkgutil.iter_modules(cases.__path__):
        importlib.import_module(f"cases.{module.name}")
    return cases.TABLE


def measure_case(case, rounds):
    sides = dict(enumerate(case.build()))
    gc.collect()
    gc.freeze()  # Otherwise each collection between two rounds walks all of torch.
    with quiet():
        own, other = interleave(sides, rounds).values()
    gc.unfreeze()
    unit = megabytes if case.in_bytes else millis
    detail = f"{unit(own)} and {unit(other)}"
    return Row(f"`{case.name}`: {case.work}", ratios(own, other), detail, at_most=case.at_most)


def megabytes(sizes):
    return f"{statistics.median(sizes) / 1e6:.0f} MB"


def rows(rounds, patterns=("*",)):
    for name, case in load_cases().items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            yield measure_case(case, rounds)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", default=["*"], help="names or patterns")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    names = list(load_cases())
    for pattern in args.rows:
        if not fnmatch.filter(names, pattern):
            parser.error(f"No row is named {pattern!r}. There are: {', '.join(names)}.")
    print(table([]))
    for row in rows(args.rounds, args.rows):
        print(table([row]).splitlines()[-1])
        sys.stdout.flush()


if __name__ == "__main__":
    main()
