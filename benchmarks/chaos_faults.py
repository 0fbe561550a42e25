"""The faults of benchmarks/chaos.py, which are the same for every trainer."""

import os
import random
import signal
import threading
import zlib

import torch

KINDS = ["NaN batch", "spike", "divergence", "corrupt row", "out of memory", "hang", "kill"]


class Faults:
    """Draws from a seed the update and the rank at which each kind strikes.

    A hang and a kill happen once. The others belong to the data, and come again in a rerun.
    """

    def __init__(self, kinds, steps, seed, folder):
        draw = random.Random(seed)
        kinds = [*kinds, *["kill"] * (len(kinds) > 1)]
        updates = draw.sample(range(steps // 3, steps * 9 // 10), len(kinds))
        self.plan = [(at, draw.randrange(2), kind) for at, kind in zip(updates, kinds, strict=True)]
        self.folder, self.seed, self.corrupt_row = folder, seed, None

    def choose_row(self, rows):
        if any(kind == "corrupt row" for _, _, kind in self.plan):
            self.corrupt_row = _checksum(random.Random(self.seed).choice(rows))

    def collating(self, collate):
        def checked(rows):
            if self.corrupt_row in map(_checksum, rows):
                raise OSError("the row's file is truncated")
            return collate(rows)

        return checked

    def attach(self, model, optimizer, update):
        """Hook into a model and its optimizer. `update()` gives the current update's number."""

        def due(kind, on_any_rank=False):
            now, rank = update(), int(os.environ.get("RANK", 0))
            return model.training and any(
                (at, what) == (now, kind) and (on_any_rank or rank == where)
                for at, where, what in self.plan
            )

        def once(kind):
            marker = self.folder / f"{kind} {update()}"
            return due(kind) and not marker.exists() and not marker.touch()

        def in_forward_pass(module, inputs, logits):
            if once("kill"):
                os.kill(os.getpid(), signal.SIGKILL)
            if once("hang"):
                threading.Event().wait()
            if due("out of memory") and len(logits) > 2:
                torch.empty(2**55)
            return logits * torch.nan if due("NaN batch") else logits * 30 if due("spike") else None

        def scale_rate(factor):
            # The loss and the gradient of this update look fine, and its step wrecks the model.
            for group in optimizer.param_groups if due("divergence", on_any_rank=True) else ():
                group["lr"] *= factor

        model.lm_head.register_forward_hook(in_forward_pass)
        optimizer.register_step_pre_hook(lambda *_: scale_rate(512))
        optimizer.register_step_post_hook(lambda *_: scale_rate(1 / 512))


def _checksum(row):
    return zlib.crc32(row.numpy().tobytes())
