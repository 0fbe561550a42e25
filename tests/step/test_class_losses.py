"""With no `count`, a padded or weighted cross-entropy still gives what one joined batch gives."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.support import assert_same, read_log, seed

WEIGHT = torch.tensor([0.2, 1.0, 7.0])
METRICS = {"accuracy": ppx.metrics.accuracy, "top2": ppx.metrics.top_k(2)}
LOSSES = {
    "function": (F.cross_entropy, -100),
    "nll": (F.nll_loss, -100),
    "partial": (partial(F.cross_entropy, weight=WEIGHT, ignore_index=0, label_smoothing=0.1), 0),
    "weights": (nn.CrossEntropyLoss(WEIGHT), -100),
    "void": (nn.CrossEntropyLoss(ignore_index=255), 255),
}


def padded(sizes, ignored, dense):
    """Return a model, and batches of (samples, how many of their targets are scored)."""
    seed()
    batches = []
    for size, valid in sizes:
        target = torch.randint(1, 3, (size, 5) if dense else (size,))
        target.view(-1)[valid:] = ignored
        batches.append((torch.randn((size, 4, 5) if dense else (size, 4)), target))
    return (nn.Conv1d(4, 3, 1) if dense else nn.Linear(4, 3)), batches


def train(handler, model, batches, *extensions, lr=0.0):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    options = {"max_epochs": 1, "extensions": [ext.LogReport(), *extensions]}
    ppx.Trainer(handler, models=model, optimizers=optimizer, **options).run(batches)
    return read_log()[0]


def share_right(scores, target, ignored, k=1):
    hits = (scores.topk(k, 1).indices == target.unsqueeze(1)).any(1)
    return hits[target != ignored].double().mean().item()


@pytest.mark.parametrize("name", LOSSES)
@settings(max_examples=12)
@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(0, 30)), min_size=2, max_size=4).filter(
        lambda sizes: any(valid for _, valid in sizes)
    ),
    st.booleans(),
)
def test_means_and_gradients_are_those_of_the_joined_batch(name, sizes, dense):
    loss_fn, ignored = LOSSES[name]
    model, batches = padded(sizes, ignored, dense)
    inputs, target = map(torch.cat, zip(*batches, strict=True))
    scores = model(inputs)
    loss = loss_fn(scores, target)
    gradient = torch.autograd.grad(loss, model.weight)[0]
    right = [share_right(scores, target, ignored, k) for k in (1, 2)]

    found = ppx.Evaluator(ppx.Handler(loss_fn), model, metrics=METRICS).run(batches)
    assert list(found.values()) == pytest.approx([loss.item(), *right], abs=1e-5)
    row = train(ppx.Handler(loss_fn), model, batches, ext.BatchMetrics(METRICS))
    found = [row[f"train/{key}"] for key in ("loss", *METRICS)]
    assert found == pytest.approx([loss.item(), *right], abs=1e-5)
    row = train(ppx.Handler(loss_fn, accumulate=4), model, batches)
    assert row["train/loss"] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(model.weight.grad, gradient)


@pytest.mark.parametrize(
    "loss_fn",
    [
        *(nn.MSELoss(), nn.L1Loss(reduction="sum"), nn.KLDivLoss(reduction="batchmean")),
        *(F.cross_entropy, F.huber_loss, nn.BCEWithLogitsLoss(WEIGHT)),
        partial(F.binary_cross_entropy_with_logits, weight=WEIGHT),
    ],
)
def test_torchs_other_losses_are_means_over_their_elements_or_rows(loss_fn):
    model = nn.Linear(4, 3)
    batches = [(torch.randn(size, 4), torch.rand(size, 3).softmax(1)) for size in (5, 1, 2)]
    inputs, target = map(torch.cat, zip(*batches, strict=True))
    loss = loss_fn(model(inputs), target)
    row = train(ppx.Handler(loss_fn, accumulate=3), model, batches)
    assert row["train/loss"] == pytest.approx(loss.item())
    torch.testing.assert_close(model.weight.grad, torch.autograd.grad(loss, model.weight)[0])


def test_without_accumulation_the_weights_are_those_of_a_loop_by_hand():
    model, batches = padded([(4, 3), (4, 0), (2, 10)], -100, dense=True)
    twin = copy.deepcopy(model)
    train(ppx.Handler(F.cross_entropy), model, batches, ext.NonFiniteGuard(), lr=0.1)
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1, momentum=0.9)
    for inputs, target in batches:
        optimizer.zero_grad()
        F.cross_entropy(twin(inputs), target).backward()
        optimizer.step()
    assert_same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("accumulate", [1, 2])
def test_all_else_is_still_counted_in_samples(accumulate):
    model, batches = padded([(1, 5), (3, 1)], -100, dense=True)
    model.register_forward_hook(lambda _, __, output: ppx.report({"size": len(output)}))
    throughput = ext.Throughput(warmup=0)
    seen = []

    def look(manager):
        rate, seconds = manager.observation["throughput"]
        seen.append(rate * seconds)

    handler = ppx.Handler(F.cross_entropy, accumulate=accumulate)
    assert train(handler, model, batches, throughput, look)["size"] == 2.5
    assert sum(seen) == pytest.approx(4)
    metrics = {"own": lambda output, target: len(output)}
    assert ppx.Evaluator(handler, model, metrics=metrics).run(batches)["val/own"] == 2.5


def test_a_count_of_your_own_decides():
    model, batches = padded([(1, 5), (3, 1)], -100, dense=True)
    handler = ppx.Handler(F.cross_entropy, count=lambda batch: 1)
    mean = sum(F.cross_entropy(model(x), y).item() for x, y in batches) / 2
    assert ppx.Evaluator(handler, model).run(batches)["val/loss"] == pytest.approx(mean)
    assert train(handler, model, batches)["train/loss"] == pytest.approx(mean)


def test_class_weights_may_change_during_a_run():
    loss_fn, counts = nn.CrossEntropyLoss(torch.ones(3)), []
    changes = [lambda: loss_fn.weight.mul_(2), lambda: setattr(loss_fn, "weight", WEIGHT), list]

    def reweigh(manager):
        counts.append(manager.counts["train/loss"])
        changes.pop(0)()

    batch = torch.ones(2, 4), torch.tensor([1, 2])
    train(ppx.Handler(loss_fn), nn.Linear(4, 3), [batch] * 3, reweigh)
    assert counts == [2, 4, 8]


def tiny(kind):
    import transformers as hf

    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    seed()
    if kind == "causal":
        return hf.GPT2LMHeadModel(
            hf.GPT2Config(
                bos_token_id=0,
                eos_token_id=0,
                **sizes,
                **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
            )
        )
    if kind == "masked":
        return hf.BertForMaskedLM(
            hf.BertConfig(
                intermediate_size=8,
                hidden_dropout_prob=0.0,
                attention_probs_dropout_prob=0.0,
                **sizes,
            )
        )
    config = hf.T5Config(
        d_ff=8, dropout_rate=0.0, d_kv=8, num_decoder_layers=1, decoder_start_token_id=0, **sizes
    )
    return hf.T5ForConditionalGeneration(config)


@pytest.mark.xdist_group("transformers")
def test_a_decoder_that_does_not_shift_its_labels_is_measured_as_it_stands():
    import transformers as hf

    sizes = {"decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 8}
    model = hf.BartForCausalLM(hf.BartConfig(vocab_size=9, d_model=8, **sizes)).eval()
    tokens = torch.arange(8).reshape(2, 4)
    batch = {"input_ids": tokens, "labels": model(tokens).logits.argmax(2)}
    evaluator = ppx.Evaluator(ppx.Handler(), model, metrics=METRICS)
    assert evaluator.run([batch])["val/accuracy"] == 1


@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize("kind", ["causal", "masked", "sequence to sequence"])
def test_hugging_face_models_are_weighted_by_the_tokens_that_they_predict(kind):
    model, tokens = tiny(kind).eval(), torch.randint(9, (5, 12))
    labels = tokens.masked_fill(torch.arange(12) >= torch.tensor([[2], [3], [12], [11], [7]]), -100)
    whole = model(input_ids=tokens, labels=labels)
    scores, wanted = whole.logits.transpose(1, 2), labels
    if kind == "causal":
        scores, wanted = scores[..., :-1], labels[:, 1:]
    batches = [{"input_ids": tokens[p], "labels": labels[p]} for p in (slice(2), slice(2, 5))]
    metrics = {"perplexity": ppx.metrics.perplexity, "accuracy": ppx.metrics.accuracy}
    assert ppx.Evaluator(ppx.Handler(), model, metrics=metrics).run(batches) == pytest.approx(
        {
            "val/loss": whole.loss.item(),
            "val/perplexity": whole.loss.exp().item(),
            "val/accuracy": share_right(scores, wanted, -100),
        },
        rel=1e-5,
    )
    embedding = model.get_input_embeddings().weight
    gradient = torch.autograd.grad(whole.loss, embedding)[0]
    train(ppx.Handler(accumulate=2), model, batches)
    torch.testing.assert_close(embedding.grad, gradient)


def test_batch_metrics_follow_the_class_that_a_loss_leaves_out_now():
    model, batches = padded([(6, 6)] * 4, -100, dense=False)
    loss, hits = nn.CrossEntropyLoss(ignore_index=1), []

    def switch(manager):
        loss.ignore_index = 3 - loss.ignore_index

    for ignored, (inputs, target) in zip([1, 2, 1, 2], batches, strict=True):
        hits += (model(inputs).argmax(1) == target)[target != ignored].tolist()
    row = train(ppx.Handler(loss), model, batches, ext.BatchMetrics(METRICS), switch)
    assert row["train/accuracy"] == pytest.approx(sum(hits) / len(hits))


def test_a_compiled_loss_of_ones_own_is_not_taken_for_one_of_torchs():
    class Shifted(nn.Module):
        def forward(self, output, target):
            return F.cross_entropy(output[..., :-1], target[..., 1:])

    model, batches = padded([(2, 10), (2, 3), (2, 7)], -100, dense=True)
    inputs, target = map(torch.cat, zip(*batches, strict=True))
    handler = ppx.Handler(torch.compile(Shifted(), backend="eager"))
    found = ppx.Evaluator(handler, model).run(batches)["val/loss"]
    assert found == pytest.approx(Shifted()(model(inputs), target).item())
