"""A run that is killed and resumed equals the straight run, which equals a hand-written loop."""

import copy
import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.triggers import MinValueTrigger, On, OnceTrigger
from tests.data import parts
from tests.data.parts import Noisy
from tests.support import (
    Killed,
    assert_same,
    idle_trainer,
    kill_at,
    make_model,
    make_trainer,
    read_log,
    seed,
    weights,
)

FINGERPRINT_READS = 32  # Each start reads 16 samples twice.


def generator():
    return torch.Generator().manual_seed(3)


LOADERS = {
    "shuffle": lambda **o: DataLoader(Noisy(), 4, shuffle=True, **o),
    "generator": lambda **o: DataLoader(Noisy(), 4, shuffle=True, generator=generator(), **o),
    "replacement": lambda **o: DataLoader(
        Noisy(), 16, sampler=RandomSampler(Noisy(), True, 90, generator()), **o
    ),
    "weighted": lambda **o: DataLoader(Noisy(), 4, sampler=WeightedRandomSampler([1] * 9, 22), **o),
    "distributed": lambda **o: DataLoader(
        Noisy(), 2, sampler=DistributedSampler(Noisy(), 2, 1), **o
    ),
    "own generators": lambda **o: DataLoader(parts.OwnsGenerator(), 4, **o),
    "unbatched": lambda **o: DataLoader(parts.WholeBatches(6), None, shuffle=True, **o),
    "eager": lambda **o: DataLoader(Noisy(), batch_sampler=parts.EagerBatches(), **o),
    "in place": lambda **o: DataLoader(Noisy(), batch_sampler=parts.InPlaceBatches(), **o),
    "lazy": lambda **o: DataLoader(Noisy(), batch_sampler=parts.LazyBatches(generator()), **o),
}
WORKERS = {
    "none": {},
    "two": {"num_workers": 2},
    "three persistent": {"num_workers": 3, "persistent_workers": True},
}


def by_hand(make_loader, epochs=3):
    seed()
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    loader = make_loader()
    for epoch in range(epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for inputs, target in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), target).backward()
            optimizer.step()
    return model.state_dict()


def run(make_loader, kill=None, epochs=3):
    """With `kill`, save the iteration before that one, and then die in it."""
    trainer = make_trainer(max_epochs=epochs, extensions=[kill_at(kill)])
    trainer.extend(ext.Checkpoint(background=False), trigger=lambda m: m.iteration + 1 == kill)
    trainer.run(make_loader())
    return weights(trainer)


def killed_often(make_loader, kills=(2, 6, 7, 8, 12, 13), epochs=3):
    for iteration in kills:
        with pytest.raises(Killed):
            run(make_loader, iteration, epochs=epochs)
    return run(make_loader, epochs=epochs)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("loader", LOADERS)
def test_a_plain_loader_resumes_exactly(loader, workers):
    def make_loader():
        return LOADERS[loader](**WORKERS[workers])

    kills = (2, 6, 7, 8, 12, 13) if workers == "none" or loader == "shuffle" else (7, 11)
    assert_same(killed_often(make_loader, kills), by_hand(make_loader))


def test_spawned_workers_go_on_exactly_where_forked_ones_stopped():
    def make_loader(context="fork"):
        options = WORKERS["two"] | {"persistent_workers": True, "multiprocessing_context": context}
        return LOADERS["shuffle"](**options)

    with pytest.raises(Killed):
        run(make_loader, 10)
    assert_same(run(lambda: make_loader("spawn")), by_hand(make_loader))


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_samples_are_never_read(workers):
    def make_loader():
        return DataLoader(Noisy(40, "reads"), 4, num_workers=workers)

    with pytest.raises(Killed):
        run(make_loader, 6, epochs=1)
    Path("reads").unlink()
    run(make_loader, epochs=1)
    reads = list(map(int, Path("reads").read_text().split()))
    assert sorted(reads[FINGERPRINT_READS:]) == list(range(20, 40))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_is_replayed_exactly(workers):
    def make_loader():
        return DataLoader(parts.Stream(), 3, num_workers=workers)

    assert_same(killed_often(make_loader, (3, 7, 10)), by_hand(make_loader))


@pytest.mark.filterwarnings("ignore:'set_vital'")
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_stateful_loader_uses_its_own_state(shuffle, monkeypatch):
    monkeypatch.setattr("ppx_hooks.data.anchors.PAUSE", 0)  # A state is taken for every batch.

    def make_loader():
        return StatefulDataLoader(Noisy(22, "reads"), 4, shuffle=shuffle)

    expected = by_hand(make_loader)
    Path("reads").unlink()
    assert_same(killed_often(make_loader), expected)
    reads = len(Path("reads").read_text().split()) - 7 * FINGERPRINT_READS
    # A killed step and the batch after it are read again, and so are two that verify the place.
    assert reads <= 3 * 22 + 6 * 4 * 4


def test_a_short_stream_resumed_in_its_third_pass():
    class Five:
        def __iter__(self):
            return iter(range(5))

    seen = []
    first = idle_trainer(max_iterations=12)
    first.run(Five())
    second = idle_trainer(lambda manager, batch: seen.append(batch), max_iterations=20)
    second.load_state_dict(first.state_dict())
    second.run(Five())
    assert (seen, second.epoch) == ([2, 3, 4, 0, 1, 2, 3, 4], 4)


class Firings:
    def __init__(self):
        self.at = []

    def __call__(self, manager):
        self.at.append((manager.iteration, torch.rand(()).item()))

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@settings(max_examples=15)
@given(
    loader=st.sampled_from([*LOADERS, "stream"]),
    accumulate=st.integers(1, 3),
    train_len=st.none() | st.integers(1, 8),
    log_every=st.integers(1, 5),
    evaluate=st.sampled_from([(1, "epoch"), (3, "iteration")]),
    limit=st.integers(2, 10),
)
def test_resuming_from_every_cut(loader, accumulate, train_len, log_every, evaluate, limit):
    def train(out_dir):
        handler = ppx.Handler(F.cross_entropy, accumulate=accumulate)
        trainer = make_trainer(handler, evaluate=evaluate, max_iterations=limit, out_dir=out_dir)
        scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizers["main"], 2, 0.7)
        trainer.extend(ext.LRScheduler(scheduler), trigger=(1, "iteration"))
        trainer.extend(ext.LogReport(), trigger=(log_every, "iteration"))
        trainer.extend(ext.Checkpoint(None, background=False), trigger=(1, "iteration"))
        for trigger in (
            On("before_train_epoch") | On("after_train_iter", every=3),
            OnceTrigger() | (2, "epoch"),
            MinValueTrigger("train/loss", (2, "iteration")),
        ):
            trainer.extend(Firings(), trigger=trigger, priority=-500)
        data = DataLoader(parts.Stream(), 4) if loader == "stream" else LOADERS[loader]()
        trainer.run(data, train_len=train_len)
        state = copy.deepcopy(trainer.state_dict())
        firings = [saved["extension"] for n, saved in state["extensions"].items() if "Fir" in n]
        optimizer = state["optimizers"]["main"]
        results = state["models"], optimizer["state"], optimizer["param_groups"][0]["lr"]
        return results, firings, read_log(out_dir / "log.jsonl")

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("error")
        straight = train(Path(folder, "straight"))
        for cut in range(1, limit + 1):
            out_dir = shutil.copytree(Path(folder, "straight"), Path(folder, str(cut)))
            for later in range(cut + 1, limit + 1):
                (out_dir / f"checkpoints/iter_{later}.pt").unlink()
            assert_same(train(out_dir), straight)
