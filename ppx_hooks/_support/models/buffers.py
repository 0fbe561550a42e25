"""Copies of tensors and of a model's buffers, to put back after code that may change them."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks._support.internals import tensors
from ppx_hooks._support.internals.modules import buffer_slots, set_buffer_slots
from ppx_hooks._support.internals.tensor_lists import copy_each
from ppx_hooks._support.models import modules

_LARGE = 1 << 22  # In elements.
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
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


def overwrite_each(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """`overwrite` many tensors. The ordinary ones take one call, and on a GPU one kernel."""
    ordinary = []
    for target, value in zip(targets, values, strict=True):
        if _is_ordinary(target) and _is_ordinary(value) and target.shape == value.shape:
            ordinary.append((target.data, value.data))
        else:
            overwrite(target, value)
    if ordinary:
        copy_each(*map(list, zip(*ordinary, strict=True)))


def is_plain(value: Any) -> bool:
    """Return whether a value is a dense tensor with memory of its own."""
    if type(value) not in (Tensor, nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_nested or value.is_meta)


def _is_ordinary(tensor: Tensor) -> bool:
    is_rare = tensor.is_quantized or tensor.is_inference()
    return is_plain(tensor) and not is_rare and tensor.is_contiguous()


def on_host(tensor: Tensor) -> Tensor:
    """Return a copy that waits on the host, where there is more room, or else as a shard."""
    return tensor.clone() if modules.is_sharded(tensor) else tensor.to("cpu", copy=True)


@contextlib.contextmanager
def values_kept(kept: Iterable[Tensor]) -> Iterator[None]:
    """Put the values of some tensors back after a block."""
    live = [tensor for tensor in kept if not nn.parameter.is_lazy(tensor)]
    copies = [tensor.detach().clone() for tensor in live]
    try:
        yield
    finally:
        overwrite_each(live, copies)


@contextlib.contextmanager
def buffers_kept(models: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
    """Yield the models' buffers. Afterwards, undo whatever the block has done to them."""
    backup = BufferBackup(models, is_thorough=True)
    backup.take()
    # An embedding with `max_norm` rewrites the rows that it looks up, in eval mode too.
    embeddings = (part for part in backup.parts if isinstance(part, _EMBEDDINGS))
    with values_kept(part.weight for part in embeddings if part.max_norm):
        try:
            yield backup.buffers
        finally:
            backup.restore()


class BufferBackup:
    """A copy of the models' buffers. Taking it again reuses the memory.

    Args:
        is_thorough: Whether to cover what is not worth a look before every update: large buffers
            of integers, which hold quantised weights, and modules that have no buffer yet.

    Attributes:
        parts, buffers: The modules, and the buffers that were copied.
    """

    def __init__(self, models: Iterable[nn.Module], is_thorough: bool = False) -> None:
        self._models, self._is_thorough = list(models), is_thorough
        self.parts: list[nn.Module] = []
        self.buffers: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._tables: list[tuple[nn.Module, dict[str, Any], dict[str, Any]]] = []
        self._versions: dict[int, int] = {}

    def take(self) -> None:
        """Note the buffers as they are now. A lazy layer is left to make its own."""
        self.parts = modules.submodules(self._models)
        self._tables = [
            (part, slots, vars(part).copy())
            for part in self.parts
            if (slots := buffer_slots(part)) or self._is_thorough
            if not (slots and modules.is_lazy(part))
        ]
        held = {id(b): b for _, slots, _ in self._tables for b in slots.values() if b is not None}
        self._versions = {key: tensors.version(buffer) for key, buffer in held.items()}
        earlier, self.buffers = self.buffers, list(filter(self._is_wanted, held.values()))
        if _are_same(earlier, self.buffers):
            overwrite_each(self._copies, self.buffers)
        else:
            self._copies = [buffer.detach().clone() for buffer in self.buffers]

    def _is_wanted(self, buffer: Tensor) -> bool:
        return self._is_thorough or buffer.is_floating_point() or buffer.numel() < _LARGE

    def restore(self) -> None:
        """Undo what has been done to them since `take`."""
        for part, slots, attributes in self._tables:
            if ((now := buffer_slots(part)) or slots) and self._have_changed(slots, now):
                set_buffer_slots(part, slots)
                _restore_notes(part, attributes)
        overwrite_each(self.buffers, self._copies)

    def _have_changed(self, slots: dict[str, Any], now: dict[str, Any]) -> bool:
        if not _are_same(list(slots.values()), list(now.values())):
            return True
        filled = (buffer for buffer in slots.values() if buffer is not None)
        return any(tensors.version(buffer) != self._versions[id(buffer)] for buffer in filled)


def _are_same(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(map(operator.is_, left, right))


def _restore_notes(module: nn.Module, before: dict[str, Any]) -> None:
    """Put back the attributes that describe a module's buffers, such as a cache's length."""
    now = vars(module)
    for name in (now.keys() | before.keys()) - {"training"}:
        if name in before and isinstance(before[name], _NOTES):
            now[name] = before[name]
        elif name not in before and isinstance(now[name], _NOTES):
            del now[name]
