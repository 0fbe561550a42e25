"""`Evaluator.predict` beside a hand-written loop, and beside Lightning's.

Under ``torchrun``, it times the ranks together.
"""

import os
import time
from functools import partial

import torch
import torch.distributed as dist
from measure import Row, interleave, micros, quiet, ratios, table
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ppx_hooks as ppx


def by_hand(model, loader, folder):
    model.eval()
    with torch.no_grad():
        return torch.cat([model(inputs).cpu() for inputs, _ in loader])


def evaluator_of(model):
    return ppx.Evaluator(ppx.Handler(nn.CrossEntropyLoss()), model)


def ours(model, loader, folder):
    return evaluator_of(model).predict(loader)


def write_by_hand(model, loader, folder):
    model.eval()
    with torch.no_grad(), open(f"{folder}/scores", "wb") as file:
        for inputs, _ in loader:
            file.write(model(inputs).cpu().numpy())


def write_ours(model, loader, folder):
    with open(f"{folder}/scores", "wb") as file:
        evaluator_of(model).predict(loader, write=lambda _, scores: file.write(scores.numpy()))


def with_lightning(model, loader, folder):
    import lightning

    class Module(lightning.LightningModule):
        def predict_step(self, batch):
            return model(batch[0])

    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=folder)
    return torch.cat(trainer.predict(Module(), loader))


def timed(contender, model, loader, folder):
    start = time.process_time()
    contender(model, loader, folder)
    return (time.process_time() - start) / len(loader)


def rows(rounds):
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    transformer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    data = TensorDataset(torch.randn(32_000, 64), torch.randint(10, (32_000,)))
    sequences = TensorDataset(torch.randn(640, 32, 128), torch.zeros(640))
    loader = DataLoader(data, 32)
    for work, model, batches, own, hand in [
        ("MLP, a DataLoader: predict", mlp, loader, ours, by_hand),
        ("MLP, a DataLoader: predict to a file", mlp, loader, write_ours, write_by_hand),
        ("MLP, ready batches: predict", mlp, list(loader), ours, by_hand),
        ("Transformer layer: predict", transformer, DataLoader(sequences, 32), ours, by_hand),
        ("MLP, a DataLoader: Lightning's predict", mlp, loader, with_lightning, by_hand),
    ]:
        if own is ours:
            assert torch.equal(ours(model, batches, None), by_hand(model, batches, None))
        is_peer = own is with_lightning
        with quiet():
            runs = {run: partial(timed, run, model, batches) for run in (own, hand)}
            above, below = interleave(runs, rounds * (1 if is_peer else 3)).values()
        detail, target = f"{micros(above)} and {micros(below)} a batch", None if is_peer else 1.1
        yield Row(f"{work} / by hand", ratios(above, below), detail, at_most=target)


def gather_by_hand(model, loader, folder):
    sampler = DistributedSampler(loader.dataset, shuffle=False)
    own = by_hand(model, DataLoader(loader.dataset, loader.batch_size, sampler=sampler), folder)
    dist.all_gather(parts := [torch.empty_like(own) for _ in range(sampler.num_replicas)], own)
    return torch.stack(parts, 1).flatten(0, 1)[: len(loader.dataset)]


def row_on_ranks(rounds):
    def timed_together(contender, folder):
        dist.barrier()
        start = time.perf_counter()
        contender(model, loader, folder)
        return (time.perf_counter() - start) / len(loader) * dist.get_world_size()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    loader = DataLoader(TensorDataset(torch.randn(64_000, 64), torch.zeros(64_000)), 32)
    torch.testing.assert_close(ours(model, loader, None), gather_by_hand(model, loader, None))
    with quiet():
        runs = {run: partial(timed_together, run) for run in (ours, gather_by_hand)}
        above, below = interleave(runs, 2 * rounds).values()
    work = f"{dist.get_world_size()} ranks, MLP, a DataLoader: predict / by hand"
    return Row(work, ratios(above, below), f"{micros(above)} and {micros(below)} a batch", 1.1)


if __name__ == "__main__" and "RANK" in os.environ:
    dist.init_process_group("gloo")
    row = row_on_ranks(5)
    if dist.get_rank() == 0:
        print(table([row]))
    dist.destroy_process_group()
elif __name__ == "__main__":
    print(table(rows(5)))
