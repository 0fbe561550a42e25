"""A run for tests to signal and kill: ``job.py OUT_DIR WHAT ITERATION``."""

import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from ppx_hooks import extensions as ext
from ppx_hooks.triggers import On
from tests.data.parts import Noisy
from tests.support import make_trainer, signal_own_group


def die_before_a_checkpoint_is_renamed(path, target):
    if target.suffix == ".pt":
        os.kill(os.getpid(), signal.SIGKILL)
    os.replace(path, target)


def train(out_dir, what=None, at=None):
    def interfere(manager):
        if manager.iteration + 1 != at:
            return
        if what == "limit":  # Writes past this size fail as they do on a full disk.
            resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
        elif what == "mid-write":
            Path.replace = die_before_a_checkpoint_is_renamed
        elif what == "twice":
            for _ in range(2):
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.05)
        else:
            signal_own_group(what)
            time.sleep(0.3)  # Time for a worker to die, if it is going to.

    trainer = make_trainer(max_epochs=2, out_dir=out_dir, evaluate=True)
    trainer.extend(interfere, trigger=On("before_train_iter"))
    trainer.extend(ext.LogReport(), trigger=(3, "iteration"))
    trainer.extend(ext.Checkpoint(), trigger=(4, "iteration"))
    trainer.run(DataLoader(Noisy(48), 4, shuffle=True, num_workers=2))
    torch.save(trainer.state_dict()["models"], f"{out_dir}/final.pt")


if __name__ == "__main__":
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A test runner may ignore it.
    signal.signal(signal.SIGUSR1, lambda *_: print("the earlier handler ran"))
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
