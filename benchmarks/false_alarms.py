"""Run an example with Recover, and fail if that finds anything to do.

    python benchmarks/false_alarms.py gan --epochs 1

It prints how close the run came to the limits, so that a narrow escape shows too.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.extensions.recovery.history import History

EXAMPLES = Path(__file__).parent.parent / "examples"


def main():
    name, *options = sys.argv[1:] or sys.exit(__doc__)
    run, add, shares, trainers = ppx.Trainer.run, History.add, [(0, 0)], []

    def run_with_recover(trainer, *loaders, **lengths):
        trainers.append(trainer)
        trainer.extend(ext.Recover())
        run(trainer, *loaders, **lengths)

    def noting_add(history, loss, items, norm):
        if history.levels:
            smaller = max(history.usual_items / items, 1)
            shares.append((loss / history.loss_limit(smaller), norm / history.norm_limit(smaller)))
        return add(history, loss, items, norm)

    ppx.Trainer.run, History.add = run_with_recover, noting_add
    sys.path.insert(0, str(EXAMPLES))
    with tempfile.TemporaryDirectory() as folder:
        sys.argv[1:] = ["--out", folder, *options]
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        files = Path(folder).rglob("events.jsonl")
        alarms = sum(len(path.read_text().splitlines()) for path in files)
    loss, norm = map(max, zip(*shares, strict=True))
    iterations = sum(trainer.iteration for trainer in trainers)
    print(
        f"| `{' '.join([name, *options])}` | {iterations:,} | {alarms} | {loss:.0%} | {norm:.0%} |"
    )
    sys.exit(bool(alarms))


if __name__ == "__main__":
    main()
