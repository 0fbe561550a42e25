"""Common Python values as data that ``torch.load(weights_only=True)`` accepts, and back.

A value that torch refuses becomes ``{"__ppx__": kind, "value": what torch accepts}``.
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

from ppx_hooks._support.internals.tensors import as_leaf_of_class
from ppx_hooks._support.models.modules import is_sharded
from ppx_hooks._support.serialization import walk
from ppx_hooks._support.serialization.walk import Place

TAG = "__ppx__"
_AS_IS = {type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size}
_MOST_BITS = 2000  # torch does not load a larger integer.
_DICTS = dict, collections.OrderedDict
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (int, float, list, dict, set, str)}
_BASES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (collections.OrderedDict, dict, list, tuple, set, frozenset, str, bytes, int, float)
}


def _pack_array(array: Any) -> list[Any]:
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects")
    if hasattr(array, "mask"):
        raise TypeError("a masked array")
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
    return [type(value).__module__, type(value).__qualname__]


def _find_class(name: list[str]) -> Any:
    # Nothing is imported or called, so a file cannot run code.
    found: Any = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _pack_record(value: Any) -> list[Any]:
    """Pack an enum member, a namedtuple or a dataclass."""
    name, content = _class_name(value), value
    if isinstance(value, enum.Enum):  # A union of flags has no name of its own.
        content = value.name if value.name in type(value).__members__ else value.value
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        content = list(value)
    elif dataclasses.is_dataclass(value):  # `__post_init__` may set more than the fields.
        content = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        content |= getattr(value, "__dict__", {})
        content.pop("__orig_class__", None)  # `typing` sets it on an instance of ``Box[int]``.
    else:
        raise TypeError(f"a {'.'.join(name)}")
    if _find_class(name) is not type(value):
        raise TypeError(f"a {name[1]}, whose class is not at the top level of a module")
    return [name, content]


def _unpack_record(parts: list[Any]) -> Any:
    kind, content = _find_class(parts[0]), parts[1]
    if isinstance(kind, enum.EnumMeta):
        return kind[content] if isinstance(content, str) else kind(content)
    if isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return tuple.__new__(kind, content)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        record: Any = object.__new__(kind)
        for field in dataclasses.fields(kind):
            object.__setattr__(record, field.name, content.pop(field.name))
        getattr(record, "__dict__", {}).update(content)
        return record
    raise ValueError(f"The checkpoint holds a {'.'.join(parts[0])}. Define or import it first.")


def _find_subclass(base: Any, name: list[str]) -> Any:
    """Return the subclass of `base` with that name. Of those in a function, the newest."""
    found = _find_class(name)
    if isinstance(found, type) and issubclass(found, base):
        return found
    known = [base]
    for kind in known:
        known += type.__subclasses__(kind)
    for kind in reversed(known):
        if [kind.__module__, kind.__qualname__] == name:
            return kind
    raise ValueError(f"The checkpoint holds a {'.'.join(name)}. Define or import it first.")


def _pack_subclass(value: Any) -> list[Any]:
    """Pack an instance of a class that derives from a built-in container, text or number."""
    name, base = next((n, base) for n, base in _BASES.items() if isinstance(value, base))
    attributes = getattr(value, "__dict__", {})
    content = str.__str__(value) if base is str else base(value)
    # A dict whose items are also its attributes is its own `__dict__`.
    parts = [_class_name(value), name, content, None if attributes is value else attributes]
    try:
        _unpack_subclass(parts)
    except (TypeError, ValueError):  # A class that is written in C cannot be made like this.
        raise TypeError(f"a {'.'.join(_class_name(value))}") from None
    return parts


def _unpack_subclass(parts: list[Any]) -> Any:
    name, base, content, attributes = parts[0], _BASES[parts[1]], parts[2], parts[3]
    # Only methods of the built-in class are called, so a file cannot run code.
    value = base.__new__(_find_subclass(base, name), content)
    if issubclass(base, dict):
        for key, item in content.items():
            base.__setitem__(value, key, item)
    elif base in (list, set):
        base.__init__(value, content)
    if attributes is None:
        object.__setattr__(value, "__dict__", value)
    elif attributes:
        vars(value).update(attributes)
    return value


def _pack_tensor(tensor: torch.Tensor) -> list[Any]:
    """Pack a leaf that requires gradients, a Parameter, or another thin subclass."""
    attributes = {} if type(tensor) in (torch.Tensor, torch.nn.Parameter) else vars(tensor)
    data = tensor.detach()
    data = data if type(data) is torch.Tensor else data.as_subclass(torch.Tensor)
    return [_class_name(tensor), data, tensor.requires_grad and tensor.is_leaf, attributes]


def _unpack_tensor(parts: list[Any]) -> torch.Tensor:
    name, data, requires_grad, attributes = parts
    kind = _find_subclass(torch.Tensor, name)
    tensor = as_leaf_of_class(data, kind, requires_grad)
    vars(tensor).update(attributes)
    return tensor


def _pack_wrapper(tensor: Any) -> list[Any]:
    """Pack a subclass that is made of other tensors, by the protocol that torch.compile uses."""
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    return [_class_name(tensor), inner, context, tensor.shape, tensor.stride()]


def _unpack_wrapper(parts: list[Any]) -> Any:
    return _find_subclass(torch.Tensor, parts[0]).__tensor_unflatten__(*parts[1:])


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
    "Path": (pathlib.Path, str, pathlib.Path),
    "PureWindowsPath": (pathlib.PureWindowsPath, str, pathlib.PureWindowsPath),
    "PurePath": (pathlib.PurePath, str, pathlib.PurePosixPath),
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
    # `_kind_of` chooses the rest by other means than their type.
    "OrderedDict": (object, lambda d: list(d.items()), collections.OrderedDict),
    "subclass": (object, _pack_subclass, _unpack_subclass),
    "tensor": (object, _pack_tensor, _unpack_tensor),
    "wrapper": (object, _pack_wrapper, _unpack_wrapper),
}


def is_thin_subclass(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's class is one that torch refuses, around ordinary storage."""
    return not _torch_loads(tensor) and not hasattr(tensor, "__tensor_flatten__")


