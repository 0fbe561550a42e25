"""Data that is hard to resume. It stands in a module so that spawned workers can import it."""

import io
import os
import random
import tarfile

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate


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


class ShufflesWhenTold(Sized):
    """Shuffles its list in place, in ``set_epoch``."""

    def __init__(self):
        self.indices = list(range(18))

    def set_epoch(self, epoch):
        random.shuffle(self.indices)

    def __iter__(self):
        return iter(self.indices)


class DrawsWhenTold(Noisy):
    def set_epoch(self, epoch):
        self.offset = torch.rand(())

    def __getitem__(self, index):
        return self.offset + index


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


def unseeded():
    return np.random.default_rng()


def sample(index):
    """The first input names the sample."""
    return torch.tensor([index, index % 7, index % 5, 1.0]), index % 3


def own_share(indices):
    info = torch.utils.data.get_worker_info()
    return indices[info.id :: info.num_workers] if info else indices


class Buffered(IterableDataset):
    """A shuffle buffer on a global generator."""

    def __init__(self, size=24, library="torch"):
        self.size, self.library = size, library

    def pick(self, count):
        draws = {"torch": torch.rand(()).item, "python": random.random, "numpy": np.random.rand}
        return int(draws[self.library]() * count)

    def __iter__(self):
        buffer = []
        for index in own_share(range(self.size)):
            buffer.append(index)
            if len(buffer) == 6:
                yield sample(buffer.pop(self.pick(6)))
        while buffer:
            yield sample(buffer.pop(self.pick(len(buffer))))


class CountsPasses(IterableDataset):
    """Its order depends on a counter, which goes up before a pass or after it."""

    def __init__(self, start=0, late=False):
        self.numbers, self.late, self.passes = range(start, start + 12), late, 0

    def __iter__(self):
        self.passes += not self.late
        order = random.Random(self.passes).sample(self.numbers, 12)
        yield from map(sample, own_share(order))
        self.passes += self.late


class RarelyMasks(IterableDataset):
    """Two reads with other random numbers have most of their samples in common."""

    def __iter__(self):
        return (index + 100 * (random.random() < 0.1) for index in range(24))


class GoesOn(IterableDataset):
    """Each pass begins where the one before it stopped. At first, only its class has a place."""

    at = 0

    def __iter__(self):
        for _ in range(12):
            self.at += 1
            yield self.at


class InOrder(IterableDataset):
    def __iter__(self):
        return map(sample, own_share(range(12)))


class LoadsLazily(IterableDataset):
    def __init__(self):
        self.n = 0

    def __iter__(self):
        if not self.n:
            self.rows = [sample(index) for index in range(24)]
            self.n = len(self.rows)
        return (self.rows[index] for index in torch.randperm(self.n))


class UnseededNoise(Noisy):
    def __getitem__(self, index):
        inputs, target = sample(index)
        return inputs + torch.from_numpy(unseeded().normal(0, 0.01, 4)).float(), target


class UnseededNoiseStream(IterableDataset):
    def __iter__(self):
        return map(UnseededNoise().__getitem__, own_share(range(24)))


class UnseededOrder(IterableDataset):
    def __iter__(self):
        return map(sample, unseeded().permutation(24).tolist())


class UnseededBatches(Sized):
    def __iter__(self):
        return iter(unseeded().permutation(24).reshape(6, 4).tolist())


class Samples(Noisy):
    def __getitem__(self, index):
        return sample(index)


class KeepsItsPlace(IterableDataset):
    """Has a state, which either wraps at the end of a pass or stays there."""

    def __init__(self, wraps):
        self.wraps, self.next, self.start, self.epoch = wraps, 0, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = own_share(random.Random(self.epoch).sample(range(24), 24))
        self.next, self.start = self.start, 0
        while self.next < len(order):
            self.next += 1
            yield augmented(order[self.next - 1])
        self.next *= not self.wraps

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]


