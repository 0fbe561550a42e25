"""How the tensors of a checkpoint are to be sharded, so that a rank loads only its own part."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ppx_hooks._support.models import layouts, modules
from ppx_hooks._support.models.layouts import ShardLayout
from ppx_hooks._support.serialization import walk
from ppx_hooks._support.serialization.walk import Place
from ppx_hooks.checkpoints.parameters import named_tensors

Models = Mapping[str, nn.Module]


class Targets:
    """The tensors of a run that must not be loaded whole: sharded ones, and those on "meta".

    A wrong match costs time and memory, but no value: whoever takes a tensor lays it out anew.
    """

    def __init__(
        self, models: Models | None = None, optimizers: Mapping[str, Any] | None = None
    ) -> None:
        self._by_place: dict[Place, Tensor] = {}
        self._by_key: dict[Any, Tensor] = {}
        for name, model in (models or {}).items():
            modules.reshard([model])
            for key, tensor in named_tensors(model).items():
                if modules.is_sharded(tensor) or tensor.is_meta:
                    self._by_key[key] = self._by_place["models", name, key] = tensor
                    self._by_place["training_models", name, key] = tensor
        for name, optimizer in (optimizers or {}).items():
            for number, tensor in enumerate(modules.parameters_of(optimizer)):
                if modules.is_sharded(tensor) or tensor.is_meta:
                    self._by_place["optimizers", name, "state", number] = tensor
                    self._by_place["gradients", f"{name}/{number}"] = tensor
        sharded = list(filter(modules.is_sharded, self._by_key.values()))
        self._by_layout = {layouts.layout_of(tensor): tensor for tensor in sharded}
        self._by_shape = {tuple(tensor.shape): tensor for tensor in sharded}
        self.are_sharded = bool(sharded)

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def of_whole(self, place: Place, shape: tuple[int, ...]) -> Tensor | None:
        """Return the tensor whose form a value at `place` is to take, if there is one."""
        return _of_shape([self._by_place.get(place[:length]) for length in (2, 3, 4)], shape)

    def of_sharded(self, place: Place, saved: ShardLayout) -> Tensor | None:
        """As `of_whole`, for what was sharded, and so may mirror a weight, as its EMA does."""
        found = [self.of_whole(place, saved.shape), *map(self._by_key.get, reversed(place))]
        found += [self._by_layout.get(saved), self._by_shape.get(saved.shape)]
        return _of_shape(found, saved.shape)

    def own_parts(self, state: Any) -> Any:
        """Copy this rank's part of a state whose tensors are whole, and mapped from a file."""
        copies: dict[tuple[int, int], Tensor] = {}

        def copy(place: Place, tensor: Tensor) -> Tensor:
            like = self.of_whole(place, tuple(tensor.shape))
            if (key := (id(tensor), id(like))) not in copies:  # What was one tensor stays one.
                if like is None:
                    copies[key] = tensor.clone()
                elif like.is_meta:
                    copies[key] = torch.empty_like(like, dtype=tensor.dtype)
                else:
                    copies[key] = layouts.sharded_like(like, tensor)
            return copies[key]

        return walk.replaced(state, torch.is_tensor, copy)


def _of_shape(tensors: list[Tensor | None], shape: tuple[int, ...]) -> Tensor | None:
    return next((t for t in tensors if t is not None and tuple(t.shape) == shape), None)
