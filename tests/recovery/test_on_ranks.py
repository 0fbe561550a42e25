"""Recovery, and steps that one rank skips, on two real ranks. They run this file."""

import contextlib
import io
import os
import sys
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.extensions.recovery.history import Rise
from tests.ranks import be_impatient, launched, on_ranks, results_of, run_scenarios
from tests.recovery.runs import SIZE, Model, Run, Samples, events
from tests.recovery.test_false_alarms import harder_from
from tests.recovery.test_skipping import HANDLERS, Stream, by_hand
from tests.support import Killed, assert_same, kill_at, make_trainer, seed

pytestmark = pytest.mark.timeout(400)

PLAIN = {"norm": False, "dropout": 0}
# Iteration i has batch 2i - 1 on rank 0, and batch 2i on rank 1.
FAULTS = {4: "nan", 9: "nan gradient", 13: "corrupt", 14: "corrupt", 46: "spike", 71: "poison"}
SHORT_OF_MEMORY = [
    ("ddp", "forward", 1),
    ("ddp", "backward", 1),
    ("ddp", "backward", 2),
    ("ddp with count", "forward", 1),
    ("fsdp", "forward", 1),
    ("fsdp", "backward", 1),
]


def distributed(out_dir, strategy="ddp", *others, **options):
    return Run(out_dir, extensions=[ext.Distribute(strategy), *others], **options)


def only(numbers, faults=None):
    rows = [range((n - 1) * SIZE, n * SIZE) for n in numbers]
    return DataLoader(Samples(112, faults), batch_sampler=list(map(list, rows)))


def skipped_in(found):
    first, last = [event["skipped"] for event in found if event["kind"] == "rollback"][-1]
    assert first == 27 and 52 <= last <= 54  # The damage shows from iteration 37 on.
    return [2, 5, 7, 23, *range(first, last + 1)]


