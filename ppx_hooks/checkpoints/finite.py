"""The check for NaN and infinity.

What is checked is reduced to a `Reading`, which is sound or not. Its users differ only in when they
look: `extensions.Recover` before each step, the guards behind the device, and a save at all state.
"""

import collections
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppx_hooks._support.internals.tensor_lists import wide_norms_of
from ppx_hooks._support.models import modules
from ppx_hooks._support.serialization import codec, walk
from ppx_hooks.distributed.topology import Ranks

_LARGEST_NORM = 1e19  # Beyond it a square overflows in float32, which ruins Adam's state.
_CURE = "No checkpoint was written, and the last good one stays."
_FLOAT8_AT_ONCE = 1 << 22  # torch has no arithmetic on them, so they are widened piece by piece.


class Reading(NamedTuple):
    """A value such as a loss, the count that it is a mean over, and the norm of its gradient."""

    value: Any
    items: Any = 1
    norm: Any = 0.0

    @property
    def is_sound(self) -> Any:
        """A bool, or a tensor if the numbers are. A mean over nothing may be NaN."""
        return ((abs(self.value) < math.inf) | (self.items == 0)) & (self.norm < _LARGEST_NORM)

    def joined(self, ranks: Ranks) -> "Reading":
        """Return the reading of all ranks. They get the same numbers, and so decide alike."""
        if ranks.size == 1:
            return self
        own = [self.value * self.items, self.items, self.norm * self.norm]
        total, items, squares = ranks.tally("the check of an update", own).result()
        return Reading(total / (items or 1), items, math.sqrt(squares / ranks.size))


def read(loss: Any, items: Any, gradients: Iterable[Tensor] = ()) -> Reading:
    """Return a reading of floats, with one wait for the device. A mean over nothing reads as 0."""
    numbers = [loss, items, *_norms(gradients)]
    far = {n: x for n, x in enumerate(numbers) if isinstance(x, Tensor) and not x.is_cpu}
    if far:
        device = next(iter(far.values())).device
        together = [x.detach().reshape(()).to(device, torch.float32) for x in far.values()]
        for place, number in zip(far, torch.stack(together).tolist(), strict=True):
            numbers[place] = number
    loss, items, *norms = map(float, numbers)
    return Reading(loss if items else 0.0, items, math.hypot(*norms))


def _norms(tensors: Iterable[Any]) -> list[Tensor]:
    """Return norms whose squares, as a mean over the ranks, add up to that of all the tensors."""
    kinds = collections.defaultdict(list)
    for tensor in tensors:
        if type(tensor) is Tensor and not tensor.is_sparse:
            kinds[tensor.device, tensor.dtype, 1].append(tensor)
            continue
        shards = 1
        if modules.is_sharded(tensor):
            sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
            shards = math.prod(size for size, placement in sizes if not placement.is_replicate())
        for part in floats_in(tensor):
            kinds[part.device, part.dtype, shards].append(part)
    norms = {kind: torch.stack(wide_norms_of(same)).norm() for kind, same in kinds.items()}
    return [norm * math.sqrt(kind[2]) if kind[2] > 1 else norm for kind, norm in norms.items()]


class FiniteCheck:
    """Raises for a NaN or an infinity that a state did not have at the start of the run.

    Some are there by design: a mask of -inf may be a parameter, and a NaN may mark a buffer as
    unset. A buffer may also become infinite, as a running minimum does when it is reset. A
    running variance may not, since it would stay so.
    """

    def __init__(
        self, weights: Mapping[str, Any], optimizers: Mapping[str, Any], models: Iterable[nn.Module]
    ) -> None:
        held = {
            f"{name}/{number}": parameter
            for name, optimizer in optimizers.items()
            for number, parameter in enumerate(modules.parameters_of(optimizer))
        }
        saved = {name: optimizer.state_dict() for name, optimizer in optimizers.items()}
        state = {"models": weights, "loose_parameters": held}
        state["optimizers"] = codec.encode(saved, "state['optimizers']")
        self._at_start = {place: fault for place, t in _weights(state) if (fault := fault_of(t))}
        variances = {id(layer.running_var) for layer in normalising_layers(models)}
        self._variances = {
            (name, key)
            for name in weights
            for key, t in weights[name].items()
            if id(t) in variances
        }
        # By optimizer and the name of a value, such as "exp_avg": the faults that it may have.
        self._allowed: dict[tuple[str, str], set[str | None]] = {
            slot: set(map(fault_of, values)) for slot, values in _slots(state).items()
        }

    def check(self, state: Mapping[str, Any], parameters: Mapping[str, Collection[str]]) -> None:
        """Raise FloatingPointError if the weights or the optimizers have gone bad."""
        for (owner, key), value in _weights(state):
            fault = fault_of(value)
            is_buffer = owner is not None and key not in parameters[owner]
            is_variance = (owner, key) in self._variances
            by_design = "inf" if is_buffer and not is_variance else None
            if fault not in (None, self._at_start.get((owner, key)), by_design):
                whose = "the optimizers" if owner is None else f"model {owner!r}"
                cure = "Lower the learning rate, or clip the gradients."
                if is_variance:
                    cure = "Look for an extreme value in the data. Recover() skips such a batch."
                raise FloatingPointError(
                    f"{key!r} of {whose} holds {fault} at iteration {state['iteration']}. "
                    f"{_CURE} {cure}"
                )
        born_with = set(self._at_start.values())
        for (name, slot), values in _slots(state).items():
            if (name, slot) not in self._allowed:
                # An optimizer makes its state in its first step, and may start a value at inf.
                self._allowed[name, slot] = {"inf"} if all(map(_is_all_inf, values)) else set()
            for fault in set(map(fault_of, values)) - self._allowed[name, slot] - {None}:
                if fault in born_with and _mirrors_a_weight(values, fault, state):
                    continue
                raise FloatingPointError(
                    f"{slot!r} of optimizer {name!r} holds {fault} at iteration "
                    f"{state['iteration']}, so it can no longer train. {_CURE} Look for an "
                    "extreme value in the data, or clip the gradients."
                )


