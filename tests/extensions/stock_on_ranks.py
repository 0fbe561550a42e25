"""Runs under torchrun with 2 ranks. Each rank saves what it saw as ``seen_<rank>.pt``."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks import hooks
from tests.extensions.clock import Clock
from tests.support import Killed, kill_at, make_loader, make_model, seed

RANK = int(os.environ.get("RANK", 0))


def whole(trainer):
    state = trainer.state_dict()["models"]["main"]
    return {
        k: (v.full_tensor() if hasattr(v, "full_tensor") else v).clone() for k, v in state.items()
    }


def trainer_of(model, out, batch_size, extensions, validation=10):
    handler = ppx.Handler(F.cross_entropy)
    return ppx.Trainer(
        handler,
        models=model,
        optimizers=torch.optim.SGD(model.parameters(), lr=0.1),
        evaluator=ppx.Evaluator(handler, model, loader=make_loader(validation, batch_size)),
        max_epochs=2,
        out_dir=out,
        extensions=extensions,
    )


def everything(strategy, out, batch_size, *more):
    """Train with all the extensions. Return the training weights and the averaged ones."""
    seed()
    model = make_model(dropout=0)
    extensions = [
        ext.Distribute(strategy),
        hooks.Normalize(model, "0.weight", dim=0),
        hooks.Clamp(model, "3.weight", -0.2, 0.2),
        ext.EMA(0.8),
        ext.NonFiniteGuard(),
        ext.ParameterStatistics(depth=1),
        ext.BatchMetrics({"again": F.cross_entropy}, mode="eval"),
        hooks.AccuracyHook(lambda output, label: (output.argmax(1) == label).sum()),
        ext.Throughput(),
        ext.Timing(),
        ext.Memory(),
        ext.LogReport(),
        ext.TensorBoard(histograms=True),
        ext.KeepBest("val/loss", "min"),
        ppx.ExtensionEntry(ext.Checkpoint(), trigger=(2, "iteration")),
        *more,
    ]
    trainer = trainer_of(model, out, batch_size, extensions)
    trainer.run(make_loader(24, batch_size))
    with trainer.manager.evaluating():
        averaged = whole(trainer)
    return {"weights": whole(trainer), "averaged": averaged}


def error_of(function, *arguments):
    try:
        function(*arguments)
    except (Killed, FloatingPointError, ValueError) as error:
        return repr(error)


def spoil(manager):
    if RANK == 1 and manager.iteration == 2:
        manager.observation["train/other_loss"] = math.nan


def guarded(strategy):
    extensions = [ext.Distribute(strategy), ext.NonFiniteGuard()]
    trainer = trainer_of(make_model(), "guarded", 4, extensions)
    trainer.extend(spoil, trigger=ppx.triggers.On("after_train_iter"), priority=1000)
    return error_of(trainer.run, make_loader()), trainer.iteration


def measured():
    """Rank 1 has bigger batches and more memory. Each iteration takes two seconds."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        step = Clock(monkeypatch).spend(2)
        trainer = ppx.Trainer(step, models={}, optimizers={}, max_epochs=1, out_dir="measured")
        trainer.extend(ext.Distribute(shard=False))
        trainer.extend(hooks.ThroughputHook())
        trainer.extend(ext.Memory())
        trainer.extend(ext.LogReport())
        trainer.extend(hooks.TensorboardHook("both", ranks=[0, 1]))
        trainer.extend(hooks.TensorboardHook("second", ranks=[1]))
        ballast = torch.ones(RANK * 2**25)
        trainer.run([torch.zeros(5 if RANK else 3)] * 3)
        return ext.monitors.memory.measure(ballast.device)["memory/process"]


class Towers(nn.Module, hooks.DistributableModel):
    def __init__(self, both=True):
        super().__init__()
        self.first, self.second, self.both = nn.Linear(4, 8), nn.Linear(8, 3), both
        self.first.register_buffer("unused", torch.zeros(1))

    def distribute_models(self, update):
        self.first = update(self.first)
        if self.both:
            self.second = update(self.second)

    def forward(self, inputs):
        return self.second(self.first(inputs))


def towers(batch_size, both=True):
    seed(RANK)
    model = Towers(both)
    hook = hooks.DistributedHook(models=[model])
    trainer = trainer_of(model, "towers", batch_size, [hook], validation=1)
    trainer.run(make_loader(24, batch_size))
    return type(model.first).__name__, whole(trainer)


if __name__ == "__main__":
    seen = {"memory": measured(), "towers": towers(4), "forgotten": error_of(towers, 4, False)}
    for strategy in ("ddp", "fsdp"):
        seen[strategy] = everything(strategy, strategy, 4)
        assert error_of(everything, strategy, f"{strategy}_killed", 4, kill_at(5)) == "Killed()"
        seen[f"{strategy}_resumed"] = everything(strategy, f"{strategy}_killed", 4)
        seen[f"{strategy}_guard"] = guarded(strategy)
    torch.save(seen, f"seen_{RANK}.pt")
