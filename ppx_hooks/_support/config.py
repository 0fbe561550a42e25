"""A run's config: any usual holder of settings, as JSON values without secrets."""

import argparse
import dataclasses
import enum
import functools
import hashlib
import json
import math
import numbers
import os
import re
import types
from collections.abc import Mapping, Sequence, Set
from typing import Any

from ppx_hooks._support.console.secrets import Masker

Config = dict[str, Any]

_MOST_ITEMS = 1000
_LONGEST_TEXT = 10_000
_MOST_LEVELS = 20


def as_config(given: Any, name: str = "config") -> Config:
    """Return settings as a nested dict of JSON values, with secrets masked."""
    if given is None:
        return {}
    if (fields := _fields(given)) is None:
        raise TypeError(
            f"{name} must map names to values, not be a {type(given).__name__}. Give a mapping, "
            "a dataclass or a namespace."
        )
    config, masker = _as_json(fields, (id(given),)), Masker()
    masker.value(config)  # This meets every secret, so that it is masked wherever else it is used.
    return {key: _shortened(value) for key, value in masker.value(config).items()}


def flattened(config: Mapping[str, Any], stem: str = "") -> Config:
    """Return a nested config with dotted names."""
    flat: Config = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{stem}{key}.")
        else:
            flat[f"{stem}{key}"] = value
    return flat


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Return the named parts of a value, if it has any."""
    if isinstance(value, type):
        return None
    if isinstance(value, Mapping):
        return value
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    # These are the methods of a namedtuple, of pydantic, of transformers and of wandb.
    for method in ("_asdict", "model_dump", "to_dict", "as_dict"):
        if callable(getattr(type(value), method, None)):
            if isinstance(fields := getattr(value, method)(), Mapping):
                return fields
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _as_json(fields: Mapping[Any, Any], holders: tuple[int, ...]) -> Config:
    """Convert the fields of an object. `holders` are the ids of it and of those that it is in."""
    converted = {}
    for key in fields:
        try:
            value = fields[key]
        except Exception:  # OmegaConf raises for a value that is yet to be set.
            value = None
        converted[str(key)] = _value(value, holders)
    return converted


def _value(value: Any, holders: tuple[int, ...]) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):  # JSON has no NaN or infinity.
        number = float(str(value)) if hasattr(value, "dtype") else float(value)
        return number if math.isfinite(number) else str(number)
    if isinstance(value, str | bytes | os.PathLike):
        return str(value)
    if id(value) in holders or len(holders) > _MOST_LEVELS:
        return "..."
    holders = (*holders, id(value))
    if hasattr(value, "shape") and hasattr(value, "tolist") and not isinstance(value, type):
        if math.prod(value.shape) > _MOST_ITEMS or getattr(value, "is_meta", False):
            return f"{type(value).__name__} of shape {tuple(value.shape)}"
        return _value(value.tolist(), holders)
    if (fields := _fields(value)) is not None:
        return _digest_if_many(_as_json(fields, holders))
    if isinstance(value, Sequence | Set) and not isinstance(value, range):
        items = [_value(item, holders) for item in value]
        return _digest_if_many(sorted(items, key=str) if isinstance(value, Set) else items)
    return _described(value)


def _described(value: Any) -> str:
    """Return a text for any other object, which is the same in the next process."""
    while isinstance(value, functools.partial):
        value = value.func
    if isinstance(name := getattr(value, "__name__", None), str):
        return name
    text = re.sub(r" at 0x[0-9a-f]+", "", str(value))
    return type(value).__name__ if "\n" in text else text


def _digest_if_many(items: Any) -> Any:
    return items if len(items) <= _MOST_ITEMS else f"{len(items)} items ({_digest(items)})"


def _shortened(value: Any) -> Any:
    """Cut long texts. This comes after the masking, which would not know half a secret."""
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_shortened, value))
    is_long = isinstance(value, str) and len(value) > _LONGEST_TEXT
    return f"{value[:200]}... ({_digest(value)})" if is_long else value


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
