"""Kill a run in a bucket again and again, and check that it ends as the straight run does.

Each life has a new empty working folder and a host name of its own, so it waits out the last one's
lease. A proxy drops, loses or throttles one request in 25. A life gets SIGKILL at a random moment
or during a checkpoint's upload, or SIGTERM, or is paused until the next life has taken over.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
import uuid
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from s3 import bucket_on, servers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

STEPS_PER_LIFE = 40
CONTEXT = multiprocessing.get_context("forkserver")


class Augmented(Dataset):
    def __len__(self):
        return 333

    def __getitem__(self, index):
        return torch.randn(32) * np.random.rand() + random.random() + index % 5, index % 5


def train(url, iterations, folder, progress, pace):
    def note(manager):
        progress[0], progress[1] = progress[0] + 1, manager.iteration
        time.sleep(pace)  # Uploads then keep up with the steps about as often as not.

    os.setpgid(0, 0)
    os.chdir(folder)
    sys.stderr = open(f"{folder}.stderr", "w", buffering=1)  # noqa: SIM115
    socket.gethostname = lambda: Path(folder).name
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    frozen = nn.Linear(1024, 1024).requires_grad_(False)
    hidden = [nn.Linear(32, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Dropout(), frozen]
    model = nn.Sequential(*hidden, nn.ReLU(), nn.Linear(1024, 5))
    optimizer, handler = torch.optim.AdamW(model.parameters()), ppx.Handler(F.cross_entropy)
    evaluator = (ppx.Evaluator(handler, model), (25, "iteration"))
    options = {"evaluator": evaluator, "max_iterations": iterations, "out_dir": url}
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **options)
    trainer.extend(ext.LogReport(), trigger=(1, "iteration"))
    trainer.extend(ext.TensorBoard(), trigger=(7, "iteration"))
    trainer.extend(ext.KeepBest("val/loss", "min", keep=2))
    trainer.extend(ext.Checkpoint(keep=1), trigger=(5, "iteration"))
    trainer.extend(note)
    loader = DataLoader(
        Augmented(), 16, shuffle=True, num_workers=1, multiprocessing_context="fork"
    )
    trainer.run(loader, DataLoader(Augmented(), 111))


class Life:
    def __init__(self, home, url, iterations=10**9, pace=0.02):
        self.folder = tempfile.mkdtemp(dir=home)
        self.progress = CONTEXT.RawArray("i", 2)  # The steps of this life, and its iteration.
        arguments = url, iterations, self.folder, self.progress, pace
        self.process = CONTEXT.Process(target=train, args=arguments)
        self.process.start()

    def wait_for(self, condition):
        while not condition():
            if not self.process.is_alive():
                self.fail("ended by itself")
            time.sleep(0.001)

    def send(self, number):
        os.killpg(self.process.pid, number)

    def end(self, code, saying=""):
        self.process.join()
        if self.process.exitcode != code or saying not in self.said() or os.listdir(self.folder):
            self.fail(f"ended with {self.process.exitcode}, and left {os.listdir(self.folder)}")

    def said(self):
        return Path(f"{self.folder}.stderr").read_text()

    def fail(self, how):
        sys.exit(f"A life {how}:\n{self.said()}")


def soak(home, url, proxy, kills, chance):
    """Return how many lives ended in each way, and the furthest iteration that one reached."""
    counts, furthest, last_start, paused = collections.Counter(), 0, 0, None
    with contextlib.ExitStack() as leftovers:
        for number in range(kills):
            ways = ["SIGKILL", "SIGKILL", "mid-upload", "mid-upload", "SIGTERM", "pause"]
            how, life = chance.choice(ways[: -1 if number == kills - 1 else None]), Life(home, url)
            # A life that leaves no checkpoint counts as another run, whose logs are set aside.
            how = how if number else "SIGTERM"
            leftovers.callback(life.process.kill)
            life.wait_for(lambda life=life: life.progress[1])
            if paused is not None:
                paused.send(signal.SIGCONT)
                paused.end(1, "taken over")
                furthest, paused = max(furthest, paused.progress[1]), None
            start = int(life.said().partition(", at iteration ")[2].partition(".")[0] or 0)
            if start < last_start:
                life.fail(f"went back from iteration {last_start}")
            wanted, last_start = chance.randrange(STEPS_PER_LIFE), start
            life.wait_for(lambda life=life, wanted=wanted: life.progress[0] >= wanted)
            proxy.requests.clear()
            if how in ("mid-upload", "pause"):
                life.wait_for(lambda: any("iter_" in r.key and r.size for r in proxy.requests))
            if how == "pause":
                (paused := life).send(signal.SIGSTOP)
            else:
                life.send(signal.SIGTERM if how == "SIGTERM" else signal.SIGKILL)
                life.end(143 if how == "SIGTERM" else -9)
            counts[how] += 1
            furthest = max(furthest, life.progress[1])
    return counts, furthest


def outcome(client, bucket, prefix, folder):
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    for key in pages.search("Contents[].Key"):
        (path := folder / key.removeprefix(prefix)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(client.get_object(Bucket=bucket, Key=key)["Body"].read())
    state, best = ppx.load_checkpoint(folder), ppx.load_checkpoint(folder / "best")
    rows = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    board = EventAccumulator(str(folder / "tensorboard"), {"scalars": 0}).Reload()
    files = {str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()}
    return (state["models"], state["optimizers"]["main"]["state"], best["models"]), {
        "log rows": [row | {"elapsed_time": 0} for row in rows],
        "events": [(event.step, event.value) for event in board.Scalars("train/loss")],
        "bests": (folder / "best/val_loss/best.json").read_text(),
        "files": sorted(name for name in files if not name.startswith("tensorboard/events")),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--port", type=int, help="of a server on 127.0.0.1; by default moto's")
    args = parser.parse_args()
    chance, faults = random.Random(args.seed), random.Random(args.seed)
    CONTEXT.set_forkserver_preload(["object_soak", "torch._dynamo", "botocore.session"])
    with (
        bucket_on(args.port) as (port, client, bucket),
        servers.Proxy(port) as proxy,
        tempfile.TemporaryDirectory() as home,
    ):
        os.environ |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.port}"}
        os.environ["PPX_LEASE_SECONDS"] = "1"
        proxy.fault = lambda request: faults.choice([None] * 72 + [503, "drop", "lose"])
        counts, iterations = soak(home, f"s3://{bucket}/killed", proxy, args.kills, chance)
        outcomes = []
        for name in ("killed", "straight"):
            Life(home, f"s3://{bucket}/{name}", iterations + 30, pace=0).end(0)
            outcomes.append(outcome(client, bucket, f"{name}/", Path(home, uuid.uuid4().hex)))
        abandoned = client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
    torch.testing.assert_close(outcomes[0][0], outcomes[1][0], rtol=0, atol=0)
    for what, found in outcomes[0][1].items():
        if found != outcomes[1][1][what]:
            sys.exit(f"The {what} differ:\n{str(found)[:2000]}\n{str(outcomes[1][1][what])[:2000]}")
    if abandoned:
        sys.exit(f"These uploads were left behind: {[upload['Key'] for upload in abandoned]}")
    print(f"{args.kills} lives ended in {iterations} iterations: {dict(counts)}")
    print("Weights, optimizer state, log rows, events and bests are bit-identical.")
    print("The bucket holds the straight run's files, and no abandoned upload.")


if __name__ == "__main__":
    main()
