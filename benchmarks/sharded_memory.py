"""The most memory that any of four ranks takes for a model from the meta device, phase by phase.

    python benchmarks/sharded_memory.py [--optimizer adamw]

It needs Linux, where a process can reset the peak of its resident memory. Mapped files count.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.fsdp
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.triggers import On

RANKS, LAYERS, WIDTH = 4, 64, 2048
MODEL_BYTES = LAYERS * WIDTH * WIDTH * 4


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))

    def forward(self, inputs):
        for layer in self.layers:
            inputs = inputs + layer(inputs) / LAYERS
        return inputs


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def build(args, out):
    with torch.device("meta"):
        model = Stack()
    kind = torch.optim.AdamW if args.optimizer == "adamw" else torch.optim.SGD
    options = {"optimizers": kind(model.parameters(), lr=1e-3), "max_iterations": 1, "out_dir": out}
    return ppx.Trainer(ppx.Handler(F.mse_loss), models=model, **options)


def on_rank(args):
    """Each case is a launch of its own, since a process keeps some memory that it has freed."""
    case, folder = args.case, args.folder
    trainer = build(args, folder / ("mesh" if case in ("new", "resume") else case))
    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")

    def end_of(phase):
        def note(manager):
            peak = max(manager.ranks.exchange(phase, resident("VmHWM") - before))
            Path("/proc/self/clear_refs").write_text("5")
            if manager.ranks.is_main:
                print(f"| {phase} | {peak / 1e6:,.0f} MB | {peak / MODEL_BYTES:.2f} |", flush=True)

        return note

    init = folder / "model.safetensors" if case == "safetensors" else None
    trainer.extend(ext.Distribute("fsdp", init=init))
    started = {
        "new": "Starting, with the modules' initialisers",
        "resume": "Resuming",
        "safetensors": "Starting from safetensors",
        "alone": "Resuming the file of a single process",
    }
    trainer.extend(end_of(started[case]), "started", On("before_train"), phase="last")
    if case == "safetensors":
        trainer.extend(lambda manager: manager.stop(), trigger=On("before_train"))
    else:
        trainer.extend(ext.Checkpoint())
    if case == "new":
        trainer.extend(end_of("An update"), "updated", On("after_train_iter"))
    trainer.run(batches())
    if case == "new":
        end_of("Saving")(trainer.manager)


def batches():
    return [(torch.ones(1, WIDTH), torch.zeros(1, WIDTH))] * RANKS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", choices=["sgd", "adamw"], default="sgd")
    parser.add_argument("--only", nargs="+", default=["new", "resume", "safetensors", "alone"])
    parser.add_argument("--case", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        return on_rank(args)
    print(f"The model has {MODEL_BYTES / 1e6:,.0f} MB.\n")
    print("| Phase | Peak above the imports | In models |\n|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        if {"safetensors", "alone"} & set(args.only):
            alone = build(args, Path(folder, "alone"))
            alone.extend(ext.Distribute())
            alone.extend(ext.Checkpoint())
            alone.run(batches())
            weights = alone.models["main"].state_dict()
            safetensors.torch.save_file(weights, Path(folder, "model.safetensors"))
            del alone, weights
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        # glibc would keep the layers that FSDP has freed, which a device's allocator reuses.
        environment["MALLOC_MMAP_THRESHOLD_"] = str(2**20)
        for case in args.only:
            options = ["--case", case, "--folder", folder, "--optimizer", args.optimizer]
            subprocess.run([*launcher, __file__, *options], check=True, env=environment)


if __name__ == "__main__":
    main()
