"""The one writer of a run's checkpoints, which works in the background."""

import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ppx_hooks._support import modules
from ppx_hooks.checkpoints import archive, store
from ppx_hooks.checkpoints.staging import Stage
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.manager import ExtensionsManager

_SAVERS: "weakref.WeakKeyDictionary[ExtensionsManager, Saver]" = weakref.WeakKeyDictionary()


def saver_of(manager: ExtensionsManager) -> "Saver":
    """Return the run's writer. All extensions share it, and so share one copy of the state."""
    if manager not in _SAVERS:
        _SAVERS[manager] = Saver(manager)
    return _SAVERS[manager]


class Saver:
    """Writes one checkpoint at a time. Make it before the first update, on all ranks together."""

    def __init__(self, manager: ExtensionsManager) -> None:
        self._stage = Stage()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._cancel = threading.Event()
        self._sharded = any(modules.is_sharded(t) for _, _, t in _weights(manager))
        # The background thread's messages must not mix with those of the loop.
        self._ranks = Ranks(dist.new_group(backend="gloo")) if self._sharded else Ranks()
        # A mask of -inf may be a parameter by design, and a NaN may mark a buffer as unset.
        self._born_with = {(name, key): _fault(tensor) for name, key, tensor in _weights(manager)}

    def save(
        self,
        manager: ExtensionsManager,
        path: Path,
        state: dict[str, Any],
        then: Callable[[], None],
        background: bool = True,
    ) -> None:
        """Write `state`, and once it is safe on the disk call `then` on rank 0."""
        if not (manager.ranks.is_main or self._sharded):
            return
        self.wait()
        staged = self._stage.copy(state) if background or self._sharded else state
        weights = [(n, key, isinstance(t, torch.nn.Parameter)) for n, key, t in _weights(manager)]
        syncs = [
            e.extension.sync_files for e in manager.entries if hasattr(e.extension, "sync_files")
        ]
        is_main = manager.ranks.is_main

        def write() -> None:
            self._ranks.on_each("a look at the weights", lambda: self._check(staged, weights))
            self._ranks.on_each("syncing the logs", lambda: [sync() for sync in syncs] and None)
            if self._sharded:
                store.sharded().write(path, staged, self._ranks)
            else:
                archive.write(path, staged, self._cancel)
            if is_main:
                then()

        def write_in_background() -> None:
            try:
                write()
            except BaseException as error:
                self._error = error
                manager.at_cut(lambda _: self.wait())

        if background:
            self._thread = threading.Thread(target=write_in_background, name="ppx_hooks checkpoint")
            self._thread.start()
        else:
            write()

    def _check(self, state: dict[str, Any], weights: list[tuple[str, str, bool]]) -> None:
        for name, key, is_parameter in weights:
            fault = _fault(state.get("training_models", state["models"])[name].get(key))
            if (fault == "NaN" or (fault and is_parameter)) and fault != self._born_with.get(
                (name, key)
            ):
                raise FloatingPointError(
                    f"{key!r} of model {name!r} holds {fault} at iteration "
                    f"{state['iteration']}. No checkpoint was written, and the last good one "
                    "stays. Lower the learning rate, or clip the gradients."
                )

    def wait(self) -> None:
        """Wait for the write under way, and raise its error if it failed."""
        if self._thread is not None:
            self._thread.join()
        error, self._error, self._thread = self._error, None, None
        if error is not None:
            raise error

    def close(self, cancel: bool = False) -> None:
        """Finish or cancel the write under way, and free the copy of the state."""
        if cancel:
            self._cancel.set()
        try:
            self.wait()
        except InterruptedError:
            if not cancel:
                raise
        finally:
            self._stage = Stage()
            self._cancel.clear()


def _weights(manager: ExtensionsManager) -> Iterator[tuple[str, str, torch.Tensor]]:
    for name, model in manager.models.items():
        for key, parameter in [*model.named_parameters(), *model.named_buffers()]:
            yield name, modules.plain_name(model, key), parameter


def _fault(tensor: Any) -> str | None:
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    tensor = modules.local_part(tensor).detach()
    # A finite sum clears a tensor without the memory of a mask.
    if not tensor.is_floating_point() or tensor.element_size() < 2 or tensor.sum().isfinite():
        return None
    return "NaN" if tensor.isnan().any() else "inf" if tensor.isinf().any() else None
