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


class ByLength:
    """A batch sampler that sorts a million rows, as one that keeps padding short does."""

    def __init__(self):
        self.lengths = np.random.default_rng(0).integers(500, size=10**6).tolist()

    def __len__(self):
        return len(self.lengths) // 250

    def __iter__(self):
        order = sorted(range(len(self.lengths)), key=self.lengths.__getitem__)
        return (order[start : start + 250] for start in range(0, len(order), 250))


def by_length(folder):
    return DataLoader(range(10**6), batch_sampler=ByLength())


def parquet(folder):
    import datasets

    files = [f"{folder}/{number}.parquet" for number in range(4)]
    for file in files:
        datasets.Dataset.from_dict({"index": range(20_000)}).to_parquet(file)
    stream = datasets.load_dataset("parquet", data_files=files, streaming=True, split="train")
    return DataLoader(stream.shuffle(0), 32)


def until_first_update(make_loader, by_hand, folder):
    """Wall time, which shows a sleep. The stream is closed only after the clock has been read."""
    loader, ends = make_loader(folder), []
    start = time.perf_counter()
    if by_hand:
        for _ in loader:
            return time.perf_counter() - start
    trainer = trainer_for(folder, max_iterations=1, extensions=[ext.Checkpoint()])
    trainer.extend(lambda _: ends.append(time.perf_counter()), "end", phase="first")
    trainer.run(loader)
    return ends[0] - start


def predict_by_length(by_hand, folder):
    loader, model = by_length(folder), torch.nn.Identity()
    start = time.process_time()
    if by_hand:
        indices = torch.cat([model(batch) for batch in loader])
        indices[indices.argsort()]
    else:
        ppx.Evaluator(ppx.Handler(), model).predict(loader, lambda own, x: own(x), bar=False)
    return time.process_time() - start


def start_rows(rounds):
    for name, make in (("a batch sampler of a million rows", by_length), ("parquet", parquet)):
        runs = {by_hand: partial(until_first_update, make, by_hand) for by_hand in (False, True)}
        with quiet():
            own, bare = interleave(runs, rounds).values()
        extra, detail = (
            [a - b for a, b in zip(own, bare, strict=True)],
            f"{millis(own)} and {millis(bare)}",
        )
        yield Row(f"First update less by hand, in seconds: {name}", extra, detail, at_most=0.5)
    runs = {by_hand: partial(predict_by_length, by_hand) for by_hand in (False, True)}
    own, bare = interleave(runs, rounds).values()
    detail = f"{millis(own)} and {millis(bare)}"
    yield Row("predict with that batch sampler / by hand", ratios(own, bare), detail, at_most=1.3)


def rows(rounds):
    yield from start_rows(rounds)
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
