"""Two ranks with a device each. torchrun runs it."""

import functools
import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.models.modules import laid_out_like
from tests.device import DEVICE, Waits
from tests.support import (
    Killed,
    assert_same,
    kill_at,
    make_loader,
    make_model,
    read_log,
    seed,
    weights,
)

RANK = int(os.environ["RANK"])
# The agents of two machines may have restarted their ranks a different number of times.
os.environ["TORCHELASTIC_RESTART_COUNT"] = str(RANK)


def build(out_dir, extensions, dropout=0.3, device=None):
    """The temperature and the evaluator's class weights stay on the host."""
    seed()
    model, temperature = make_model(dropout), nn.Parameter(torch.tensor(1.0))
    handler = ppx.Handler(lambda scores, target: F.cross_entropy(scores * temperature, target))
    weighted = ppx.Handler(nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])))
    return ppx.Trainer(
        handler,
        models=model,
        optimizers=torch.optim.SGD([*model.parameters(), temperature], 0.1, momentum=0.9),
        evaluator=ppx.Evaluator(weighted, model, loader=make_loader(10)),
        extensions=[*extensions, ext.LogReport(), ext.EMA()],
        max_epochs=3,
        out_dir=out_dir,
        device=device,
    )


trainer = build("ranks", [ext.Distribute()], dropout=0)
waits = Waits().between(trainer, 6, 9)
trainer.run(make_loader(38))
assert trainer.manager.device == torch.device(DEVICE, RANK)
# Only the temperature's gradient comes to the host, and checksums when the replicas are compared.
assert len([wait for wait in waits if "replicas" not in wait]) <= 3, waits
alone = build(f"alone-{RANK}", [], dropout=0, device="cpu")
alone.run(make_loader(38, 8))
torch.testing.assert_close(weights(trainer), weights(alone), check_device=False)
found, expected = (
    t.evaluators["val"].predict(make_loader(9), share=t is trainer) for t in (trainer, alone)
)
torch.testing.assert_close(found, expected)


def run(out_dir, *more):
    trainer = build(out_dir, [ext.Distribute(), ext.Checkpoint(), *more])
    trainer.run(make_loader(shuffle=True))
    return weights(trainer)


with pytest.raises(Killed):
    run("killed", kill_at(5))
assert_same(run("killed"), run("straight"))


def run_sharded(out_dir, *more, dropout=0.3, batch_size=4, **options):
    seed()
    model, handler = make_model(dropout), ppx.Handler(F.cross_entropy, clip_norm=0.5, accumulate=2)

    def report_norm(manager):  # Under FSDP it is a DTensor.
        ppx.report({"norm": model[0].weight.grad.norm()})

    trainer = ppx.Trainer(
        handler,
        models=model,
        optimizers=torch.optim.AdamW(model.parameters(), 0.01),
        evaluator=ppx.Evaluator(handler, model, loader=make_loader(10)),
        extensions=[
            *more,
            ext.EMA(0.5),
            ext.ParameterStatistics(),
            ext.KeepBest("val/loss", "min"),
            ext.LogReport(),
            ext.Checkpoint(),
        ],
        max_epochs=2,
        out_dir=out_dir,
        **options,
    )
    trainer.extend(report_norm, priority=500)
    trainer.run(make_loader(32, batch_size))
    dist.barrier()
    whole = {key: laid_out_like(None, value).cpu() for key, value in model.state_dict().items()}
    whole["best"] = trainer.evaluators["val"].predict(make_loader(5), weights="best")
    return whole, [
        {k: row[k] for k in ("norm", "val/loss")} for row in read_log(f"{out_dir}/log.jsonl")
    ]


expected = run_sharded(f"whole-{RANK}", dropout=0, batch_size=8)
for name, options in {"fsdp": {}, "offloaded": {"offload_policy": CPUOffloadPolicy()}}.items():
    sharding = functools.partial(ext.Distribute, "fsdp", **options)
    found = run_sharded(name, sharding(), dropout=0)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    with pytest.raises(Killed):
        run_sharded(f"{name}-killed", sharding(), kill_at(3))
    assert_same(
        run_sharded(f"{name}-killed", sharding()), run_sharded(f"{name}-straight", sharding())
    )


def with_a_count_of_all_ranks(scores, target):
    dist.all_reduce(count := (target > 0).sum())
    penalty = (scores[:, 0].square() * (target > 0)).sum()
    return F.cross_entropy(scores, target) + penalty / (count / 2).clamp(min=1)


class MayEditBatches(ppx.Extension):
    """With this, no count is taken from a batch's copy on the host."""

    def before_train_iter(self, manager):
        pass


def run_counting(*more):
    seed()
    model, handler = make_model(0), ppx.Handler(with_a_count_of_all_ranks, accumulate=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"extensions": [ext.Distribute(), *more], "max_epochs": 1}
    trainer = ppx.Trainer(handler, models=model, optimizers=optimizer, **options)
    trainer.run(make_loader(128, 8))
    return weights(trainer)


torch.testing.assert_close(run_counting(), run_counting(MayEditBatches()))
print(f"rank {dist.get_rank()} agrees")