def normalising_layers(models: Iterable[nn.Module]) -> list[Any]:
    """Return the layers that say they keep a running variance, as BatchNorm does.

    An extreme input makes that infinite for good, while the loss and its gradient stay finite.
    """
    layers = modules.submodules(models)
    tracking = (layer for layer in layers if getattr(layer, "track_running_stats", False))
    return [layer for layer in tracking if torch.is_tensor(getattr(layer, "running_var", None))]


def _weights(state: Mapping[str, Any]) -> Iterator[tuple[tuple[str | None, str], Any]]:
    for name, weights in state.get("training_models", state["models"]).items():
        for key, value in weights.items():
            yield from (((name, key), tensor) for tensor in codec.tensors_in(value))
    for key, value in state["loose_parameters"].items():
        yield from (((None, key), tensor) for tensor in codec.tensors_in(value))


def _slots(state: Mapping[str, Any]) -> dict[tuple[str, str], list[Any]]:
    """Return the optimizers' tensors and floats, by the optimizer and the nearest name."""
    slots = collections.defaultdict(list)
    numbers = walk.leaves(state["optimizers"], lambda value: isinstance(value, Tensor | float))
    for (name, *keys), value in numbers:
        # A tensor that the codec has packed keeps the name that the optimizer gave it.
        keys = keys[:3] if keys[:1] == ["state"] else keys
        slots[name, next((k for k in reversed(keys) if isinstance(k, str)), "state")].append(value)
    return slots


def _mirrors_a_weight(values: list[Any], fault: str | None, state: Mapping[str, Any]) -> bool:
    """Return whether the fault is only where a weight has it too, as in a master copy."""
    weights = (part for _, w in _weights(state) if fault_of(w) == fault for part in floats_in(w))
    masks = [weight.isfinite() for weight in weights]
    return all(
        isinstance(value, Tensor)
        and any(torch.equal(part.isfinite(), mask) for part in floats_in(value) for mask in masks)
        for value in values
        if fault_of(value) == fault
    )


def _is_all_inf(value: Any) -> bool:
    if isinstance(value, float):
        return math.isinf(value)
    return fault_of(value) == "inf" and all(part.isinf().all() for part in floats_in(value))


def fault_of(value: Any) -> str | None:
    """Return "NaN" or "inf" if a float or a tensor of any kind holds one, and otherwise None."""
    if isinstance(value, float):
        return None if Reading(value).is_sound else "NaN" if math.isnan(value) else "inf"
    # A sound sum clears a tensor without the memory of a mask.
    suspects = [part for part in floats_in(value) if not Reading(part.sum().item()).is_sound]
    if any(part.isnan().any() for part in suspects):
        return "NaN"
    return "inf" if any(part.isinf().any() for part in suspects) else None


def floats_in(tensor: Any) -> Iterator[Tensor]:
    """Yield the floating-point numbers that this rank stores for a tensor, as ordinary tensors.

    Sparse, nested, sharded and quantized tensors and subclasses support few operations, so they
    are taken apart. What cannot be looked into, or cannot hold NaN, yields nothing.
    """
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from floats_in(inner)
        return
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return
    values = _stored_values(tensor.detach())
    if values.is_complex():
        yield torch.view_as_real(values.conj() if values.is_conj() else values)
    elif "float8" in str(values.dtype):
        yield from (part.float() for part in values.flatten().split(_FLOAT8_AT_ONCE))
    elif values.is_floating_point() and values.element_size() > 1:
        yield values


def _stored_values(tensor: Tensor) -> Tensor:
    if tensor.is_mkldnn:
        return tensor.to_dense()
    if tensor.is_sparse:
        return tensor.coalesce().values()
    if tensor.is_nested or tensor.layout != torch.strided:
        return tensor.values()
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
