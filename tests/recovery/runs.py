"""A small run with state in every place, whose data holds the faults that a test asks for."""

import json
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.models.modules import is_sharded
from ppx_hooks._support.serialization.codec import map_tensors
from tests.support import read_log, seed

SIZE = 8
#: A batch's third column tells the model what to suffer.
NAN_GRADIENT, POISON = 1, 2


class Samples(Dataset):
    """A learnable task. `faults` maps the number of a batch, from 1, to what is wrong with it."""

    def __init__(self, batches, faults=None, size=SIZE):
        generator = torch.Generator().manual_seed(1)
        self.inputs = torch.randn(400 * SIZE, 6, generator=generator)[: batches * size]
        self.targets = self.inputs[:, :3].argmax(1)
        self.faults, self.size = faults or {}, size

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        inputs, target, mark = self.inputs[index].clone(), self.targets[index], 0
        fault = self.faults.get(index // self.size + 1)
        is_third = index % self.size == 2
        if fault == "nan" and is_third:
            inputs[0] = math.nan
        elif fault == "extreme" and is_third:
            inputs[0] = 1e25
        elif fault == "corrupt" and is_third:
            raise OSError(f"cannot identify image file {index}.png")
        elif isinstance(fault, type) and is_third:
            raise fault("a mistake in the dataset")
        elif fault == "spike":
            inputs, target = inputs * 100, (target + 1) % 3
        elif fault == "nan gradient":
            mark = NAN_GRADIENT
        elif fault == "poison":
            mark = POISON
        return (inputs, mark), target


class Model(nn.Module):
    """Runs out of memory on more than `fits` samples, in the pass that `where` names."""

    def __init__(self, norm=True, dropout=0.1, fits=math.inf, where="forward", skip=True):
        super().__init__()
        self.first = nn.Linear(6, 16)
        self.norm = nn.BatchNorm1d(16) if norm else nn.Identity()
        self.rest = nn.Sequential(nn.ReLU(), nn.Dropout(dropout), nn.Linear(16, 3))
        self.fits, self.where, self.seen, self.skip = fits, where, [], skip

    def forward(self, inputs, marks):
        self.seen.append(len(inputs))
        hidden = self.first(inputs)
        hidden = hidden + self.norm(hidden) if self.skip else self.norm(hidden)
        if len(inputs) > self.fits:
            if self.where == "forward" or not hidden.requires_grad:
                run_out_of_memory()
            hidden.register_hook(lambda _: run_out_of_memory())
        if hidden.requires_grad and (marks == NAN_GRADIENT).any():
            hidden.register_hook(lambda gradient: gradient * math.nan)
        return self.rest(hidden)


def run_out_of_memory():
    torch.empty(2**55)  # The allocator's own error.


def poison(manager):
    """A marked batch that is trained on does its damage unseen, as a bad update does."""
    is_marked = not manager.skipped and bool((manager.batch[0][1] == POISON).any())
    if manager.ranks.any("poison", is_marked):
        for weight in manager.models["main"].parameters():
            weight.detach().mul_(-30)


class Run:
    def __init__(
        self,
        out_dir="result",
        faults=None,
        *,
        batches=80,
        recover=True,
        handler=None,
        model=None,
        every=10,
        keep=3,
        extensions=(),
        loader=None,
        **options,
    ):
        seed()
        self.out_dir, self.model = Path(out_dir), Model(**model or {})
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.02)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.loader = DataLoader(Samples(batches, faults), SIZE) if loader is None else loader
        handler = handler or ppx.Handler(F.cross_entropy)
        options = options if "max_iterations" in options else {"max_epochs": 1, **options}
        self.trainer = trainer = ppx.Trainer(
            handler, models=self.model, optimizers=self.optimizer, out_dir=out_dir, **options
        )
        self.manager = trainer.manager
        trainer.extend(poison, priority=1000)
        trainer.extend(ext.LRScheduler(self.scheduler), trigger=(1, "iteration"))
        trainer.extend(ext.EMA(0.9))
        trainer.extend(ext.LogReport(), trigger=(10, "iteration"))
        if every:
            trainer.extend(ext.Checkpoint(keep), trigger=(every, "iteration"))
        if recover is True:
            recover = ext.Recover(spikes="spike" in (faults or {}).values())
        if recover:
            trainer.extend(recover)
        for extension in extensions:
            trainer.extend(extension)

    def evaluate(self, every=10, faults=None):
        loader = DataLoader(Samples(3, faults), SIZE)
        metrics = {"accuracy": ppx.metrics.accuracy}
        handler = ppx.Handler(F.cross_entropy)
        evaluator = ppx.Evaluator(handler, self.model, loader=loader, metrics=metrics)
        self.trainer.extend(evaluator, trigger=(every, "iteration"))
        return self

    def run(self):
        self.trainer.run(self.loader)
        self.manager.ranks.exchange("the end of the test's run", None)
        return self

    def learned(self):
        """The weights, the buffers, and the states of the optimizer, the scheduler and the EMA."""
        state = self.trainer.state_dict()
        parts = state["models"], state["optimizers"]["main"]["state"], state["extensions"]["EMA"]
        whole = map_tensors(parts, lambda t: (t.full_tensor() if is_sharded(t) else t).clone())
        averages = list(tensors_of(whole[2]))
        return whole[:2], averages, self.scheduler.last_epoch, self.optimizer.param_groups[0]["lr"]

    def log(self):
        return read_log(self.out_dir / "log.jsonl")

    def events(self, *kinds):
        return events(self.out_dir, *kinds)


def tensors_of(value):
    found = []
    map_tensors(value, found.append)
    return found


def events(out_dir, *kinds):
    path = Path(out_dir, "events.jsonl")
    found = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return [event for event in found if event["kind"] in kinds or not kinds]


def brief(found):
    return [(event["kind"], event["iteration"]) for event in found]


def without(numbers, out_dir="oracle", batches=80, **options):
    """The oracle: a run without Recover, whose data lacks those batches. Give it no dropout."""
    rows = [n for n in range(batches * SIZE) if n // SIZE + 1 not in numbers]
    loader = DataLoader(Samples(batches), SIZE, sampler=rows)
    return Run(out_dir, recover=False, every=None, loader=loader, **options).run()
