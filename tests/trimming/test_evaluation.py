"""Evaluation and prediction give the same results in the same order, from fewer positions."""

import functools

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks.metrics import WholeSet, accuracy, perplexity
from tests.trimming import parts
from tests.trimming.parts import LENGTHS, batches_of, padded, rows_of

MANY = LENGTHS * 6


def both(model, call, loss_fn=None, metrics=None, **options):
    """Return a call's results with trimming and without, and what the model saw with it."""
    expected = call(ppx.Evaluator(ppx.Handler(loss_fn), model, metrics=metrics))
    handler = ppx.Handler(loss_fn, **options or {"trim": True})
    evaluator = ppx.Evaluator(handler, model, metrics=metrics)
    call(evaluator)  # The first evaluation also looks at the loss.
    seen = parts.Seen(model)
    return call(evaluator), expected, seen


@pytest.mark.parametrize(
    ("make", "task"), [(parts.gpt2, "causal"), (parts.bert, "masked"), (parts.t5, "translation")]
)
def test_the_loss_and_the_accuracy_need_only_the_scored_logits(make, task):
    batches, metrics = batches_of(rows_of(task, MANY), 12), {"a": accuracy, "p": perplexity}
    found, expected, seen = both(make(), lambda own: own.run(batches), metrics=metrics)
    assert found == pytest.approx(expected, rel=1e-5)
    assert seen.positions < 0.7 * 72 * 60
    assert sum(seen.logits) < sum(MANY)


def test_other_metrics_get_the_outputs_of_the_loaders_batches():
    def first_rows(logits, labels):
        return logits[0, :5].sum() + logits.shape[1] + labels[0, 3]

    def in_order(logits, labels):
        return float((logits * torch.arange(len(logits))).sum())

    metrics = {"f": first_rows, "a": accuracy}
    metrics["w"] = WholeSet(in_order, keep=lambda logits, labels: (logits[:, 2, 7], labels[:, 2]))
    batches = batches_of(rows_of("causal", MANY), 12)
    found, expected, seen = both(parts.llama(), lambda own: own.run(batches), metrics=metrics)
    assert found == pytest.approx(expected, rel=1e-4)
    assert seen.positions < 0.7 * 72 * 60


def test_a_contrastive_loss_is_that_of_the_loaders_batches():
    batches = batches_of(rows_of("all", MANY), 24, parts.pairs)
    found, expected, seen = both(
        parts.Towers(), lambda own: own.run(batches), parts.in_batch_negatives
    )
    assert found == pytest.approx(expected, rel=1e-5)
    assert seen.positions < 0.7 * 72 * 69


def test_a_function_of_the_whole_batch_that_reads_the_padding_keeps_it():
    def rmse(output, labels):
        return F.mse_loss(output.logits[..., 0], labels.clamp(min=0) / 40).sqrt()

    model, batch = parts.bert(hf.BertForTokenClassification), padded(rows_of("tags"))
    torch.nn.init.constant_(model.classifier.bias, 1)
    found, expected, _ = both(model, lambda own: own.run([batch, batch]), rmse)
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_mean_times_the_batchs_size_is_joined_as_a_mean():
    def compute_loss(model, batch):
        return model(**batch).loss * len(batch["labels"])

    model, batches = parts.llama(), batches_of(rows_of("causal", MANY), 12)
    plain, trimming = (ppx.Handler(compute_loss=compute_loss, trim=trim) for trim in (False, True))
    expected, seen = ppx.Evaluator(plain, model).run(batches), parts.Seen(model)
    assert ppx.Evaluator(trimming, model).run(batches) == pytest.approx(expected, rel=1e-5)
    assert seen.positions < 72 * 60


def test_a_listener_sees_the_whole_batch_and_its_edit_counts():
    class Listener(ppx.Extension):
        def before_test_iter(self, manager):
            manager.batch["input_ids"] = manager.batch["input_ids"].clamp(max=9)

        def after_test_iter(self, manager):
            output, target, loss = manager.outputs
            found.append((output.logits[target != -100], loss))

    runs = []
    for trim in (False, True):
        model, handler, found = parts.llama(), ppx.Handler(trim=trim), []
        options = {"evaluator": ppx.Evaluator(handler, model), "extensions": [Listener()]}
        trainer = parts.trainer_of(model, handler, 1, **options)
        trainer.run(*(batches_of(rows_of("causal")) for _ in range(2)))
        runs.append([*found, trainer.manager.observation["val/loss"]])
    torch.testing.assert_close(*runs, atol=1e-5, rtol=1e-4)