def healed(strategy, handler="default"):
    name, options = f"{strategy}-{handler}", {"model": PLAIN}
    loader = only(range(1, 113), FAULTS)
    options["recover"] = ext.Recover(spikes=True)
    run = distributed(name, strategy, loader=loader, handler=HANDLERS[handler](), **options).run()
    skipped = skipped_in(run.events())
    kept = only(n for n in range(1, 113) if (n + 1) // 2 not in skipped)
    options |= {"recover": False, "every": None, "handler": HANDLERS[handler]()}
    oracle = distributed(f"{name}-oracle", strategy, loader=kept, **options).run()
    return run.learned(), oracle.learned(), run.events(), run.log()


def asked_in_vain(strategy):
    """Older weights are asked about harder data, which must leave the replicas as they were."""

    def run(recover):
        options = {"loader": harder_from(64), "recover": recover}
        return distributed(f"asked-{strategy}-{recover}", strategy, **options).run().learned()

    with mock.patch.object(Rise, "hear", autospec=True, side_effect=Rise.hear) as hear:
        return run(True), run(False), hear.call_count


def diverged_on_a_stream(strategy):
    def run(out_dir, *more):
        loader = DataLoader(Stream(Samples(90, {49: "poison"})), SIZE)
        return distributed(f"stream-{strategy}-{out_dir}", strategy, *more, loader=loader).run()

    with pytest.raises(Killed):
        run("killed", kill_at(35))
    dist.barrier()
    resumed = run("killed")
    return resumed.learned(), run("straight").learned(), resumed.events()


def killed_in_the_replay():
    faults = {**FAULTS, 21: "corrupt"}
    straight = distributed("straight", loader=only(range(1, 113), faults)).run().learned()
    crash = kill_at(30)
    after_rollback = lambda m: "log.jsonl.old1" in os.listdir("killed") and crash(m)  # noqa: E731
    with pytest.raises(Killed):
        distributed("killed", "ddp", after_rollback, loader=only(range(1, 113), faults)).run()
    dist.barrier()
    return straight, distributed("killed", loader=only(range(1, 113), faults)).run().learned()


def one_corrupt_batch(is_stream):
    """The other rank's batch is still trained on, as one process would train on it alone."""
    faults = {2: "corrupt", 5: "corrupt"}
    loader = only(range(1, 6), faults)
    if is_stream:
        batches = Stream(range(5), is_generator=True)
        samples = Samples(5, faults)
        collate = lambda n: torch.utils.data.default_collate(  # noqa: E731
            [samples[n * SIZE + row] for row in range(SIZE)]
        )
        loader = DataLoader(batches, None, collate_fn=collate)
    run = distributed(f"corrupt-{is_stream}", loader=loader, model=PLAIN).run()
    return run.learned(), run.events()


def short_of_memory(strategy, where, accumulate):
    def run(name, **model):
        count = (lambda batch: len(batch[1])) if "count" in strategy else None
        handler = ppx.Handler(F.cross_entropy, accumulate=accumulate, count=count)
        options = {"loader": only(range(1, 8)), "model": PLAIN | model, "handler": handler}
        name = f"{name}-{strategy}-{where}-{accumulate}"
        return distributed(name, strategy.split()[0], **options).evaluate().run()

    # Under DDP one rank is enough. Under FSDP all must run out at the same place.
    short = run("short", fits=3 if dist.get_rank() or strategy == "fsdp" else 8, where=where)
    whole = run("whole")
    return short.learned(), whole.learned(), short.events(), short.log(), whole.log()


def skips_alone(how):
    def step(manager, batch):
        if not (dist.get_rank() and manager.iteration == 2):
            return by_hand(manager, batch)
        if how in ("backward", "step"):
            loss = F.cross_entropy(manager.models["main"](*batch[0]), batch[1])
            return None if how == "backward" else loss.backward()
        return None

    distributed("alone", handler=step, recover=how == "with Recover", model=PLAIN).run()


def skips_together():
    def step(manager, batch):
        is_bad = dist.get_rank() and manager.iteration == 2
        return None if manager.ranks.any("skip", is_bad) else by_hand(manager, batch)

    return distributed("together", handler=step, recover=False, batches=10).run().manager.iteration


def slow_rank():
    def step(manager, batch):
        time.sleep(0.02 * dist.get_rank())

    def until_named(manager):
        if manager.ranks.on_main("the events", lambda: events("slow", "slow_rank")):
            manager.stop()

    trainer = make_trainer(step, max_iterations=2000, out_dir="slow", extensions=[ext.Distribute()])
    trainer.extend(ext.Watchdog(factor=1e4, at_least=0.5), trigger=(8, "iteration"))
    trainer.extend(until_named, trigger=(8, "iteration"))
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        trainer.run(range(100))
    return events("slow"), printed.getvalue()


def deadlock():
    """Rank 1 waits for the next batch's vote, and rank 0 for rank 1's shards."""
    seed()
    model = Model(**PLAIN)
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    others = [ext.Distribute("fsdp"), ext.Checkpoint()]
    manager = ppx.ExtensionsManager(model, sgd, 1, extensions=others, out_dir="deadlock")
    for number, (inputs, target) in enumerate(manager.resumable(only(range(1, 9)))):
        if not (dist.get_rank() and number == 1):
            with manager.run_iteration(step_optimizers=["main"]):
                F.cross_entropy(model(*inputs), target).backward()


HEALED = [("ddp", "default"), ("ddp", "plain function"), ("fsdp", "clipped")]
STRATEGIES = ["ddp", "fsdp"]
SKIPS = ["all", "backward", "step", "with Recover"]
SCENARIOS = {
    **{case: partial(healed, *case) for case in HEALED},
    **{case: partial(short_of_memory, *case) for case in SHORT_OF_MEMORY},
    **{("corrupt", kind): partial(one_corrupt_batch, kind) for kind in (False, True)},
    **{("asked", strategy): partial(asked_in_vain, strategy) for strategy in STRATEGIES},
    **{("stream", strategy): partial(diverged_on_a_stream, strategy) for strategy in STRATEGIES},
    **{"killed": killed_in_the_replay, "together": skips_together, "slow": slow_rank},
}


@launched
def ranks():
    return results_of(2, __file__, timeout=380)


@pytest.mark.parametrize("case", HEALED, ids=str)
def test_a_fault_on_one_rank_is_healed_on_all(ranks, case):
    for learned, oracle, _, _ in ranks[case]:
        assert_same(learned, oracle)
    _, _, found, log = ranks[case][0]
    first = [(e["kind"], e["iteration"], e["rank"]) for e in found if e["kind"] != "rollback"][:5]
    assert first == [
        ("non_finite", 2, 1),
        ("non_finite", 5, None),
        ("loader_error", 7, 0),
        ("loader_error", 7, 1),
        ("spike", 23, 1),
    ]
    nan = next(event for event in found if event["kind"] == "non_finite")
    assert nan["batches"] == [{"rank": 1, "pass": 0, "batch": 1, "samples": list(range(24, 32))}]
    assert (log[-1]["recover/skipped"], log[-1]["recover/rollbacks"]) == (len(skipped_in(found)), 1)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_asking_older_weights_leaves_no_trace_on_any_rank(ranks, strategy):
    for healed, plain, questions in ranks["asked", strategy]:
        assert_same(healed, plain)
        assert questions


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_on_a_stream_go_back_in_memory_also_after_a_kill(ranks, strategy):
    for resumed, straight, found in ranks["stream", strategy]:
        assert_same(resumed[0], straight[0])
        assert [event["skipped"] for event in found] == [[17, 41]]


def test_ranks_that_are_killed_in_a_recovery_end_the_same(ranks):
    for straight, resumed in ranks["killed"]:
        assert_same(straight[0], resumed[0])
    assert_same(*ranks["killed"][0])  # Only rank 0's average of BatchNorm's statistics is saved.


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_corrupt_batch_costs_no_other_rank_its_own(ranks, is_stream):
    batches = [list(range(SIZE)), list(range(2 * SIZE, 4 * SIZE))]
    alone = Run(loader=DataLoader(Samples(5), batch_sampler=batches), model=PLAIN).run()
    learned, found = ranks["corrupt", is_stream][0]
    torch.testing.assert_close(learned, alone.learned())
    assert [(event["iteration"], event["rank"]) for event in found] == [(1, 1), (3, 0)]


@pytest.mark.parametrize("case", SHORT_OF_MEMORY, ids=str)
def test_all_ranks_split_when_memory_runs_out(ranks, case):
    for short, whole, found, log, whole_log in ranks[case]:
        torch.testing.assert_close(short, whole)
        assert log[-1] == pytest.approx(whole_log[-1] | {"recover/splits": 2})
        rank = None if case[0] == "fsdp" else 1
        assert [(event["rank"], event["size"]) for event in found] == [(rank, 2)] * 2


@pytest.mark.parametrize("how", SKIPS)
def test_a_step_that_one_rank_skips_is_an_error_at_once(how):
    # A rank that waits inside the model is freed only by the exit of the one that has noticed.
    done = on_ranks(2, __file__, how, check=False, timeout=30)
    assert done.returncode == [1, 1]
    assert "out of step" in done.stderr
    assert "If only some ranks skip a step" in done.stderr


def test_ranks_can_skip_a_step_together(ranks):
    assert ranks["together"] == [5, 5]


def test_ranks_that_wait_for_each_other_after_a_skip_get_an_error():
    printed = on_ranks(2, __file__, "deadlock", check=False, timeout=30).stderr
    assert "rank 0 waits inside the model, in a collective that rank 1 has not joined" in printed


def test_a_rank_that_is_steadily_slower_is_named(ranks):
    found, printed = ranks["slow"][0]
    assert [(event["kind"], event["rank"]) for event in found] == [("slow_rank", 1)]
    assert "Rank 1 is steadily slower" in printed


if __name__ == "__main__":
    dist.init_process_group("gloo")
    if sys.argv[1:]:
        be_impatient()
        deadlock() if sys.argv[1] == "deadlock" else skips_alone(sys.argv[1])
    else:
        run_scenarios({name: lambda _, own=own: own() for name, own in SCENARIOS.items()})
        dist.destroy_process_group()
