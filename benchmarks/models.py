"""Real architectures, 32 layers deep and 32 wide.

Their arithmetic takes almost no time, so a step on a CPU shows what a GPU's host has to do for a
model of full width: as many calls, modules and tensors.
"""

import functools

import torch
import transformers

VOCABULARY, ROWS, LENGTH = 256, 4, 16
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64}
SIZES |= {"num_hidden_layers": 32, "num_attention_heads": 2}


@functools.cache
def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, use_cache=False))


@functools.cache
def bert():
    torch.manual_seed(0)
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))


@functools.cache
def resnet():
    """A ResNet-50, whose BatchNorm layers have buffers."""
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32] * 4, num_labels=10)
    return transformers.ResNetForImageClassification(config)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def text(rows=ROWS):
    """Return a batch for `llama`, with padding in all rows but the first."""
    labels = torch.randint(VOCABULARY, (rows, LENGTH))
    labels[1:, -4:] = -100
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def sentences(rows=ROWS):
    """Return a batch for `bert`."""
    return {"input_ids": text(rows)["input_ids"], "labels": torch.randint(2, (rows,))}


def images(rows=ROWS):
    """Return a batch for `resnet`."""
    return {"pixel_values": torch.randn(rows, 3, 32, 32), "labels": torch.randint(10, (rows,))}
