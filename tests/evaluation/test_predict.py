import dataclasses
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.evaluation import prediction
from tests.evaluation import parts
from tests.evaluation.parts import evaluator_of, numbers
from tests.support import assert_same, make_dataset, make_loader, make_model, make_trainer, weights


def predict(loader, fn=None, **options):
    return evaluator_of(nn.Identity()).predict(loader, fn, **options)


@settings(max_examples=15)
@given(st.integers(1, 30), st.integers(1, 7))
def test_each_sample_comes_once_in_the_order_of_the_dataset(size, batch_size):
    for name, loader in parts.loaders(size, batch_size).items():
        assert predict(loader).tolist() == list(range(size)), name
        written = []
        assert predict(loader, write=lambda *pair, w=written: w.append(pair)) is None
        assert all(indices == output.tolist() for indices, output in written), name
        order = [index for indices, _ in written for index in indices]
        assert (sorted(order) if name in ("buckets", "reversed") else order) == list(range(size))


def test_other_loaders():
    data = numbers(9)
    assert predict(DataLoader(data, 2, sampler=SubsetRandomSampler([7, 1, 4]))).tolist() == [
        1,
        4,
        7,
    ]
    assert_same(predict(StatefulDataLoader(data, 2, shuffle=True, drop_last=True)), data)
    assert_same(predict(batch for batch in data.split(2)), data)
    by_name = DataLoader({"b": 2.0, "a": 1.0, "c": 3.0}, 2, sampler="abc", drop_last=True)
    assert predict(by_name).tolist() == [1, 2, 3]
    with_workers = DataLoader(data, 2, shuffle=True, num_workers=1, persistent_workers=True)
    for _ in range(2):
        assert_same(predict(with_workers), data)


class Pair(nn.Module):
    def forward(self, left, right):
        return left - right


def test_a_batch_needs_no_target():
    model, (x, y) = make_model(), make_dataset(10).tensors
    expected = torch.cat([model.eval()(part) for part in x.split(4)]).detach()
    model.train()
    rows = [{"x": a, "label": b} for a, b in zip(x, y, strict=True)]
    for data in TensorDataset(x, y), TensorDataset(x), x, rows, [{"x": row} for row in x]:
        assert_same(evaluator_of(model).predict(DataLoader(data, 4)), expected)
    assert model.training
    for data in TensorDataset(x, 2 * x), TensorDataset(x, 2 * x, y):
        assert_same(evaluator_of(Pair()).predict(DataLoader(data, 4)), -x)
    half = ppx.Evaluator(ppx.Handler(F.cross_entropy, precision="bf16"), model)
    assert half.predict(make_loader()).dtype == torch.bfloat16
    assert half.predict(make_loader(), lambda m, batch: m(batch[0])).dtype == torch.bfloat16

    class Doubling(ppx.Handler):
        def forward(self, model, batch):
            return ppx.Outputs(2 * model(batch[0]), batch[1], None)

    assert_same(ppx.Evaluator(Doubling(), model).predict(make_loader(10)), 2 * expected)


class Named(NamedTuple):
    value: torch.Tensor
    text: list


@dataclasses.dataclass(frozen=True)
class Record:
    array: np.ndarray


@pytest.mark.parametrize("batch_size", [1, 2, 3, 7])
def test_nested_and_ragged_outputs(batch_size):
    def fn(model, x):
        return {
            "pair": (x, -x),
            "named": Named(x, [f"#{n:g}" for n in x]),
            "ids": tuple(map(int, x)),
            "record": Record(x.numpy()),
            "best": torch.stack([x, -x], 1).max(1),
            "ragged": [torch.ones(int(n)) for n in x],
            "boxes": [{"n": n} for n in x],
            "squeezed": x[:, None].squeeze(),
            "nothing": None,
        }

    x = numbers(7)
    found = predict(DataLoader(x, batch_size, sampler=[3, 0, 6, 5, 1, 2, 4]), fn)
    assert_same(found["pair"], (x, -x))
    assert found["named"].text == [f"#{n}" for n in range(7)]
    assert found["ids"] == list(range(7))
    assert found["record"].array.tolist() == found["squeezed"].tolist() == x.tolist()
    assert_same(found["best"].values, x)
    assert [len(row) for row in found["ragged"]] == list(range(7))
    assert_same(found["boxes"], [{"n": n} for n in x])
    assert found["nothing"] is None


