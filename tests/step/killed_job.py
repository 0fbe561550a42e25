"""A compiled run for test_inductor.py: ``killed_job.py OUT_DIR [ITERATION TO DIE AT]``."""

import os
import signal
import sys

import torch
from torch import nn

from ppx_hooks import extensions as ext
from tests.step.compiling import train, varying_batches
from tests.step.losses import LOSSES, V


def make_model():
    return nn.Sequential(
        nn.Embedding(V, 8), nn.LayerNorm(8), nn.Dropout(0.2), nn.Linear(8, V, False)
    )


def run(compiles, out_dir, last=None):
    def add(trainer):
        schedule = torch.optim.lr_scheduler.OneCycleLR(trainer.optimizers["main"], 0.1, 20)
        trainer.extend(ext.LRScheduler(schedule), trigger=(1, "iteration"))
        trainer.extend(ext.Checkpoint(background=False), trigger=(1, "iteration"))
        trainer.extend(lambda m: m.iteration == last and os.kill(os.getpid(), signal.SIGKILL))

    options = {"loss_fn": LOSSES["lambda"], "batches": varying_batches(), "clip_norm": 0.5}
    return train(compiles, make_model, add=add, out_dir=out_dir, **options)


if __name__ == "__main__":
    torch.save(run(True, sys.argv[1], *map(int, sys.argv[2:])), "made.pt")
