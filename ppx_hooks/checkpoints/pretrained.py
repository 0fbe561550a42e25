"""Weights as safetensors: one file, or the folder that ``save_pretrained`` writes."""

import json
import struct
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

from ppx_hooks._support.models import layouts
from ppx_hooks._support.serialization.digests import bytes_of
from ppx_hooks.checkpoints.staging import is_dense
from ppx_hooks.checkpoints.targets import Targets
from ppx_hooks.storage import Location

_FILE = "model.safetensors"
_INDEX = f"{_FILE}.index.json"


def files_of(source: Location) -> list[Location]:
    """List the safetensors files that a path stands for. A run's folder stands for none."""
    if source.name.endswith(".safetensors"):
        return [source]
    if source.is_file() or (source / "checkpoints").is_dir():
        return []
    if (source / _INDEX).is_file():
        names = json.loads((source / _INDEX).read_bytes())["weight_map"].values()
        return [source / name for name in sorted(set(names))]
    return [source / _FILE] if (source / _FILE).is_file() else []


def read(files: list[Location], targets: Targets) -> dict[str, torch.Tensor]:
    """Return the tensors by name. Of one that "main" has sharded, a rank reads its own part."""
    weights = {}
    for file in files:
        with file.on_disk() as path, _open(path) as opened:
            for key in opened.keys():  # noqa: SIM118
                shape = tuple(opened.get_slice(key).get_shape())
                like = targets.of_whole(("models", "main", key), shape)
                is_whole = like is None or like.is_meta
                weights[key] = opened.get_tensor(key) if is_whole else _own_part(path, key, like)
    return weights


def _open(path: str) -> Any:
    return safetensors.safe_open(path, "pt")


def _own_part(path: str, key: str, like: Any) -> torch.Tensor:
    # A map of its own, because the pages that were touched take memory for as long as it lasts.
    with _open(path) as opened:
        part = torch.empty_like(like)
        layouts.take_own_part(part, opened.get_slice(key))
    return part


def write(path: Location, weights: Mapping[str, Any]) -> None:
    """Write one file, tensor by tensor. The library would hold all its bytes twice in memory."""
    for key, value in weights.items():
        if not (isinstance(value, torch.Tensor) and is_dense(value)):
            kind = value.layout if type(value) is torch.Tensor else type(value).__name__
            raise TypeError(f"{key!r} is a {kind}, and safetensors holds only plain dense tensors.")
    keys = sorted(weights, key=lambda key: -weights[key].itemsize)  # So that each is aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key in keys:
        start, end = end, end + weights[key].nbytes
        header[key] = _description(weights[key]) | {"data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.commit(end) as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for key in keys:
            file.write(bytes_of(weights[key]))


def _description(tensor: torch.Tensor) -> dict[str, Any]:
    """Ask the library for its name of the dtype, and for how many values one element packs."""
    sample = safetensors.torch.save({"one": torch.empty(1, dtype=tensor.dtype, device="cpu")})
    one = json.loads(sample[8 : -tensor.itemsize])["one"]
    last = [size * one["shape"][0] for size in tensor.shape[-1:]]
    return {"dtype": one["dtype"], "shape": [*tensor.shape[:-1], *last]}
