"""Samplers, streams and loaders in a run that can resume: its start, and each fetch."""

import functools
import time

import models
import torch
from torch.utils.data import DataLoader, IterableDataset

from cases import STEPS, case, parts_of, step_time, step_time_by_hand, timed, trainer_of, update
from ppx_hooks import extensions as ext

NEVER = 10**9, "iteration"


class Rows:
    """A dataset of so many rows, which repeat."""

    def __init__(self, count):
        self.count, self.batch = count, models.text()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {key: rows[index % models.ROWS] for key, rows in self.batch.items()}


class Stream(IterableDataset):
    """A stream over a list that it holds."""

    def __init__(self, count):
        self.order, self.rows = list(range(count)), Rows(count)

    def __iter__(self):
        return (self.rows[index] for index in self.order)


class Sampler:
    """A sampler that holds (index, length) for every sample."""

    def __init__(self, count):
        self.rows = [(n, n % 100) for n in range(count)]

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        return (self.rows[n][0] for n in torch.randperm(len(self.rows)).tolist())


def fetching(loader):
    def by_hand(folder):
        return step_time_by_hand(loader, functools.partial(update, *parts_of(models.llama())))

    return lambda f: step_time(f, loader, extensions=[(ext.Checkpoint(), NEVER)]), by_hand


@case("loader", "A shuffled `DataLoader`, with a `Checkpoint`")
def shuffled():
    return fetching(DataLoader(Rows(2 * STEPS * models.ROWS), models.ROWS, shuffle=True))


@case("stream", "A stream, with a `Checkpoint`")
def stream():
    return fetching(DataLoader(Stream(2 * STEPS * models.ROWS), models.ROWS))


def until_first_step(loader, folder):
    trainer, ends = trainer_of(folder, max_iterations=1), []
    trainer.extend(ext.Checkpoint())
    trainer.extend(lambda manager: ends.append(time.process_time()), "end", phase="first")
    start = time.process_time()
    trainer.run(loader)
    return ends[0] - start


@case("sampler-start", "The first step, with a sampler that holds 300,000 tuples", 1.2)
def sampler_start():
    loader = DataLoader(Rows(300_000), models.ROWS, sampler=Sampler(300_000))

    def by_hand(folder):
        parts = parts_of(models.llama())
        return timed(lambda: update(*parts, next(iter(loader))))

    return functools.partial(until_first_step, loader), by_hand


@case("sampler-size", "The same, over a run whose sampler holds 300, with the draw by hand", 1.2)
def sampler_size():
    """Most of a short start is the run's own, such as the check of its loss. This cancels that."""
    large, small = (DataLoader(Rows(n), models.ROWS, sampler=Sampler(n)) for n in (300_000, 300))

    def with_the_draw(folder):
        return until_first_step(small, folder) + timed(lambda: next(iter(large)))

    return functools.partial(until_first_step, large), with_the_draw


@case("stream-start", "The first step, with a stream that holds 5 million items, over 5,000", 1.2)
def stream_start():
    loaders = [DataLoader(Stream(count), models.ROWS) for count in (5_000_000, 5000)]
    return [functools.partial(until_first_step, loader) for loader in loaders]
