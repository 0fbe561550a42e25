"""The models that benchmarks/compiled.py times, each with one batch of its data.

Run with a model's name, it prints the CPU seconds that compiling takes in a new process.
"""

import os
import sys
import tempfile

import torch
import torch.nn.functional as F
from torch import nn

import ppx_hooks as ppx


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(100, width)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.classifier = nn.Linear(width, 10)

    def forward(self, tokens):
        return self.classifier(self.encoder(self.embedding(tokens)).mean(1))


def mlp():
    hidden = [nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(64, 10)), torch.randn(32, 64)


def tabular():
    model = nn.Sequential()
    for _ in range(4):
        model.extend([nn.Linear(128, 128), nn.BatchNorm1d(128), nn.GELU(), nn.Dropout(0.1)])
    return model.append(nn.Linear(128, 10)), torch.randn(64, 128)


def cnn():
    model = nn.Sequential()
    for inputs, outputs in ((1, 16), (16, 32)):
        model.extend([nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()])
    return model.extend([nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)]), torch.randn(
        32, 1, 8, 8
    )


def small_transformer():
    return Encoder(64), torch.randint(100, (8, 16))


def wide_transformer():
    return Encoder(256), torch.randint(100, (16, 64))


# These came after the first tuning. Only the residual network, then the slowest, led to a change.


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.body = nn.Sequential()
        for _ in range(2):
            self.body.extend(
                [nn.Conv2d(channels, channels, 3, padding=1), nn.GroupNorm(4, channels), nn.SiLU()]
            )

    def forward(self, images):
        return images + self.body(images)


def residual_network():
    layers = nn.Conv2d(3, 16, 3, padding=1), Residual(16), Residual(16), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 10)), torch.randn(16, 3, 16, 16)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.cell = nn.Embedding(100, 32), nn.GRUCell(32, 64)
        self.classifier = nn.Linear(64, 10)

    def forward(self, tokens):
        state = None
        for column in self.embedding(tokens).unbind(1):
            state = self.cell(column, state)
        return self.classifier(state)


def recurrent():
    return Recurrent(), torch.randint(100, (16, 8))


def llama_with_lora():
    """Its batch is a mapping, and it computes its own loss."""
    import peft
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **sizes)
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(r=4))
    tokens = torch.randint(256, (4, 32))
    return model, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}


def build(name):
    """Return a model, its loss function if it needs one, and a batch."""
    torch.manual_seed(0)
    model, inputs = globals()[name]()
    if isinstance(inputs, dict):
        return model, None, inputs
    return model, F.cross_entropy, (inputs, torch.randint(10, (len(inputs),)))


def make_adamw(model, **options):
    # With a rate this low, no gradient becomes so small that the CPU slows down on it.
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, **options)


if __name__ == "__main__":
    torch.set_num_threads(1)
    model, loss_fn, batch = build(sys.argv[1])
    options = {"models": model, "optimizers": make_adamw(model), "max_epochs": 1}
    with tempfile.TemporaryDirectory() as folder:
        start = sum(os.times()[:4])  # With the C++ compiler's.
        ppx.Trainer(ppx.Handler(loss_fn, compile=True), out_dir=folder, **options).run([batch] * 2)
        print(sum(os.times()[:4]) - start)
