"""Inject faults into real runs, and check that each ends as its straight run does, bit for bit.

Each run draws a kind of loader, its workers and their start method, and 1 or 2 ranks. Each of its
lives is a process group, forked from this warm process, which gets one fault at a random moment.
After a SIGTERM or a loader's error, the checkpoint must also hold the last update that was made.
"""

import argparse
import collections
import contextlib
import dataclasses
import gc
import importlib
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import numpy as np
import soak_data
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

FORK = multiprocessing.get_context("fork")
STEPS_PER_LIFE = 12
PATIENCE = 900  # The seconds after which a life counts as hanging.
FAULTS = (
    "SIGKILL",
    "SIGKILL during a write",
    "SIGTERM to a process",
    "SIGTERM to the group",
    "loader error",
    "full disk",
)
# A worker that is not forked imports torch anew, which costs as much as ten other lives.
METHODS = {"fork": 10, "forkserver": 2, "spawn": 2}
FAULTS_PER_RUN = {"fork": 20, "forkserver": 6, "spawn": 4}


@dataclasses.dataclass
class Setup:
    kind: str
    workers: int
    method: str
    persistent: bool
    buffered: bool
    ranks: int
    accumulate: int
    batch: str

    @classmethod
    def draw(cls, chance, methods):
        workers = chance.choice([0, 2]) if "fork" in methods else 2
        method = chance.choices(methods, [METHODS[m] for m in methods])[0] if workers else "fork"
        persistent = workers > 0 and chance.random() < 0.4
        options = chance.random() < 0.5, chance.choice([1, 1, 2]), chance.choice([1, 1, 2])
        kind = chance.choice(soak_data.KINDS)
        # Here webdataset is sharded by the script, which a global batch does not allow.
        batch = "global" if chance.random() < 0.25 and kind != "webdataset" else "rank"
        return cls(kind, workers, method, persistent, *options, batch)


def follow_parent(parent):
    """End a life whose soak was stopped. It is in a group of its own, and has no limit."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def train(setup, folder, rank, limit, progress):
    """One rank's life. `progress` holds its steps, and the iteration that it has reached."""
    os.setpgid(0, int(progress[2]))
    threading.Thread(target=follow_parent, args=[os.getppid()], daemon=True).start()
    os.dup2(os.open(folder / f"stderr{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    if setup.ranks > 1:
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(setup.ranks), GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=setup.ranks)
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    hidden = [nn.Linear(32, 128), nn.InstanceNorm1d(1, track_running_stats=True), nn.Dropout()]
    model = nn.Sequential(nn.Unflatten(1, (1, 32)), *hidden, nn.Flatten(), nn.Linear(128, 5))
    optimizer = torch.optim.AdamW(model.parameters())
    handler = ppx.Handler(F.cross_entropy, accumulate=setup.accumulate)
    evaluator = (ppx.Evaluator(handler, model), (25, "iteration"))
    options = {"evaluator": evaluator, "max_iterations": limit, "out_dir": folder / "run"}
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **options)
    scheduler = torch.optim.lr_scheduler.CyclicLR(optimizer, 1e-4, 0.01, step_size_up=50)
    trainer.extend(ext.Distribute(batch=setup.batch))
    trainer.extend(ext.LRScheduler(scheduler), trigger=(1, "iteration"))
    trainer.extend(ext.LogReport(), trigger=(7, "iteration"))
    trainer.extend(ext.KeepBest("val/loss", "min", keep=2))
    trainer.extend(ext.Checkpoint(keep=2), trigger=(5, "iteration"))

    def count(manager):
        if rank == 0:
            progress[:2] = progress[0] + 1, manager.iteration

    trainer.extend(count, trigger=ppx.triggers.On("after_train_iter"))
    load = partial(soak_data.augmented, str(folder / f"corrupt{rank}"))
    workers = {"num_workers": setup.workers}
    if setup.workers:
        workers |= {"multiprocessing_context": setup.method, "persistent_workers": setup.persistent}
    loader = soak_data.make_loader(setup.kind, load, folder.parent, setup.buffered, **workers)
    trainer.run(loader, DataLoader(soak_data.Indexed(load, 45), 16))


