"""Model FLOPs utilisation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.internals.flops import count
from tests.extensions.clock import Clock
from tests.support import (
    Killed,
    assert_same,
    kill_at,
    make_trainer,
    read_log,
    weights,
)

# The usual model has layers of 4 by 8 and 8 by 3. The first needs no gradient for its input.
A_SAMPLE = 2 * (2 * 4 * 8 + 3 * 8 * 3)


def by_torch(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("frozen", [[], [0], [4], [0, 1]])
def test_it_counts_what_torchs_counter_finds_in_both_passes(frozen):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Upsample(9, mode="bilinear"))
    model.extend([nn.Dropout(), nn.Linear(9, 5)])
    for layer in frozen:
        model[layer].requires_grad_(False)
    inputs = torch.randn(3, 2, 6, 6)
    assert count(lambda: model(inputs)) == by_torch(lambda: model(inputs).std().backward()) > 0


def test_the_attention_and_the_lstm_of_the_cpu_are_counted():
    query, shared = (torch.ones(2, heads, 8, 16, requires_grad=True) for heads in (4, 2))
    attention = count(
        lambda: F.scaled_dot_product_attention(query, shared, shared, enable_gqa=True)
    )
    assert attention == 3 * 2 * (2 * 2 * 4 * 8 * 8 * 16)
    lstm, inputs = nn.LSTM(5, 7, 2, bidirectional=True), torch.ones(6, 3, 5, requires_grad=True)
    products = 6 * 3 * sum(p.numel() for p in lstm.parameters() if p.ndim == 2)
    assert count(lambda: lstm(inputs)) == 6 * products


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputed_activations_are_not_counted(reentrant):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3), nn.Tanh())
    inputs = torch.ones(5, 4, requires_grad=True)
    recomputing = count(lambda: checkpoint(model, inputs, use_reentrant=reentrant))
    assert recomputing == by_torch(lambda: model(inputs).sum().backward())


def run(monkeypatch, handler, batches, *more, **options):
    """Train for a second an iteration, at a peak of one FLOP a second."""
    trainer = make_trainer(handler, evaluate=not callable(handler), **options)
    trainer.extend(Clock(monkeypatch).spend(1), trigger=ppx.triggers.On("before_train_iter"))
    for extension in (ext.LogReport(), *more):
        trainer.extend(extension)
    trainer.run(batches)
    return trainer


def batches_of(*sizes):
    return [(torch.ones(size, 4), torch.zeros(size, dtype=torch.long)) for size in sizes]


def step(manager, batch):
    manager.optimizers["main"].zero_grad()
    F.cross_entropy(manager.models["main"](batch[0]), batch[1]).backward()
    manager.optimizers["main"].step()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_count_is_scaled_to_each_batch_and_training_is_untouched(monkeypatch, accumulate):
    def train(*more, **options):
        handler = ppx.Handler(F.cross_entropy, accumulate=accumulate)
        return run(monkeypatch, handler, batches_of(10, 11, 9, 40, 10, 44), *more, **options)

    trainer, row = train(ext.Throughput(peak_flops=1)), read_log()[-1]
    assert row["mfu"] == pytest.approx(124 * A_SAMPLE * accumulate / 6)
    assert row["throughput"] == pytest.approx(124 * accumulate / 6)
    assert_same(weights(trainer), weights(train(out_dir="plain")))


def test_a_resumed_run_has_the_same_utilisation(monkeypatch):
    def attempt(*more):
        extensions = ext.Throughput(0, peak_flops=1), ext.Checkpoint(), *more
        run(monkeypatch, None, batches_of(4, 8, 4), *extensions)

    with pytest.raises(Killed):
        attempt(kill_at(4))
    attempt()
    assert [row["mfu"] for row in read_log()] == pytest.approx([16 * A_SAMPLE / 3] * 2)


def test_a_frozen_layer_is_followed(monkeypatch):
    def freeze(manager):
        manager.models["main"][0].requires_grad_(False)

    run(
        monkeypatch, None, batches_of(*[1] * 50), ext.Throughput(peak_flops=1), freeze, max_epochs=3
    )
    rows = read_log()
    assert (rows[0]["mfu"], rows[-1]["mfu"]) == pytest.approx((A_SAMPLE, 2 * (4 * 8 + 2 * 8 * 3)))


@pytest.mark.parametrize("accumulate", [1, 2, None])
def test_a_formula_takes_the_place_of_counting(monkeypatch, accumulate):
    throughput = ext.Throughput(0, peak_flops=1000, flops=lambda batch: 10 * len(batch[0]))
    handler = ppx.Handler(F.cross_entropy, accumulate=accumulate) if accumulate else step
    run(monkeypatch, handler, batches_of(3, 5), throughput)
    assert read_log()[-1]["mfu"] == pytest.approx(0.04 * (accumulate or 1))


def test_a_step_function_is_asked_for_a_formula(monkeypatch, capsys):
    run(monkeypatch, step, batches_of(3, 5), ext.Throughput(0, peak_flops=1))
    assert capsys.readouterr().err.count("Give it flops=") == 1
    assert read_log()[-1].keys() & {"mfu", "throughput"} == {"throughput"}


def test_a_count_that_does_not_fit_in_memory_costs_only_the_utilisation(monkeypatch, capsys):
    def run_out(forward):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("ppx_hooks._support.internals.flops.count", run_out)
    run(monkeypatch, None, batches_of(3, 5), ext.Throughput(0, peak_flops=1))
    assert capsys.readouterr().err.count("Give Throughput flops=") == 1
    assert read_log()[-1].keys() & {"mfu", "throughput"} == {"throughput"}


@pytest.mark.parametrize(
    "options", [{"peak_flops": 0}, {"peak_flops": "1e12"}, {"flops": len}, {"flops": 5}]
)
def test_wrong_options(options):
    with pytest.raises((TypeError, ValueError), match="flops"):
        ext.Throughput(**options)
