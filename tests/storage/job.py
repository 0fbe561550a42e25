"""Runs for tests to pause and kill: ``job.py OUT_DIR``. On several ranks, a sharded one."""

import os
import sys
from pathlib import Path

import torch

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import Killed, kill_at, make_loader, make_trainer


def train(out_dir, iterations, *more):
    trainer = make_trainer(max_iterations=iterations, out_dir=out_dir, extensions=more)
    trainer.extend(ext.LogReport(), trigger=(1, "iteration"))
    trainer.extend(ext.Checkpoint(keep=1, background=False), trigger=(4, "iteration"))
    trainer.run(make_loader(shuffle=True))
    return trainer


def train_sharded(url):
    """Each life of each rank has an empty folder of its own, as on nodes that share no disk."""
    from tests.distributed import scenarios

    def life(name, out_dir, *more, epochs=2):
        os.chdir(home)
        os.mkdir(folder := f"{name}{scenarios.RANK}")
        os.chdir(folder)
        trainer = scenarios.build(out_dir, "fsdp", max_epochs=epochs, extensions=more)
        if name != "straight":
            trainer.extend(ext.KeepBest("train/loss", "min"), trigger=(1, "epoch"))
        trainer.extend(ext.Checkpoint(keep=2), trigger=(2, "iteration"))
        trainer.run(make_loader(shuffle=True))
        assert os.listdir() == []
        return scenarios.outcome(trainer)["models"]

    @ppx.make_extension(priority=-200)
    def save_again(manager):
        if manager.iteration == 4:
            manager.at_cut(manager.get_extension("Checkpoint").save, phase="last")

    def end_outage(manager):
        if manager.iteration == 5:
            (home / "outage").unlink(missing_ok=True)

    home = Path.cwd()
    try:
        life("first", f"{url}/run", save_again, kill_at(5))
    except Killed:
        torch.distributed.barrier()
    results = life("second", f"{url}/run"), life("straight", f"{url}/straight", end_outage)
    torch.save(results, home / f"result{scenarios.RANK}.pt")


if __name__ == "__main__":
    train_sharded(sys.argv[1]) if os.environ["WORLD_SIZE"] != "1" else train(sys.argv[1], 10**6)
