"""Tiny models of real architectures, padded batches for them, and the plain loop as the oracle."""

import random

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import ppx_hooks as ppx

WORDS = 40
LENGTHS = [5, 60, 9, 14, 7, 33, 11, 6, 52, 8, 12, 21]
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 32, "pad_token_id": 0}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def llama(kind=hf.LlamaForCausalLM, **options):
    torch.manual_seed(0)
    return kind(kind.config_class(**SIZES, num_key_value_heads=2, **options))


def gpt2(dropout=0.0):
    torch.manual_seed(0)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    ends = {"bos_token_id": 1, "eos_token_id": 1}
    config = hf.GPT2Config(vocab_size=WORDS, n_embd=16, n_layer=1, n_head=2, **dropouts, **ends)
    return hf.GPT2LMHeadModel(config)


def bert(kind=hf.BertForMaskedLM, **options):
    torch.manual_seed(0)
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return kind(hf.BertConfig(**SIZES, **dropouts, **options))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=WORDS, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


class Pooled(nn.Module):
    """A classifier of (ids, mask). `mixes` names a way in which it lets the padding count."""

    def __init__(self, mixes=None):
        super().__init__()
        torch.manual_seed(0)
        self.mixes, self.embed, self.head = mixes, nn.Embedding(WORDS, 8), nn.Linear(8, 3)
        self.norm = nn.BatchNorm1d(8) if mixes == "batch norm" else nn.Identity()
        if mixes == "behind zeros":
            nn.init.zeros_(self.head.weight)

    def forward(self, input_ids, attention_mask):
        hidden = self.norm(self.embed(input_ids).transpose(1, 2)).transpose(1, 2)
        if self.mixes in ("mean", "behind zeros") or (self.mixes == "training" and self.training):
            return self.head(hidden.mean(1))
        mask = attention_mask[..., None]
        return self.head((hidden * mask).sum(1) / mask.sum(1))


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Pooled()

    def forward(self, query, document):
        return self.encoder(**query), self.encoder(**document)


def in_batch_negatives(embeddings, target):
    queries, documents = embeddings
    return F.cross_entropy(5 * queries @ documents.T, torch.arange(len(queries)))


def rows_of(task, lengths=LENGTHS, seed=0):
    draw, rows = random.Random(seed), []
    for length in lengths:
        ids, other = ([draw.randrange(2, WORDS) for _ in range(n)] for n in (length, length // 3))
        labels = {
            "causal": [-100] * (length // 2) + ids[length // 2 :],
            "all": ids,
            "masked": [token if n % 4 == 1 else -100 for n, token in enumerate(ids)],
            "tags": [token % 2 for token in ids],
            "class": draw.randrange(2),
            "translation": [*other, 1],
        }[task]
        rows.append({"input_ids": ids, "attention_mask": [1] * length, "labels": labels})
    return rows


def padded(rows, side="right"):
    batch = {}
    for key in rows[0]:
        column = [torch.tensor(row[key]) for row in rows]
        fill = -100 if key == "labels" else 0
        batch[key] = (
            pad_sequence(column, True, fill, side) if column[0].ndim else torch.stack(column)
        )
    return batch


def batches_of(rows, size=6, collate=padded):
    return [collate(rows[start : start + size]) for start in range(0, len(rows), size)]


def pairs(rows):
    def side(own):
        return padded([{key: row[key] for key in ("input_ids", "attention_mask")} for row in own])

    short = [{key: value[:9] for key, value in row.items()} for row in rows]
    return {"query": side(short), "document": side(rows)}, torch.zeros(len(rows))


class Seen:
    """The shapes that a model embeds, and the rows of logits that it makes."""

    def __init__(self, model):
        self.shapes, self.logits = [], []
        embedding = next(part for part in model.modules() if isinstance(part, nn.Embedding))
        head = [part for part in model.modules() if isinstance(part, nn.Linear)][-1]
        embedding.register_forward_hook(lambda _, ids, out: self.shapes.append(ids[0].shape))
        head.register_forward_hook(lambda _, ins, out: self.logits.append(out[..., 0].numel()))

    def clear(self):
        self.shapes.clear()
        self.logits.clear()

    @property
    def positions(self):
        return sum(shape.numel() for shape in self.shapes)


def trainer_of(model, handler, epochs=2, **options):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)
    return ppx.Trainer(handler, models=model, optimizers=optimizer, max_epochs=epochs, **options)


def trained(model, batches, *extensions, loss_fn=None, **options):
    """Make two updates of all the batches. Return what the model saw in the second."""
    seen = Seen(model)

    def clear(manager):
        if manager.iteration == 1:
            seen.clear()

    clear.reads_outputs = False
    handler = ppx.Handler(loss_fn, accumulate=len(batches), **options)
    trainer_of(model, handler, extensions=[clear, *extensions]).run(batches)
    return seen


def by_hand(model, batch, loss_of=lambda model, batch: model(**batch).loss):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model.train(), batch).backward()
        optimizer.step()
    return model


def assert_alike(model, other, tolerance=2e-5):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), atol=tolerance, rtol=1e-4)
