"""What an update has made, and whether two of those differ by more than rounding."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppx_hooks._support.models.buffers import is_plain

#: The kinds of value that only an optimizer's step decides.
OF_THE_STEP = ("the change of", "the optimizer's state for")
LOSS, REPORT, GRADIENT, BUFFER = "the", "the value", "the gradient of", "the buffer"
WEIGHT, STATE = OF_THE_STEP
_SAMPLE_SIZE, _SUMS = 16_384, 251
_STRIDE = 2_654_435_761  # A large prime, whose multiples spread over all dimensions of a tensor.
_NEGLIGIBLE = 1e-6  # A loss, report or buffer this close to 0 may be nothing but rounding.


class Key(NamedTuple):
    """Names a value: its kind, its own name or its parameter's, and which part of that it is."""

    kind: str
    name: str
    part: str = ""


class Sample(NamedTuple):
    """Elements of a tensor on the host, with the epsilon of the type that held them."""

    values: Tensor
    epsilon: float


Outcome = Mapping[Key, Sample]


def sample(tensor: Any) -> Sample | None:
    """Take elements at places that depend only on the size. A special tensor gives None."""
    if isinstance(tensor, Tensor) and tensor.is_sparse:
        tensor = tensor.to_dense()
    if not is_plain(tensor) or tensor.is_quantized:
        return None
    tensor = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
    values = tensor.flatten()
    if len(values) > _SAMPLE_SIZE:
        places = torch.arange(_SAMPLE_SIZE, device="cpu") * _STRIDE % len(values)
        values = values[places.to(values.device)]
    epsilon = torch.finfo(values.dtype).eps if values.is_floating_point() else 0
    return Sample(values.to("cpu", copy=True).float(), epsilon)


def sums(tensor: Tensor) -> Tensor | None:
    """Fold a large tensor, whose sample may miss the few rows of an embedding that are not 0."""
    if not is_plain(tensor) or tensor.numel() <= _SAMPLE_SIZE:
        return None
    return tensor.flatten()[: tensor.numel() // _SUMS * _SUMS].view(-1, _SUMS).sum(0)


class Comparison:
    """Measures other outcomes against the eager one.

    Args:
        before: The weights, buffers and optimizer state that the update began with.
        tolerance: The share of its size by which a value may be off.
    """

    def __init__(self, before: Outcome, eager: Outcome, tolerance: float) -> None:
        self._before, self._eager, self._tolerance = before, eager, tolerance
        found = [each.values for key, each in eager.items() if key == Key(GRADIENT, key.name)]
        elements = torch.cat(found).nan_to_num(0, 0, 0) if found else torch.zeros(1, device="cpu")
        self._typical_gradient = _norm(elements) / math.sqrt(max(len(elements), 1))

    def errors(self, other: Outcome) -> dict[Key, float]:
        """Return the distance from the eager value of each value that is beyond the tolerance."""
        measured = {key: self._measure(key, other) for key in {**self._eager, **other}}
        return {key: error for key, (error, allowed) in measured.items() if not error <= allowed}

    def reach(self, key: Key, noisy: Outcome) -> float:
        """Return how far rounding may move a value, by an outcome that has been given noise."""
        # The error of a few elements varies more by chance than that of many.
        factor = 3 if key in noisy and len(noisy[key].values) >= 16 else 10
        return factor * self._measure(key, noisy)[0]

    def _measure(self, key: Key, other: Outcome) -> tuple[float, float]:
        expected, found = self._eager.get(key), other.get(key)
        if expected is None and found is not None and key.kind == GRADIENT:
            # Compiled code may give zeros where eager code gives no gradient.
            expected = Sample(torch.zeros_like(found.values), 0)
        if expected is None or found is None or expected.values.shape != found.values.shape:
            return math.inf, 0
        compared = expected.values.isfinite()
        values, root = expected.values[compared], math.sqrt(compared.sum())
        size, start = _norm(values), self._before.get(key)
        allowed = 2 * expected.epsilon * size
        if start is not None and start.values.shape == compared.shape:
            size = _norm((values - start.values[compared]).nan_to_num(0, 0, 0))
        if key.kind == GRADIENT:
            # A true gradient of 0, as of a bias before BatchNorm, is nothing but rounding errors.
            size = max(size, self._typical_gradient * root)
        elif key.kind not in OF_THE_STEP:
            allowed += _NEGLIGIBLE * root
        return _norm(found.values[compared] - values), allowed + self._tolerance * size


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))
