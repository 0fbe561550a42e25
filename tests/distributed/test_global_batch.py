"""With a global batch, a run is the same on any number of ranks. The ranks run this file."""

import contextlib
import io
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.data import parts
from tests.ranks import error_of, launched, rank, results_of, run_scenarios, size
from tests.support import make_dataset, make_model, seed

pytestmark = pytest.mark.timeout(600)
STAGES = {4: 4, 3: 9, 1: 14}  # By the number of ranks, the iteration that they train to.
READ = []


class Noted(parts.Samples):
    def __getitem__(self, index):
        READ.append(index)
        return make_dataset(58)[index]


class Rows(IterableDataset):
    def __iter__(self):
        data = make_dataset(58)
        return (data[index] for index in parts.own_share(torch.randperm(58).tolist()))


# An epoch ends with a batch of two samples, so some ranks get none.
LOADERS = {
    "shuffled": lambda: DataLoader(Noted(58), 7, shuffle=True),
    "workers": lambda: DataLoader(Noted(58), 7, shuffle=True, num_workers=1),
    "batch sampler": lambda: DataLoader(Noted(58), batch_sampler=parts.InPlaceBatches()),
    "whole batches": lambda: DataLoader(list(DataLoader(make_dataset(58), 7)), None, shuffle=True),
    "stream": lambda: DataLoader(Rows(), 7),
    "list": lambda: list(DataLoader(make_dataset(58), 7)),
}


def build(out, limit, distribute, accumulate=1, dropout=0):
    seed()
    model = make_model(dropout)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    handler = ppx.Handler(F.cross_entropy, accumulate=accumulate)
    options = {"max_iterations": limit, "out_dir": out, "extensions": distribute}
    return ppx.Trainer(handler, models=model, optimizers=optimizer, **options), model


def train(name, limit=None):
    trainer, model = build(name, limit or STAGES[size()], [ext.Distribute(batch="global")])
    trainer.extend(ext.Checkpoint(background=False))
    trainer.extend(lambda _: READ.clear(), trigger=ppx.triggers.On("before_train"))
    trainer.run(LOADERS[name]())
    return model.state_dict(), list(READ), trainer.epoch


def targets_with_dropout(name):
    """The model draws fewer numbers on each rank if there are more of them."""
    seen = []
    trainer, _ = build(f"{name}{size()}", 12, [ext.Distribute(batch="global")], dropout=0.5)
    trainer.extend(lambda m: seen.append(m.batch[0][: int(m.count), 0].tolist()))
    trainer.run(LOADERS["shuffled"]())
    return seen


def own_generator(name):
    """Return what each rank's dataset draws in training, and what its seed should give."""
    data, seen = parts.Samples(8), []
    data.generator = random.Random(rank())
    trainer, _ = build(name, 1, [ext.Distribute(batch="global")])
    trainer.extend(lambda _: seen.append(data.generator.random()))
    trainer.run(DataLoader(data, 4, shuffle=True))
    return seen, [random.Random(rank()).random()]


def refusal(name):
    trainer, _ = build(name, 1, [ext.Distribute(batch="global")])
    data = make_dataset()
    return error_of(lambda: trainer.run(DataLoader(data, 4, sampler=DistributedSampler(data))))


def per_rank(name, limit=2, accumulate=1):
    trainer, model = build(name, limit, [ext.Distribute(), ext.Checkpoint()], accumulate)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        trainer.run(DataLoader(make_dataset(96), 4, shuffle=True))
    return model.state_dict(), said.getvalue()


SCENARIOS = dict.fromkeys(LOADERS, train) | {"dropout": targets_with_dropout, "refusal": refusal}
SCENARIOS |= {"accumulated": per_rank, "smaller": per_rank, "generator": own_generator}


@launched
def stages():
    return {4: results_of(4, __file__), 3: results_of(3, __file__, *LOADERS)}


@pytest.mark.parametrize("name", LOADERS)
def test_four_ranks_then_three_then_one_make_the_run_of_one_process(stages, name, monkeypatch):
    plain, expected = build("plain", STAGES[1], [])
    plain.run(LOADERS[name]())
    monkeypatch.chdir(stages["folder"])
    weights, _, epoch = train(name)
    torch.testing.assert_close(weights, expected.state_dict(), rtol=1e-5, atol=1e-6)
    assert epoch == plain.epoch > 0


def test_each_rank_loads_only_its_own_samples(stages):
    read = [samples for _, samples, _ in stages[4]["shuffled"]]
    assert list(map(len, read)) == [8, 8, 8, 4]
    assert len(set().union(*read)) == 28


def test_the_models_draws_do_not_move_the_order(stages):
    joined = [sum(rows, []) for rows in zip(*stages[4]["dropout"], strict=True)]  # noqa: RUF017
    assert joined == targets_with_dropout("dropout")


def test_a_generator_of_the_dataset_stays_as_each_rank_has_seeded_it(stages):
    assert all(seen == expected for seen, expected in stages[4]["generator"])


def test_a_distributed_sampler_is_refused(stages):
    assert all("Leave out any DistributedSampler" in error for error in stages[4]["refusal"])


def test_accumulate_makes_up_for_fewer_ranks_and_another_global_batch_is_named(stages, monkeypatch):
    expected, _ = per_rank("straight", limit=5, accumulate=4)
    monkeypatch.chdir(stages["folder"])
    weights, said = per_rank("accumulated", limit=5, accumulate=4)
    torch.testing.assert_close(weights, expected, rtol=1e-5, atol=1e-6)
    assert "global batch" not in said
    assert per_rank("smaller", limit=5)[1].count("global batch changes from 16 to 4 samples") == 1


if __name__ == "__main__":
    run_scenarios(SCENARIOS, sys.argv[1:])
