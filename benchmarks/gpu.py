"""A small and a medium model on an accelerator, beside a hand-written loop and Lightning.

Only the second of two epochs is timed, since the first holds any compile. A host wait is a call in
that epoch which ``torch.cuda.set_sync_debug_mode`` flags. ``gpu.py xpu`` names another device.
"""

import os
import sys
import time
import warnings
from functools import partial
from unittest import mock

import mlp
import torch
import torch.nn.functional as F
from measure import Row, interleave, micros, quiet, ratios, table
from torch import nn

# The width, the depth, the batch size, and the steps in an epoch.
MODELS = {"small": (64, 1, 32, 500), "medium": (2048, 4, 512, 100)}


def by_hand(data, folder, model, optimizer, scheduler):
    device = next(model.parameters()).device
    total = torch.zeros((), device=device)
    for _ in range(mlp.EPOCHS):
        for step, batch in enumerate(data, 1):
            inputs, target = (part.to(device, non_blocking=True) for part in batch)
            optimizer.zero_grad()
            loss = F.cross_entropy(model(inputs), target)
            loss.backward()
            optimizer.step()
            scheduler.step()
            total += loss.detach()
            if step % 100 == 0:
                print(total.item() / 100)
                total.zero_()
        torch.save(
            [part.state_dict() for part in (model, optimizer, scheduler)], f"{folder}/last.pt"
        )


def reducing_overhead(data, folder, model, optimizer, scheduler):
    by_hand(data, folder, torch.compile(model, mode="reduce-overhead"), optimizer, scheduler)


def without_replay(*job):
    with mock.patch.dict(os.environ, TORCHINDUCTOR_CUDAGRAPHS="0"):
        mlp.ours(*job, compile=True)


def train(contender, device, width, depth, data, folder):
    """Return the seconds of a step, and the host waits in the timed epoch."""
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(*layers, nn.Linear(width, 10)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    synchronize, marks = torch.get_device_module(device).synchronize, []

    class Marking(torch.optim.lr_scheduler.ExponentialLR):
        def step(self):
            super().step()
            if self.last_epoch in (len(data) + 1, 2 * len(data) - 1):
                synchronize()
                marks.append(time.perf_counter())
                if device == "cuda":
                    torch.cuda.set_sync_debug_mode("warn" if len(marks) == 1 else "default")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        contender(data, folder, model, optimizer, Marking(optimizer, 0.9999))
    waits = sum("a synchronizing" in str(warning.message) for warning in caught)
    return (marks[-1] - marks[-2]) / (len(data) - 2), waits


def rows(rounds, device=None):
    if device is None and not torch.accelerator.is_available():
        return
    device = device or torch.accelerator.current_accelerator().type
    contenders = {"by hand": by_hand, "ppx_hooks": mlp.ours}
    if device != "xpu":  # Lightning has no such accelerator.
        contenders["Lightning"] = partial(mlp.with_lightning, device=device)
    if device != "mps":  # The compiled update keeps its rates in float64, which MPS lacks.
        contenders["compile=True"] = partial(mlp.ours, compile=True)
    if device == "cuda":
        contenders["compile=True with no CUDA graph"] = without_replay
        contenders["by hand with reduce-overhead"] = reducing_overhead
    for size, (width, depth, batch, steps) in MODELS.items():
        pair = torch.randn(batch, width), torch.randint(10, (batch,))
        data = [tuple(t.pin_memory() if device in ("cuda", "xpu") else t for t in pair)] * steps
        runs = {n: partial(train, run, device, width, depth, data) for n, run in contenders.items()}
        with quiet():
            results = {n: list(zip(*r, strict=True)) for n, r in interleave(runs, rounds).items()}
        hand, hand_waits = results.pop("by hand")
        for name, (own, waits) in results.items():
            detail = f"{micros(own)} and {micros(hand)} a step"
            if device == "cuda":
                detail += f"; {waits[0]} and {hand_waits[0]} host waits in {steps} steps"
            yield Row(f"{device}, {size} model: {name} / by hand", ratios(own, hand), detail)


if __name__ == "__main__":
    print(table(rows(3, *sys.argv[1:])))
