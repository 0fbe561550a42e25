"""Each form of the compiled update on an accelerator, and its replay as a CUDA graph.

The simulated device has no compiler. There the traced graphs run as they are, under the rules of
Inductor's CUDA graphs.
"""

from functools import partial

import pytest
import torch
from torch import nn, optim

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.device import DEVICE, Waits, models
from tests.step.compiling import BATCHES, assert_like_eager, small_model, train
from tests.support import Killed, assert_same, kill_at

pytestmark = [
    pytest.mark.skipif(DEVICE not in ("sim", "cuda"), reason="Only CUDA replays graphs."),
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
        # A kernel cannot read the host's memory, though the simulated device reads scalars.
        assert len({fake.device for fake in fakes if isinstance(fake, torch.Tensor)}) == 1
        return torch.no_grad()(graph.forward) if static is None else Replayed(graph, static)

    def counting(graph):
        Replayed.calls += 1
        replay(graph)

    Replayed.calls = 0
    if DEVICE == "sim":
        monkeypatch.setattr(compiler, "compile_graph", as_traced)
        monkeypatch.setattr(compiler, "compile_passes", lambda graph, _: graph.forward)
        monkeypatch.setattr("ppx_hooks.step.compiled.accelerators.REPLAYING_DEVICES", ["sim"])
    else:
        replay = torch.cuda.CUDAGraph.replay
        monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", counting)
    return lambda: Replayed.calls


@pytest.fixture(autouse=True)
def notes(capsys):
    """Return a function that lists what has been said of forms. No check may have failed."""

    def read():
        said.extend(capsys.readouterr().err.splitlines())
        return [line for line in said if line.startswith("ppx_hooks: The")]

    said = []
    yield read
    assert not [note for note in read() if "check" in note]


def model_with_state():
    return nn.Sequential(nn.BatchNorm1d(4), *small_model()).to(DEVICE)


def with_schedule(trainer):
    scheduler = optim.lr_scheduler.ExponentialLR(trainer.optimizers["main"], 0.7)
    trainer.extend(ext.LRScheduler(scheduler), trigger=(1, "iteration"))


OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, lr=0.01),
    "fused AdamW": partial(optim.AdamW, lr=0.01, fused=True),
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_replayed_update_follows_its_scheduler_and_keeps_its_results(name, replays, notes):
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
    assert notes() == []
    assert replays() >= 4  # The first update is eager, and CUDA then warms up in one.


class Breaking(nn.Sequential):
    def forward(self, inputs):
        hidden = self[0](inputs)
        return self[2](hidden.tanh() if hidden.sum() > 0 else hidden.sin())


class OwnOptimizer(optim.AdamW):
    pass


VARYING = [(x[: 2 + n % 3], y[: 2 + n % 3]) for n, (x, y) in enumerate(BATCHES * 2)]
#: By form: the options that lead to it, and what is said of it.
FORMS = {
    "not replayed": ({}, ""),
    "sizes that vary": ({"batches": VARYING}, ""),
    "passes and step": ({"accumulate": 2, "batches": BATCHES * 2}, "one graph for its passes"),
    "parts": ({"make_model": lambda: Breaking(*small_model()).to(DEVICE)}, "in parts"),
    "fp16": ({"precision": "fp16", "tolerance": 3e-3}, "in parts"),
    "eager step": ({"make_optimizer": lambda m: OwnOptimizer(m.parameters())}, "The step runs"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_follows_its_scheduler_as_an_eager_run_does(form, notes, replays, monkeypatch):
    if form == "not replayed":  # So it is for any update that writes more than 4 GiB.
        monkeypatch.setenv("TORCHINDUCTOR_CUDAGRAPHS", "0")
    options, said = FORMS[form]
    common = {"make_model": lambda: small_model().to(DEVICE), "tolerance": 1e-4, "clip_norm": 0.5}
    assert_like_eager(add=with_schedule, **common | options)
    assert said in "".join(notes()) if said else notes() == []
    assert form == "eager step" or not any("without the compiler" in note for note in notes())
    assert form == "sizes that vary" or replays() == 0


def test_an_evaluation(notes):
    model, metrics = model_with_state(), {"accuracy": ppx.metrics.accuracy}
    handlers = (ppx.Handler(nn.CrossEntropyLoss(), compile=each) for each in (True, False))
    found, expected = (ppx.Evaluator(h, model, metrics=metrics).run(BATCHES) for h in handlers)
    assert (found, notes()) == (pytest.approx(expected, rel=1e-4), [])


@pytest.mark.parametrize("name", models.NAMES)
def test_bf16_with_dropout_resumes_exactly_and_a_replay_waits_for_nothing(name, replays, notes):
    def run(out_dir, add):
        def extend(trainer):
            trainer.extend(ext.Checkpoint(), trigger=(3, "iteration"))
            add(trainer)

        return train(True, add=extend, out_dir=out_dir, **models.options_of(name))

    waits = Waits()
    straight = run("straight", lambda trainer: waits.between(trainer, 4, 5))
    with pytest.raises(Killed):
        run("killed", lambda trainer: trainer.extend(kill_at(5)))
    assert_same(run("killed", lambda trainer: None), straight)
    assert (waits.found, notes()) == ([], []) and replays() > 8


class ReadsOnTheHost(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs.cpu().tanh().to(DEVICE))


def test_an_update_that_needs_the_host_is_compiled_and_not_replayed(replays, notes):
    assert_like_eager(1e-4, make_model=lambda: ReadsOnTheHost(4, 3).to(DEVICE), batches=BATCHES[:4])
    assert (replays(), notes()) == (0, [])
