"""Small models with the kernels that real ones spend their time in, each with its batches."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.device import DEVICE


class Attention(nn.Module):
    """Its heads are wide enough for a GPU's fused kernels, which draw their own dropout."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(20, 64), nn.LayerNorm(64)
        self.heads, self.output = nn.Linear(64, 3 * 64), nn.Linear(64, 20)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        heads = self.heads(self.norm(hidden)).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True)
        return self.output(hidden + mixed.transpose(1, 2).flatten(2)).transpose(1, 2)


def convolutions():
    first = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 20)
    # A trace takes the simulated device's convolutions to give contiguous results.
    layout = torch.contiguous_format if DEVICE == "sim" else torch.channels_last
    return nn.Sequential(*first, *second).to(memory_format=layout)


def options_of(name):
    """Return what `tests.step.compiling.train` needs to train a model in bf16."""
    draws = torch.Generator().manual_seed(0)
    if name == "attention":
        make, batches = Attention, torch.randint(20, (8, 2, 4, 16), generator=draws)
    else:
        images, labels = torch.randn(8, 4, 3, 8, 8, generator=draws), torch.arange(32) % 20
        make, batches = convolutions, zip(images, labels.view(8, 4), strict=True)
    batches = [(inputs.clone(), target.clone()) for inputs, target in batches]
    return {"make_model": lambda: make().to(DEVICE), "batches": batches, "precision": "bf16"}


NAMES = ["attention", "convolutions"]
