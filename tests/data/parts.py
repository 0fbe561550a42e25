"""Data that is hard to resume. It stands in a module so that spawned workers can import it."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset


def augmented(index):
    noise = torch.rand(4) + random.random() + np.random.rand()
    return noise + index / 10, index % 3


class Noisy(Dataset):
    """Draws from all three global generators, and can note each read in a file."""

    def __init__(self, size=22, reads=None):
        self.size, self.reads = size, reads

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.reads:
            with open(self.reads, "a") as file:
                print(index, file=file)
        return augmented(index)


class OwnsGenerator(Noisy):
    def __init__(self):
        super().__init__()
        self.transforms = [np.random.default_rng(5), random.Random(6)]

    def __getitem__(self, index):
        inputs, target = augmented(index)
        return inputs + sum(generator.random() for generator in self.transforms), target


class WholeBatches(Noisy):
    def __getitem__(self, index):
        return torch.stack([augmented(index)[0]] * 2), torch.tensor([index % 3] * 2)


class Sized:
    def __len__(self):
        return 6


class EagerBatches(Sized):
    def __iter__(self):
        return iter(np.random.permutation(18).reshape(6, 3).tolist())


class InPlaceBatches(Sized):
    """Shuffles one list again and again, and counts its passes."""

    def __init__(self):
        self.indices, self.passes = list(range(18)), 0

    def __iter__(self):
        random.shuffle(self.indices)
        for start in range(0, 18, 3):
            yield [index + self.passes for index in self.indices[start : start + 3]]
        self.passes += 1


class LazyBatches(Sized):
    def __init__(self, generator=None):
        self.generator = generator

    def __iter__(self):
        left = list(range(18))
        while left:
            draws = [torch.randint(99, (), generator=self.generator) for _ in range(3)]
            yield [left.pop(draw % len(left)) for draw in draws]


class Stream(IterableDataset):
    def __init__(self, size=18):
        self.size = size

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        order = (
            list(range(self.size))[info.id :: info.num_workers] if info else list(range(self.size))
        )
        random.shuffle(order)
        return map(augmented, order)
