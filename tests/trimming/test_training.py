"""Trimming makes the update of the plain loop, from fewer positions, or stays off and says why."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import DataLoader

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.step.compiling import only_tracing
from tests.support import (
    Killed,
    assert_freed,
    assert_same,
    kill_at,
    make_loader,
    make_trainer,
    weights,
)
from tests.trimming import parts
from tests.trimming.parts import (
    LENGTHS,
    assert_alike,
    batches_of,
    by_hand,
    padded,
    rows_of,
    trained,
)

TOKENS, PADDED = sum(LENGTHS), 6 * (60 + 52)
left_padded = functools.partial(padded, side="left")


def lora():
    return get_peft_model(parts.llama(), LoraConfig(target_modules="all-linear"))


def checkpointed():
    model = parts.llama(use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


def capped():
    return parts.llama(hf.Gemma2ForCausalLM, head_dim=8, final_logit_softcapping=0.2)


def labels_in(rows):
    return sum(label != -100 for row in rows for label in row["labels"])


@pytest.mark.parametrize(
    ("make", "task", "collate"),
    [
        (parts.gpt2, "causal", padded),
        (lora, "causal", padded),
        (checkpointed, "causal", padded),
        (capped, "causal", padded),
        (parts.llama, "causal", left_padded),
        (
            parts.llama,
            "causal",
            lambda rows: padded([{**row} for row in rows]) | {"attention_mask": None},
        ),
        (parts.bert, "masked", padded),
        (functools.partial(parts.bert, hf.BertForSequenceClassification), "class", padded),
        (functools.partial(parts.bert, hf.BertForTokenClassification), "tags", padded),
        (functools.partial(parts.llama, hf.LlamaForSequenceClassification), "class", padded),
        (parts.t5, "translation", padded),
    ],
)
def test_the_update_is_that_of_the_padded_batch(make, task, collate, capsys):
    model, rows = make(), rows_of(task)
    seen = trained(model, batches_of(rows, 6, collate), trim=True)
    assert_alike(model, by_hand(make(), collate(rows)))
    assert seen.positions < 0.7 * PADDED
    if task in ("causal", "masked"):
        assert sum(seen.logits) == labels_in(rows) + len(seen.logits)
    assert "trim" not in capsys.readouterr().err
    assert len([hook for part in model.modules() for hook in part._forward_pre_hooks]) == 0


def test_a_loss_function_gets_labels_that_match_the_logits():
    def loss_fn(output, labels):
        return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    model, rows = parts.llama(), rows_of("causal")
    seen = trained(model, batches_of(rows), loss_fn=loss_fn, trim=True)
    assert_alike(model, by_hand(parts.llama(), padded(rows)))
    assert sum(seen.logits) == labels_in(rows) + len(seen.logits)


def test_a_tuple_of_ids_mask_and_class_is_trimmed():
    model, rows = parts.Pooled(), rows_of("class")
    batches = [list(batch.values()) for batch in batches_of(rows)]
    assert trained(model, batches, loss_fn=F.cross_entropy, trim=True).positions < 0.7 * PADDED
    expected = by_hand(
        parts.Pooled(), list(padded(rows).values()), lambda m, b: F.cross_entropy(m(*b[:2]), b[2])
    )
    assert_alike(model, expected)


def test_a_contrastive_loss_still_sees_the_whole_batch():
    model, batch = parts.Towers(), parts.pairs(rows_of("all", LENGTHS * 2))
    seen = trained(model, [batch], loss_fn=parts.in_batch_negatives, trim=True, max_tokens=150)
    assert max(shape.numel() for shape in seen.shapes) <= 150
    assert_alike(
        model,
        by_hand(parts.Towers(), batch, lambda m, b: parts.in_batch_negatives(m(**b[0]), b[1])),
    )


def test_a_contrastive_loss_that_cannot_be_joined_gets_the_loaders_batches(capsys):
    batches = [(parts.pairs(rows_of("all", seed=n))[0], task) for n, task in enumerate("ab")]
    model, plain = parts.Towers(), parts.Towers()
    trained(plain, batches, loss_fn=parts.in_batch_negatives)
    trained(model, batches, loss_fn=parts.in_batch_negatives, max_tokens=150)
    assert_alike(model, plain)
    assert capsys.readouterr().err.count("trim keeps the loader's batches") == 1


class OwnLoss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.inner, self.loss = parts.llama(), loss

    def forward(self, labels, **inputs):
        output = self.inner(**inputs, labels=labels)
        return self.loss(output, labels)


def z_loss_everywhere(output, labels):
    return output.loss + 1e-4 * output.logits.logsumexp(-1).square().mean()


def mean_of_rows(output, labels):
    each = F.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return (each.sum(1) / (labels[:, 1:] != -100).sum(1)).mean()


class Contrastive(parts.Towers):
    def forward(self, sides, target):
        return parts.in_batch_negatives(super().forward(**sides), target)


CLASSES = [list(batch.values()) for batch in batches_of(rows_of("class"))]
CAUSAL = batches_of(rows_of("causal"))


@pytest.mark.parametrize(
    ("make", "batches", "lines"),
    [
        (parts.gpt2, batches_of(rows_of("causal"), 6, left_padded), ["keeps the padding"]),
        (lambda: parts.Pooled("mean"), CLASSES, ["keeps the padding"]),
        (lambda: parts.Pooled("behind zeros"), CLASSES, ["the gradient then changes"]),
        (lambda: parts.Pooled("training"), CLASSES, ["keeps the padding"]),
        (lambda: parts.Pooled("batch norm"), CLASSES, ["keeps the loader's batches"]),
        (lambda: OwnLoss(z_loss_everywhere), CAUSAL, ["keeps the padding", "all logits"]),
        (lambda: OwnLoss(mean_of_rows), CAUSAL, ["all logits"]),
        (Contrastive, [parts.pairs(rows_of("all"))], ["keeps the loader's batches"]),
    ],
)
def test_what_would_change_the_update_stays_off(make, batches, lines, capsys):
    model, plain = make(), make()
    loss_fn = F.cross_entropy if batches is CLASSES else None
    trained(plain, batches, loss_fn=loss_fn)
    capsys.readouterr()
    trained(model, batches, loss_fn=loss_fn, trim=True)
    assert_alike(model, plain)
    said = [line for line in capsys.readouterr().err.splitlines() if "trim " in line]
    assert len(said) == len(lines)
    assert all(part in line for part, line in zip(lines, said, strict=True))


def test_the_head_is_trimmed_even_where_the_padding_must_stay():
    rows = rows_of("causal")
    seen = trained(parts.gpt2(), batches_of(rows, 6, left_padded), trim=True)
    assert (seen.positions, sum(seen.logits)) == (PADDED, labels_in(rows) + 2)


@pytest.mark.parametrize("lengths", [LENGTHS, [30] * 12])
def test_no_pass_exceeds_max_tokens(lengths):
    model, rows = parts.llama(), rows_of("causal", lengths)
    everything = parts.Seen(model)
    trained(model, batches_of(rows), max_tokens=64)
    assert max(shape.numel() for shape in everything.shapes) <= 64
    assert_alike(model, by_hand(parts.llama(), padded(rows)))


def test_a_row_that_is_too_long_goes_alone(capsys):
    model, rows = parts.llama(), rows_of("causal")
    seen = trained(model, batches_of(rows), max_tokens=40)
    assert sorted(tuple(s) for s in seen.shapes if s.numel() > 40) == [(1, 52), (1, 60)]
    assert capsys.readouterr().err.count("longer than max_tokens=40") == 1


def test_a_row_that_is_too_long_with_the_padding_that_stays_is_named(capsys):
    trained(parts.gpt2(), batches_of(rows_of("causal"), 6, left_padded), max_tokens=55)
    assert capsys.readouterr().err.count("longer than max_tokens=55") == 1


@pytest.mark.parametrize("size", [1, 2])
def test_the_checks_of_small_batches_stay_within_max_tokens(size):
    everything = parts.Seen(model := parts.llama())
    trained(model, batches_of(rows_of("causal", [60, 64]), size), max_tokens=64)
    assert max(shape.numel() for shape in everything.shapes) <= 64


def test_steps_that_take_whole_batches_say_that_max_tokens_is_not_kept(capsys):
    class Own(ppx.Handler):
        def train_step(self, manager, batch):
            self.backward(model(**batch).loss)
            self.step("main")

        def eval_step(self, models, batch):
            return super().eval_step(models, batch)

    model, batches, handler = parts.llama(), batches_of(rows_of("causal")), Own(max_tokens=64)
    parts.trainer_of(model, handler, epochs=1).run(batches)
    ppx.Evaluator(handler, models=model).run(batches)
    assert capsys.readouterr().err.count("max_tokens is not kept in") == 2


def test_rows_of_one_length_go_as_the_loader_made_them():
    batches, model, plain = batches_of(rows_of("all", [9] * 12)), parts.gpt2(0.1), parts.gpt2(0.1)
    for each, trim in ((model, True), (plain, False)):
        torch.manual_seed(1)
        trained(each, batches, trim=trim)
    assert_same(model.state_dict(), plain.state_dict())


def test_rows_without_labels_count_for_nothing():
    model, rows = parts.llama(), rows_of("causal")
    for row in (rows[0], rows[1], rows[7]):
        row["labels"] = [-100] * len(row["labels"])
    trained(model, batches_of(rows), trim=True)
    assert_alike(model, by_hand(parts.llama(), padded(rows)))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_trimmed_too(precision):
    model, rows = parts.llama(), rows_of("causal")
    seen = trained(model, batches_of(rows), trim=True, precision=precision)
    assert sum(seen.logits) == labels_in(rows) + len(seen.logits)
    assert_alike(model, by_hand(parts.llama(), padded(rows)), 0.01)


def test_weights_in_bfloat16_are_checked_to_their_own_precision():
    rows = rows_of("causal")
    assert trained(parts.gpt2().bfloat16(), batches_of(rows), trim=True).positions < 0.7 * PADDED
    batches = batches_of(rows, 6, left_padded)
    assert trained(parts.gpt2().bfloat16(), batches, trim=True).positions == PADDED


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_check_does_not_keep_the_model_alive(dtype):
    def train():
        model = parts.llama().to(dtype)
        assert trained(model, batches_of(rows_of("causal")), trim=True).positions < PADDED
        return model

    assert_freed(train)


def test_an_extension_that_reads_the_outputs_gets_those_of_its_batch(capsys):
    def run(trim):
        found = []

        def look(manager):
            output, target, _ = manager.outputs
            assert_same(target, manager.batch["labels"])
            found.append(output.logits[manager.batch["attention_mask"] == 1])

        seen = trained(parts.llama(), batches_of(rows_of("causal")), look, trim=trim)
        return found, seen

    found, seen = run(True)
    torch.testing.assert_close(found, run(False)[0])
    assert seen.positions < 0.7 * PADDED
    assert capsys.readouterr().err.count("look may read manager.outputs") == 1


def test_stock_extensions_leave_the_head_trimmed():
    names = "Checkpoint LineReport LogReport Memory ParameterStatistics PrintReport "
    names += "ProgressBar Recover TensorBoard NonFiniteGuard Throughput Timing Watchdog"
    rows = rows_of("causal")
    seen = trained(
        parts.llama(), batches_of(rows), *(getattr(ext, n)() for n in names.split()), trim=True
    )
    assert sum(seen.logits) == labels_in(rows) + len(seen.logits)


def test_a_logged_value_that_reads_all_logits_keeps_them(capsys):
    def compute_loss(model, batch):
        output = model(**batch)
        return {"loss": output.loss, "spread": output.logits.detach().std()}

    trained(parts.llama(), CAUSAL, compute_loss=compute_loss, trim=True)
    assert "the value 'train/spread' then changes" in capsys.readouterr().err


def test_reports_and_tokens_are_those_of_the_whole_update():
    def run(trim):
        log = ext.LogReport()
        metrics = ext.BatchMetrics({"accuracy": ppx.metrics.accuracy})
        trained(parts.llama(), batches_of(rows_of("causal")), metrics, log, trim=trim)
        return [{k: v for k, v in row.items() if k != "elapsed_time"} for row in log.log]

    assert run(True) == [pytest.approx(row, rel=1e-5) for row in run(False)]


def test_a_step_function_is_trimmed_through_update():
    def step(manager, batch):
        return {"loss": manager.trainer.handler.update("main", lambda own: model(**own).loss)}

    model, rows = parts.llama(), rows_of("causal")
    assert trained(model, batches_of(rows), step=step, trim=True).positions < 0.7 * PADDED
    assert_alike(model, by_hand(parts.llama(), padded(rows)))


def test_a_given_count_is_taken_of_each_piece():
    model, rows = parts.llama(), rows_of("causal")
    count = lambda batch: (batch["labels"][:, 1:] != -100).sum()  # noqa: E731
    assert trained(model, batches_of(rows), count=count, trim=True).positions < 0.7 * PADDED
    assert_alike(model, by_hand(parts.llama(), padded(rows)))


def test_a_resumed_run_ends_with_the_same_weights_and_checks_nothing_again():
    def run(out_dir, *extensions):
        model = parts.gpt2(dropout=0.2)
        seen = parts.Seen(model)
        for extension in extensions:
            extension.reads_outputs = False
        saving = ext.Checkpoint()
        handler = ppx.Handler(accumulate=2, trim=True)
        trainer = parts.trainer_of(
            model, handler, out_dir=out_dir, extensions=[saving, *extensions]
        )
        trainer.run(DataLoader(rows_of("causal", LENGTHS * 2), 6, shuffle=True, collate_fn=padded))
        return weights(trainer), seen.shapes

    expected, shapes = run("whole")
    with pytest.raises(Killed):
        run("killed", kill_at(3))
    found, later = run("killed")
    assert_same(found, expected)
    assert later == shapes[-len(later) :]
    assert sum(shape[0] for shape in later) == 24


def test_a_copy_made_during_the_run_computes_all_logits():
    model, copies = parts.llama(), []
    keep = lambda manager: copies.append(copy.deepcopy(model))  # noqa: E731
    keep.reads_outputs = False
    trained(model, CAUSAL, keep, trim=True)
    assert copies[0](**CAUSAL[0]).logits.shape[:2] == (6, 60)


def test_running_out_of_memory_lowers_the_bound():
    def allocate(module, inputs):
        if inputs[0].numel() > 70 and module.training:
            raise torch.OutOfMemoryError("out of memory")

    model, rows = parts.llama(), rows_of("causal", LENGTHS * 2)
    model.get_input_embeddings().register_forward_pre_hook(allocate)
    seen = trained(model, batches_of(rows, 12), ext.Recover(), ext.Checkpoint(), trim=True)
    assert seen.positions < 1.3 * 2 * TOKENS
    assert_alike(model, by_hand(parts.llama(), padded(rows)))


def test_a_run_without_it_is_told_once_of_much_padding(capsys):
    trained(parts.llama(), CAUSAL)
    assert capsys.readouterr().err.count("65% of the positions") == 1
    trained(parts.llama(), batches_of(rows_of("causal", [8, 9, 10, 7, 9, 8])))
    assert "padding" not in capsys.readouterr().err


def test_batches_without_tokens_are_left_alone(capsys):
    ends = []
    for trim in (True, False):
        trainer = make_trainer(ppx.Handler(F.cross_entropy, trim=trim))
        trainer.run(make_loader())
        ends.append(weights(trainer))
    assert_same(*ends)
    assert capsys.readouterr().err.count("finds no rows of tokens") == 1


@pytest.mark.parametrize(
    "options", [{"max_tokens": 0}, {"trim": "yes"}, {"max_tokens": 9, "trim": False}]
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        ppx.Handler(**options)


def test_padding_on_the_left_never_scores_a_label_that_its_batch_skips():
    batches = batches_of(rows_of("all", [5, 20, 9, 21, 7, 160]), 3, left_padded)
    model, plain = parts.llama(), parts.llama()
    assert trained(model, batches, trim=True).positions < 0.7 * trained(plain, batches).positions
    assert_alike(model, plain)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("has_mask", [False, True])
def test_in_bfloat16_even_a_slight_use_of_the_padding_keeps_it(has_mask, is_frozen, capsys):
    model, batches = parts.bert().bfloat16(), batches_of(rows_of("masked"))
    model.get_input_embeddings().requires_grad_(not is_frozen)
    for batch in () if has_mask else batches:
        del batch["attention_mask"]
    assert (trained(model, batches, trim=True).positions < PADDED) == has_mask
    assert ("a gradient in the padding" in capsys.readouterr().err) != has_mask


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_router_loss_keeps_the_loaders_batches_however_little_it_weighs(dtype, capsys):
    options = {"output_router_logits": True, "router_aux_loss_coef": 1e-4, "num_local_experts": 4}
    model, plain = (parts.llama(hf.MixtralForCausalLM, **options).to(dtype) for _ in range(2))
    seen = trained(model, CAUSAL, trim=True)
    assert seen.positions == trained(plain, CAUSAL).positions
    assert sum(seen.logits) == labels_in(rows_of("causal")) + 2
    seen.clear()
    ppx.Evaluator(ppx.Handler(trim=True), model).run(CAUSAL)
    assert seen.shapes[-2:] == [(6, 60), (6, 52)]
    assert capsys.readouterr().err.count("a term of the loss is a function of the whole") == 2


def test_a_reader_gets_its_batch_when_the_rows_are_split_with_their_padding():
    shapes, batches = [], batches_of(rows_of("causal"), 6, left_padded)

    def look(manager):
        shapes.append(manager.outputs.output.logits.shape[:2])

    trained(parts.gpt2(), batches, look, max_tokens=130)
    assert shapes == [(6, 52)] * 2


def test_the_check_leaves_the_state_of_a_loss_function_as_it_was():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(()))

        def forward(self, output, target):
            self.rows += len(target)
            return F.cross_entropy(output, target)

    loss_fn = Counting()
    assert trained(parts.Pooled(), CLASSES, loss_fn=loss_fn, trim=True).positions < 0.7 * PADDED
    assert loss_fn.rows == 2 * len(LENGTHS)


def test_compiled_passes_take_pieces_of_any_shape(monkeypatch):
    model, rows = parts.llama(use_cache=False), rows_of("causal")
    handler = ppx.Handler(accumulate=2, trim=True, compile=True)
    graphs = only_tracing(monkeypatch)
    parts.trainer_of(model, handler).run(batches_of(rows))
    assert_alike(model, by_hand(parts.llama(), padded(rows)))
    assert 0 < len(graphs) <= 2
    ((verdict,),) = (own.values() for own in handler.trimming.state_dict().values())
    assert (verdict["padding"], verdict["shift"]) == (True, 1)


def test_a_run_is_told_when_its_rows_cannot_show_whether_max_tokens_is_safe(capsys):
    def hinge(output, target):
        return (F.cross_entropy(output, target) - 9).relu()

    trained(parts.Pooled(), CLASSES, loss_fn=hinge, max_tokens=64)
    assert capsys.readouterr().err.count("max_tokens is not kept until") == 1


def test_a_model_whose_weights_are_all_trained_gets_fewer_passes():
    batches, adapted = batches_of(rows_of("causal", [5, 30, 55, 80, 105, 130])), parts.llama()
    adapted.requires_grad_(False).model.norm.requires_grad_()
    whole, few = (trained(model, batches, trim=True) for model in (parts.llama(), adapted))
    assert 1 < len(whole.shapes) < len(few.shapes)
