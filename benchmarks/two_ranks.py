"""Two ranks under Distribute, beside a hand-written DDP loop. It launches torchrun itself.

Both train the Llama and log its mean loss. The first steps, which also join and wrap, are left out.
"""

import copy
import json
import os
import subprocess
import sys
import time
from functools import partial

import models
import torch
import torch.distributed as dist
from measure import Row, interleave, millis, ratios, table
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

WARM_UP, TIMED, LOG_EVERY = 4, 12, 4
VARIANTS = {"handler": "a `Handler`", "step": "a step function"}


def parts():
    model = copy.deepcopy(models.llama())
    torch.manual_seed(0)  # An earlier run has given each rank a random stream of its own.
    batch = models.text(2 * models.ROWS * (WARM_UP + TIMED + 1))
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    dist.barrier()
    return model, models.adamw(model), rows


def by_hand(folder):
    model, optimizer, rows = parts()
    model, total, times = nn.parallel.DistributedDataParallel(model), torch.zeros(()), []
    for step, batch in enumerate(
        DataLoader(rows, models.ROWS, sampler=DistributedSampler(rows)), 1
    ):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        total += loss.detach()
        if step % LOG_EVERY == 0:
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                with open(f"{folder}/log.jsonl", "a") as log:
                    print(json.dumps({"loss": total.item() / (2 * LOG_EVERY)}), file=log)
            total.zero_()
        times.append(time.perf_counter())
    return (times[WARM_UP + TIMED - 1] - times[WARM_UP - 1]) / TIMED


def ours(variant, folder):
    (model, optimizer, rows), times = parts(), []

    def step(manager, batch):
        optimizer.zero_grad()
        loss = manager.raw_models["main"](**batch).loss
        loss.backward()
        optimizer.step()
        return {"loss": loss}

    options = {"models": model, "optimizers": optimizer, "max_epochs": 1, "out_dir": folder}
    trainer = ppx.Trainer(step if variant == "step" else ppx.Handler(), **options)
    trainer.extend(ext.Distribute())
    trainer.extend(ext.LogReport(), trigger=(LOG_EVERY, "iteration"))
    # With a function of the script in every iteration, the ranks vote in every iteration too.
    trainer.extend(lambda manager: times.append(time.perf_counter()), phase="last")
    trainer.run(DataLoader(rows, models.ROWS, shuffle=True))
    return (times[WARM_UP + TIMED - 1] - times[WARM_UP - 1]) / TIMED


def on_each_rank(rounds):
    dist.init_process_group("gloo")
    runs = {variant: partial(ours, variant) for variant in VARIANTS} | {"by hand": by_hand}
    times = interleave(runs, rounds)
    if dist.get_rank() == 0:
        print(json.dumps(times))
    dist.destroy_process_group()


def rows(rounds):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([*launcher, __file__, str(rounds)], env=environment, text=True)
    times = json.loads(output.splitlines()[-1])
    for variant, words in VARIANTS.items():
        own, hand = times[variant], times["by hand"]
        detail = f"{millis(own)} and {millis(hand)} a step"
        yield Row(f"2 ranks, Llama, {words} / DDP by hand", ratios(own, hand), detail, at_most=1.1)


if __name__ == "__main__":
    if "RANK" in os.environ:
        on_each_rank(int(sys.argv[1]))
    else:
        print(table(rows(5)))