def _torch_loads(tensor: torch.Tensor) -> bool:
    kind = type(tensor)
    if kind is torch.Tensor or torch.nn.parameter.is_lazy(tensor):
        return True
    # Its own copies may share the tensors inside it, as torchao's do, so it is always taken apart.
    if hasattr(tensor, "__tensor_flatten__") and not (is_sharded(tensor) or tensor.is_nested):
        return False
    return kind in torch.serialization.get_safe_globals()


def _kind_of(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "tensor" if _torch_loads(value) or is_thin_subclass(value) else "wrapper"
    name, base = next((n, base) for n, (base, _, _) in _KINDS.items() if isinstance(value, base))
    if name in ("enum", "ndarray", "numpy") or (
        isinstance(value, tuple) and hasattr(value, "_fields")
    ):
        return name
    if type(value) in (base, collections.OrderedDict) or name == "defaultdict":
        return "OrderedDict" if type(value) is collections.OrderedDict else name
    return "subclass" if isinstance(value, tuple(_BASES.values())) else name


def _needs_packing(value: Any) -> bool:
    kind = type(value)
    if kind in _DICTS:
        return TAG in value or not _AS_IS.issuperset(map(type, value))
    if kind is int:
        return bool(value.bit_length() >= _MOST_BITS)
    return kind not in _AS_IS and kind not in (list, tuple)


def encode(value: Any, where: str = "state", holders: tuple[int, ...] = ()) -> Any:
    """Return `value` in new containers that torch accepts. Tensors are shared, not copied.

    `where` names the value in an error, and `holders` are the ids of the objects that it is in.
    """

    def pack(place: Place, item: Any) -> Any:
        if isinstance(item, torch.Tensor) and _torch_loads(item):
            if not (item.requires_grad and item.is_leaf and type(item) is torch.Tensor):
                return item.detach() if item.requires_grad else item
        name = where + "".join(f"[{key!r}]" for key in place)
        if id(item) in holders:
            raise TypeError(f"{name} holds itself, which a checkpoint cannot. Leave that link out.")
        kind = _kind_of(item)
        try:
            packed = _KINDS[kind][1](item)
        except TypeError as error:
            raise TypeError(
                f"{name} is {error}, which a checkpoint cannot hold safely. Have state_dict() "
                "return tensors, arrays, numbers, text and containers of those."
            ) from None
        return {TAG: kind, "value": encode(packed, name, (*holders, id(item)))}

    return walk.replaced(value, _needs_packing, pack)


def decode(value: Any) -> Any:
    """Undo `encode`."""

    def unpack(_: Place, item: dict[str, Any]) -> Any:
        return _KINDS[item[TAG]][2](decode(item["value"]))

    return walk.replaced(value, walk.marked(TAG), unpack)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Copy the containers of encoded data, with `change` applied to each tensor."""
    return walk.replaced(value, torch.is_tensor, lambda _, tensor: change(tensor))


def tensors_in(value: Any) -> list[torch.Tensor]:
    """List the tensors in nested dicts, lists and tuples, in the order of `map_tensors`."""
    return [tensor for _, tensor in walk.leaves(value, torch.is_tensor)]


def transformed(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """Copy any value that `encode` takes, with `change` applied to the data of each tensor."""
    return decode(map_tensors(encode(value), change))
