"""The size of a batch that the manager is not shown, from what goes through the models."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ppx_hooks.batches.structure import known_size


class InputSizes:
    """A forward hook that notes the samples in the first call of a model.

    Attributes:
        size: The samples that the call's inputs and outputs agree on. None if there is no such
            number, as when the inputs put time first.
    """

    def __init__(self) -> None:
        self.size: int | None = None
        self._is_waiting = False
        self._hooks = contextlib.ExitStack()

    def attach(self, models: Iterable[nn.Module]) -> None:
        """Watch the models until `detach`."""
        self.detach()
        for model in models:
            with contextlib.suppress(RuntimeError):  # TorchScript takes no hook.
                self._hooks.callback(model.register_forward_hook(self, with_kwargs=True).remove)

    def detach(self) -> None:
        """Take the hooks off."""
        self._hooks.close()

    def reset(self) -> None:
        """Wait for the first call of a new iteration."""
        self.size, self._is_waiting = None, True

    def __call__(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and self._is_waiting:
            self._is_waiting = False
            size = known_size({"args": dict(enumerate(args)), "kwargs": kwargs})
            self.size = size if known_size(output) in (None, size) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return InputSizes, ()  # A copy or a pickle of a model gets a hook that does nothing.
