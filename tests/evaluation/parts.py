"""Models, data and metrics that the tests in one process and those on ranks share."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

import ppx_hooks as ppx


def evaluator_of(model, **options):
    return ppx.Evaluator(ppx.Handler(F.cross_entropy), model, **options)


def numbers(size):
    return torch.arange(float(size))


class Stream(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(numbers(self.size))


class Buckets:
    """A batch sampler with an order of its own, which repeats a sample to fill its last batch."""

    def __init__(self, size):
        order = sorted(range(size), key=lambda index: (index % 3, -index))
        self.batches = [order[:1], *(order[n : n + 4] for n in range(1, size, 4)), order[:1]]

    def __iter__(self):
        return iter(self.batches)


def loaders(size, batch_size):
    """Loaders of the numbers below `size`. Each should predict every one once, in order."""
    data = numbers(size)
    cut = BatchSampler(SequentialSampler(data), batch_size, drop_last=False)
    weighted = WeightedRandomSampler(data + 1, 2 * size)
    return {
        "plain": DataLoader(data, batch_size),
        "shuffled": DataLoader(data, batch_size, shuffle=True, drop_last=True),
        "weighted": DataLoader(data, batch_size, sampler=weighted),
        "reversed": DataLoader(data, batch_size, sampler=range(size)[::-1]),
        "buckets": DataLoader(data, batch_sampler=Buckets(size)),
        "lists of indices": DataLoader(data, None, sampler=cut),
        "shuffled lists": DataLoader(
            data, None, sampler=BatchSampler(RandomSampler(data), batch_size, drop_last=True)
        ),
        "ready batches": DataLoader(data.split(batch_size), None, shuffle=True),
        "list": list(data.split(batch_size)),
        "stream": DataLoader(Stream(size), batch_size, drop_last=True),
    }


class Confusion:
    """A plain metric object, which knows nothing of ranks."""

    def reset(self):
        self.counts = torch.zeros(3, 3, dtype=torch.int64)

    def update(self, output, target):
        self.counts += torch.bincount(3 * target + output.argmax(1), minlength=9).view(3, 3)

    def compute(self):
        return self.counts


def tiny_t5():
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(1)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=12, decoder_start_token_id=0, dropout_rate=0, **sizes)
    return T5ForConditionalGeneration(config)


def sentences(count):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(2, 12, (2 + n % 5,), generator=generator) for n in range(count)]


def padded(rows):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def texts(model, batch):
    ids = model.generate(
        batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=4
    )
    return [" ".join(map(str, row[row > 0].tolist())) for row in ids]
