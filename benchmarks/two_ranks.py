"""Two ranks under Distribute, beside a hand-written DDP loop. It launches torchrun itself.

Both log the mean loss every 100 steps. Set-up, which joins and wraps, is left out of both.
"""

import datetime
import json
import os
import subprocess
import sys
import time
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from measure import Row, interleave, micros, ratios, table
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.distributed import launch

# width: (steps, rounds for each round of the other benchmarks)
MODELS = {64: (200, 3), 1024: (100, 2)}
VARIANTS = {
    "stock": "",
    "hook": ", your own hook on every step",
    "step": ", your own step function",
    "stream": ", a stream that you have sharded",
}


def parts(width):
    torch.manual_seed(0)
    samples = MODELS[width][0] * 64
    dataset = TensorDataset(torch.randn(samples, width), torch.randint(10, (samples,)))
    model = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10))
    dist.barrier()
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), dataset


class Shard(IterableDataset):
    """A cheap stream that the script has sharded."""

    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[i] for i in range(dist.get_rank(), len(self.dataset), 2))


def by_hand(width, folder, stream=False):
    model, optimizer, dataset = parts(width)
    model = nn.parallel.DistributedDataParallel(model)
    start = time.perf_counter()
    loader = DataLoader(dataset, 32, sampler=DistributedSampler(dataset))
    if stream:
        loader = DataLoader(Shard(dataset), 32)
    total = torch.zeros(())
    for step, (inputs, target) in enumerate(loader, 1):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), target)
        loss.backward()
        optimizer.step()
        total += loss.detach()
        if step % 100 == 0:
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                with open(f"{folder}/log.jsonl", "a") as log:
                    print(json.dumps({"loss": total.item() / 200}), file=log)
            total.zero_()
    return (time.perf_counter() - start) / step


def ours(width, folder, variant):
    model, optimizer, dataset = parts(width)

    def step(manager, batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return {"loss": loss}

    options = {"models": model, "optimizers": optimizer, "max_epochs": 1, "out_dir": folder}
    trainer = ppx.Trainer(step if variant == "step" else ppx.Handler(F.cross_entropy), **options)
    trainer.extend(ext.Distribute())
    trainer.extend(ext.LogReport(), trigger=(100, "iteration"))
    if variant == "hook":  # The ranks must then vote in every iteration.
        trainer.extend(lambda manager: None)
    stream = variant == "stream"
    trainer.run(DataLoader(Shard(dataset) if stream else dataset, 32, shuffle=not stream))
    return trainer.manager.elapsed_time / trainer.iteration


def on_each_rank(rounds):
    launch.join(torch.device("cpu"), datetime.timedelta(minutes=5))  # As Distribute does.
    times = {}
    for width, (_, more) in MODELS.items():
        runs = {variant: partial(ours, width, variant=variant) for variant in VARIANTS}
        runs["by hand"] = partial(by_hand, width)
        runs["stream by hand"] = partial(by_hand, width, stream=True)
        times[width] = interleave(runs, rounds * more)
    if dist.get_rank() == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


def rows(rounds):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([*launcher, __file__, str(rounds)], env=environment, text=True)
    for width, times in json.loads(output.splitlines()[-1]).items():
        for variant, note in VARIANTS.items():
            own, hand = times[variant], times.get(f"{variant} by hand", times["by hand"])
            work = f"2 ranks, MLP {width}-{width}-10{note}: ppx_hooks / DDP by hand"
            detail = f"{micros(own)} and {micros(hand)} a step"
            yield Row(work, ratios(own, hand), detail, at_most=1.1)


if __name__ == "__main__":
    if "RANK" in os.environ:
        on_each_rank(int(sys.argv[1]))
    else:
        print(table(rows(5)))
