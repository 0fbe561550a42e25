"""What the ranks run: ``scenarios.py LAUNCH [SCENARIO...]``.

One launch runs many scenarios. Each returns what it saw on its rank,
and the tests judge that. A scenario also runs in one process, which gives the reference.
"""

import contextlib
import os
import random
import signal
import sys
import time
import warnings
from functools import partial

import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.models.modules import is_sharded
from ppx_hooks._support.serialization.codec import map_tensors
from ppx_hooks.triggers import ManualTrigger, MinValueTrigger, TimeTrigger
from tests.data import parts
from tests.ranks import error_of, run_scenarios
from tests.support import Killed, kill_at, make_dataset, make_loader, read_log, seed

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Net(nn.Module):
    def __init__(self, noisy=False):
        super().__init__()
        extras = [nn.BatchNorm1d(4), nn.Dropout(0.3)] if noisy else []
        self.blocks = nn.ModuleList([*extras, nn.Linear(4, 7), nn.Tanh()])
        self.head = nn.Linear(7, 3)

    def forward(self, inputs):
        for block in self.blocks:
            inputs = block(inputs)
        return self.head(inputs)


def whole(state):
    return map_tensors(state, lambda t: (t.full_tensor() if is_sharded(t) else t).clone())


def outcome(trainer):
    state = trainer.state_dict()
    return whole({"models": state["models"], "optimizer": state["optimizers"]["main"]["state"]})


def build(out, strategy="ddp", handler=None, *, noisy=False, val=None, kind=None, **options):
    seed()
    model = Net(noisy)
    optimizer = (kind or partial(torch.optim.SGD, lr=0.1, momentum=0.9))(model.parameters())
    handler = handler or ppx.Handler(F.cross_entropy)
    if val is not None:
        f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        metrics = {"accuracy": ppx.metrics.accuracy, "f1": f1}
        options["evaluator"] = ppx.Evaluator(handler, model, metrics=metrics, loader=val)
    options = {"max_epochs": 2, "out_dir": out} | options
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **options)
    trainer.extend(ext.Distribute(strategy))
    return trainer


def log_of(out):
    if dist.is_initialized():
        dist.barrier()
    return read_log(f"{out}/log.jsonl")


