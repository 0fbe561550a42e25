"""A compiled update stays one graph while all is well, and is taken back when it was not."""

from unittest import mock

import pytest
import torch

from ppx_hooks import extensions as ext
from ppx_hooks._support.internals import compiler
from tests.recovery.runs import brief, events, run_out_of_memory
from tests.step.compiling import BATCHES, only_tracing, train
from tests.support import assert_same

pytestmark = pytest.mark.xdist_group("compiled")


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    return only_tracing(monkeypatch)


def recovering(trainer):
    trainer.extend(ext.Recover())


def test_a_healthy_run_has_the_same_graph_and_the_same_bits(graphs):
    with_it = train(True, add=recovering, out_dir="with")
    assert_same(with_it, train(True, out_dir="without"))
    assert len({graph.code for graph in graphs}) == 1


def test_only_the_first_nan_costs_a_replay():
    nan = BATCHES[0][0] * torch.nan, BATCHES[0][1]
    healed = train(True, add=recovering, batches=[*BATCHES[:3], nan, *BATCHES[3:], nan])
    expected = train(False)
    torch.testing.assert_close(*[(run["weights"], run["state"]) for run in (healed, expected)])
    assert brief(events("compiled-True")) == [("rollback", 4), ("non_finite", 4), ("non_finite", 8)]


def test_one_graph_is_judged_by_the_norm_from_before_its_clipping():
    nan = BATCHES[0][0] * torch.nan, BATCHES[0][1]
    train(True, add=recovering, batches=[*BATCHES * 3, nan, *BATCHES[:2]], clip_norm=1e-4)
    assert brief(events("compiled-True")) == [("rollback", 19), ("non_finite", 19)]


def test_a_graph_that_runs_out_of_memory_is_taken_back_and_split():
    def limited(graph, fakes):
        run = compile_graph(graph, fakes)
        is_large = any(tuple(getattr(fake, "shape", ())) == (4, 4) for fake in fakes)
        return lambda *inputs: (run(*inputs), is_large and run_out_of_memory())[0]

    compile_graph = compiler.compile_graph
    with mock.patch.object(compiler, "compile_graph", limited):
        healed, expected = train(True, add=recovering), train(False)
    torch.testing.assert_close(*[(run["weights"], run["state"]) for run in (healed, expected)])
    assert brief(events("compiled-True")) == [("rollback", 2), ("out_of_memory", 2)]


def test_older_weights_are_asked_without_another_graph(graphs):
    def poison(manager):
        if manager.iteration == 20 and not manager.skipped:
            for weight in manager.models["main"].parameters():
                weight.detach().mul_(-30)

    def add(trainer):
        recovering(trainer)
        trainer.extend(poison)

    train(True, add=add, batches=BATCHES * 7)
    assert [event["skipped"] for event in events("compiled-True", "rollback")] == [[11, 36]]
    assert len({graph.code for graph in graphs}) == 1
