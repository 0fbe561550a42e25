"""A user's script for ppx check. Its argument names the fault that it has."""

import random
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext


class Net(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.layer, self.fault, self.calls, self.noise = nn.Linear(4, 3), fault, 0, random.Random()

    def forward(self, x):
        self.calls += self.training
        if self.fault == "counter":
            x = x * self.calls
        if self.fault == "unseeded":
            x = x * self.noise.random()
        if self.fault == "evaluation" and not self.training:
            x = x * self.calls
        if self.fault == "crash" and not self.training:
            raise KeyError("a typo in the evaluation")
        return self.layer(F.dropout(x, 0.2, self.training))


class Unseeded(list):
    def __iter__(self):
        return iter(random.Random().sample(range(len(self)), len(self)))


def main(fault):
    generator = torch.Generator().manual_seed(0)
    data = [(torch.randn(4, generator=generator), n % 3) for n in range(64)]
    torch.manual_seed(time.time_ns())  # A resume is exact without a seed.
    model, handler = Net(fault), ppx.Handler(F.cross_entropy)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if fault == "none":
        ppx.find_lr(
            ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=1),
            DataLoader(data, 4),
            end=1e-3,
            iterations=5,
        ).plot("real/lr.png")
    trainer = ppx.Trainer(
        handler,
        models=model,
        optimizers=optimizer,
        evaluator=ppx.Evaluator(handler, model),
        max_epochs=10_000,
        out_dir=f"real/{time.time_ns()}" if fault == "dated" else "real",
        extensions=[ext.LogReport(), ext.KeepBest("val/loss", "min")],
    )
    if fault == "none":
        trainer.extend(ext.LogReport(filename=Path("elsewhere.jsonl").absolute()))
        trainer.extend(ext.Checkpoint(resume="fresh", folder="saved"))
        trainer.extend(ext.MLflow(tracking_uri="real_store"))
    elif fault != "unsaved":
        trainer.extend(ext.Checkpoint())
    if fault == "average":
        average = torch.optim.swa_utils.AveragedModel(model.layer)
        trainer.extend(lambda _: average.update_parameters(model.layer))
    if fault == "ranks":
        trainer.extend(ext.Distribute())
    order = {"sampler": Unseeded(data)} if fault == "order" else {"shuffle": True}
    trainer.run(DataLoader(data, 4, **order), DataLoader(data, 4))
    Path("published").touch()


if __name__ == "__main__":
    main(sys.argv[1])