def test_rows_whose_given_count_is_0_still_have_their_outputs():
    rows = rows_of("causal", MANY)
    for row in [*rows[:12], *rows[13::12]]:  # The first batch, and the longest row of the others.
        row["labels"] = [-100] * len(row["labels"])

    def run(trim):
        metric = WholeSet(lambda first, _: first.sum(), keep=lambda logits, y: (logits[:, 0], y))
        handler = ppx.Handler(count=lambda batch: (batch["labels"] != -100).sum(), trim=trim)
        evaluator = ppx.Evaluator(handler, parts.llama(), metrics={"first": metric})
        return evaluator.run(batches_of(rows, 12))

    assert run(True) == pytest.approx(run(False), rel=1e-4)


def test_a_model_that_mixes_its_padding_in_keeps_it(capsys):
    batches = [list(batch.values()) for batch in batches_of(rows_of("class", MANY), 12)]

    def call(evaluator):
        return evaluator.run(batches), evaluator.predict(batches)

    found, expected, _ = both(parts.Pooled("mean"), call, F.cross_entropy)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert "keeps the padding" in capsys.readouterr().err


@pytest.mark.parametrize("classes", [2, 14, 60])
def test_predictions_keep_their_order_and_their_classes(classes):
    model = parts.bert(hf.BertForSequenceClassification, num_labels=classes)
    loader = DataLoader(rows_of("class", MANY), 12, shuffle=True, collate_fn=padded)
    found, expected, seen = both(model, lambda own: own.predict(loader).logits, max_tokens=100)
    torch.testing.assert_close(found, expected)
    assert max(shape.numel() for shape in seen.shapes) <= 100


@pytest.mark.parametrize("side", ["left", "right"])
def test_predictions_for_each_token_are_padded_as_their_batch_was(side):
    rows = rows_of("causal", MANY)
    batches = batches_of(rows, 12, functools.partial(padded, side=side))
    found, expected, seen = both(parts.llama(), lambda own: own.predict(batches).logits)
    is_token = padded(rows, side)["attention_mask"] == 1
    torch.testing.assert_close(found[is_token], expected[is_token])
    assert seen.positions < 0.7 * 72 * 60


def test_without_a_mask_no_output_is_taken_for_padding():
    batch = padded(rows_of("masked", MANY))
    del batch["attention_mask"]
    found, expected, _ = both(parts.llama(), lambda own: own.predict([batch]).logits)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("make", "task", "side"), [(parts.bert, "masked", "right"), (parts.gpt2, "causal", "left")]
)
def test_an_untrained_model_in_bfloat16_is_scored_at_the_right_positions(make, task, side):
    model = make().bfloat16().eval()
    batches = batches_of(rows_of(task, MANY), 12, functools.partial(padded, side=side))
    for batch in batches:  # The model's own guesses become the labels.
        guesses = model(**batch).logits.argmax(-1).roll(int(task == "causal"), 1)
        batch["labels"] = guesses.where(batch["labels"] != -100, -100)
    found, _, seen = both(model, lambda own: own.run(batches), metrics={"a": accuracy})
    assert found["val/a"] > 0.95
    assert sum(seen.logits) < sum(MANY)


def test_the_likeliest_position_of_an_answer_does_not_move_into_the_padding():
    model, batch = parts.bert(hf.BertForQuestionAnswering), padded(rows_of("class"))
    torch.nn.init.constant_(model.qa_outputs.bias, -3)
    del batch["labels"]
    found, expected, _ = both(model, lambda own: own.predict([batch]).start_logits.argmax(1))
    assert found.tolist() == expected.tolist()


def test_a_source_and_a_target_of_one_length_are_told_apart():
    rows = rows_of("all", [5, 8, 9, 50, 20, 30])
    rows[3]["labels"] = rows[3]["labels"][:44]
    batch = padded(rows)
    found, expected, _ = both(parts.t5(), lambda own: own.predict([batch]).logits)
    torch.testing.assert_close(*(own[batch["labels"] != -100] for own in (found, expected)))
