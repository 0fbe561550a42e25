"""A data-parallel script of ppe, under both engines. Two ranks run it."""

import contextlib

import pytest
import pytorch_pfn_extras as ppe
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import ppx_hooks as ppx
from tests.engine.scripts import (
    assert_same_run,
    assert_same_training,
    both,
    extensions,
    log_of,
    make_evaluator,
    make_parts,
    val_batches,
)
from tests.support import Killed, kill_at, make_dataset

dist.init_process_group("gloo")
RANK = dist.get_rank()


def script(engine, *more, out_dir=None, val_size=16):
    model, optimizer = make_parts()
    torch.manual_seed(RANK)
    parallel = DistributedDataParallel(model)
    trainer = engine.create_trainer(
        parallel,
        optimizer,
        2,
        evaluator=make_evaluator(engine, parallel, distributed=True),
        options={"train_report_keys": ["loss"]},
        out_dir=out_dir or f"{engine.__name__}/{RANK}",
        extensions=more,
    )
    if out_dir is None:
        trainer.extend(extensions.LogReport())
        own = DataLoader(val_batches(8)[RANK:][:1], None, generator=torch.Generator())
        trainer.extend(
            extensions.DistributedEvaluator(
                own, model, eval_func=lambda **_: ppe.reporting.report({"rank": RANK})
            )
        )
        trainer.extend(extensions.snapshot(saver_rank=0))
    dataset = make_dataset()
    loader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset))
    validation = val_batches(val_size)
    trainer.run(loader, validation[RANK::2] if out_dir is None else DataLoader(validation, None))
    return trainer


theirs, ours = both(script)
# ppe's last evaluation has left rank 0's buffers on every rank. Ours gives each its own back.
for buffer in ours.models["main"].buffers():
    dist.broadcast(buffer, 0)
assert_same_run(theirs, ours)
assert log_of(ours)[0]["rank"] == 0.5


def resumable(out_dir, *more):
    saver = ppx.ExtensionEntry(
        ppx.extensions.Checkpoint(background=False), trigger=(2, "iteration")
    )
    return script(ppx.engine, ppx.extensions.Distribute(), saver, *more, out_dir=out_dir)


straight = resumable("straight")
with pytest.raises(Killed):
    resumable("resumed", kill_at(5))
assert_same_training(straight, resumable("resumed"))
# Rank 1 has no batch to evaluate, and the wrapper must not wait for it.
assert_same_training(
    straight, script(ppx.engine, ppx.extensions.Distribute(), out_dir="one", val_size=4)
)


def own_draw():
    """Resume from rank 0's snapshot without Distribute, and draw from this rank's stream."""
    script(ppx.engine, extensions.snapshot(saver_rank=0, autoload=True), out_dir="shared")
    return torch.rand(1).item()


own_draw()
with pytest.warns(ppx.InexactResumeWarning) if RANK else contextlib.nullcontext():
    draws = [None, None]
    dist.all_gather_object(draws, own_draw())
assert draws[0] != draws[1]
print(f"rank {RANK} agrees")
dist.destroy_process_group()
# A group that a run kept alive would keep its threads, which can abort the process as it exits.
with pytest.raises(RuntimeError, match="has been destroyed"):
    straight.manager.ranks.exchange("too late", None)
