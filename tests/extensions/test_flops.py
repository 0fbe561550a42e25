"""Model FLOPs utilisation."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks._support.internals.flops import FlopCounter, is_watched
from tests.extensions.clock import Clock
from tests.support import (
    Killed,
    assert_same,
    kill_at,
    make_loader,
    make_trainer,
    read_log,
    seed,
    weights,
)

# The usual model has layers of 4 by 8 and 8 by 3. The first needs no gradient for its input.
A_SAMPLE = 2 * (2 * 4 * 8 + 3 * 8 * 3)


def counted(function):
    counter = FlopCounter()
    with counter.counting():
        function()
    return counter.total


def by_torch(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_it_counts_what_torchs_counter_does_and_changes_no_bit():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Upsample(9, mode="bilinear"))
    model.extend([nn.Dropout(), nn.Linear(9, 5)])

    def gradients():
        seed()
        return torch.autograd.grad(model(torch.randn(3, 2, 6, 6)).std(), list(model.parameters()))

    assert counted(gradients) == by_torch(gradients) > 0
    with FlopCounter().counting():
        watched = gradients()
    assert_same(watched, gradients())


def test_the_attention_and_the_lstm_of_the_cpu_are_counted():
    query, shared = torch.ones(2, 4, 8, 16, requires_grad=True), torch.ones(2, 2, 8, 16)

    def attention():
        return F.scaled_dot_product_attention(query, shared, shared, enable_gqa=True)

    assert counted(attention) == 2 * (2 * 2 * 4 * 8 * 8 * 16)
    assert counted(lambda: attention().sum().backward()) >= 2 * counted(attention)
    lstm, inputs = nn.LSTM(5, 7, 2, bidirectional=True), torch.ones(6, 3, 5, requires_grad=True)
    products = 6 * 3 * sum(p.numel() for p in lstm.parameters() if p.ndim == 2)
    assert counted(lambda: lstm(inputs)[0].sum().backward()) == 6 * products


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputed_activations_are_not_counted(reentrant):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3), nn.Tanh())
    inputs = torch.ones(5, 4, requires_grad=True)

    def recomputing():
        checkpoint(model, inputs, use_reentrant=reentrant).sum().backward()

    assert counted(recomputing) == by_torch(lambda: model(inputs).sum().backward())


def test_a_gradient_penalty_is_counted_and_an_optimizer_is_not():
    model, inputs = nn.Sequential(nn.Linear(4, 8), nn.Tanh()), torch.ones(5, 4, requires_grad=True)

    def penalty():
        (gradient,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        gradient.norm().backward()

    class Orthogonal(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            model[0].weight.T @ model[0].weight

    product = 2 * 5 * 4 * 8
    assert counted(penalty) == (2 + 4) * product
    assert counted(Orthogonal(model.parameters()).step) == 0


def run(monkeypatch, handler, batches, *more, **options):
    """Train for a second an iteration, at a peak of one FLOP a second. List what was counted."""
    trainer, watched = make_trainer(handler, evaluate=not callable(handler), **options), []
    trainer.extend(Clock(monkeypatch).spend(1), trigger=ppx.triggers.On("before_train_iter"))
    for extension in (ext.LogReport(), *more):
        trainer.extend(extension)
    trainer.models["main"].register_forward_hook(
        lambda *_: watched.append(trainer.iteration + 1) if is_watched() else None
    )
    trainer.run(batches)
    return trainer, sorted(set(watched))


def batches_of(*sizes):
    return [(torch.ones(size, 4), torch.zeros(size, dtype=torch.long)) for size in sizes]


def step(manager, batch):
    manager.optimizers["main"].zero_grad()
    F.cross_entropy(manager.models["main"](batch[0]), batch[1]).backward()
    manager.optimizers["main"].step()


def two_terms(output, target):
    return F.cross_entropy(output, target) + F.cross_entropy(output, target, ignore_index=0)


@pytest.mark.parametrize(
    ("handler", "iterations", "watched"),
    [
        (lambda: ppx.Handler(F.cross_entropy), 6, [1, 4]),
        (lambda: ppx.Handler(F.cross_entropy, accumulate=2), 3, [1, 2]),
        (lambda: step, 6, [1, 4]),
    ],
)
def test_each_size_of_batch_is_counted_once_and_training_is_untouched(
    monkeypatch, handler, iterations, watched
):
    data = batches_of(10, 11, 9, 40, 10, 44)
    trainer, seen = run(monkeypatch, handler(), data, ext.Throughput(peak_flops=1))
    assert seen == watched
    row = read_log()[-1]
    assert row["mfu"] == pytest.approx(124 * A_SAMPLE / iterations)
    assert row["throughput"] == pytest.approx(124 / iterations)
    assert_same(weights(trainer), weights(run(monkeypatch, handler(), data, out_dir="plain")[0]))


def test_a_second_sweep_is_not_counted(monkeypatch):
    handler = ppx.Handler(two_terms, accumulate=2)
    run(monkeypatch, handler, make_loader(), ext.Throughput(peak_flops=1))
    assert read_log()[-1]["mfu"] == pytest.approx(8 * A_SAMPLE)


def test_a_resumed_run_counts_the_same_iterations(monkeypatch):
    def attempt(*more):
        extensions = ext.Throughput(0, peak_flops=1), ext.Checkpoint(), *more
        return run(monkeypatch, None, batches_of(4, 8, 4), *extensions)[1]

    with pytest.raises(Killed):
        attempt(kill_at(4))
    assert attempt() == []
    assert read_log()[-1]["mfu"] == pytest.approx(16 * A_SAMPLE / 3)


def test_a_frozen_layer_is_followed(monkeypatch):
    def freeze(manager):
        manager.models["main"][0].requires_grad_(False)

    extensions = ext.Throughput(peak_flops=1), freeze
    assert run(monkeypatch, None, batches_of(*[1] * 60), *extensions)[1] == [1, 101]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_formula_takes_the_place_of_counting(monkeypatch, accumulate):
    throughput = ext.Throughput(0, peak_flops=1000, flops=lambda batch: 10 * len(batch[0]))
    handler = ppx.Handler(F.cross_entropy, accumulate=accumulate)
    assert run(monkeypatch, handler, batches_of(3, 5), throughput)[1] == []
    assert read_log()[-1]["mfu"] == pytest.approx(0.04 * accumulate)


def test_an_error_in_a_counted_iteration_ends_the_counting(monkeypatch):
    with pytest.raises(ZeroDivisionError):
        run(monkeypatch, lambda *_: 1 / 0, batches_of(1), ext.Throughput(peak_flops=1))
    assert not is_watched()


@pytest.mark.parametrize(
    "options", [{"peak_flops": 0}, {"peak_flops": "1e12"}, {"flops": len}, {"flops": 5}]
)
def test_wrong_options(options):
    with pytest.raises((TypeError, ValueError), match="flops"):
        ext.Throughput(**options)