def test_a_part_that_changes_its_form_gives_an_item_for_each_sample():
    def fn(model, x):
        return {
            "late": x if x[0] else None,
            "early": None if x[0] else {"pair": (x, -x)},
            "numbers": x.squeeze().tolist(),  # The last batch gives a bare number.
        }

    found = predict(DataLoader(numbers(7), 3), fn)
    assert found["late"] == [None, None, None, 3, 4, 5, 6]
    assert found["early"] == [{"pair": (n, -n)} for n in range(3)] + [None] * 4
    assert found["numbers"] == list(range(7))


def test_samples_are_not_taken_for_batches():
    for data in make_dataset(), torch.ones(5, 4):
        with pytest.raises(TypeError, match="Put it in a DataLoader"):
            predict(data)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize("holder", [list, Stream])
def test_without_batching_each_sample_has_one_output(holder):
    def found(model, items, fn=None):
        return evaluator_of(model).predict(DataLoader(holder(items), None), fn)

    for model, x in [
        (nn.Linear(4, 3), torch.randn(5, 4)),
        (nn.Linear(4, 4), torch.randn(5, 4)),
        (nn.Linear(4, 1), torch.randn(5, 4)),
        (nn.Conv2d(3, 3, 1), torch.randn(5, 3, 2, 2)),
    ]:
        torch.testing.assert_close(found(model, list(x)), model(x))
        torch.testing.assert_close(found(model, [(row, 0) for row in x]), model(x))
        torch.testing.assert_close(found(model, list(x.split(2))), model(x))
    torch.testing.assert_close(found(model, list(x), lambda m, row: m(row[None])), model(x))
    recurrent, series = nn.GRU(2, 3), [torch.randn(length, 2) for length in (4, 1, 2)]
    states = found(recurrent, series, lambda model, steps: model(steps)[0])
    torch.testing.assert_close(states, [recurrent(steps)[0] for steps in series])
    words = found(model, ["a b", "c"], lambda model, text: {"words": text.split(), "n": len(text)})
    assert words == {"words": [["a", "b"], ["c"]], "n": [3, 1]}
    assert_same(predict(DataLoader(x, None, shuffle=True)), x)


def test_batches_of_unequal_width_give_one_tensor_for_each_sample():
    found = predict([torch.ones(2, 3), torch.zeros(1, 5)])
    assert_same(found, [torch.ones(3), torch.ones(3), torch.zeros(5)])
    # The last batch has as many samples as the list has parts.
    levels = predict(DataLoader(numbers(5), 3), lambda model, x: [x, 2 * x])
    assert_same(levels, [numbers(5), 2 * numbers(5)])
    assert predict(DataLoader(numbers(2), 1), lambda model, x: f"{x.item():g}") == ["0", "1"]


def test_a_hugging_face_model_gives_its_fields_and_its_texts():
    model, rows = parts.tiny_t5(), parts.sentences(7)
    loader = DataLoader(rows, 3, shuffle=True, collate_fn=parts.padded)
    evaluator = ppx.Evaluator(ppx.Handler(), model)
    found = evaluator.predict(loader)
    assert found.loss is None
    assert found.past_key_values is None
    for row, logits in zip(rows, found.logits, strict=True):
        alone = model(**parts.padded([row])).logits[0]
        torch.testing.assert_close(logits[: len(row)], alone, atol=1e-4, rtol=0)
    expected = [parts.texts(model, parts.padded([row]))[0] for row in rows]
    assert evaluator.predict(loader, parts.texts) == expected


def test_a_view_does_not_keep_its_base():
    [kept] = predict([numbers(1)], lambda model, x: [torch.ones(1, 1000)[0, :2]])
    assert kept.untyped_storage().nbytes() == 8


