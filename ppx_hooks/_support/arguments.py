"""Checks for arguments that many public calls share."""

import difflib
import math
import numbers
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Any, TypeVar

T = TypeVar("T")


def whole(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int. ``1e5`` passes; ``2.5`` and ``True`` do not."""
    number = exact(name, value, zero=True)
    if number.denominator != 1 or number < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(number)


def exact(name: str, value: Any, *, zero: bool = False) -> Fraction:
    """Return a positive number as the fraction that the user meant: 0.1 is 1/10, 1/3 a third."""
    if getattr(value, "ndim", None) == 0 and not isinstance(value, numbers.Real):
        value = value.numpy()[()] if hasattr(value, "numpy") else value[()]
    if isinstance(value, bool) or not isinstance(value, numbers.Number):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    real: Any = value
    if not math.isfinite(real) or real < 0 or (real == 0 and not zero):
        raise ValueError(f"{name} must be {'0 or more' if zero else 'above 0'}, not {value!r}.")
    written = Fraction(str(value))
    simple = written.limit_denominator(10**6)
    return simple if math.isclose(simple, written, rel_tol=1e-15) else written


def flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. Text such as "no", which would count as true, does not pass."""
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value` if it is among `choices`."""
    if isinstance(value, str) and value in choices:
        return value
    listed = ", ".join(map(repr, choices))
    raise ValueError(f"{name} must be one of {listed}, not {value!r}.{hint(value, choices)}")


def hint(value: Any, choices: Collection[str]) -> str:
    """Suggest the choice that `value` may be a misspelling of."""
    close = difflib.get_close_matches(str(value), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def named(name: str, value: T | Mapping[str, T], needs: str, kind: str) -> dict[str, T]:
    """Return one object or a mapping as a dict. One object is named "main"."""
    items: Any = value if isinstance(value, Mapping) else {"main": value}
    for key, item in items.items():
        if not isinstance(key, str) or isinstance(item, type) or not hasattr(item, needs):
            raise TypeError(
                f"{name} must be {kind} or a mapping from names to them, "
                f"but {key!r} is a {type(item).__name__}."
            )
    return dict(items)
