"""Copies of tensors and of a model's buffers, to put back after code that may change them."""

import contextlib
import operator
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ppx_hooks._support.internals import tensors
from ppx_hooks._support.internals.modules import buffer_slots, set_buffer_slots
from ppx_hooks._support.internals.tensor_lists import copy_each
from ppx_hooks._support.models import modules

_LARGE = 1 << 22  # In elements. A smaller tensor is copied within a few milliseconds.


class Backup:
    """The value that a tensor has now."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._shared = tensor.numel() >= _LARGE and tensors.can_copy_on_write(tensor)
        copy = tensors.copy_on_write if self._shared else torch.clone
        self.value = copy(tensor.detach())

    def restore(self) -> None:
        """Put the value back, in the same tensor."""
        if not (self._shared and self._is_untouched()):
            overwrite(self.tensor, self.value)

    def _is_untouched(self) -> bool:
        return tensors.is_unwritten(self.tensor) and self.tensor.shape == self.value.shape


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Give `tensor` the value and the shape of `value`, sharded alike.

    It writes through ``data``, so that a backward pass that is still to come stays valid.
    """
    with torch.no_grad():
        if tensor.shape != value.shape or tensor.layout != torch.strided or tensor.is_quantized:
            tensor.data = value.to(tensor.dtype, copy=True)
            return
        target, source = modules.local_part(tensor).data, modules.local_part(value)
        for dimension, stride in enumerate(target.stride()):
            # An expanded tensor holds one element for the whole dimension.
            if stride == 0 and target.shape[dimension] > 1:
                target, source = target.narrow(dimension, 0, 1), source.narrow(dimension, 0, 1)
        with torch.inference_mode(target.is_inference()):
            target.copy_(source)


@contextlib.contextmanager
def values_kept(kept: Iterable[Tensor]) -> Iterator[None]:
    """Put the values of some tensors back after a block."""
    backups = [Backup(tensor) for tensor in kept if not nn.parameter.is_lazy(tensor)]
    try:
        yield
    finally:
        for backup in backups:
            backup.restore()


@contextlib.contextmanager
def buffers_kept(models: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
    """Yield the models' buffers. Afterwards, undo whatever the block has done to them."""
    parts = modules.parts_of(models)
    tables = [_Table(part) for part in parts if not modules.is_lazy(part)]
    buffers = list({buffer: None for table in tables for buffer in table.versions})
    # An embedding with `max_norm` rewrites the rows that it looks up, in eval mode too.
    embeddings = (part for part in parts if isinstance(part, nn.Embedding | nn.EmbeddingBag))
    with values_kept([*buffers, *(part.weight for part in embeddings if part.max_norm)]):
        try:
            yield buffers
        finally:
            for table in tables:
                table.restore()


class BufferBackup:
    """Does what `buffers_kept` does, quickly enough for every step, by reusing its copies.

    Large buffers of integers are left out. They are packed weights, which no forward pass writes.
    """

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._models = list(models)
        self._holders: list[nn.Module] = []
        self._tables: list[_Table] = []
        self._live: list[Tensor] = []
        self._targets: list[Tensor] = []
        self._sources: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._taken = 0

    def take(self) -> None:
        """Note the buffers as they are now."""
        self._taken = taken = self._taken + 1
        if taken < 3 or not taken % 1000:  # A module may get its first buffer in a forward pass.
            parts = modules.parts_of(self._models)
            self._holders = [p for p in parts if buffer_slots(p) and not modules.is_lazy(p)]
        if not self._holders:
            return
        self._tables = list(map(_Table, self._holders))
        live = [buffer for table in self._tables for buffer in table.versions]
        if len(live) == len(self._live) and all(map(operator.is_, live, self._live)):
            with contextlib.suppress(RuntimeError):  # One has been resized, or is of a rare kind.
                return copy_each(self._copies, self._sources) if self._copies else None
        self._live = live
        self._targets = [b for b in live if b.is_floating_point() or b.numel() < _LARGE]
        self._sources = [b.detach() if b.requires_grad else b for b in self._targets]
        self._copies = [source.clone() for source in self._sources]

    def restore(self) -> None:
        """Undo what has been done to them since `take`."""
        for table in self._tables:
            table.restore()
        for target, copy in zip(self._targets, self._copies, strict=True):
            overwrite(target, copy)


class _Table:
    """Which buffers a module has, and the attributes that go with them."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._attributes = module, dict(vars(module))
        self._slots = buffer_slots(module)
        self.versions = {b: tensors.version(b) for b in self._slots.values() if b is not None}

    def restore(self) -> None:
        slots, attributes = buffer_slots(self._module), vars(self._module)
        if not slots and not self._slots:
            return
        replaced = len(slots) != len(self._slots) or any(
            slots.get(name) is not buffer for name, buffer in self._slots.items()
        )
        if replaced or any(tensors.version(b) != seen for b, seen in self.versions.items()):
            # A module that grows a cache notes its length in an attribute, which must go back too.
            training = self._module.training
            set_buffer_slots(self._module, self._slots)
            attributes.clear()
            attributes.update(self._attributes)
            self._module.training = training
