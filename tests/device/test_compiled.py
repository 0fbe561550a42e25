"""The compiled update on an accelerator, and its replay as a CUDA graph.

The simulated device has no compiler. There the traced graphs run as they are, under the rules of
Inductor's CUDA graphs.
"""

from functools import partial

import pytest
import torch
from torch import nn, optim

from ppx_hooks import extensions as ext
from tests.device import DEVICE, Waits
from tests.step.compiling import BATCHES, assert_like_eager, small_model, train
from tests.support import Killed, assert_same, kill_at

pytestmark = [
    pytest.mark.skipif(DEVICE not in ("sim", "cuda"), reason="Only CUDA replays graphs."),
    pytest.mark.timeout(600),
]


class Replayed:
    """Refuses what would keep Inductor from replaying, and reuses its results' memory."""

    calls = 0

    def __init__(self, graph, static):
        self._graph, self._static, self._results = graph, static, []
        values = [node.meta.get("val") for node in graph.graph.nodes]
        assert not any(isinstance(value, torch.Tensor) and value.is_cpu for value in values)

    def __call__(self, *inputs):
        Replayed.calls += 1
        assert not any(tensor.is_cpu for tensor in inputs)
        addresses = [inputs[position].data_ptr() for position in self._static]
        assert addresses == vars(self).setdefault("addresses", addresses)
        for result in self._results:
            result.zero_()
        versions = {n: x._version for n, x in enumerate(inputs) if n not in self._static}
        with torch.no_grad():
            self._results = [result.clone() for result in self._graph.forward(*inputs)]
        assert versions == {n: inputs[n]._version for n in versions}
        return self._results


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Return a function that tells how often a graph has been replayed."""
    from ppx_hooks._support.internals import compiler

    def as_traced(graph, fakes, static=None):
        return torch.no_grad()(graph.forward) if static is None else Replayed(graph, static)

    def counting(graph):
        Replayed.calls += 1
        replay(graph)

    Replayed.calls = 0
    if DEVICE == "sim":
        monkeypatch.setattr(compiler, "compile_graph", as_traced)
        monkeypatch.setattr("ppx_hooks.step.compiled.accelerators.REPLAYING_DEVICES", ["sim"])
    else:
        replay = torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counting)
    return lambda: Replayed.calls


def model_with_state():
    return nn.Sequential(nn.BatchNorm1d(4), *small_model()).to(DEVICE)


def with_schedule(trainer):
    scheduler = optim.lr_scheduler.ExponentialLR(trainer.optimizers["main"], 0.7)
    trainer.extend(ext.LRScheduler(scheduler), trigger=(1, "iteration"))


OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, lr=0.01),
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_replayed_update_follows_its_scheduler_and_keeps_its_results(name, replays):
    def add(trainer):
        with_schedule(trainer)
        weight = trainer.models["main"][1].weight
        trainer.extend(lambda m: kept.append((m.outputs.output, m.outputs.loss, weight.grad)))

    kept = []
    make = {
        "make_model": model_with_state,
        "make_optimizer": lambda m: OPTIMIZERS[name](m.parameters()),
    }
    assert_like_eager(1e-4, add=add, clip_norm=0.5, **make)
    torch.testing.assert_close(kept[:6], kept[6:], rtol=1e-3, atol=1e-4)
    assert replays() >= 4  # The first update is eager, and CUDA then warms up in one.


def test_dropout_resumes_exactly_and_a_replay_waits_for_nothing(replays):
    def run(out_dir, add):
        def extend(trainer):
            trainer.extend(ext.Checkpoint(), trigger=(6, "iteration"))
            add(trainer)

        def make_model():
            return nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3)).to(DEVICE)

        return train(True, make_model, add=extend, epochs=2, out_dir=out_dir)

    waits = Waits()
    straight = run("straight", lambda trainer: waits.between(trainer, 10, 11))
    assert waits.found == []
    with pytest.raises(Killed):
        run("killed", lambda trainer: trainer.extend(kill_at(9)))
    assert_same(run("killed", lambda trainer: None), straight)
    assert replays() > 12


class ReadsOnTheHost(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.cpu().tanh().to(DEVICE))


def test_an_update_that_needs_the_host_is_compiled_and_not_replayed(replays):
    assert_like_eager(1e-4, make_model=lambda: ReadsOnTheHost(4, 3).to(DEVICE), batches=BATCHES[:4])
    assert replays() == 0
