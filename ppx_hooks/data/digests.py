"""Short descriptions of samples and batches, by which they are recognised when read again.

A digest describes each field on its own, so that labels still identify a sample whose image was
augmented. Floats are compared with a tolerance, because another CPU may round them differently.
"""

import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppx_hooks._support.objects.walk import attributes_of
from ppx_hooks.batches.structure import by_path, fields_of

#: By field: a checksum, or for floats [a checksum of the shape, their scale, *projections].
Digest = dict[str, Any]

_MOST_VALUES, _MOST_ITEMS = 4096, 16
_DIRECTIONS = np.sin(np.outer([1.7, 2.9, 4.3, 5.3], np.arange(1, _MOST_VALUES + 1) ** 1.5))


class _Part(NamedTuple):
    """A value of a sample, and how many levels below it are read.

    Attributes:
        is_hidden: Whether it is inside an unknown object, where a number may be an address or a
            time. Only arrays count there.
    """

    value: Any
    depth: int = 8
    is_hidden: bool = False


def digest(item: Any) -> Digest:
    """Describe a sample or a batch. Of a large array, a few thousand values are read."""
    fields = by_path(_Part(item), _inside).items()
    return {"".join(f"/{key}" for key in path): _describe(part.value) for path, part in fields}


def _inside(part: _Part) -> dict[Any, _Part] | None:
    """Return None for a field, and otherwise the parts of it that are read, which may be none."""
    value, depth, is_hidden = part
    if isinstance(value, Tensor):
        return {} if value.layout != torch.strided or value.is_nested or value.is_meta else None
    if _is_array(value):
        return None
    if isinstance(value, int | float | str | bytes):
        return {} if is_hidden else None
    if isinstance(value, list | tuple):
        is_row = value and isinstance(value[0], int | str | bytes) and not is_hidden
        if is_row and len(set(map(type, value[:_MOST_VALUES]))) == 1:
            return None
        items: Any = dict(enumerate(value[:_MOST_ITEMS]))
    elif (items := fields_of(value)) is None:  # A graph batch, say.
        items, depth, is_hidden = attributes_of(value), min(depth, 3), True
    return {key: _Part(item, depth - 1, is_hidden) for key, item in items.items() if depth}


def _is_array(value: Any) -> bool:
    """Return whether numpy can read a value, as it can one of PIL's images."""
    return hasattr(type(value), "__array_interface__")


def _describe(value: Any) -> Any:
    if _is_array(value) and (value := np.asarray(value)).dtype.kind not in "biufc":
        value = ascii(value.flat[:64].tolist())
    if isinstance(value, str | bytes | int | list | tuple):
        parts = value[:_MOST_VALUES] if isinstance(value, list | tuple) else [value]
        return zlib.crc32(b"\0".join(map(_as_bytes, parts)))
    if isinstance(value, float):
        value = np.array(value)
    shape = zlib.crc32(ascii(tuple(value.shape)).encode())
    flat = value.reshape(-1)
    flat = flat[:: len(flat) // _MOST_VALUES + 1]
    if isinstance(flat, Tensor):
        flat = flat.detach().cpu()
        flat = flat.abs() if flat.is_complex() else flat.dequantize() if flat.is_quantized else flat
        flat = (flat.double() if flat.is_floating_point() else flat).as_subclass(Tensor).numpy()
    if flat.dtype.kind in "biu":
        return zlib.crc32(flat.astype(np.int64).tobytes(), shape)
    values = np.nan_to_num(flat.real.astype(np.float64), posinf=0, neginf=0)
    projections = (_DIRECTIONS[:, : len(values)] * values).sum(axis=1)
    return [shape, float(np.abs(values).sum()), *projections.tolist()]


def _as_bytes(part: str | bytes | int) -> bytes:
    if isinstance(part, bytes):
        return part
    if isinstance(part, str) and part.startswith(("/", "file:")) and " " not in part:
        part = part.rpartition("/")[2]  # The data may lie in another folder on the next machine.
    return ascii(part).encode()


def _equal(old: Any, new: Any) -> bool:
    if not (isinstance(old, list) and isinstance(new, list)):
        return bool(old == new)
    return old[0] == new[0] and all(
        abs(a - b) <= 1e-6 * old[1] for a, b in zip(old[1:], new[1:], strict=True)
    )


def differing_fields(old: Sequence[Digest], new: Sequence[Digest]) -> set[str]:
    """Return the fields that differ in any pair of digests."""
    return {
        field
        for a, b in zip(old, new, strict=False)
        for field in a.keys() | b.keys()
        if not _equal(a.get(field), b.get(field))
    }


def distance(field: str, old: Sequence[Digest], new: Sequence[Digest]) -> float | None:
    """Return how far a field is from itself in two reads, given how far its items are apart.

    It is 0 for the same items in the same order, near 0 for noisy copies of them, and about 1 or
    more for others. None means that the field cannot tell, because it is the same in every item.
    """
    pairs: list[Any] = [(a.get(field), b.get(field)) for a, b in zip(old, new, strict=False)]
    if all(_equal(pairs[0][0], a) for a, _ in pairs):
        return None
    if all(_equal(a, b) for a, b in pairs):
        return 0
    if not all(isinstance(value, list) for pair in pairs for value in pair):
        return 1
    first, second = (np.array([pair[n][2:] for pair in pairs]) for n in (0, 1))
    spread = np.square(first - first.mean(axis=0)).sum()
    return float(np.square(first - second).sum() / (2 * spread)) if spread else 1


def is_near(distance: float | None) -> bool:
    """Return whether a `distance` shows the same items."""
    return distance is not None and distance < 0.02


def may_be_noise(old: Digest, new: Digest) -> bool:
    """Return whether one item may be the other under another augmentation.

    Its whole numbers and texts must be the same. If it has none, its floats must be close.
    """
    differing = differing_fields([old], [new])
    if old.keys() != new.keys() or not all(isinstance(old[field], list) for field in differing):
        return False
    return any(not isinstance(value, list) for value in old.values()) or is_close(old, new)


def is_close(old: Digest, new: Digest) -> bool:
    """Return whether the floats of two items with the same fields are within a tenth."""
    floats = [(old[field], new[field]) for field in old if isinstance(old[field], list)]
    return all(
        a[0] == b[0] and math.dist(a[2:], b[2:]) <= math.hypot(*a[2:]) / 10 for a, b in floats
    )


def same_items(old: Sequence[Digest], new: Sequence[Digest]) -> bool:
    """Return whether two reads gave the same items in the same order, augmented or not."""
    if not differing_fields(old, new):
        return True
    if len(old) == 1:
        return may_be_noise(old[0], new[0])
    return any(is_near(distance(field, old, new)) for field in old[0])
