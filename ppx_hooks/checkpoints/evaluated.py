"""The weights that ``manager.evaluating()`` shows, which a best file holds."""

from typing import Any

from torch import Tensor

from ppx_hooks._support.models import modes
from ppx_hooks._support.serialization import walk
from ppx_hooks.checkpoints.staging import identity, is_dense
from ppx_hooks.manager import ExtensionsManager


def differs(manager: ExtensionsManager) -> bool:
    """Return whether an evaluation may see other weights than training does."""
    return bool(manager.evaluation_contexts) or _has_modes(manager)


def _has_modes(manager: ExtensionsManager) -> bool:
    return any(map(modes.has_modes, manager.optimizers.values()))


def without_entering(manager: ExtensionsManager, weights: dict[str, Any]) -> dict[str, Any] | None:
    """Return the evaluated weights for the saved `weights`, if they are known without a swap.

    A swap copies a model three times. It is spared if each context's owner lists its
    ``replacements()``, as `EMA` does, and the saved tensors are the models' own.
    """
    owners: list[Any] = [
        getattr(context, "__self__", context) for context in manager.evaluation_contexts
    ]
    if _has_modes(manager) or not all(hasattr(owner, "replacements") for owner in owners):
        return None
    live = [t for model in manager.models.values() for t in (*model.parameters(), *model.buffers())]
    if not all(map(is_dense, live)):
        return None
    own = {identity(tensor) for tensor in live}
    saved = (value for model in weights.values() for value in model.values())
    if not all(isinstance(value, Tensor) and identity(value) in own for value in saved):
        return None
    pairs = (pair for owner in owners for pair in owner.replacements())
    new = {identity(old): value.detach().to(old.dtype) for old, value in pairs}
    return {
        name: walk.rebuild(model, ((k, new.get(identity(t), t)) for k, t in model.items()))
        for name, model in weights.items()
    }
