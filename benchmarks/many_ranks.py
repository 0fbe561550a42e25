"""What grows with the number of ranks, as rank 0 of a fake process group sees it.

    python benchmarks/many_ranks.py

The model has as many tensors as Llama 3 8B, all small, and is trained with AdamW under FSDP. Every
other rank is taken to send what rank 0 does. Messages take no time here, so they are counted.
"""

import collections
import pickle
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.distributed import launch
from ppx_hooks.triggers import On

TENSORS, STEPS = 291, 4


class Echo:
    """Stands in for the other ranks, and counts the messages and the bytes that arrive."""

    def __init__(self, size):
        self.size, self.counts = size, collections.Counter()

    def all_to_all_single(self, received, sent, **_):
        self.counts["sums"] += 1
        received.copy_(sent)
        return mock.Mock()  # It has completed.

    def gathered(self, value, receivers):
        data = pickle.dumps(value)
        self.counts.update({"messages": 1} | dict.fromkeys(receivers, len(data) * self.size))
        return [pickle.loads(data) for _ in range(self.size)]

    def all_gather_object(self, values, value, group):
        values[:] = self.gathered(value, ["rank 0", "others"])

    def gather_object(self, value, values, *_):
        values[:] = self.gathered(value, ["rank 0"])

    def broadcast_object_list(self, values, *_):
        self.counts.update({"messages": 1, "others": len(pickle.dumps(values))})


def step(manager, batch):
    for parameter in manager.models["main"].parameters():
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
            manager.optimizers["main"].state[parameter] = {
                "step": torch.zeros(()),
                **{name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")},
            }
    manager.optimizers["main"].zero_grad()
    return {"loss": 1.0}


def run(out, size, echo, iterations):
    """Return the counts and the CPU time of each phase."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1, 1024, bias=False) for _ in range(TENSORS)))
    options = {"optimizers": torch.optim.AdamW(model.parameters()), "out_dir": out}
    trainer = ppx.Trainer(step, models=model, max_iterations=iterations, **options)
    phases, began = [], [time.process_time()]

    def end_phase(_=None):
        phases.append(dict(echo.counts, seconds=time.process_time() - began[0]))
        echo.counts.clear()
        began[0] = time.process_time()

    trainer.extend(ext.Distribute("fsdp"))
    trainer.extend(ext.LogReport(), trigger=(STEPS, "iteration"))
    trainer.extend(ext.Checkpoint(), trigger=(1000, "iteration"))
    trainer.extend(end_phase, "started", On("before_train"), phase="last")
    trainer.extend(end_phase, "stepped", (1, "iteration"), phase="last")
    trainer.run(torch.utils.data.DataLoader(range(size * 1000), 2, shuffle=True))
    end_phase()
    return phases


def measure(size):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    echo = Echo(size)
    names = "all_to_all_single", "all_gather_object", "gather_object", "broadcast_object_list"
    with (
        mock.patch.multiple(dist, **{name: getattr(echo, name) for name in names}),
        mock.patch.object(launch, "host_group", lambda *_, **__: dist.group.WORLD),
        tempfile.TemporaryDirectory() as out,
    ):
        _, first, *_, plain, logged, save = run(out, size, echo, STEPS)
        stored = next(Path(out).glob("checkpoints/*/state.pt")).stat().st_size
        resume, *_ = run(out, size, echo, STEPS + 1)
    dist.destroy_process_group()
    phases = {"An epoch's first step": first, "A step": plain, "A step with a log row": logged}
    for name, counts in (phases | {"A save": save, "A resume": resume}).items():
        own = collections.Counter(counts)
        received = " | ".join(f"{own[who] / 1e3:,.0f} kB" for who in ("rank 0", "others"))
        cells = f"{own['sums']} + {own['messages']} | {received} | {own['seconds']:.2f} s"
        print(f"| {size:,} | {name} | {cells} |")
    print(f"| {size:,} | `state.pt` has {stored / 1e6:.1f} MB | | | | |")


if __name__ == "__main__":
    print("| Ranks | Work | Sums + messages | To rank 0 | To each other | CPU on rank 0 |")
    print("|---|---|---|---|---|---|")
    for ranks in (8, 1024):
        measure(ranks)
