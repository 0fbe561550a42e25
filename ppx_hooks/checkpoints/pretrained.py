"""Read weights from safetensors: one file, or the folder that ``save_pretrained`` writes."""

import json
from typing import Any

import safetensors
import torch

from ppx_hooks._support.models import layouts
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
    """Return the tensors by name. Of one with a sharded target, only this rank's part is read."""
    weights = {}
    for file in files:
        with file.on_disk() as path, _open(path) as opened:
            for key in opened.keys():  # noqa: SIM118
                like = targets.of_whole((key,), tuple(opened.get_slice(key).get_shape()))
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
