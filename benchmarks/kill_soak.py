"""Kill a real run again and again, and check that it ends as the straight run does, bit for bit.

Each life is a forked process group with two loader workers. It gets SIGKILL at a random moment,
SIGKILL while a checkpoint is being written, or SIGTERM.
"""

import argparse
import collections
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # Optimizers import it, which each life would otherwise do anew.
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

STEPS_PER_LIFE = 24


class Augmented(Dataset):
    def __len__(self):
        return 333

    def __getitem__(self, index):
        return torch.randn(32) * np.random.rand() + random.random() + index % 5, index % 5


def train(out_dir, iterations, steps):
    os.setpgid(0, 0)
    sys.stderr = open(out_dir.with_suffix(".stderr"), "a")  # noqa: SIM115
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    hidden = [nn.Linear(32, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 256)]
    model = nn.Sequential(*hidden, nn.ReLU(), nn.Linear(256, 5))
    optimizer = torch.optim.AdamW(model.parameters())
    handler = ppx.Handler(F.cross_entropy)
    evaluator = (ppx.Evaluator(handler, model), (25, "iteration"))
    options = {"evaluator": evaluator, "max_iterations": iterations, "out_dir": out_dir}
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **options)
    scheduler = torch.optim.lr_scheduler.CyclicLR(optimizer, 1e-4, 0.01, step_size_up=50)
    trainer.extend(ext.LRScheduler(scheduler))
    trainer.extend(ext.LogReport(), trigger=(7, "iteration"))
    trainer.extend(ext.KeepBest("val/loss", "min", keep=2))
    trainer.extend(ext.Checkpoint(keep=2), trigger=(5, "iteration"))
    trainer.extend(lambda manager: setattr(steps, "value", steps.value + 1))
    loader = DataLoader(Augmented(), 16, shuffle=True, num_workers=2)
    trainer.run(loader, DataLoader(Augmented(), 111))


def live(out_dir, iterations, how=None, chance=None):
    """Run one life, and return its exit code and the iterations that it made."""
    context = multiprocessing.get_context("fork")
    steps = context.RawValue("i", 0)
    process = context.Process(target=train, args=(out_dir, iterations, steps))
    process.start()
    if how is not None:
        wanted = chance.randrange(1 if how == "SIGTERM" else 0, STEPS_PER_LIFE)
        while process.is_alive() and steps.value < wanted:
            time.sleep(0.0005)
        time.sleep(chance.uniform(0, 0.005 if wanted else 0.05))
        while how == "mid-write" and process.is_alive() and not partial_files(out_dir):
            time.sleep(0.0002)
        if process.is_alive():
            os.setpgid(process.pid, process.pid)  # It may not have got that far itself.
            os.killpg(process.pid, signal.SIGTERM if how == "SIGTERM" else signal.SIGKILL)
    process.join()
    return process.exitcode, steps.value


def partial_files(out_dir):
    return list(out_dir.glob("checkpoints/.*.partial"))


def outcome(out_dir, iterations):
    state = torch.load(out_dir / f"checkpoints/iter_{iterations}.pt", weights_only=True)
    rows = [json.loads(line) for line in (out_dir / "log.jsonl").read_text().splitlines()]
    rows = [{key: value for key, value in row.items() if key != "elapsed_time"} for row in rows]
    best = json.loads((out_dir / "best/val_loss/best.json").read_text())["kept"]
    best_files = sorted(path.name for path in (out_dir / "best/val_loss").iterdir())
    return (state["models"], state["optimizers"]["main"]["state"]), (rows, best, best_files)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    chance, kills = random.Random(args.seed), collections.Counter()
    iterations = STEPS_PER_LIFE  # Grows, to lie beyond wherever the lives have got to.
    with tempfile.TemporaryDirectory() as folder:
        straight, killed = Path(folder, "straight"), Path(folder, "killed")
        for _ in range(args.kills):
            how = chance.choice(["SIGKILL", "SIGKILL", "mid-write", "SIGTERM"])
            code, made = live(killed, 10**9, how, chance)
            iterations += made
            if code != (143 if how == "SIGTERM" else -9):
                sys.exit(f"A life ended by itself:\n{killed.with_suffix('.stderr').read_text()}")
            kills[how if how == "SIGTERM" else "SIGKILL"] += 1
            kills["of which left half a file"] += bool(partial_files(killed))
        if any(live(run, iterations)[0] for run in (straight, killed)):
            sys.exit(f"A run failed:\n{killed.with_suffix('.stderr').read_text()}")
        expected, found = outcome(straight, iterations), outcome(killed, iterations)
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
    if found[1] != expected[1]:
        sys.exit("The logs or the best checkpoints differ.")
    print(f"{args.kills} kills in {iterations} iterations: {dict(kills)}")
    print("Weights, optimizer state, log rows and best checkpoints are bit-identical.")


if __name__ == "__main__":
    main()
