"""Trimming on an accelerator, which plans on the host."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import ppx_hooks as ppx
from tests.device import DEVICE, Waits
from tests.support import seed


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(30, 8), nn.Linear(8, 30)

    def forward(self, input_ids, attention_mask, labels):
        logits = self.head(self.embed(input_ids))
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return {"loss": loss, "logits": logits}


def batch_of(lengths):
    ids = pad_sequence([torch.randint(1, 30, (length,)) for length in lengths], True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.where(ids > 9, -100)}


def run(device, **options):
    seed()
    model, batches = Bigram(), [batch_of([900, 20, 30, 25, 40, 35]) for _ in range(4)]
    handler, sizes = ppx.Handler(**options), []
    model.embed.register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel()))
    sgd = torch.optim.SGD(model.parameters(), 0.5)
    settings = {"max_epochs": 1, "device": device, "out_dir": device}
    trainer = ppx.Trainer(handler, models=model, optimizers=sgd, **settings)
    watch = Waits()
    watch.reads_outputs = False
    waits = watch.between(trainer, 1, 3) if options else []
    trainer.run(batches)
    evaluator = ppx.Evaluator(handler, model, metrics={"accuracy": ppx.metrics.accuracy})
    logits = evaluator.predict(batches)["logits"][:, :20]
    return evaluator.run(batches), logits, sizes[-2:], waits


def test_after_its_check_trimming_does_not_wait_and_agrees_with_the_host():
    values, logits, sizes, waits = run(DEVICE, trim=True)
    expected, expected_logits, _, _ = run("cpu")
    assert values == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(logits, expected_logits, rtol=1e-4, atol=1e-4)
    assert (sizes, waits) == ([900, 5 * 40], [])
