"""Train mode and eval mode, of models and of optimizers that have modes."""

import contextlib
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support import modules


def prepare_models(models: Collection[nn.Module], optimizers: Collection[Optimizer]) -> None:
    """Put the models that are trained in train mode, before `after_init`."""
    for model in models:
        trained = any(modules.trains(optimizer, model) for optimizer in optimizers)
        if trained and not any(part.training for part in modules.unwrap(model).modules()):
            model.train()


@contextlib.contextmanager
def in_mode(models: Iterable[nn.Module], training: bool) -> Iterator[None]:
    """Put models in train or eval mode, and give each submodule its own mode back afterwards."""
    models = list(models)
    modes = [(module, module.training) for model in models for module in model.modules()]
    try:
        for model in models:
            model.train(training)
        yield
    finally:
        # Parents come first. Going through train() serves modules that override it.
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)


@contextlib.contextmanager
def buffers_kept(models: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
    """Yield the models' buffers, and put their values back afterwards."""
    parts = (part for model in models for part in model.modules())
    places = [(part, *named) for part in parts for named in part.named_buffers(recurse=False)]
    values = [buffer.clone() for _, _, buffer in places]
    try:
        yield [buffer for _, _, buffer in places]
    finally:
        with torch.no_grad():
            for (part, name, buffer), value in zip(places, values, strict=True):
                buffer.copy_(value)
                if getattr(part, name) is not buffer:  # The block has replaced it.
                    setattr(part, name, buffer)
