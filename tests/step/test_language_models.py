"""Models of Hugging Face are weighted by the tokens that they score, however they are held."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx
from ppx_hooks import extensions as ext
from tests.step.language import SAMPLES, encoder_decoder, fine_tune, fine_tune_by_hand, gpt2, pad
from tests.step.test_counts import assert_joined, train

pytestmark = pytest.mark.xdist_group("transformers")
PARTS = [SAMPLES[:1], SAMPLES[1:4], SAMPLES[4:6], SAMPLES[6:8]]


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **batch):
        output = self.inner(**batch)
        return {"loss": output.loss * 1, "logits": output.logits}


def with_shifted_labels(samples):
    batch = pad(samples)
    shifted = F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    return batch | {"shift_labels": shifted.masked_fill(shifted % 3 == 0, -100)}


def to_one_length(samples):
    """A second length would be compiled again, which takes seconds."""
    return {key: rows[:-1] for key, rows in pad([*samples, max(SAMPLES, key=len)]).items()}


def checkpointed():
    model = gpt2()
    model.gradient_checkpointing_enable()
    return model


@pytest.mark.parametrize(
    ("make_model", "collate"),
    [
        (lambda: Holder(gpt2()), pad),
        (gpt2, with_shifted_labels),
        (checkpointed, pad),
        (encoder_decoder, pad),
        (lambda: torch.compile(gpt2(), backend="eager"), to_one_length),
    ],
    ids=["in a module", "shift_labels", "checkpointed", "encoder and decoder", "compiled"],
)
def test_the_gradient_and_the_mean_are_those_of_the_joined_batch(make_model, collate):
    model = make_model()
    loss = getattr(model, "_orig_mod", model)(**collate(SAMPLES[:8]))["loss"]
    gradients = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    batches = [collate(SAMPLES[n : n + 2]) for n in range(0, 8, 2)]
    assert_joined(ppx.Handler(accumulate=4), model, batches, (loss.item(), list(gradients)))


@pytest.mark.parametrize("has_mask", [False, True])
def test_the_router_of_a_mixture_of_experts_gets_no_more_than_its_gradient(has_mask, capsys):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 11}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "num_local_experts": 4}
    config = hf.MixtralConfig(**sizes, output_router_logits=True, router_aux_loss_coef=10.0)
    model, calls, tokens = hf.MixtralForCausalLM(config), [], torch.randint(11, (4, 2, 16))
    mask = {"attention_mask": torch.ones(2, 16)} if has_mask else {}
    batches = [{"input_ids": rows, "labels": rows, **mask} for rows in tokens]
    loss = sum(model(**batch).loss for batch in batches) / 4
    expected = list(torch.autograd.grad(loss, list(model.parameters())))
    model.register_forward_hook(lambda *_: calls.append(1))
    forget = ppx.make_extension()(lambda run: run.iteration == 1 and calls.clear())
    row = train(ppx.Handler(accumulate=4), model, batches, forget)
    assert row["train/loss"] == pytest.approx(loss.item()) and len(calls) == 4
    torch.testing.assert_close([p.grad for p in model.parameters()], expected)
    assert "function of the whole batch" in capsys.readouterr().err


def next_token_accuracy(model):
    batch = pad(SAMPLES[:8])
    guesses, wanted = model(**batch)["logits"].argmax(2)[:, :-1], batch["labels"][:, 1:]
    return (guesses == wanted)[wanted != -100].double().mean().item()


def own_shift(output, labels):
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("form", ["in a module", "own loss", "own count"])
def test_accuracy_measures_the_targets_that_the_loss_scored(form):
    model, batches = gpt2(), list(map(pad, PARTS))
    expected, metrics = next_token_accuracy(model), {"accuracy": ppx.metrics.accuracy}
    model = Holder(model) if form == "in a module" else model
    count = len if form == "own count" else None
    handler = ppx.Handler(own_shift if form == "own loss" else None, accumulate=4, count=count)
    found = ppx.Evaluator(handler, model, metrics=metrics).run(batches)
    assert 0 < found["val/accuracy"] == pytest.approx(expected)
    for mode in (None, "eval"):
        row = train(handler, model, batches, ext.BatchMetrics(metrics, mode=mode), epochs=1)
        assert row["train/accuracy"] == pytest.approx(expected)


def test_metric_functions_and_objects_both_get_the_logits():
    class Rows:
        def reset(self):
            self.seen = []

        def update(self, output, target):
            self.seen.append(output)

        def compute(self):
            return len(self.seen)

    model, batch, seen, rows = gpt2(), pad(SAMPLES[:2]), [], Rows()
    metrics = {"function": lambda output, target: seen.append(output) or 0, "object": rows}
    ppx.Evaluator(ppx.Handler(), model, metrics=metrics).run([batch])
    output = model(**batch)
    torch.testing.assert_close([*seen, *rows.seen], [output.logits] * 2)
    torch.testing.assert_close(seen[0].loss, output.loss)  # The other fields are attributes.


def test_a_lora_fine_tune_matches_a_hand_written_loop():
    found = fine_tune(gpt2(), SAMPLES, 4, "result")
    torch.testing.assert_close(found, fine_tune_by_hand(gpt2(), SAMPLES, 4), rtol=1e-4, atol=1e-6)
