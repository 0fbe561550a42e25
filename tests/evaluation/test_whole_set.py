import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import (
    classification_report,
    confusion_matrix,
    f1_score,
    precision_recall_fscore_support,
    roc_auc_score,
)
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from ppx_hooks.metrics import Derived, WholeSet
from tests.evaluation import parts
from tests.evaluation.parts import evaluator_of
from tests.support import assert_same, make_dataset, make_loader, make_model, make_trainer, read_log


def macro_f1(scores, classes):
    return f1_score(classes, scores.argmax(1), average="macro")


def auroc(scores, classes):
    return roc_auc_score(classes == 0, scores[:, 0])


@settings(max_examples=8)
@given(st.integers(1, 31))
def test_scikit_learn_sees_the_whole_set(batch_size):
    model, (x, y) = make_model().eval(), make_dataset(30).tensors
    kept = WholeSet(
        lambda found, y: f1_score(y, found, average="macro"),
        keep=lambda scores, y: (scores.argmax(1).tolist(), y),
    )
    metrics = {"f1": WholeSet(macro_f1), "auroc": WholeSet(auroc), "kept": kept}
    metrics["error"] = Derived(lambda values: 1 - values["f1"])
    evaluator = evaluator_of(model, metrics=metrics, prefix="")
    evaluator.run(make_loader(9))  # It must leave nothing behind.
    found, scores = evaluator.run(make_loader(30, batch_size)), model(x).detach()
    assert found["f1"] == found["kept"] == pytest.approx(1 - found["error"])
    assert (found["f1"], found["auroc"]) == (macro_f1(scores, y), auroc(scores, y))


def test_bfloat16_reaches_numpy():
    handler = ppx.Handler(F.cross_entropy, precision="bf16")
    evaluator = ppx.Evaluator(handler, make_model(), metrics={"auroc": WholeSet(auroc)})
    assert 0 < evaluator.run(make_loader())["val/auroc"] < 1


def test_a_generation_metric_gets_texts_and_ragged_targets():
    model, rows, seen, calls = parts.tiny_t5(), parts.sentences(7), [], []

    def generate(model, batch):
        calls.append(len(batch["labels"]))
        return parts.texts(model, batch)

    def score(texts, labels):
        seen.append((texts, [row[row != -100] for row in labels]))
        return {"texts": len(texts)}

    metrics = {name: WholeSet(score, predict=generate) for name in "ab"}
    loader = DataLoader(rows, 3, collate_fn=parts.padded)
    found = ppx.Evaluator(ppx.Handler(), model, metrics=metrics).run(loader)
    assert found.keys() == {"val/loss", "val/a/texts", "val/b/texts"}
    assert calls == [3, 3, 1]
    assert seen[0][0] == [parts.texts(model, parts.padded([row]))[0] for row in rows]
    assert_same(seen[0][1], rows)


def test_a_matrix_or_a_text_is_one_value():
    metrics = {
        "own": parts.Confusion(),
        "library": torchmetrics.ConfusionMatrix("multiclass", num_classes=3),
        "sklearn": WholeSet(lambda scores, y: confusion_matrix(y, scores.argmax(1))),
        "text": WholeSet(lambda s, y: classification_report(y, s.argmax(1), zero_division=0)),
    }
    trainer = make_trainer(extensions=[ext.LogReport(), ext.ProgressBar(), ext.Checkpoint()])
    evaluator = evaluator_of(trainer.models["main"], metrics=metrics)
    trainer.extend(evaluator)
    trainer.run(make_loader(), make_loader(10))
    assert {key for key in read_log()[-1] if key.startswith("val")} == {"val/loss"}
    found = evaluator.run()
    assert found["val/own"].sum() == 10
    assert "precision" in found["val/text"]
    for name in "own", "library", "sklearn":
        assert found[f"val/{name}"].tolist() == found["val/own"].tolist()
        assert trainer.manager.observation[f"val/{name}"].tolist() == found["val/own"].tolist()


def test_a_result_may_have_gaps_or_be_a_table():
    def three_scores(y, classes):
        return precision_recall_fscore_support(y, classes, average="macro", zero_division=0)

    functions = {"s": three_scores, "table": pd.crosstab, "n": lambda y, _: pd.Series([len(y), 0])}
    metrics = {k: WholeSet(f, keep=lambda s, y: (y, s.argmax(1))) for k, f in functions.items()}
    found = evaluator_of(make_model(), metrics=metrics).run(make_loader(10))
    assert found.keys() == {
        f"val/{k}" for k in ("loss", "s/0", "s/1", "s/2", "table", "n/0", "n/1")
    }
    assert found["val/table"].sum() == found["val/n/0"] == 10


def test_in_batch_metrics_the_set_is_the_update():
    sizes = WholeSet(lambda scores, classes: len(classes))
    trainer = make_trainer(ppx.Handler(F.cross_entropy, accumulate=3), max_epochs=1)
    trainer.extend(ext.BatchMetrics({"size": sizes}))
    trainer.run(make_loader())
    assert trainer.manager.observation["train/size"][0] == 12


def test_mistakes_name_their_cause():
    with pytest.raises(TypeError, match="fn must be a function"):
        WholeSet("f1")
    with pytest.raises(ValueError, match="for an Evaluator"):
        ext.BatchMetrics({"bleu": WholeSet(max, predict=parts.texts)})
    metrics = {"f1": WholeSet(macro_f1, keep=lambda scores, y: torch.argmax(scores, 1))}
    with pytest.raises(TypeError, match=r"must return \(output, target\)"):
        evaluator_of(make_model(), metrics=metrics).run(make_loader())
    with pytest.raises(TypeError, match="'f1' gave a NoneType"):
        evaluator_of(make_model(), metrics={"f1": WholeSet(lambda *_: None)}).run(make_loader())