def joined(out, strategy, val_size=11, **handler):
    """22 samples in global batches of 8, and validation batches that do not divide evenly."""
    handler = ppx.Handler(F.cross_entropy, **handler)
    trainer = build(out, strategy, handler, val=make_loader(val_size), extensions=[ext.LogReport()])
    trainer.run(make_loader(22, 8 // SIZE, shuffle=True))
    return outcome(trainer), log_of(out)


def padded(valid):
    inputs, target = make_dataset(20).tensors
    return [(inputs + n, target.masked_fill(torch.arange(20) >= n, -100)) for n in valid]


def count_tokens(batch):
    return (batch[1] != -100).sum()


def tokens(out, strategy, valid):
    """Micro-batches with uneven numbers of valid tokens, all in one update."""
    batches = padded(valid)
    handler = ppx.Handler(F.cross_entropy, accumulate=9, count=count_tokens)
    trainer = build(out, strategy, handler, max_epochs=1, extensions=[ext.LogReport()])
    trainer.run(batches)
    return outcome(trainer), log_of(out)


def class_weights(out):
    """Full batches of one size, whose losses are means over different weights."""
    handler = ppx.Handler(nn.CrossEntropyLoss(torch.tensor([0.2, 1, 7])))
    trainer = build(out, handler=handler, val=make_loader(11), extensions=[ext.LogReport()])
    trainer.run(make_loader(32, 8 // SIZE))
    return outcome(trainer), log_of(out)


def idle_rank(out, strategy):
    """Rank 1 has no items, so its loss is 0/0. Two trained vectors lie outside the model."""

    def loss(output, target):
        kept = target != -100
        losses = F.cross_entropy((output + shift) * scale, target, reduction="none")
        return (losses * kept).sum() / kept.sum()

    shift, scale = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.ones(3))
    handler = ppx.Handler(loss, accumulate=2 // SIZE, clip_norm=0.1, count=count_tokens)
    trainer = build(
        out, strategy, handler, kind=lambda own: torch.optim.SGD([scale, *own, shift], 1)
    )
    trainer.run(padded([7, 0]))
    return (outcome(trainer), whole([shift.detach(), scale.detach()])), []


def idle_evaluation(out):
    """Rank 1 has no validation batch. The script wraps the model itself, and compiles that."""

    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(3))

        def forward(self, output, target):
            return F.cross_entropy(output - self.centre, target)

    seed()
    model, handler = Net(), ppx.Handler(Centred())
    model.register_buffer("unused", torch.zeros(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if SIZE > 1:
        model = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
    metrics = {"auroc": torchmetrics.AUROC("multiclass", num_classes=3)}
    evaluators = {
        name: ppx.Evaluator(handler, model, metrics=metrics, loader=make_loader(20, size))
        for name, size in [("one", 20), ("two", 10)]
    }
    options = {"evaluator": evaluators, "max_epochs": 1, "out_dir": out}
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **options)
    trainer.extend(ext.Distribute())
    trainer.extend(ext.LogReport())
    trainer.extend(
        lambda m: m.iteration == 3 and handler.loss_fn.centre[0].fill_(RANK), priority=999
    )
    trainer.run(make_loader(24, 8 // SIZE))
    return {}, log_of(out)


def lbfgs(out):
    kind = partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
    trainer = build(out, kind=kind, max_epochs=1)
    trainer.run(make_loader(15, 8 // SIZE))  # A full round, and an uneven one.
    return outcome(trainer)["models"], []


def closure_step(out):
    """A step function that holds the plain model, as most do."""

    def step(manager, batch):
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0]), batch[1]).backward()
        optimizer.step()

    trainer = build(out, handler=step)
    model, optimizer = trainer.models["main"], trainer.optimizers["main"]
    trainer.run(make_loader(24, 8 // SIZE))
    return outcome(trainer), []


def two_players(out, strategy):
    seed()
    G, D = models = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]

    def step(manager, batch):
        handler.update(
            "D", lambda b: (F.softplus(-D(b[0])) + F.softplus(D(G(b[0]).detach()))).mean()
        )
        handler.update("main", lambda b: F.softplus(-D(G(b[0]))).mean())

    handler = ppx.Handler(step=step, accumulate=2)
    models, optimizers = (
        dict(zip(["main", "D"], each, strict=True)) for each in (models, optimizers)
    )
    trainer = ppx.Trainer(handler, models=models, optimizers=optimizers, max_epochs=2)
    trainer.extend(ext.Distribute(strategy))
    trainer.run(make_loader(22, 4 // SIZE))
    return outcome(trainer), []


def strays(out):
    """A parameter outside the model, and a layer that thaws during the run."""
    scale = nn.Parameter(torch.tensor(1.0 + RANK))
    handler = ppx.Handler(
        lambda output, target: F.cross_entropy(output * scale, target), accumulate=2
    )
    trainer = build(out, handler=handler, kind=lambda own: torch.optim.SGD([*own, scale], lr=0.1))
    head = trainer.models["main"].head.requires_grad_(False)
    trainer.extend(lambda manager: head.requires_grad_(), trigger=(1, "epoch"))
    trainer.run(make_loader(24, 4 // SIZE))
    return [outcome(trainer), scale.detach()], []


def critic(out, strategy):
    """G runs without a backward pass in every other step, and D's output reads a running mean."""

    class Critic(nn.Linear):
        def forward(self, inputs):
            self.mean.lerp_(inputs.detach().mean(0), 0.5)
            return super().forward(inputs - self.mean)

    def run(out, *extensions):
        def step(manager, batch):
            handler.update("D", lambda b: D(b[0] - G(b[0]).detach()).square().mean())
            if manager.iteration % 2:
                handler.update("G", lambda b: D(G(b[0])).square().mean())

        seed()
        G, D = nn.Linear(4, 4), Critic(4, 1)
        D.register_buffer("mean", torch.zeros(4))
        models, handler, ema = {"G": G, "D": D}, ppx.Handler(step=step), ext.EMA(0.5, model="G")
        optimizers = {name: torch.optim.SGD(m.parameters(), lr=0.1) for name, m in models.items()}
        options = {"max_epochs": 2, "out_dir": out, "extensions": [ema, *extensions]}
        trainer = ppx.Trainer(handler, models=models, optimizers=optimizers, **options)
        trainer.extend(ext.Distribute(strategy))
        trainer.extend(ext.Checkpoint(), trigger=(2, "iteration"))
        trainer.run(make_loader())
        return whole([trainer.state_dict()["models"], ema.state_dict()])

    with contextlib.suppress(Killed):
        run(out, kill_at(3))
    return run(out), run(out + "-straight")


def synchronisations(out):
    calls = []

    def count(state, bucket):
        calls.append(trainer.iteration)
        return (
            dist.all_reduce(bucket.buffer(), async_op=True)
            .get_future()
            .then(lambda f: f.value()[0])
        )

    trainer = build(out, handler=ppx.Handler(F.cross_entropy, accumulate=3))
    hook = ppx.triggers.On("before_train")
    trainer.extend(lambda m: m.raw_models["main"].register_comm_hook(None, count), trigger=hook)
    trainer.run(make_loader(28, 2))
    return calls


def seen_in(out, data, *extensions, **options):
    seen = []

    def step(manager, batch):
        seen.append(None if manager.count == 0 else torch.as_tensor(batch).tolist())

    trainer = build(out, handler=step, **options)
    for extension in extensions:
        trainer.extend(extension)
    with contextlib.suppress(Killed):
        trainer.run(data)
    return seen


class Numbers:
    def __init__(self, numbers, shuffle=False):
        self.numbers, self.shuffle = list(numbers), shuffle

    def __iter__(self):
        return iter(
            random.sample(self.numbers, len(self.numbers)) if self.shuffle else self.numbers
        )


def data(out):
    own = range(100 * RANK, 100 * RANK + (3, 5)[RANK])
    loaders = {
        "plain": DataLoader(range(17), 3, shuffle=True),
        "one left": DataLoader(range(9), 2),
        "drop_last": DataLoader(range(11), 2, drop_last=True),
        "sampler": DataLoader(range(8), 2, sampler=DistributedSampler(range(8), shuffle=False)),
        "subsets": DataLoader(Subset(range(999), own), 1),
        "stream": Numbers(range(7), shuffle=True),
        "own streams": Numbers(own),
        "list": list(range(7)),
        "noise": DataLoader(
            range(4),
            1,
            collate_fn=lambda _: random.random(),
            num_workers=1,
            generator=torch.Generator(),
        ),
    }
    return {name: seen_in(out, loader) for name, loader in loaders.items()}


def validation(out):
    values, results = torch.tensor([0.0] * 10 + [11.0]), {}
    loaders = {
        "plain": DataLoader(values, 4, shuffle=True),
        "padded": DataLoader(values, 4, sampler=DistributedSampler(values)),
        "stream": Numbers(values.split(4), shuffle=True),
        "one sample": DataLoader(torch.ones(1), 4),
    }
    for name, loader in loaders.items():
        evaluator = ppx.Evaluator(
            lambda m, batch: {"mean": batch.mean()}, nn.Identity(), loader=loader
        )
        trainer = build(out, handler=lambda m, batch: None, evaluator=evaluator, max_epochs=1)
        trainer.run(range(2))
        results[name] = trainer.manager.observation["val/mean"]
    alone = ppx.Evaluator(lambda m, batch: {"mean": batch.mean()}, nn.Identity())
    results["alone"], held = alone.run(loaders["padded"])["val/mean"], psutil.Process().num_fds()
    for _ in range(3):
        alone.run(loaders["padded"])
    assert psutil.Process().num_fds() < held + 3
    return results


def decisions(out):
    manual, fired, noise = ManualTrigger(), {}, []

    def step(manager, batch):
        done = manager.iteration + 1
        noise.append(torch.rand(()).item())
        if RANK == 1 and done == 2:
            manual.fire()
        if RANK == 1 and done == 9:
            manager.stop("rank 1 has had enough")
        return {"x": 1 + 2 * RANK, "dip": -9 * RANK * (done == 4), f"only{RANK}": 5}

    trainer = build(out, handler=step, max_epochs=99, extensions=[ext.LogReport()])
    triggers = {
        "manual": manual,
        "best": MinValueTrigger("train/dip"),
        "clock": TimeTrigger(1e-9) & (5, "iteration"),
        "predicate": lambda manager: RANK == 1 and manager.iteration == 6,
    }
    for name, trigger in triggers.items():

        def note(manager, name=name):
            fired.setdefault(name, []).append(manager.iteration)

        note.needs_all_ranks = True
        trainer.extend(note, name, trigger)
    if RANK == 0:
        trainer.extend(ext.ProgressBar())
    stopping = ext.EarlyStopping("train/x", "min", 99)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.optimizers["main"], patience=99)
    trainer.extend(stopping)
    trainer.extend(ext.LRScheduler(plateau, key="train/x"))
    trainer.run(range(40))
    agreed = build(
        out + "2", handler=lambda m, batch: None, stop_trigger=lambda m: m.iteration == 3
    )
    agreed.run(range(40))
    return {
        "fired": fired,
        "stop": (trainer.iteration, trainer.manager.stop_reason, agreed.iteration),
        "seen": (stopping.best, plateau.best, log_of(out)),
        "noise": noise,
    }


def resumable(out, strategy, make_data, *extensions):
    trainer = build(out, strategy, noisy=True, val=make_loader(11), extensions=extensions)
    trainer.extend(ext.LogReport(), trigger=(3, "iteration"))
    trainer.extend(ext.KeepBest("val/loss", "min"))
    trainer.extend(ext.Checkpoint(), trigger=(2, "iteration"))
    trainer.run(make_data())
    return outcome(trainer), log_of(out)


def noisy_loader(**options):
    return DataLoader(parts.Noisy(38), 4, shuffle=True, **options)


def resume(out, strategy, make_data=noisy_loader):
    for iteration in (3, 9):
        with contextlib.suppress(Killed):
            resumable(out, strategy, make_data, kill_at(iteration))
        dist.barrier()
    return resumable(out, strategy, make_data), resumable(out + "-straight", strategy, make_data)


def resized(out, strategy, data, kill=None):
    """Part of one epoch, of which other launches make other parts."""
    seen, arrived = [], []
    indices = torch.arange(37.0)[:, None].expand(37, 4)
    dataset = torch.utils.data.TensorDataset(indices, torch.zeros(37).long())
    sampler = DistributedSampler(dataset, SIZE, RANK) if data == "sampler" else None
    loader = DataLoader(dataset, 2, shuffle=sampler is None, sampler=sampler)
    if data == "stream":
        loader = Numbers(DataLoader(Subset(dataset, range(36)), 2), shuffle=True)
    trainer = build(out, strategy, kind=torch.optim.Adam, max_epochs=1)
    trainer.extend(
        lambda m: arrived.append(outcome(trainer)), trigger=ppx.triggers.On("before_train")
    )
    trainer.extend(ext.Checkpoint(), trigger=(1, "iteration"))
    trainer.extend(kill_at(kill))
    trainer.extend(lambda m: seen.extend(m.batch[0][:, 0].int().tolist()), priority=0)
    left = []
    trainer.extend(lambda m: left.append(outcome(trainer)), priority=0)
    with contextlib.suppress(Killed):
        trainer.run(loader)
    return {"seen": seen, "arrived": arrived[0], "left": left[-1]}


def lopsided(out):
    trainer = build(out, extensions=[ext.LogReport()] if RANK else [])
    return error_of(lambda: trainer.run(make_loader()))


def bypassed(out):
    def step(manager, batch):
        manager.models["main"].head(torch.ones(7)).sum().backward()
        manager.optimizers["main"].step()

    return error_of(lambda: build(out, handler=step).run(make_loader()))


def failed_save(out):
    class BadDisk(ppx.Extension):
        def sync_files(self):
            if RANK == 1:
                raise OSError("rank 1's disk has failed")

    trainer = build(out, "fsdp", max_epochs=1, extensions=[BadDisk(), ext.Checkpoint()])
    return error_of(lambda: trainer.run(make_loader())), os.listdir(f"{out}/checkpoints")


def signalled(out):
    def send(manager):
        if RANK == 1 and manager.iteration == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    trainer = build(out, max_epochs=9, extensions=[send])
    trainer.extend(ext.Checkpoint(), trigger=(1000, "iteration"))
    try:
        trainer.run(make_loader())
    except SystemExit as exit:
        return exit.code, trainer.iteration, os.listdir(f"{out}/checkpoints")


def stock_only(out):
    """No code of the user's runs each iteration, so votes are rare."""

    def loss(output, target):
        if RANK == 1 and trainer.iteration == 70:
            os.kill(os.getpid(), signal.SIGTERM)
        return F.cross_entropy(output, target)

    stopping = build(out, max_epochs=99)
    stopping.extend(lambda m: RANK == 1 and m.stop(), trigger=(31, "iteration"))
    stopping.run(make_loader(800))
    trainer = build(out, handler=ppx.Handler(loss), max_epochs=9)
    trainer.extend(ext.Checkpoint(), trigger=(1000, "iteration"))
    with contextlib.suppress(SystemExit):
        trainer.run(make_loader(800))
    return stopping.iteration, trainer.iteration, os.listdir(f"{out}/checkpoints")


def restarted(out):
    def die(manager):
        if (RANK, manager.iteration, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 7, "0"):
            os.kill(os.getpid(), signal.SIGKILL)

    killed = resumable(out, "ddp", noisy_loader, die)
    straight = resumable(out + "-straight", "ddp", noisy_loader)
    return killed, straight, os.environ["TORCHELASTIC_RESTART_COUNT"]


def crash(out):
    def fail(manager):
        if RANK == 1 and manager.iteration == 3:
            raise ValueError("only rank 1 fails")
        time.sleep(0.01)

    build(out, max_epochs=10**6, extensions=[fail, ext.Checkpoint()]).run(make_loader())


LIKE_ONE_PROCESS = {
    "lbfgs": lbfgs,
    "class weights": class_weights,
    "idle evaluation": idle_evaluation,
    "closure": closure_step,
    "strays": strays,
    **{
        f"{name}-{strategy}": partial(function, strategy=strategy, **options)
        for strategy in ("ddp", "fsdp")
        for name, function, options in [
            ("joined", joined, {}),
            ("clipped", joined, {"clip_norm": 0.1, "accumulate": 2, "val_size": 1}),
            ("fp16", joined, {"precision": "fp16"}),
            ("tokens", tokens, {"valid": [2, 20]}),
            ("no-tokens", tokens, {"valid": [2, 20, 7, 0]}),
            ("idle", idle_rank, {}),
            ("players", two_players, {}),
        ]
    },
}
RESUMES = {
    "resume-ddp": partial(resume, strategy="ddp"),
    "resume-fsdp": partial(resume, strategy="fsdp"),
    "critic-ddp": partial(critic, strategy="ddp"),
    "critic-fsdp": partial(critic, strategy="fsdp"),
    "resume-workers": partial(
        resume, strategy="ddp", make_data=partial(noisy_loader, num_workers=2)
    ),
    "resume-stream": partial(
        resume, strategy="ddp", make_data=lambda: DataLoader(parts.Stream(40), 4)
    ),
}
RESIZES = {
    f"resized-{strategy}-{data}": partial(resized, strategy=strategy, data=data)
    for strategy, data in [
        ("ddp", "plain"),
        ("fsdp", "plain"),
        ("ddp", "sampler"),
        ("ddp", "stream"),
    ]
}
OTHERS = [
    synchronisations,
    data,
    validation,
    decisions,
    lopsided,
    bypassed,
    failed_save,
    signalled,
    stock_only,
]
TOGETHER = {
    **LIKE_ONE_PROCESS,
    **RESUMES,
    **{name: partial(scenario, kill=3) for name, scenario in RESIZES.items()},
    **{scenario.__name__: scenario for scenario in OTHERS},
}


if __name__ == "__main__":
    warnings.simplefilter("error", ppx.InexactResumeWarning)
    launches = {
        "together": TOGETHER,
        "resized": {
            **{name: partial(scenario, kill=6) for name, scenario in RESIZES.items()},
            "resume": partial(resume, strategy="ddp", make_data=partial(make_loader, 60)),
        },
        "restarted": {"restarted": restarted},
        "crash": {"crash": crash},
    }
    run_scenarios(launches[sys.argv[1]], sys.argv[2:])
