"""The loaders of the kill soak. Spawned workers import this module."""

import io
import os
import random
import tarfile
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

KINDS = ("map", "sampler", "stream", "state", "Hugging Face", "webdataset", "torchdata")
SAMPLES, SHARDS, BATCH_SIZE = 333, 9, 8


def augmented(corruption, index):
    """Draws from all three global generators. It fails while the file `corruption` exists."""
    if os.path.exists(corruption):
        raise OSError(f"sample {index} is corrupt")
    inputs = torch.randn(32) * np.random.rand() + random.random() + index % 5
    return inputs, index % 5


class Indexed(Dataset):
    def __init__(self, load, size=SAMPLES):
        self.load, self.size = load, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.load(index)


class Stream(IterableDataset):
    """Has an order for each pass that it counts, and a shuffle buffer on torch's generator."""

    def __init__(self, load):
        self.load, self.passes = load, 0

    def __iter__(self):
        self.passes += 1
        order, info = random.Random(self.passes).sample(range(SAMPLES), SAMPLES), get_worker_info()
        buffer = []
        for index in order[info.id :: info.num_workers] if info else order:
            buffer.append(index)
            if len(buffer) == 20:
                yield self.load(buffer.pop(torch.randint(20, ())))
        yield from map(self.load, buffer)


class Batches:
    """Shuffles its list in place, and draws each batch's size from the generator of dropout."""

    def __init__(self):
        self.indices = list(range(SAMPLES))

    def __len__(self):
        return SAMPLES // BATCH_SIZE

    def __iter__(self):
        random.shuffle(self.indices)
        for start in range(0, len(self) * BATCH_SIZE, BATCH_SIZE):
            yield self.indices[start : start + BATCH_SIZE - torch.randint(3, ())]


def write_shards(folder):
    for shard in range(SHARDS):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for index in range(shard, SAMPLES, SHARDS):
                entry, content = tarfile.TarInfo(f"{index}.index"), str(index).encode()
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))


def from_record(load, record):
    return load(int(record["index"]))


def collate_records(load, records):
    return torch.utils.data.default_collate([from_record(load, record) for record in records])


def make_loader(kind, load, shards, buffered, **options):
    """`buffered` gives the Hugging Face stream a shuffle buffer, and webdataset a WebLoader."""
    if kind == "sampler":
        return DataLoader(Indexed(load), batch_sampler=Batches(), **options)
    options["batch_size"] = BATCH_SIZE
    if kind == "map":
        return DataLoader(Indexed(load), shuffle=True, **options)
    if kind == "stream":
        return DataLoader(Stream(load), **options)
    if kind == "state":
        from ppx_hooks.streams import Shuffle

        rows = Shuffle([{"index": index} for index in range(SAMPLES)], buffer_size=20)
        return DataLoader(rows, collate_fn=partial(collate_records, load), **options)
    if kind == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader

        return StatefulDataLoader(Indexed(load), shuffle=True, **options)
    if kind == "Hugging Face":
        import datasets

        rows = datasets.Dataset.from_dict({"index": range(SAMPLES)}).to_iterable_dataset(SHARDS)
        rows = rows.shuffle(seed=1, buffer_size=20) if buffered else rows
        return DataLoader(rows, collate_fn=partial(collate_records, load), **options)
    import webdataset as wds

    # On two ranks the nine shards are split unevenly, so one rank runs out first.
    urls = [str(shards / f"{shard}.tar") for shard in range(SHARDS)]
    split = wds.split_by_node
    data = wds.WebDataset(urls, shardshuffle=SHARDS, detshuffle=True, seed=1, nodesplitter=split)
    data = data.compose(wds.detshuffle(20, seed=1)).map(partial(from_record, load))
    return (wds.WebLoader if buffered else DataLoader)(data, **options)
