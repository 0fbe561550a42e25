"""A run never goes back over data that it cannot read again. It keeps a state in memory."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.recovery.runs import SIZE, Run, Samples, brief, without
from tests.recovery.test_rolling_back import left_out, once, ruin
from tests.recovery.test_skipping import HANDLERS, STEADY, Stream
from tests.support import Killed, assert_same, kill_at


class Consuming(IterableDataset):
    def __init__(self, samples):
        self.rest = (samples[number] for number in range(len(samples)))

    def __iter__(self):
        return self.rest


KINDS = {
    "generator": lambda samples: (batch for batch in DataLoader(samples, SIZE)),
    "stream over an iterator": lambda samples: DataLoader(Consuming(samples), SIZE),
}


def at_one_rate(run):
    """A scheduler goes on while the weights go back, so the oracle has a constant rate."""
    run.scheduler.gamma = 1.0
    return run.run()


def oracle(numbers, batches, **options):
    rows = [n for n in range(batches * SIZE) if n // SIZE + 1 not in numbers]
    loader = DataLoader(Samples(batches), SIZE, sampler=rows)
    return at_one_rate(Run("oracle", recover=False, loader=loader, model=STEADY, **options))


@pytest.mark.parametrize("kind", KINDS)
def test_a_divergence_costs_only_the_updates_since_the_recent_state(kind):
    loader = KINDS[kind](Samples(80, {45: "poison"}))
    run = at_one_rate(Run(loader=loader, model=STEADY))
    assert (left_out(run), run.manager.iteration) == ([[33, 61]], 80)
    assert_same(run.learned()[0], oracle(range(33, 62), 80).learned()[0])
    assert max(average.abs().max() for average in run.learned()[1]) < 100
    assert run.log()[-1]["recover/skipped"] == 29
    assert not (run.out_dir / "checkpoints/start.pt").exists()


def test_a_step_of_your_own_loses_training_to_its_first_nan_only():
    loader = KINDS["generator"](Samples(40, {20: "nan", 25: "nan", 30: "nan gradient"}))
    run = at_one_rate(Run(loader=loader, handler=HANDLERS["plain function"](), model=STEADY))
    assert brief(run.events()) == [("rollback", 20), ("non_finite", 25), ("non_finite", 30)]
    assert_same(run.learned()[0], oracle([*range(17, 21), 25, 30], 40).learned()[0])


@pytest.mark.parametrize("at", [30, 40])
def test_weights_that_become_nan_are_put_back_even_at_the_end(at):
    loader = KINDS["generator"](Samples(40))
    run = Run(loader=loader, extensions=[once(at, ruin)]).run()
    assert left_out(run) == [[17, 31] if at == 30 else [33, 40]]
    saved = ppx.load_checkpoint("result")["models"]["main"]
    assert all(weight.isfinite().all() for weight in saved.values())


def test_a_run_that_cannot_be_mended_saves_its_recent_state_and_stops():
    def unstable(manager):
        return manager.iteration >= 20 and not manager.skipped and ruin(manager)

    loader, recover = KINDS["generator"](Samples(60)), ext.Recover(rollbacks=1)
    with pytest.raises(RuntimeError, match="budget of 1 roll-backs is spent"):
        Run(loader=loader, model=STEADY, recover=recover, extensions=[unstable]).run()
    saved = ppx.load_checkpoint("result")["models"]
    assert_same(saved, without((), batches=16, model=STEADY).learned()[0][0])


@pytest.mark.parametrize("at", [38, 55])
def test_a_stream_that_is_killed_around_a_divergence_ends_the_same(at):
    def run(out_dir, *more):
        loader = DataLoader(Stream(Samples(70, {45: "poison"})), SIZE)
        return Run(out_dir, loader=loader, extensions=more).run()

    with pytest.raises(Killed):
        run("killed", kill_at(at))
    resumed, straight = run("killed"), run("straight")
    assert left_out(straight) == [[33, 61]]
    assert_same(resumed.learned(), straight.learned())


def test_the_copy_for_data_that_can_be_read_again_is_half_the_trained_weights():
    run = Run(batches=3)
    run.model.first.requires_grad_(False)
    saved = run.run().trainer.state_dict()["extensions"]["Recover"]["extension"]["older"]
    assert [weight.dtype for weight in saved["weights"].values()] == [torch.bfloat16] * 4
    assert saved.keys() == {"weights", "iteration"}
