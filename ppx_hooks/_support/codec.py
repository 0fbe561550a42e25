"""Common Python values as data that ``torch.load(weights_only=True)`` accepts, and back.

A value that torch refuses becomes ``{"__ppx__": kind, "value": plain data}``.
"""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

TAG = "__ppx__"
_AS_IS = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set, str)}


def _pack_array(array: Any) -> list[Any]:
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects")
    data = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
    return [np.lib.format.dtype_to_descr(array.dtype), array.shape, data]


def _unpack_array(parts: list[Any]) -> Any:
    dtype = np.lib.format.descr_to_dtype(parts[0])
    return np.frombuffer(parts[2].numpy().tobytes(), dtype).reshape(parts[1]).copy()


def _factory_name(value: "collections.defaultdict[Any, Any]") -> str:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return name
    raise TypeError(f"a defaultdict whose factory is none of {', '.join(_FACTORIES)}")


def _class_name(value: Any) -> list[str]:
    name = [type(value).__module__, type(value).__qualname__]
    if _find_class(name) is not type(value):
        raise TypeError(f"a {name[1]}, whose class is not at the top level of a module")
    return name


def _find_class(name: list[str]) -> Any:
    # Nothing is imported or called, so a file cannot run code.
    found: Any = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _unpack_record(parts: list[Any]) -> Any:
    """Rebuild an enum member, a namedtuple or a dataclass."""
    kind, content = _find_class(parts[0]), parts[1]
    if isinstance(kind, enum.EnumMeta):
        return kind[content]
    if isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return tuple.__new__(kind, content)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        record: Any = object.__new__(kind)
        for field in dataclasses.fields(kind):
            object.__setattr__(record, field.name, content[field.name])
        return record
    raise ValueError(f"The checkpoint holds a {'.'.join(parts[0])}. Define or import it first.")


def _pack_record(value: Any) -> list[Any]:
    if isinstance(value, enum.Enum):
        return [_class_name(value), value.name]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [_class_name(value), list(value)]
    if dataclasses.is_dataclass(value):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return [_class_name(value), fields]
    raise TypeError(f"a {type(value).__module__}.{type(value).__qualname__}")


# kind: (type, pack, unpack). The first type that matches is used.
_KINDS: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "enum": (enum.Enum, _pack_record, _unpack_record),
    "ndarray": (np.ndarray, _pack_array, _unpack_array),
    "numpy": (np.generic, _pack_array, lambda parts: _unpack_array(parts)[()]),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "bytearray": (bytearray, bytearray.hex, bytearray.fromhex),
    "str": (str, str.__str__, str),
    "int": (int, hex, lambda text: int(text, 16)),
    "complex": (complex, str, complex),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "range": (range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    "deque": (collections.deque, lambda d: [list(d), d.maxlen], lambda p: collections.deque(*p)),
    "Counter": (collections.Counter, dict, collections.Counter),
    "defaultdict": (
        collections.defaultdict,
        lambda d: [_factory_name(d), dict(d)],
        lambda parts: collections.defaultdict(_FACTORIES[parts[0]], parts[1]),
    ),
    "dict": (dict, lambda d: list(d.items()), dict),
    "Path": (pathlib.PurePath, str, pathlib.Path),
    "Fraction": (fractions.Fraction, str, fractions.Fraction),
    "Decimal": (decimal.Decimal, str, decimal.Decimal),
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda t: [t.days, t.seconds, t.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "Namespace": (argparse.Namespace, vars, lambda d: argparse.Namespace(**d)),
    "SimpleNamespace": (types.SimpleNamespace, vars, lambda d: types.SimpleNamespace(**d)),
    "record": (object, _pack_record, _unpack_record),
}


def rebuild(mapping: dict[Any, Any], items: Any) -> dict[Any, Any]:
    """Make a dict of the same kind from `items`, keeping a module's version notes."""
    result = type(mapping)(items)
    if hasattr(mapping, "_metadata"):
        result._metadata = mapping._metadata  # type: ignore[attr-defined]
    return result


def _plain_tensor(tensor: torch.Tensor, where: str) -> torch.Tensor:
    kind = type(tensor)
    if kind in (torch.Tensor, torch.nn.Parameter) or kind in torch.serialization.get_safe_globals():
        return tensor
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.as_subclass(torch.Tensor)
    raise TypeError(
        f"{where} is a {kind.__name__}, which torch would refuse to load. "
        "Allow it with torch.serialization.add_safe_globals."
    )


def encode(value: Any, where: str = "state") -> Any:
    """Return `value` in new containers of plain data. Tensors are shared, not copied."""
    kind = type(value)
    if kind in _AS_IS and (kind is not int or value.bit_length() < 2000):
        return value
    if isinstance(value, torch.Tensor):
        return _plain_tensor(value.detach() if value.requires_grad else value, where)
    if kind is list or kind is tuple:
        if set(map(type, value)) == {int} and max(map(abs, value)).bit_length() < 2000:
            return kind(value)  # A sampler's indices may be millions.
        return kind(encode(item, f"{where}[{n}]") for n, item in enumerate(value))
    if (
        kind in (dict, collections.OrderedDict)
        and TAG not in value
        and all(type(key) in _AS_IS for key in value)
    ):
        return rebuild(value, ((k, encode(v, f"{where}[{k!r}]")) for k, v in value.items()))
    name, pack = next((n, pack) for n, (cls, pack, _) in _KINDS.items() if isinstance(value, cls))
    try:
        packed = pack(value)
    except TypeError as error:
        raise TypeError(
            f"{where} is {error}, which a checkpoint cannot hold safely. Have state_dict() "
            "return tensors, arrays, numbers, text and containers of those."
        ) from None
    return {TAG: name, "value": encode(packed, where)}


def decode(value: Any) -> Any:
    """Undo `encode`."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(map(decode, value))
    if kind not in (dict, collections.OrderedDict):
        return value
    if TAG in value:
        return _KINDS[value[TAG]][2](decode(value["value"]))
    return rebuild(value, ((key, decode(item)) for key, item in value.items()))


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Copy the containers of encoded data, with `change` applied to each tensor."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return rebuild(value, [(key, map_tensors(item, change)) for key, item in value.items()])
    if type(value) in (list, tuple):
        return type(value)([map_tensors(item, change) for item in value])
    return value
