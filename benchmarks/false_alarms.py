"""Train healthy but odd runs with and without Recover, and fail if it does them harm.

No run may end early or worse, and at most 3 may end with other bits.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import torch
from odd_runs import JOBS, train

from ppx_hooks import extensions as ext

MOST_WITH_OTHER_BITS = 3
TOLERANCE = 1.02  # Of the error, for a run whose bits differ.


def outcome(name, seed, *extensions):
    """Return the weights, the error, the iterations and the kinds of the events."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        job, trainer = train(name, seed, folder, *extensions)
        path = Path(folder, "events.jsonl")
        lines = path.read_text().splitlines() if path.exists() else []
    weights = [p.flatten() for model in trainer.models.values() for p in model.parameters()]
    torch.manual_seed(0)
    with torch.no_grad():
        error = float(job.error())
    return torch.cat(weights), error, trainer.iteration, [json.loads(n)["kind"] for n in lines]


def compare(name, seed):
    """Return whether the run has the same bits and whether it is harmed, and its roll-backs."""
    weights, error, iterations, _ = outcome(name, seed)
    try:
        own_weights, own_error, own_iterations, kinds = outcome(name, seed, ext.Recover())
    except RuntimeError as stop:
        if "Recover gives up" not in str(stop):
            raise
        return False, True, 0
    is_harmed = own_iterations < iterations or not own_error <= TOLERANCE * error
    return torch.equal(own_weights, weights), is_harmed, kinds.count("rollback")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    args = parser.parse_args()
    torch.set_num_threads(1)
    different = harmed = 0
    print("| Run | Same bits | Early or worse | Roll-backs |\n|---|---|---|---|")
    for name in args.runs:
        results = [compare(name, seed) for seed in args.seeds]
        same, worse, rollbacks = map(sum, zip(*results, strict=True))
        different, harmed = different + len(results) - same, harmed + worse
        row = name.replace("_", " "), f"{same} of {len(results)}", worse, rollbacks
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    if harmed or different > MOST_WITH_OTHER_BITS:
        sys.exit(f"Missed: {harmed} runs are harmed, and {different} have other bits.")


if __name__ == "__main__":
    main()
