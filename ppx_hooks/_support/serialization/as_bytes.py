"""Values as bytes, which are small, cannot change, and cost nothing to copy into a state.

The bytes come back from checkpoints, so reading them must not be able to run code.
"""

import io
import pickle
from typing import Any

import torch

from ppx_hooks._support.serialization import codec


def to_bytes(value: Any) -> bytes:
    """Return a value as bytes. It is a TypeError if a checkpoint could not hold that value."""
    _ValuePickler(file := io.BytesIO(), protocol=4).dump(value)
    return file.getvalue()


def from_bytes(data: bytes) -> Any:
    """Undo `to_bytes`."""
    return _ValueUnpickler(io.BytesIO(data)).load()


class _ValuePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Save what is no plain number, text or container as a checkpoint would."""
        if value is _load_value:
            return NotImplemented
        # Without the clone, a view would be saved with all of the tensor that it is a part of.
        torch.save(
            codec.map_tensors(codec.encode(value, "A value"), torch.clone), file := io.BytesIO()
        )
        return _load_value, (file.getvalue(),)


class _ValueUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Return the one function that `_ValuePickler` names, whatever the bytes ask for."""
        return _load_value


def _load_value(data: bytes) -> Any:
    return codec.decode(torch.load(io.BytesIO(data), weights_only=True))
