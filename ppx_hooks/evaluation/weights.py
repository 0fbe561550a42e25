"""Other weights than a model's own, for the length of an evaluation or a prediction."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks import storage
from ppx_hooks._support.models import buffers, modules, states
from ppx_hooks.checkpoints import evaluated
from ppx_hooks.checkpoints.saver import saver_of
from ppx_hooks.checkpoints.weights import fitting_weights
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager import ExtensionsManager
from ppx_hooks.storage import PathOrUrl


@contextlib.contextmanager
def using_weights(
    choice: PathOrUrl,
    models: Mapping[str, nn.Module],
    manager: ExtensionsManager | None,
    ranks: Ranks,
) -> Iterator[None]:
    """Give the models the "best" or the "averaged" weights of a run, or those of a checkpoint."""
    with contextlib.ExitStack() as stack:
        if choice in ("best", "averaged") and manager is None:
            raise ValueError(
                f"weights={choice!r} needs an Evaluator that has been part of a run. Use the "
                "Trainer's, or give the path of a checkpoint, such as 'result/best'."
            )
        if manager is not None and choice == "averaged":
            if not evaluated.differs(manager):
                raise ValueError("The run has no averaged weights. Extend it with EMA().")
            stack.enter_context(manager.evaluating())
        else:
            if manager is not None and manager.stage in ("training", "ending"):
                ranks.on_each("writing a checkpoint", saver_of(manager).wait)
            source = _best_folder(manager) if manager and choice == "best" else choice
            for name, model in _by_saved_name(models, manager).items():
                stack.enter_context(_swapped(model, fitting_weights(model, source, name)[0]))
        yield


def _best_folder(manager: ExtensionsManager) -> PathOrUrl:
    folder = storage.location("best", manager.out_dir)
    if not folder.exists():
        raise FileNotFoundError(
            f"There are no best weights in {folder}. Extend the run with KeepBest, as in "
            "KeepBest('val/loss', 'min')."
        )
    return folder


def _by_saved_name(
    models: Mapping[str, nn.Module], manager: ExtensionsManager | None
) -> dict[Any, nn.Module]:
    """Key the models by their names in checkpoints. None stands for a checkpoint's only one."""
    in_run = {modules.unwrap(m): name for name, m in (manager.models if manager else {}).items()}
    return {
        in_run.get(modules.unwrap(model), name if len(models) > 1 else None): model
        for name, model in models.items()
    }


@contextlib.contextmanager
def _swapped(model: nn.Module, weights: dict[str, Any]) -> Iterator[None]:
    """Load weights for a block. The model's own wait on the host, where there is more room."""
    modules.reshard([model])
    own = {
        key: buffers.on_host(value) if isinstance(value, Tensor) else value
        for key, value in states.plain_state(model).items()
        if not _is_same(value, weights.get(key))
    }
    try:
        states.load_plain_state(model, weights)
        weights.clear()
        yield
    finally:
        modules.reshard([model])
        states.load_plain_state(model, own)


def _is_same(own: Any, new: Any) -> bool:
    """Return whether loading changes nothing, as for the frozen base of an adapter."""
    if not (type(own) is type(new) is Tensor and own.layout == new.layout == torch.strided):
        return False
    return own.dtype == new.dtype and torch.equal(own, new.to(own.device))
