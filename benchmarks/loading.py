"""What a resumable loader costs: the time to get back to a batch, and its rate."""

import time
from functools import partial

import torch
from measure import Row, interleave, micros, millis, quiet, ratios, table
from torch.utils.data import DataLoader, Dataset, TensorDataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext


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
    if datasets[0].read & datasets[1].read or len(datasets[1].read) != 32:
        raise AssertionError("The resumed run read a skipped sample.")
    return time.perf_counter() - start


def rate(resumable, dataset, folder):
    loader = DataLoader(dataset, 32, shuffle=True, num_workers=2)
    start = time.perf_counter()
    if resumable:
        trainer_for(folder, max_epochs=1, extensions=[ext.Checkpoint()]).run(loader)
    else:
        for _ in loader:
            pass
    return (time.perf_counter() - start) / len(loader)


def rows(rounds):
    with quiet():
        early, late = interleave({n: partial(resume_at, n) for n in (10, 10_000)}, rounds).values()
    extra = [b - a for a, b in zip(early, late, strict=True)]
    detail = f"{millis(late)} and {millis(early)}; no skipped sample read"
    yield Row("Resume at batch 10,000 less at batch 10, in seconds", extra, detail, at_most=1)
    dataset = TensorDataset(torch.randn(48_000, 64), torch.randint(10, (48_000,)))
    runs = {resumable: partial(rate, resumable, dataset) for resumable in (True, False)}
    own, bare = interleave(runs, rounds * 3).values()
    detail = f"{micros(own)} and {micros(bare)} a batch"
    yield Row(
        "Rate with 2 workers: resumable / bare loader", ratios(bare, own), detail, at_least=0.95
    )


if __name__ == "__main__":
    print(table(rows(5)))
