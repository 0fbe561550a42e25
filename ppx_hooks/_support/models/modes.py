"""Train mode and eval mode, of models and of optimizers that have modes.

An optimizer with ``train()`` and ``eval()``, such as a schedule-free one, trains at one set of
weights and is evaluated at another. Going there and back rounds, so the training weights are
copied and put back.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ppx_hooks._support.internals.modules import is_from_transformers
from ppx_hooks._support.internals.optimizers import OPTIMIZER_STEPPED
from ppx_hooks._support.models import buffers, modules
from ppx_hooks._support.models.buffers import buffers_kept as buffers_kept

# For each optimizer whose run has ended: its training weights, and the fingerprints of the
# weights that it was left with.
_ENDED: "weakref.WeakKeyDictionary[Any, tuple[list[Tensor], list[Any]]]"
_ENDED = weakref.WeakKeyDictionary()


def prepare_models(models: Collection[nn.Module], optimizers: Collection[Optimizer]) -> None:
    """Put in train mode what is trained but was loaded in eval mode, before `after_init`.

    That is a pretrained model, wherever it sits, and a model that is wholly in eval mode. Any
    other module in eval mode was put there by the script, and stays.
    """
    trained = {p for o in optimizers for p in modules.parameters_of(o) if p.requires_grad}
    for model in map(modules.unwrap, models):
        if trained.isdisjoint(model.parameters()):
            continue
        if any(part.training for part in model.modules()):
            _train_pretrained(model, trained, enclosed=False)
        else:
            teachers = [p for p in _pretrained_parts(model) if trained.isdisjoint(p.parameters())]
            model.train()
            for teacher in teachers:
                teacher.eval()


def _is_pretrained(module: nn.Module) -> bool:
    """Return whether its class has ``from_pretrained``, which leaves a model in eval mode."""
    return hasattr(type(module), "from_pretrained") and any(True for _ in module.children())


def _pretrained_parts(module: nn.Module) -> Iterator[nn.Module]:
    if _is_pretrained(module):
        yield module
    else:
        for child in module.children():
            yield from _pretrained_parts(child)


def _train_pretrained(module: nn.Module, trained: set[Tensor], enclosed: bool) -> None:
    """Search `module`. `enclosed` says that a pretrained model in train mode holds it."""
    children = list(module.children())
    if not children or trained.isdisjoint(module.parameters()):
        return
    taken_out = not enclosed and is_from_transformers(module)
    pretrained = _is_pretrained(module) or taken_out
    # PEFT's wrapper is new, and so in train mode. With a trained prompt, its base is all frozen.
    wrapper: Any = module
    base = wrapper.get_base_model() if hasattr(type(module), "get_base_model") else module
    if pretrained and not (module.training and base.training):
        module.train()
        return
    for child in children:
        _train_pretrained(child, trained, enclosed or pretrained)


def has_modes(optimizer: Any) -> bool:
    """Return whether an optimizer has a train mode and an eval mode."""
    return callable(getattr(optimizer, "train", None)) and callable(
        getattr(optimizer, "eval", None)
    )


def mode_of(optimizer: Any) -> list[bool | str]:
    """Return the flags of an optimizer, of its groups and of the optimizers that it wraps.

    There is no common way to ask for the mode, but it shows as a change in this list.
    """
    attributes = {k: v for k, v in vars(optimizer).items() if k != OPTIMIZER_STEPPED}
    tables = [attributes, *getattr(optimizer, "param_groups", ())]
    flags = [v for table in tables for _, v in sorted(table.items()) if isinstance(v, bool | str)]
    inner = (v for v in attributes.values() if has_modes(v) and hasattr(v, "param_groups"))
    return flags + [flag for wrapped in inner for flag in mode_of(wrapped)]


def set_mode(optimizer: Any, mode: list[bool | str]) -> None:
    """Go back to what `mode_of` has returned. This may change the weights."""
    optimizer.train()
    if mode_of(optimizer) != mode:
        optimizer.eval()


def begin_training(models: Collection[nn.Module], optimizers: Collection[Optimizer]) -> None:
    """Put the optimizers in train mode. After `end_training`, the training weights come back."""
    for optimizer in filter(has_modes, optimizers):
        modules.reshard(models)
        weights = training_weights(optimizer)
        _ENDED.pop(optimizer, None)
        optimizer.train()  # type: ignore[attr-defined]
        for parameter, value in zip(modules.parameters_of(optimizer), weights, strict=False):
            buffers.overwrite(parameter, value)


def end_training(models: Collection[nn.Module], optimizers: Collection[Optimizer]) -> None:
    """Put the optimizers in eval mode, so that the models keep the weights that were evaluated."""
    for optimizer in filter(has_modes, optimizers):
        modules.reshard(models)
        parameters, mode = modules.parameters_of(optimizer), mode_of(optimizer)
        weights = [parameter.detach().clone() for parameter in parameters]
        optimizer.eval()  # type: ignore[attr-defined]
        if mode_of(optimizer) != mode:
            _ENDED[optimizer] = weights, [modules.fingerprint(p) for p in parameters]


def training_weights(optimizer: Optimizer) -> list[Tensor]:
    """Return the weights that `end_training` replaced. None, if the model has changed since."""
    if optimizer not in _ENDED:
        return []
    weights, left = _ENDED[optimizer]
    unchanged = left == [modules.fingerprint(p) for p in modules.parameters_of(optimizer)]
    return weights if unchanged else []


def keep_training_weights(optimizer: Optimizer, weights: list[Tensor]) -> None:
    """Have `begin_training` put in place what `training_weights` gave in a saved run."""
    _ENDED.pop(optimizer, None)
    if weights:
        _ENDED[optimizer] = (
            weights,
            list(map(modules.fingerprint, modules.parameters_of(optimizer))),
        )


@contextlib.contextmanager
def evaluating(
    models: Collection[nn.Module], optimizers: Collection[Optimizer], training: bool = False
) -> Iterator[None]:
    """Put the optimizers in eval mode, and the models too unless `training`.

    Afterwards every mode, buffer and weight is as it was, bit for bit. Blocks may be nested.
    """
    switching = list(filter(has_modes, optimizers))
    if not switching:
        try:
            with in_mode(models, training), buffers_kept(models):
                yield
        finally:
            modules.reshard(models)
        return
    with contextlib.ExitStack() as stack:
        for optimizer in switching:
            modules.reshard(models)
            stack.enter_context(buffers.values_kept(modules.parameters_of(optimizer)))
            stack.callback(set_mode, optimizer, mode_of(optimizer))
            optimizer.eval()  # type: ignore[attr-defined]
        stack.enter_context(evaluating(models, (), training))
        yield


@contextlib.contextmanager
def in_mode(models: Iterable[nn.Module], training: bool) -> Iterator[None]:
    """Put models in train or eval mode, and give each submodule its own mode back afterwards."""
    models = list(models)
    modes = [(module, module.training) for module in modules.parts_of(models)]
    try:
        for model in models:
            model.train(training)
        yield
    finally:
        # Parents come first. Going through train() serves modules that override it.
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)