def test_writing_keeps_neither_outputs_nor_indices():
    written = []

    def write(indices, output):
        assert not any(earlier() is not None for earlier in written)
        written.append(weakref.ref(output))
        if len(written) == 5:
            raise OSError(indices)

    with pytest.raises(OSError, match=r"\[8, 9\]"):
        predict(DataLoader(range(10**15), 2, shuffle=True), write=write)


def test_sampling_goes_on_between_calls_but_leaves_a_run_alone():
    def sample(model, batch):
        return torch.rand(len(batch[0]))

    evaluator = evaluator_of(make_model())
    assert not torch.equal(*(evaluator.predict(make_loader(), sample) for _ in range(2)))
    ends = []
    for predicts in (False, True):
        trainer = make_trainer(evaluate=True)
        if predicts:
            trainer.extend(lambda m: m.trainer.evaluators["val"].predict(fn=sample))
        trainer.run(make_loader(shuffle=True))
        ends.append(weights(trainer))
    assert_same(*ends)


def test_the_best_and_the_averaged_weights_are_borrowed():
    extensions = [ext.EMA(0.9), ext.KeepBest("val/loss", "max"), ext.Checkpoint()]
    trainer = make_trainer(evaluate=True, max_epochs=4, extensions=extensions)
    during = []
    trainer.extend(
        lambda m: during.append(m.trainer.evaluators["val"].run(weights="best")["val/loss"]),
        trigger=lambda m: m.iteration == 19,
    )
    trainer.run(make_loader())
    model, last, loader = trainer.models["main"], weights(trainer), make_loader(10)
    best = extensions[1].kept[0]
    assert best["iteration"] < 19
    assert during == [pytest.approx(best["value"])]
    other = make_model()
    ppx.load_weights(other, "result/best")
    tester = ppx.Evaluator(trainer.handler, model, prefix="test")
    assert tester.run(loader, weights="best") == {"test/loss": pytest.approx(best["value"])}
    assert_same(tester.predict(loader, weights="best"), evaluator_of(other).predict(loader))
    with trainer.manager.evaluating():
        averaged = model(loader.dataset.tensors[0])
    torch.testing.assert_close(tester.predict(loader, weights="averaged"), averaged)
    assert not torch.allclose(tester.predict(loader), averaged)
    assert_same(evaluator_of(other).predict(loader, weights="result"), tester.predict(loader))
    assert_same(weights(trainer), last)


def test_a_long_prediction_writes_lines_where_there_is_no_terminal(monkeypatch, capsys):
    predict([numbers(2)] * 3)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(prediction, "_LINE_EVERY", 0)
    predict([numbers(2)] * 3)
    lines = capsys.readouterr().err.splitlines()
    assert lines[0].startswith("predict: batch 0/3")
    assert all(line.startswith("predict: batch ") for line in lines)


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def test_mistakes_name_their_cause():
    loader = DataLoader(torch.ones(6, 5), 4)
    for fn, cause in [
        (lambda model, x: {"states": x.T}, r"\['states'\] has shape \(5, 4\).*4 samples"),
        (lambda model, x: ["a"] * 8, "is a list of 8"),
        (lambda model, x: x.mean(), "nothing"),
        (lambda model, x: (x, torch.distributions.Normal(x, 1)), r"\[1\] is a Normal"),
        (lambda model, x: {len(x): x}, "same keys"),
    ]:
        with pytest.raises(ValueError, match=cause):
            predict(loader, fn)
    with pytest.raises(ValueError, match="RandomSampler"):
        predict(Wrapper(make_loader(shuffle=True)))
    with pytest.raises(ValueError, match="empty"):
        predict(iter([]))
    with pytest.raises(TypeError, match="write must be a function"):
        predict(loader, write="out.csv")
    with pytest.raises(TypeError, match=r"fn\(model, batch\)"):
        ppx.Evaluator(lambda manager, batch: {}, nn.Identity()).predict(loader)
    with pytest.raises(ValueError, match="part of a run"):
        predict(loader, weights="best")
    trainer = make_trainer(evaluate=True)
    trainer.run(make_loader())
    with pytest.raises(FileNotFoundError, match="KeepBest"):
        trainer.evaluators["val"].predict(weights="best")
    with pytest.raises(ValueError, match="EMA"):
        trainer.evaluators["val"].run(weights="averaged")
