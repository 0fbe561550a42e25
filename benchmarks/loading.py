"""What a resumable loader costs: the time to get back to a batch, and its rate."""

import random
import time
from functools import partial

import numpy as np
import torch
from measure import Row, interleave, millis, quiet, ratios, table
from torch.utils.data import DataLoader, Dataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext

FINGERPRINT_SAMPLES = 16


class Slow(Dataset):
    def __init__(self, delay):
        self.delay, self.read = delay, set()

    def __len__(self):
        return 400_000

    def __getitem__(self, index):
        self.read.add(index)
        if self.delay:
            time.sleep(self.delay)
        return index


class Augmented(Dataset):
    """Small images, with a random crop, flip and noise from all three global generators."""

    images = torch.rand(100, 3, 40, 40)

    def __len__(self):
        return 8000

    def __getitem__(self, index):
        top, left = np.random.randint(8, size=2)
        image = self.images[index % 100, :, top : top + 32, left : left + 32]
        image = image.flip(2) if random.random() < 0.5 else image
        return image + 0.1 * torch.randn(3, 32, 32), index % 10


def trainer_for(folder, **limit):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    return ppx.Trainer(
        lambda manager, batch: None, models=model, optimizers={}, out_dir=folder, **limit
    )


def resume_at(batch, folder):
    datasets = Slow(0), Slow(0.002)
    for dataset, limit in zip(datasets, (batch, batch + 1), strict=True):
        start = time.perf_counter()
        trainer = trainer_for(folder, max_iterations=limit, extensions=[ext.Checkpoint()])
        trainer.run(DataLoader(dataset, 32, shuffle=True))
    if len(datasets[1].read) > 32 + FINGERPRINT_SAMPLES:
        raise AssertionError("The resumed run read a skipped sample.")
    return time.perf_counter() - start


def resume_stream_at(batch, folder):
    """The time that a resumed run of one step takes on a Hugging Face stream."""
    import datasets

    for limit in (batch, batch + 1):
        rows = datasets.Dataset.from_dict({"index": range(100_000)}).to_iterable_dataset(100)
        start = time.process_time()
        trainer = trainer_for(folder, max_iterations=limit, extensions=[ext.Checkpoint()])
        trainer.run(DataLoader(rows, 32))
    return time.process_time() - start


def rate(resumable, dataset, folder):
    loader = DataLoader(dataset, 32, shuffle=True, num_workers=2)
    trainer = trainer_for(folder, max_epochs=1, extensions=[ext.Checkpoint()])
    start = time.perf_counter()
    if resumable:
        trainer.run(loader)
    else:
        for _ in loader:
            pass
    return (time.perf_counter() - start) / len(loader)


def rows(rounds):
    with quiet():
        early, late = interleave({n: partial(resume_at, n) for n in (10, 10_000)}, rounds).values()
    extra = [b - a for a, b in zip(early, late, strict=True)]
    detail = f"{millis(late)} and {millis(early)}"
    yield Row("Resume at batch 10,000 less at batch 10, in seconds", extra, detail, at_most=1)
    with quiet():
        depths = {n: partial(resume_stream_at, n) for n in (10, 1000)}
        early, late = interleave(depths, rounds).values()
    detail = f"{millis(late)} and {millis(early)}"
    yield Row("Resume a Hugging Face stream: batch 1,000 / 10", ratios(late, early), detail, 1.5)
    runs = {resumable: partial(rate, resumable, Augmented()) for resumable in (True, False)}
    with quiet():
        own, bare = interleave(runs, rounds).values()
    detail = f"{millis(own)} and {millis(bare)} a batch"
    work = "Rate with 2 workers that augment images: resumable / bare loader"
    yield Row(work, ratios(bare, own), detail, at_least=0.95)


if __name__ == "__main__":
    print(table(rows(5)))
