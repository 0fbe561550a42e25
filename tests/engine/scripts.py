"""Scripts as a user of ppe writes them. `engine` is ppe's module or ours: the one import."""

import json
from pathlib import Path

import pytorch_pfn_extras as ppe
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from tests.support import assert_same, make_dataset, make_loader, seed

extensions = ppe.training.extensions
triggers = ppe.training.triggers


class Net(nn.Module):
    """Takes a whole batch and returns its loss. It has batch statistics and dropout."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3)
        )

    def forward(self, x, t):
        y = self.body(x)
        if self.training:
            ppe.reporting.report({"right": int((y.argmax(1) == t).sum()), "seen": len(t)}, self)
        return {"loss": F.cross_entropy(y, t), "class": y.argmax(1)}


def make_parts():
    seed()
    model = ppe.to(Net(), "cpu")
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def val_batches(size=12):
    """A list: iterating over a DataLoader would draw from the training streams under ppe."""
    inputs, targets = make_dataset(size).tensors
    return [{"x": x, "t": t} for x, t in zip(inputs.split(4), targets.split(4), strict=True)]


def make_evaluator(engine, model, **arguments):
    arguments.setdefault("options", {"eval_report_keys": ["loss", "accuracy"]})
    metrics = [ppe.training.metrics.AccuracyMetric("t", "class")]
    return engine.create_evaluator(model, metrics=metrics, **arguments)


def build(engine, extend=lambda trainer, model, optimizer: None, epochs=3, **arguments):
    """Six iterations an epoch, an evaluation after each epoch, and ppe's LogReport."""
    model, optimizer = make_parts()
    trainer = engine.create_trainer(
        model,
        optimizer,
        epochs,
        evaluator=make_evaluator(engine, model),
        options={"train_report_keys": ["loss"], **arguments.pop("options", {})},
        **{"out_dir": engine.__name__, **arguments},
    )
    trainer.extend(extensions.LogReport())
    trainer.result = extend(trainer, model, optimizer)
    return trainer


def run(trainer, loader=None, **arguments):
    trainer.run(loader or make_loader(shuffle=True), val_batches(), **arguments)
    return trainer


def both(script):
    """Return what `script(engine)` gives under ppe, and under ppx_hooks."""
    return script(ppe.engine), script(ppx.engine)


def log_of(trainer, name="log"):
    rows = json.loads(Path(trainer.manager.out, name).read_text())
    return [{k: v for k, v in row.items() if k != "elapsed_time"} for row in rows]


def assert_same_training(left, right):
    assert (left.iteration, left.epoch) == (right.iteration, right.epoch)
    for name, model in left.models.items():
        assert_same(model.state_dict(), right.models[name].state_dict())
    for name, optimizer in left.optimizers.items():
        ours, theirs = optimizer.state_dict(), right.optimizers[name].state_dict()
        assert_same(ours["state"], theirs["state"])
        assert ours["param_groups"] == theirs["param_groups"]


def assert_same_run(left, right):
    """Weights agree bit for bit. Logs agree to float32, in which ppe sums."""
    assert_same_training(left, right)
    assert log_of(left)
    torch.testing.assert_close(log_of(left), log_of(right), rtol=1e-6, atol=1e-7)


def firings(trainer, trigger, **arguments):
    """Return the list that will hold the iterations at which `trigger` fires."""
    fired = []
    trainer.extend(lambda manager: fired.append(manager.iteration), trigger=trigger, **arguments)
    return fired
