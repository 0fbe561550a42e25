"""Interruptions, roll-backs and the topology on two real ranks. The ranks run this file."""

import copy
import os

import pytest
import torch
import torch.distributed as dist

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.distributed.topology import Ranks
from tests.manager.rich_run import Fault, RichRun
from tests.ranks import on_ranks
from tests.support import assert_same, idle_trainer, read_log

pytestmark = pytest.mark.timeout(400)

RANK = int(os.environ.get("RANK", 0))
# The rank that has the fault, its place, its count and its kind.
FAULTS = {
    "loader": (1, "loader", 12, "error"),
    "stalled loader": (1, "loader", 12, "stall"),
    "validation": (1, "validation", 12 + 3, "error"),  # The ranks first compare 12 samples.
    "metric": (0, "metric", 3, "error"),
    "signal in an evaluation": (0, "metric", 3, "signal"),
    "log": (0, "log", 1, "error"),
}
CASES = [
    *(("ddp", False, name) for name in FAULTS),
    ("ddp", True, "loader"),
    *(("fsdp", False, name) for name in ("loader", "validation", "signal in an evaluation")),
]


def rich(out_dir, strategy, stream, fault=None):
    run = RichRun(out_dir, fault, stream=stream)
    run.trainer.extend(ext.Distribute(strategy))
    return run


def interrupted(strategy, stream, name):
    out_dir, (rank, *fault) = f"{strategy}-{stream}-{name}", FAULTS[name]
    first = rich(out_dir, strategy, stream, Fault(*fault) if rank == RANK else None)
    with pytest.raises((OSError, RuntimeError, SystemExit)) as caught:
        first.run()
    saved = os.listdir(f"{out_dir}/checkpoints")
    dist.barrier()
    resumed = rich(out_dir, strategy, stream).run()
    return repr(caught.value), first.manager.iteration, saved, resumed


def rolled_back():
    def at_cut(manager):
        if manager.iteration == 3 and not kept:
            kept.append(copy.deepcopy(manager.state_dict()))
        if manager.iteration == 6 and len(kept) == 1:
            kept.append(None)
            manager.load_state_dict(kept[0])

    kept, run = [], rich("rolled", "ddp", False)
    run.trainer.extend(lambda manager: manager.at_cut(at_cut))
    return run.run()


def seen_with(out_dir, as_peers):
    """Peers compute one model together: each is a data-parallel group of its own."""

    def join(manager):
        groups = {"data": Ranks(), "peers": Ranks(dist.new_group())} if as_peers else {}
        manager.ranks = Ranks(dist.new_group(backend="gloo"), **groups)

    def step(manager, batch):
        seen.append(batch)
        return {"sum": ppx.Sum(1), "last": ppx.Last(batch)}

    seen = []
    trainer = idle_trainer(step, max_epochs=1, out_dir=out_dir, extensions=[ext.LogReport()])
    trainer.extend(join, trigger=ppx.triggers.On("before_init"))
    trainer.run(list(range(4)))
    dist.barrier()
    (row,) = read_log(f"{out_dir}/log.jsonl")
    return seen, row["train/sum"], row["train/last"]


def resumed_on_uneven_shards():
    seen = []
    for limit in (1, 3):
        trainer = idle_trainer(lambda _, batch: seen.append(batch), max_iterations=limit)
        trainer.extend(ext.Distribute())
        trainer.extend(ext.Checkpoint())
        trainer.run([[0, 1, 2], [3, 4, 5, 6]][RANK])
    return seen


def main():
    kinds = dict.fromkeys(case[:2] for case in CASES)
    results = {kind: rich("straight-{}-{}".format(*kind), *kind).run() for kind in kinds}
    results |= {case: interrupted(*case) for case in CASES}
    results |= {
        "rolled": rolled_back(),
        "uneven": resumed_on_uneven_shards(),
        "apart": seen_with("a", False),
        "peers": seen_with("b", True),
    }
    torch.save(results, f"{RANK}.pt")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("ranks"))
        on_ranks(2, __file__, timeout=380)
        return [torch.load(f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_fault_on_one_rank_is_saved_by_all(ranks, case):
    is_error = FAULTS[case[2]][3] == "error"
    for results in ranks:
        error, iteration, saved, resumed = results[case]
        assert ("a fault in the" if is_error else "SystemExit(143)") in error
        assert saved == [f"iter_{iteration}.pt"]
        assert 0 < iteration < 8
        assert_same(resumed, results[case[:2]])


def test_ranks_roll_back_together(ranks):
    for results in ranks:
        assert_same(results["rolled"], results["ddp", False])


def test_shards_of_different_lengths_resume(ranks):
    assert [results["uneven"] for results in ranks] == [[0, 1, 2], [3, 4, 5]]


def test_data_is_divided_and_reports_are_joined_within_the_data_parallel_group(ranks):
    assert [results["apart"] for results in ranks] == [([0, 2], 4, 2.5), ([1, 3], 4, 2.5)]
    assert [results["peers"] for results in ranks] == [([0, 1, 2, 3], 4, 3)] * 2


if __name__ == "__main__":
    main()