class CountsLate(IterableDataset):
    """Counts a sample only when it is asked for the next, so its state is one behind."""

    passes = next = 0

    def __len__(self):
        return 24

    def __iter__(self):
        order = random.Random(self.passes).sample(range(24), 24)
        while self.next < 24:
            yield order[self.next]
            self.next += 1
        self.passes, self.next = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "next": self.next}

    def load_state_dict(self, state):
        vars(self).update(state)


class CountsInItsState(IterableDataset):
    """Counts its passes, and gives its workers shares of unequal length."""

    passes = next = start = 0

    def __iter__(self):
        self.passes += not self.start
        info = torch.utils.data.get_worker_info()
        order = random.Random(self.passes).sample(range(12), 12)
        order = order if info is None else [order[:3], order[3:11]][info.id]
        self.next, self.start = self.start, 0
        while self.next < len(order):
            self.next += 1
            yield augmented(order[self.next - 1])

    def state_dict(self):
        return {"passes": self.passes, "next": self.next}

    def load_state_dict(self, state):
        self.passes, self.start = state["passes"], state["next"]


class Wrapper:
    def __init__(self, loader):
        self.inner = loader

    def __iter__(self):
        yield from self.inner


class OffersAState(Wrapper):
    """Has the methods even if its loader has no state, as accelerate's loaders do."""

    def __init__(self, loader):
        super().__init__(loader)
        if hasattr(loader, "state_dict"):
            loader.state_dict()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Masking:
    """A collator that makes its generator for the first batch, as Hugging Face's does."""

    generator = None

    def __call__(self, rows):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        return torch.rand(2, generator=self.generator), default_collate(rows)


class CountsBatches:
    count = 0

    def __call__(self, rows):
        self.count += 1
        return self.count, default_collate(rows)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class ShufflesATable(IterableDataset):
    def __init__(self, is_frame):
        import pandas as pd

        frame = pd.DataFrame({"name": list(map(str, range(24)))}, dtype=object)
        self.rows = frame if is_frame else frame.to_numpy(copy=True)

    def __iter__(self):
        if isinstance(self.rows, np.ndarray):
            np.random.shuffle(self.rows)
        else:
            self.rows = self.rows.sample(frac=1, ignore_index=True)
        return (int(name) for (name,) in np.asarray(self.rows))


class FailsToLoad(KeepsItsPlace):
    """As a shuffled stream of Hugging Face does, given the state of one of several workers."""

    def load_state_dict(self, state):
        self.start = None


class HoldsASampler(Sized):
    def __init__(self, sampler):
        self.base_sampler = sampler

    def __iter__(self):
        order = list(self.base_sampler)
        return (order[start : start + 4] for start in range(0, len(order), 4))


def write_shards(folder, shards=4, each=6):
    """Write webdataset shards unless they exist, and return their names."""
    names = [f"{folder}/shard{number}.tar" for number in range(shards)]
    for number, name in enumerate(names):
        if not os.path.exists(name):
            with tarfile.open(name, "w") as archive:
                for index in range(number * each, (number + 1) * each):
                    entry = tarfile.TarInfo(f"{index}.cls")
                    entry.size = len(str(index))
                    archive.addfile(entry, io.BytesIO(str(index).encode()))
    return names


def decode(record):
    return sample(int(record["cls"]))


def web_dataset(folder=".", **options):
    import webdataset

    shards = write_shards(folder)
    options = {"shardshuffle": 4, "detshuffle": True, "seed": 1} | options
    data = webdataset.WebDataset(shards, **options)
    return data.compose(webdataset.detshuffle(8, seed=1)).map(decode)


def web_loader(dataset, **options):
    import webdataset

    return webdataset.WebLoader(dataset, batch_size=4, **options)


def collate_rows(rows):
    return torch.utils.data.default_collate([sample(row["index"]) for row in rows])


def hugging_face(size=24, buffer=0, **options):
    import datasets

    stream = datasets.Dataset.from_dict({"index": range(size)}).to_iterable_dataset(4)
    stream = stream.shuffle(seed=1, buffer_size=buffer) if buffer else stream
    kind = options.pop("kind", torch.utils.data.DataLoader)
    return kind(stream, 4, collate_fn=collate_rows, **options)
