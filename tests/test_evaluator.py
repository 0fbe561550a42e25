import gc
import random
import sys
import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks.metrics import accuracy, top_k
from tests.support import assert_same, make_dataset, make_loader, make_model, make_trainer


def mean_evaluator():
    return ppx.Evaluator(lambda manager, batch: {"mean": batch.mean()}, nn.Identity())


def test_a_short_last_batch_has_its_true_weight():
    values = torch.tensor([0.0] * 10 + [11.0])
    assert mean_evaluator().run(DataLoader(values, 4)) == {"val/mean": pytest.approx(1.0)}
    assert mean_evaluator().run(DataLoader(values, 4), eval_len=2) == {"val/mean": 0.0}


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 9))
def test_metrics_equal_those_of_the_whole_set(size, batch_size):
    model = make_model().eval()
    f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
    by_class = torchmetrics.Recall("multiclass", num_classes=3, average=None)
    metrics = {"accuracy": accuracy, "top2": top_k(2), "f1": f1, "recall": by_class}
    metrics["perplexity"] = ppx.metrics.perplexity
    evaluator = ppx.Evaluator(ppx.Handler(F.cross_entropy), model, metrics=metrics, prefix="test")
    evaluator.run(make_loader(5))  # It must leave nothing behind.
    result = evaluator.run(make_loader(size, batch_size))
    assert result.pop("test/perplexity") == pytest.approx(np.exp(result["test/loss"]))
    inputs, target = make_dataset(size).tensors
    output = model(inputs).detach()
    expected = {
        "loss": F.cross_entropy(output, target),
        "accuracy": (output.argmax(1) == target).double().mean(),
        "top2": (output.argmin(1) != target).double().mean(),
        "f1": f1(output, target),
        **{f"recall/{n}": value for n, value in enumerate(by_class(output, target))},
    }
    assert result == pytest.approx({f"test/{k}": v.item() for k, v in expected.items()}, abs=1e-6)


def test_accuracy_understands_the_usual_shapes():
    scores = torch.tensor([[2.0, 1, 0], [0, 2, 1], [1, 0, 2], [2, 1, 0]])
    target = torch.tensor([0, 1, 0, -100])
    assert accuracy(scores, target) == 2 / 3
    assert accuracy(scores[None], target[None]) == 2 / 3
    assert accuracy(scores.T[None], target[None]) == 2 / 3
    one_hot = F.one_hot(target[:3], 3)
    assert accuracy(scores[:3], one_hot) == accuracy(scores[:3], one_hot * 0.7 + 0.1) == 2 / 3
    assert accuracy(scores[None, :3], one_hot[None]) == 2 / 3
    with pytest.raises(ValueError, match="several labels"):
        accuracy(scores, torch.ones(4, 3))
    assert accuracy(torch.tensor([[1.0], [-1], [3]]), torch.tensor([1.0, 0, 0])) == 2 / 3
    assert top_k(5)(scores, target) == 1
    with pytest.raises(ValueError, match=r"\(4, 3\)"):
        accuracy(scores, target[:2])


def test_it_leaves_random_streams_and_buffers_as_they_were():
    model = nn.Sequential(nn.BatchNorm1d(4), make_model())
    generator = torch.Generator().manual_seed(1)
    loader = make_loader(shuffle=True, generator=generator)

    def noisy(output, target):
        return random.random() + np.random.rand()

    def state():
        states = torch.get_rng_state(), generator.get_state(), model[0].running_mean.clone()
        return states, random.getstate()[1], np.random.get_state()[1]

    handler, before = ppx.Handler(F.cross_entropy), state()
    results = [
        ppx.Evaluator(handler, model, metrics={"noise": noisy}, mode=mode).run(loader)["val/loss"]
        for mode in ("eval", "train")
    ]
    assert_same(state(), before)
    assert results[0] != results[1]


def test_memory_is_flat():
    def held():
        # The interpreter's cache of attribute names and its free lists would look like growth.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        gc.collect()
        return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(own).traces)

    def batches():
        for number in range(1801):
            if number == 1050:  # Python 3.10 gives a function a cache at call 1,024.
                tracemalloc.start()
            if number in (1100, 1800):
                sizes.append(held())
            yield torch.ones(1)

    # Threads that other tests have left may allocate at any time, but not in these parts.
    parts = "data", "evaluation", "reporting", "step"
    sizes, own = [], [tracemalloc.Filter(True, f"*/ppx_hooks/{part}/*") for part in parts]
    try:
        mean_evaluator().run(batches())
    finally:
        tracemalloc.stop()
    assert 0 < sizes[1] < sizes[0] + 2000


def test_bad_arguments_name_their_cause():
    handler, model = ppx.Handler(F.cross_entropy), make_model()
    with pytest.raises(TypeError, match="map names"):
        ppx.Evaluator(handler, model, metrics=[accuracy])
    with pytest.raises(ValueError, match="'hits' must give one number"):
        metrics = {"hits": lambda output, target: output.argmax(1) == target}
        ppx.Evaluator(handler, model, metrics=metrics).run(make_loader())
    with pytest.raises(ValueError, match="empty"):
        ppx.Evaluator(handler, model).run(iter([]))
    for val_loader, named in ((None, "val_loader"), (iter(make_loader()), "iterator")):
        trainer = make_trainer(evaluator=ppx.Evaluator(handler, model))
        with pytest.raises((ValueError, TypeError), match=named):
            trainer.run(make_loader(), val_loader)
        assert trainer.iteration == 0
