"""The two jobs of benchmarks/gpu.py. Both have random weights, and need no download."""

import inspect
import itertools
import random
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset


@dataclass
class Job:
    """A model that computes its own loss, and the same batches for every trainer.

    Attributes:
        work: By step, how many of the `unit` its batch holds.
    """

    build: Callable[[], torch.nn.Module]
    loader: DataLoader
    work: list[int]
    unit: str


def functions_as_rows(vocabulary, longest):
    """Return the standard library's functions as tokens, with a loss on all but the docstring."""
    import argparse
    import mailbox
    import pydoc
    import tarfile

    def tokens(text):
        words = re.findall(r"\w{1,6}|\s{2,}|[^\w\s]", text)
        return [zlib.crc32(word.encode()) % vocabulary for word in words]

    rows = []
    for module in (argparse, mailbox, pydoc, tarfile):
        classes = (kind for _, kind in inspect.getmembers(module, inspect.isclass))
        for owner in (module, *classes):
            for function in filter(inspect.isfunction, vars(owner).values()):
                if function.__module__ == module.__name__:
                    prompt = tokens(f"{function.__name__} {function.__doc__ or ''}")[: longest // 2]
                    answer = tokens(inspect.getsource(function))[: longest - len(prompt)]
                    rows.append((prompt + answer, [-100] * len(prompt) + answer))
    random.Random(0).shuffle(rows)
    return rows


def padded(rows):
    ids, labels = ([torch.tensor(part) for part in parts] for parts in zip(*rows, strict=True))
    return {
        "input_ids": pad_sequence(ids, True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), True),
        "labels": pad_sequence(labels, True, -100),
    }


def llama(order, pins, tiny):
    """LoRA on the sizes of Llama 3.2 1B, whose frozen weights are in bf16."""
    import peft

    sizes = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192}
    sizes |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
    if tiny:
        sizes = dict(zip(sizes, (200, 16, 32, 1, 2, 1), strict=True))
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, use_cache=False)

    def build():
        base = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
        return peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))

    size = 4 if tiny else 16
    rows = itertools.cycle(functions_as_rows(config.vocab_size, 96 if tiny else 512))
    batches = [list(itertools.islice(rows, size)) for _ in range(max(order) + 1)]
    samples = [row for number in order for row in batches[number]]
    work = [sum(len(ids) for ids, _ in batches[number]) for number in order]
    return Job(build, DataLoader(samples, size, collate_fn=padded, pin_memory=pins), work, "tokens")


class Crops(Dataset):
    """Random crops of a few stored images, which a worker flips and converts as it would photos."""

    def __init__(self, length, side):
        self._length, self._side = length, side
        self._images = torch.randint(256, (64, 3, side + 32, side + 32), dtype=torch.uint8)

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        top, left, flips = torch.randint(32, (3,)).tolist()
        image = self._images[index % 64, :, top : top + self._side, left : left + self._side]
        return {"pixel_values": (image.flip(2) if flips % 2 else image) / 255, "labels": index % 10}


def resnet(order, pins, tiny):
    """A ResNet-50 on images of 224 pixels."""
    sizes = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]} if tiny else {}
    config = transformers.ResNetConfig(num_labels=1000, **sizes)

    def build():
        model = transformers.ResNetForImageClassification(config)
        return model.to(memory_format=torch.channels_last)

    size, side, workers = (4, 16, 1) if tiny else (128, 224, 8)
    loader = DataLoader(Crops(size * len(order), side), size, num_workers=workers, pin_memory=pins)
    return Job(build, loader, [size] * len(order), "images")
