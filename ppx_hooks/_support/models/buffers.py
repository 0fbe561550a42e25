"""Copies of tensors and of a model's buffers, to put back after code that may change them."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ppx_hooks._support.internals import tensors
from ppx_hooks._support.internals.modules import buffer_slots, set_buffer_slots
from ppx_hooks._support.internals.tensor_lists import copy_each
from ppx_hooks._support.models import modules

_LARGE = 1 << 22  # In elements.
#: The kinds of attribute in which a module notes the length of a cache, or that it has filled one.
_NOTES = (bool, int, float, type(None), Tensor)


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


def on_host(tensor: Tensor) -> Tensor:
    """Return a copy that waits on the host, where there is more room, or else as a shard."""
    return tensor.clone() if modules.is_sharded(tensor) else tensor.to("cpu", copy=True)


@contextlib.contextmanager
def values_kept(kept: Iterable[Tensor]) -> Iterator[None]:
    """Put the values of some tensors back after a block."""
    copies = [(t, t.detach().clone()) for t in kept if not nn.parameter.is_lazy(t)]
    try:
        yield
    finally:
        for tensor, copy in copies:
            overwrite(tensor, copy)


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
    """A copy of the models' buffers that is taken before every update, into the same memory.

    Large buffers of integers are left out. They are packed weights, which no forward pass writes.
    """

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._models = list(models)
        self._tables: list[_Table] = []
        self._buffers: list[Tensor] = []
        self._copies: list[Tensor] = []

    def take(self) -> None:
        """Note the buffers as they are now."""
        holders = filter(buffer_slots, modules.parts_of(self._models))
        self._tables = [_Table(part) for part in holders if not modules.is_lazy(part)]
        every = (buffer for table in self._tables for buffer in table.versions)
        buffers = [b for b in every if b.is_floating_point() or b.numel() < _LARGE]
        earlier, self._buffers = self._buffers, buffers
        with torch.no_grad():
            if buffers and list(map(id, buffers)) == list(map(id, earlier)):
                with contextlib.suppress(RuntimeError):  # One was resized, or is of a rare kind.
                    return copy_each(self._copies, buffers)
            self._copies = [buffer.clone() for buffer in buffers]

    def restore(self) -> None:
        """Undo what has been done to them since `take`."""
        for table in self._tables:
            table.restore()
        for buffer, copy in zip(self._buffers, self._copies, strict=True):
            overwrite(buffer, copy)


class _Table:
    """Which buffers a module has, and the attributes that may describe them."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._attributes = module, dict(vars(module))
        self._slots = buffer_slots(module)
        self.versions = {b: tensors.version(b) for b in self._slots.values() if b is not None}

    def restore(self) -> None:
        slots = buffer_slots(self._module)
        replaced = len(slots) != len(self._slots) or any(
            slots.get(name) is not buffer for name, buffer in self._slots.items()
        )
        if replaced or any(tensors.version(b) != seen for b, seen in self.versions.items()):
            set_buffer_slots(self._module, self._slots)
            self._restore_notes()

    def _restore_notes(self) -> None:
        """A module whose cache is taken back must not go on believing that it has filled it."""
        now, before = vars(self._module), self._attributes
        for name in (now.keys() | before.keys()) - {"training"}:
            if name in before and isinstance(before[name], _NOTES):
                now[name] = before[name]
            elif name not in before and isinstance(now[name], _NOTES):
                del now[name]
