"""Samplers, streams and loaders: the start of a run on them, and each fetch."""

import functools
import itertools
import random
import time

import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import ppx_hooks as ppx
from cases import batches, case, idle, mlp, step_time, step_time_by_hand, timed, trainer_of, update
from ppx_hooks import extensions as ext

STEPS = 300
NEVER = 10**9, "iteration"


class Rows:
    """A sampler that holds (index, length) for every sample."""

    def __init__(self, count):
        self.rows = [(n, n % 100) for n in range(count)]

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        return (self.rows[n][0] for n in torch.randperm(len(self.rows)).tolist())


class Repeated(TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(index % 32)


def sampled(count):
    return DataLoader(Repeated(*batches(1)[0]), 32, sampler=Rows(count))


def until_first_step(loader, folder):
    trainer, ends = trainer_of(folder, max_iterations=1), []
    trainer.extend(ext.Checkpoint())
    trainer.extend(lambda manager: ends.append(time.process_time()), "end", phase="first")
    start = time.process_time()
    trainer.run(loader)
    return ends[0] - start


@case("sampler-start", "First step, with a sampler that holds 300,000 tuples", 3)
def sampler_start(scale):
    loader = sampled(300_000 * scale)

    def by_hand(folder):
        parts = mlp()
        return timed(lambda: update(*parts, next(iter(loader))))

    return functools.partial(until_first_step, loader), by_hand


@case("sampler-stall", "Its checkpoint's stall, over `torch.save`", 3)
def sampler_stall(scale):
    loader = sampled(300_000 * scale)

    def ours(folder):
        trainer, marks = trainer_of(folder, max_iterations=3), []

        def note(manager):
            marks.append(time.thread_time())

        trainer.extend(ext.Checkpoint(), trigger=(1, "iteration"))
        trainer.extend(note, "before", ppx.triggers.On("after_train_iter"))
        trainer.extend(note, "after", ppx.triggers.On("before_train_iter"))
        trainer.run(loader)
        return marks[4] - marks[3]

    def by_hand(folder):
        parts = mlp()
        update(*parts, batches(1)[0])
        return timed(lambda: torch.save([part.state_dict() for part in parts], f"{folder}/a.pt"))

    return ours, by_hand


class Holding(IterableDataset):
    """A stream over a list that it holds."""

    def __init__(self, count):
        self.rows, self.batch = list(range(count)), batches(1)[0]

    def __iter__(self):
        return ((self.batch[0][n % 32], self.batch[1][n % 32]) for n in self.rows)


@case("stream-start", "First step, with a stream that holds 5 million items, over 5,000", 1.2)
def stream_start(scale):
    loaders = [DataLoader(Holding(count), 32) for count in (5_000_000 * scale, 5000)]
    return [functools.partial(until_first_step, loader) for loader in loaders]


class Stream:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        yield from self.items


def saved_steps(data, folder, steps=STEPS, **options):
    return step_time(folder, data, steps, extensions=[(ext.Checkpoint(), NEVER)], **options)


def steps_by_hand(data, folder):
    return step_time_by_hand(data, STEPS, functools.partial(update, *mlp()))


@case("stream", "MLP on a stream, with a `Checkpoint`", 1.1)
def stream(scale):
    data = Stream(batches(STEPS + 2, 32 * scale))
    return functools.partial(saved_steps, data), functools.partial(steps_by_hand, data)


@case("stream-empty", "An empty step on a stream, with a `Checkpoint`, over Ignite's without")
def stream_empty(scale):
    import ignite.engine

    steps = 5000 * scale
    data = Stream(range(steps + 2))

    def with_ignite(folder):
        engine = ignite.engine.Engine(lambda engine, batch: None)
        return timed(engine.run, data, epoch_length=steps) / steps

    return functools.partial(saved_steps, data, steps=steps, handler=idle), with_ignite


@case("loader", "MLP on a shuffled `DataLoader`, with a `Checkpoint`", 1.1)
def loader(scale):
    data = DataLoader(TensorDataset(*batches(1, 32 * (STEPS + 2) * scale)[0]), 32, shuffle=True)
    return functools.partial(saved_steps, data), functools.partial(steps_by_hand, data)


@case("token-lists", "A step function on batches of token lists", 1.1)
def token_lists(scale):
    def texts():
        return [list(range(random.randrange(50, 200 * scale))) for _ in range(32)]

    data = [{"tokens": texts(), "labels": [0, 1] * 16} for _ in range(20)] * 6

    def make_step():
        model = torch.nn.EmbeddingBag(200 * scale, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def step(manager, batch):
            tokens = torch.tensor(list(itertools.chain.from_iterable(batch["tokens"])))
            starts = torch.tensor([0, *itertools.accumulate(map(len, batch["tokens"][:-1]))])
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(
                model(tokens, starts), torch.tensor(batch["labels"])
            )
            loss.backward()
            optimizer.step()
            return {"loss": loss.item()}

        return step, (model, optimizer)

    def ours(folder):
        return step_time(folder, data, 100, *make_step())

    def by_hand(folder):
        return step_time_by_hand(data, 100, functools.partial(make_step()[0], None))

    return ours, by_hand


class WithState:
    """A loader whose state holds the whole order of its pass."""

    def __init__(self, items, length):
        self.items, self.order, self.at = items, list(range(length)), 0

    def __iter__(self):
        while self.at < len(self.order):
            self.at += 1
            yield self.items[self.order[self.at - 1] % len(self.items)]
        self.at = 0

    def state_dict(self):
        return {"order": list(self.order), "at": self.at}

    def load_state_dict(self, state):
        self.order, self.at = list(state["order"]), state["at"]


@case("stateful", "A loader with `state_dict`, a per-step scheduler and a `Checkpoint`", 1.15)
def stateful(scale):
    items = batches(20)

    def parts():
        model, optimizer = mlp()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
        return WithState(items, 2000 * scale), model, optimizer, scheduler

    def ours(folder):
        data, model, optimizer, scheduler = parts()
        extensions = [(ext.LRScheduler(scheduler), (1, "iteration")), (ext.Checkpoint(), NEVER)]
        return step_time(folder, data, STEPS, parts=(model, optimizer), extensions=extensions)

    def by_hand(folder):
        data, model, optimizer, scheduler = parts()
        return step_time_by_hand(
            data, STEPS, lambda batch: (update(model, optimizer, batch), scheduler.step())
        )

    return ours, by_hand


@case("own-loop", "An empty `run_iteration`, resumable, over ppe's", 0.5)
def own_loop(scale):
    import pytorch_pfn_extras as ppe

    data = [0] * 3000 * scale

    def loop(manager, loader):
        while not manager.stop_trigger:
            for _ in loader:
                with manager.run_iteration():
                    pass

    def ours(folder):
        manager = ppx.ExtensionsManager(*mlp(), 1, iters_per_epoch=len(data), out_dir=folder)
        return timed(loop, manager, manager.resumable(data)) / len(data)

    def with_ppe(folder):
        options = {"iters_per_epoch": len(data), "out_dir": folder}
        return timed(loop, ppe.training.ExtensionsManager(*mlp(), 1, **options), data) / len(data)

    return ours, with_ppe
