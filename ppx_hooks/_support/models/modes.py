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
from ppx_hooks._support.serialization.digests import digest

# For each optimizer whose run has ended: its training weights, and a digest of the weights that
# it was left with.
_ENDED: "weakref.WeakKeyDictionary[Any, tuple[list[Tensor], str]]" = weakref.WeakKeyDictionary()


def prepare_models(models: Collection[nn.Module], optimizers: Collection[Optimizer]) -> list[str]:
    """Put in train mode what is trained, and is in eval mode only because it was loaded so.

    That is a pretrained model, wherever it sits. Any other module starts in train mode, so in eval
    mode it shows the script's choice, for all inside it too. Returns what to tell the user.
    """
    trained = {p for o in optimizers for p in modules.parameters_of(o) if p.requires_grad}
    lines = []
    for model in map(modules.unwrap, models):
        for part in list(_loaded_in_eval_mode(model, trained, enclosed=False)):
            part.train()
            lines.append(f"{type(part).__name__} was in eval mode, and is put in train mode.")
        is_trained = not trained.isdisjoint(model.parameters())
        if is_trained and not any(part.training for part in model.modules()):
            kind = type(model).__name__
            lines.append(f"{kind} trains in eval mode. If that is not meant, call its train().")
    return list(dict.fromkeys(lines))


def _loaded_in_eval_mode(
    module: nn.Module, trained: set[Tensor], enclosed: bool
) -> Iterator[nn.Module]:
    """Search `module`. `enclosed` says that a pretrained model in train mode holds it."""
    children = list(module.children())
    if not children or trained.isdisjoint(module.parameters()):
        return
    taken_out = not enclosed and is_from_transformers(module)
    pretrained = hasattr(type(module), "from_pretrained") or taken_out
    # PEFT's wrapper is new, and so in train mode. With a trained prompt, its base is all frozen.
    wrapper: Any = module
    base = wrapper.get_base_model() if hasattr(type(module), "get_base_model") else module
    if pretrained and not (module.training and base.training):
        yield module
    elif module.training:
        for child in children:
            yield from _loaded_in_eval_mode(child, trained, enclosed or pretrained)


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
            _ENDED[optimizer] = weights, _digest(optimizer)


def training_weights(optimizer: Optimizer) -> list[Tensor]:
    """Return the weights that `end_training` replaced. None, if the model has changed since."""
    if optimizer not in _ENDED:
        return []
    weights, left = _ENDED[optimizer]
    return weights if left == _digest(optimizer) else []


def _digest(optimizer: Optimizer) -> str:
    return digest([parameter.detach() for parameter in modules.parameters_of(optimizer)])


def keep_training_weights(optimizer: Optimizer, weights: list[Tensor]) -> None:
    """Have `begin_training` put in place what `training_weights` gave in a saved run."""
    _ENDED.pop(optimizer, None)
    if weights:
        _ENDED[optimizer] = weights, _digest(optimizer)


@contextlib.contextmanager
def evaluating(
    models: Collection[nn.Module], optimizers: Collection[Optimizer], training: bool = False
) -> Iterator[None]:
    """Put the optimizers in eval mode, and the models too unless `training`.

    Afterwards every mode, buffer and weight is as it was, bit for bit. Blocks may be nested.
    """
    with contextlib.ExitStack() as stack:
        for optimizer in filter(has_modes, optimizers):
            modules.reshard(models)
            stack.enter_context(buffers.values_kept(modules.parameters_of(optimizer)))
            stack.callback(set_mode, optimizer, mode_of(optimizer))
            optimizer.eval()  # type: ignore[attr-defined]
        stack.callback(modules.reshard, models)
        with in_mode(models, training), buffers.buffers_kept(models):
            yield


@contextlib.contextmanager
def in_mode(models: Iterable[nn.Module], training: bool | None) -> Iterator[None]:
    """Give each submodule its mode back after a block, which runs in `training` unless None."""
    models = list(models)
    modes = [(module, module.training) for module in modules.submodules(models)]
    try:
        for model in () if training is None else models:
            model.train(bool(training))
        yield
    finally:
        # Parents come first. Going through train() serves modules that override it.
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)