class Life:
    """The processes of one start of a run."""

    def __init__(self, setup, folder, limit):
        self.folder, self.ranks = folder, []
        self.progress = FORK.RawArray("i", 3)
        self._deadline = time.monotonic() + PATIENCE
        folder.mkdir(exist_ok=True)
        for path in (*folder.glob("corrupt*"), *folder.glob("store")):
            path.unlink()
        for rank in range(setup.ranks):
            process = FORK.Process(target=train, args=(setup, folder, rank, limit, self.progress))
            process.start()
            self.ranks.append(process)
            os.setpgid(process.pid, self.ranks[0].pid)  # It may not have got that far itself.
            self.progress[2] = self.ranks[0].pid

    def wait_until(self, condition, pause=0.002):
        while not condition() and all(rank.exitcode is None for rank in self.ranks):
            self._check_time()
            time.sleep(pause)

    def _check_time(self):
        if time.monotonic() > self._deadline:
            self.signal_group(signal.SIGKILL)
            self.fail("It hangs")

    def signal_group(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.ranks[0].pid, number)

    def inject(self, fault, chance):
        steps = chance.randrange(0 if fault == "SIGKILL" else 1, STEPS_PER_LIFE)
        self.wait_until(lambda: self.progress[0] >= steps)
        time.sleep(chance.uniform(0, 0.005 if steps else 0.1))
        victim = chance.randrange(len(self.ranks))
        if any(rank.exitcode is not None for rank in self.ranks):
            self.fail("It ended before its fault")
        elif fault == "SIGTERM to a process":
            os.kill(self.ranks[victim].pid, signal.SIGTERM)
        elif fault == "SIGTERM to the group":
            self.signal_group(signal.SIGTERM)
        elif fault == "loader error":
            (self.folder / f"corrupt{victim}").touch()
        elif fault == "full disk":  # No file can grow past a part of a checkpoint's size.
            room = chance.randrange(20_000, 60_000)
            resource.prlimit(self.ranks[0].pid, resource.RLIMIT_FSIZE, (room, room))
        else:
            if fault == "SIGKILL during a write":
                self.wait_until(lambda: partial_files(self.folder), pause=0.0003)
            self.signal_group(signal.SIGKILL)

    def end(self, expected):
        """Wait for all ranks, which must exit with the code `expected`."""
        for rank in self.ranks:
            while rank.exitcode is None:
                self._check_time()
                rank.join(0.05)
        self.signal_group(signal.SIGKILL)  # A fork server takes a moment to notice.
        if (codes := {rank.exitcode for rank in self.ranks}) != {expected}:
            self.fail(f"It exited with {codes}, not {expected}")

    def said(self):
        return "\n".join(path.read_text() for path in sorted(self.folder.glob("stderr*")))

    def fail(self, what):
        self.signal_group(signal.SIGKILL)
        raise AssertionError(f"{what}. Its ranks said:\n{self.said()}")


def partial_files(folder):
    return list(folder.glob("run/checkpoints/.*.partial"))


def newest_checkpoint(folder):
    return max((int(path.stem[5:]) for path in folder.glob("run/checkpoints/iter_*")), default=0)


def outcome(folder):
    state = ppx.load_checkpoint(folder / "run")
    rows = [json.loads(line) for line in (folder / "run/log.jsonl").read_text().splitlines()]
    rows = [{key: value for key, value in row.items() if key != "elapsed_time"} for row in rows]
    best = json.loads((folder / "run/best/val_loss/best.json").read_text())["kept"]
    best_files = sorted(path.name for path in (folder / "run/best/val_loss").iterdir())
    return (state["models"], state["optimizers"]["main"]["state"]), (rows, best, best_files)


def soak(setup, faults, folder, chance, counts):
    """Take one run through `faults`, finish it, and compare it with the straight run."""
    faulty, straight = (Path(tempfile.mkdtemp(dir=folder)) for _ in range(2))
    reached = 0
    for fault in faults:
        life = Life(setup, faulty, 10**9)
        life.inject(fault, chance)
        life.end(-9 if "SIGKILL" in fault else 143 if "SIGTERM" in fault else 1)
        cause = {"loader error": "is corrupt", "full disk": "File too large"}.get(fault, "")
        if cause not in life.said():
            life.fail(f"After a {fault}, it failed for another reason")
        if fault.startswith(("SIGTERM", "loader")) and newest_checkpoint(faulty) < life.progress[1]:
            life.fail(f"{fault} lost the updates up to {life.progress[1]}")
        reached = max(reached, life.progress[1])
        counts["half-written files"] += bool(partial_files(faulty))
    # Workers give the same batches however they were started.
    for place, method in ((faulty, setup.method), (straight, "fork")):
        Life(dataclasses.replace(setup, method=method), place, reached + 26).end(0)
    found, expected = outcome(faulty), outcome(straight)
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
    if found[1] != expected[1]:
        raise AssertionError(f"The logs or the best files differ:\n{found[1]}\n{expected[1]}")
    counts["iterations"] += reached + 26


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--per-run", type=int, help="the most faults that one run gets")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    # Each life would otherwise import these anew. Optimizers import the first.
    for module in ("torch._dynamo", "datasets", "webdataset", "torchdata.stateful_dataloader"):
        importlib.import_module(module)
    for package in (ppx, ext):  # They import a name at its first use.
        for name in package.__all__:
            getattr(package, name)
    torch.optim.AdamW([torch.zeros(1)])
    gc.freeze()  # A collection in a life would copy every page that it shares.
    multiprocessing.set_forkserver_preload(["soak_data", "ppx_hooks"])
    chance, counts, failed = random.Random(args.seed), collections.Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        tempfile.tempdir = os.environ["TMPDIR"] = folder  # Killed lives leave their sockets there.
        soak_data.write_shards(Path(folder))
        while (left := args.faults - counts["faults"]) > 0:
            setup = Setup.draw(chance, args.methods)
            number = min(left, FAULTS_PER_RUN[setup.method], args.per_run or left)
            faults, began = chance.choices(FAULTS, k=number), time.monotonic()
            try:
                soak(setup, faults, folder, random.Random(chance.random()), counts)
                verdict = "identical"
            except AssertionError as error:
                failed, verdict = failed + 1, f"FAILED after some of {faults}: {error}"
            start = f"{setup.method} workers" if setup.workers else "no workers"
            counts.update(
                [*faults, *["faults", setup.kind, start, f"{setup.ranks} rank(s)"] * number]
            )
            counts["runs"] += 1
            seconds = time.monotonic() - began
            print(f"{number} faults, {seconds:.0f} s, {setup}: {verdict}", flush=True)
    print(", ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    if failed:
        sys.exit(f"{failed} runs failed.")
    print("Weights, optimizer state, log rows and best checkpoints are bit-identical.")


if __name__ == "__main__":
    main()
