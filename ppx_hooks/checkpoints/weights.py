"""Weights alone, for fine-tuning and inference."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from ppx_hooks._support import arguments, codec, modules, states
from ppx_hooks._support.console import say
from ppx_hooks.checkpoints import store
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.manager.snapshot import check_format
from ppx_hooks.storage import files

RECORD = "best.json"
PathLike = str | os.PathLike[str]


def read_record(path: Path) -> dict[str, Any]:
    """Return what `KeepBest` has noted of the checkpoints in its folder."""
    try:
        return json.loads(path.read_bytes())  # type: ignore[no-any-return]
    except ValueError as error:
        raise DamagedCheckpointError(
            f"{path} is damaged. The checkpoints beside it can be loaded by their own names."
        ) from error


def locate(source: PathLike) -> Path:
    """Return the verified checkpoint that a path stands for.

    That is the path itself, the best in a folder of `KeepBest`, or the newest sound one in a
    run's folder or in its ``checkpoints``.
    """
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no checkpoint at {path}.")
    if path.is_file() or (path / "shards").is_dir():
        store.verify(path)
        return path
    records = [path / RECORD] if (path / RECORD).exists() else sorted(path.glob(f"*/{RECORD}"))
    records = [
        r
        for r in records
        if r.parent == path or not re.search(r"\.(old|damaged)\d+$", r.parent.name)
    ]
    if len(records) > 1:
        raise ValueError(f"Choose one of {[str(record.parent) for record in records]}.")
    if records:
        kept = read_record(records[0])["kept"]
        candidates = [records[0].parent / store.name_of(item["iteration"]) for item in kept]
    else:
        candidates = list((store.listed(path) or store.listed(path / "checkpoints")).values())
    found, damaged = store.first_sound(candidates)
    if found is None:
        raise FileNotFoundError(f"{path} holds no checkpoint.")
    if damaged:
        say(f"{damaged[0]} is damaged. Using {found}.")
    return found


def read_weights(source: PathLike, name: str | None = None) -> dict[str, Any]:
    """Return one model's weights from a checkpoint, a run's folder or a file of weights."""
    if str(source).endswith(".safetensors"):
        return safetensors.torch.load_file(Path(source).expanduser())

    def select(state: Any) -> Any:
        if not isinstance(state, Mapping):
            raise ValueError(f"{source} holds a {type(state).__name__}, not weights by name.")
        if not isinstance(state.get("models"), Mapping):
            return state
        if "format" in state:
            check_format(state)
        models = state["models"]
        default = next(iter(models)) if len(models) == 1 else "main"
        return models[arguments.one_of("name", default if name is None else name, models)]

    return codec.decode(store.read(locate(source), select=select))  # type: ignore[no-any-return]


def load_weights(
    model: nn.Module, source: PathLike, *, name: str | None = None, strict: bool = True
) -> dict[str, str]:
    """Load weights, and nothing else, into a model that may be compiled, wrapped or sharded::

        load_weights(model, "result")        # the newest checkpoint of that run
        load_weights(model, "result/best")   # the one that KeepBest chose

    Args:
        source: A checkpoint, a run's folder, a saved ``state_dict`` or a safetensors file.
        name: Which of the checkpoint's models. The default is the only one, or "main".
        strict: With False, load the keys that fit and leave the others.

    Returns:
        The keys that were left, each with the reason.
    """
    weights = read_weights(source, name)
    states.materialize(model, weights)
    weights = states.plain_keys(weights, model)
    left = states.differences(model, weights)
    fitting = [(key, value) for key, value in weights.items() if key not in left]
    # safetensors files hold tied weights under one of their names.
    named = model.named_parameters(remove_duplicate=False)
    own = {modules.plain_name(model, key): parameter for key, parameter in named}
    covered = {own[key] for key, _ in fitting if key in own}
    left = {k: why for k, why in left.items() if k in weights or own.get(k) not in covered}
    if left and (strict or not fitting):
        cure = "strict=False loads the keys that fit." if fitting else "No key fits."
        raise ValueError(f"{source} does not fit the model:{states.list_differences(left)}\n{cure}")
    states.load_plain_state(model, codec.rebuild(weights, fitting))
    return left


def export_safetensors(source: PathLike, destination: PathLike, *, name: str | None = None) -> None:
    """Write one model's weights from a checkpoint or a run's folder as a safetensors file."""
    tensors, seen = {}, set()
    for key, value in read_weights(source, name).items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{key!r} is a {type(value).__name__}; safetensors holds only tensors.")
        storage = value.untyped_storage().data_ptr()  # The format has no tied weights.
        tensors[key] = (value.clone() if storage in seen else value).contiguous()
        seen.add(storage)
    path = Path(destination).expanduser()
    with files.atomic(path) as file:
        file.write(safetensors.torch.save(tensors, {"format": "pt"}))
