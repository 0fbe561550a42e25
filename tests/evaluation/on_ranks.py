"""Predictions, whole-set metrics, totals and find_lr on ranks. Two ranks run it."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.models import modules
from ppx_hooks.distributed.topology import Ranks, everyone
from ppx_hooks.metrics import WholeSet
from tests.evaluation import parts
from tests.evaluation.parts import evaluator_of, numbers
from tests.manager import test_totals
from tests.support import Killed, assert_same, kill_at, make_loader, make_model, seed
from tests.values.parts import trainer_of

dist.init_process_group("gloo")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
identity = evaluator_of(nn.Identity())


def every_loader_gives_each_sample_once():
    for size, batch_size in (1, 4), (23, 2):
        data = numbers(size)
        loaders = parts.loaders(size, batch_size) | {
            "padded": DataLoader(data, batch_size, sampler=DistributedSampler(data)),
            "own samplers": DataLoader(data, batch_size, sampler=[*range(RANK, size, SIZE), 0]),
        }
        if size > SIZE:
            loaders["shards"] = DataLoader(data.tensor_split(SIZE)[RANK], batch_size, shuffle=True)
        for name, loader in loaders.items():
            seen, written = [], []
            found = identity.predict(loader, lambda model, x, s=seen: s.extend(x) or x)
            assert found.tolist() == data.tolist(), name
            total = torch.tensor(len(seen))
            dist.all_reduce(total)
            # To tell ready batches from samples, each rank tries one row again.
            assert 0 <= total - size <= SIZE * (name == "ready batches"), name
            identity.predict(loader, write=lambda *pair, w=written: w.append(pair))
            assert all(indices == output.tolist() for indices, output in written), name
            assert sum(len(indices) for indices, _ in written) == (0 if RANK else size), name
    if RANK == 0:
        padded = DataLoader(data, 4, sampler=DistributedSampler(data))
        assert_same(identity.predict(padded, share=False), data)


def any_output_travels():
    def fn(model, x):
        wide = x[:, None].expand(-1, 3).T.contiguous().T
        ragged = [torch.ones(int(n), dtype=torch.bfloat16) for n in x]
        return {"wide": wide, "flags": x > 4, "ragged": ragged, "scalars": list(x), "loss": x.sum()}

    loader = DataLoader(numbers(41), 2)
    assert_same(identity.predict(loader, fn), identity.predict(loader, fn, share=False))


class Drawing(IterableDataset):
    """Shuffles as it goes, with the generator that the model draws from too."""

    def __iter__(self):
        left = list(numbers(20))
        while left:
            yield left.pop(torch.randint(len(left), ()))


def sampling_does_not_reach_a_stream():
    found = identity.predict(DataLoader(Drawing(), 2), lambda m, x: x + 0 * torch.rand(RANK).sum())
    assert sorted(found.tolist()) == list(range(20))


def an_error_reaches_every_rank():
    def fail(*_):
        raise OSError("the disk is full")

    loader = DataLoader(numbers(9), 2)
    with pytest.raises((OSError, RuntimeError), match="the disk is full"):
        identity.predict(loader, write=fail)
    with pytest.raises((OSError, RuntimeError), match="the disk is full"):
        identity.predict(loader, lambda model, x: fail() if 2 in x else x)


def metrics():
    return {
        "order": WholeSet(lambda scores, y: (scores[:, 0] * numbers(len(y))).sum()),
        "own": parts.Confusion(),
        "library": torchmetrics.ConfusionMatrix("multiclass", num_classes=3),
        "unsynced": torchmetrics.AUROC("multiclass", num_classes=3, sync_on_compute=False),
    }


def train(model, handler, data, strategy, **options):
    evaluator = ppx.Evaluator(handler, model, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    out_dir = f"{type(model).__name__}/{strategy}"
    settings = {"evaluator": evaluator, "max_epochs": 2, "out_dir": out_dir}
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **settings)
    trainer.extend(ext.Distribute(strategy))
    trainer.extend(ext.KeepBest("val/loss", "max"))
    trainer.extend(ext.Checkpoint())
    trainer.run(data)
    return trainer, evaluator


def a_trained_model_gives_what_one_process_would(strategy):
    seed()
    model = nn.Sequential(nn.BatchNorm1d(4), make_model())
    alone, val = evaluator_of(copy.deepcopy(model), metrics=metrics()), make_loader(17, 2)
    handler = ppx.Handler(F.cross_entropy)
    trainer, evaluator = train(
        model, handler, make_loader(), strategy, metrics=metrics(), loader=val
    )
    last = trainer.manager.out_dir
    expected = alone.run(val, weights=last)
    in_run = {key: trainer.manager.observation[key] for key in expected}
    for found in in_run, evaluator.run(share=True):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    for loader in val, make_loader(3):  # The second leaves ranks without a batch.
        for choice, source in ("best", last / "best"), (None, last):
            expected = alone.predict(loader, weights=source, share=False)
            torch.testing.assert_close(evaluator.predict(loader, weights=choice), expected)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.blocks = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        return self.head(self.blocks[1](self.blocks[0](x)))

    def unroll(self, batch):
        """As many passes as the batch asks for, after one that goes round `forward`."""
        x = self.head(batch[0])
        for _ in range(batch[1][0]):
            x = self(x)
        return x


def a_sharded_model_may_make_unequal_passes():
    from torch.distributed.fsdp import fully_shard

    for options in {}, {"reshard_after_forward": False}, {"reshard_after_forward": True}:
        seed()
        model, loader = Blocks(), make_loader(14, 2)
        expected = evaluator_of(model).predict(loader, Blocks.unroll, share=False)
        for unit in *model.blocks, model:
            fully_shard(unit, **options)
        torch.testing.assert_close(evaluator_of(model).predict(loader, Blocks.unroll), expected)


def a_sharded_t5_generates():
    model, rows, seen = parts.tiny_t5(), parts.sentences(7), []
    alone = ppx.Evaluator(ppx.Handler(), copy.deepcopy(model))
    loader = DataLoader(rows, 3, collate_fn=parts.padded)
    metric = WholeSet(lambda texts, _: seen.append(texts) or 0, predict=parts.texts)
    options = {"metrics": {"texts": metric}, "loader": loader}
    trainer, evaluator = train(model, ppx.Handler(), loader, "fsdp", **options)
    expected = alone.predict(loader, parts.texts, weights=trainer.manager.out_dir, share=False)
    assert evaluator.predict(loader, parts.texts) == expected
    assert seen[-1:] == ([] if RANK else [expected])


def a_range_test_leaves_no_trace(strategy):
    def run(tries):
        seed()
        trainer = trainer_of(make_model(), extensions=[ext.Distribute(strategy)], max_epochs=1)
        if tries:
            found = ppx.find_lr(trainer, make_loader(shuffle=True), iterations=8)
            assert everyone().exchange("the losses", found.losses) == [found.losses] * SIZE
        trainer.run(make_loader(shuffle=True))
        return [modules.local_part(p).clone() for p in trainer.models["main"].parameters()]

    assert_same(run(True), run(False))


def samples_and_tokens_are_those_of_all_ranks():
    expected, summed = test_totals.totals_by_hand(4), []
    tally = Ranks.tally

    def run(name, uses_units, out_dir, *extensions):
        handler, size = test_totals.HANDLERS[name]()
        limit = {"stop_trigger": (expected[6][1], "token")} if uses_units else {"max_iterations": 7}
        trainer = test_totals.build(handler, out_dir=out_dir, extensions=extensions, **limit)
        trainer.extend(ext.Distribute())
        trainer.run(DataLoader(test_totals.rows(), size // SIZE))
        assert (trainer.manager.samples, trainer.manager.tokens) == expected[6], name

    def noting(ranks, topic, *values):
        summed.extend([topic] if "tokens" in topic else [])
        return tally(ranks, topic, *values)

    def read(manager):
        assert (manager.samples, manager.tokens) == expected[manager.iteration - 1]

    with mock.patch.object(Ranks, "tally", noting):
        for name in "default", "accumulated", "two terms":
            run(name, True, "unsaved", read)
            run(name, False, "unsaved", read)
        assert not summed
        for name in "given", "function", "update":
            run(name, False, "unsaved")
        assert len(summed) == 3  # Once at the end of each run.
    with pytest.raises(RuntimeError, match="have not summed"):
        run("function", False, "unsaved", read)
    for uses_units in True, False:
        saving = ppx.ExtensionEntry(ext.Checkpoint(), trigger=(2, "iteration"))
        with pytest.raises(Killed):
            run("function", uses_units, f"saved{uses_units}", saving, kill_at(5))
        run("function", uses_units, f"saved{uses_units}", ext.Checkpoint())


every_loader_gives_each_sample_once()
samples_and_tokens_are_those_of_all_ranks()
any_output_travels()
sampling_does_not_reach_a_stream()
an_error_reaches_every_rank()
a_trained_model_gives_what_one_process_would("ddp")
a_trained_model_gives_what_one_process_would("fsdp")
a_sharded_model_may_make_unequal_passes()
a_sharded_t5_generates()
a_range_test_leaves_no_trace("ddp")
a_range_test_leaves_no_trace("fsdp")
print(f"rank {RANK} agrees")
dist.destroy_process_group()
