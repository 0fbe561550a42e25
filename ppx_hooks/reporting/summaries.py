"""Count-weighted means that take no device wait until they are read."""

import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, float32, float64, zeros

from ppx_hooks._support.models import modules

Number = float | Tensor
Sums = dict[str, list[float]]
#: The (mean, count) pairs whose means add up to one value, such as a loss. The main one is first.
Addends = tuple[tuple[Any, Any], ...]
NO_COUNTS: Mapping[str, Any] = {}
NO_ADDENDS: Mapping[str, Any] = {}
# An addend is summed under its value's key, the number of addends and its place, joined by this.
_ADDEND = "\0+"
# A key's sums are [total, count]. Those of a `Last` or a `Sum` have its code as a third number.
_CODES = {"last": 1.0, "sum": 2.0}


class _Marked:
    kind: ClassVar[str]
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value.detach() if isinstance(value, Tensor) else value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"


class Last(_Marked):
    """A value to report, of which a row shows the latest and not the mean::

        report({"temperature": Last(temperature)})

    On several ranks the row has the mean of each rank's latest.
    """

    kind = "last"
    __slots__ = ()


class Sum(_Marked):
    """A value to report, of which a row shows the sum over iterations and ranks::

    report({"tokens": Sum(mask.sum())})
    """

    kind = "sum"
    __slots__ = ()


def as_number(value: Any) -> Number | None:
    """Return a reported scalar as a float, or as a tensor if it is on an accelerator.

    Anything else, such as text or an image, gives None.
    """
    if type(value) in (float, int):
        return float(value)
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.is_complex():
            return None
        if type(value) is not Tensor:
            value = modules.joined(value.detach())
        return float(value.item()) if value.is_cpu else value.detach().reshape(())
    if isinstance(value, _Marked):
        return as_number(value.value)
    if isinstance(value, numbers.Real | np.bool_):
        return float(value)
    if isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    # ppe lets a function stand for a value that is costly to compute.
    return as_number(value()) if callable(value) else None


def weigh(
    observation: Mapping[str, Any], counts: Mapping[str, float], default: float = 1
) -> list[tuple[str, Number, Number]]:
    """List an observation's scalars as (key, value, count). A ``(value, count)`` has its own."""
    pairs = ((k, _weighed(value, counts.get(k, default))) for k, value in observation.items())
    return [(key, *pair) for key, pair in pairs if pair is not None]


def _weighed(value: Any, count: Any) -> tuple[Number, Number] | None:
    if type(value) is tuple and len(value) == 2:
        value, count = value
    value, count = as_number(value), as_number(count)
    return None if value is None or count is None else (value, count)


class Summary:
    """The weighted mean of each key, in flat memory.

    Host values are added one by one in float64, so a sum does not depend on when it was saved.
    """

    def __init__(self) -> None:
        self._sums: Sums = {}
        self._on_device: dict[str, Tensor] = {}

    def observe(
        self,
        observation: Mapping[str, Any],
        default: Any = 1,
        counts: Mapping[str, Any] = NO_COUNTS,
        keys: Collection[str] | None = None,
        kinds: Mapping[str, str] = NO_COUNTS,
        addends: Mapping[str, tuple[Any, Addends]] = NO_ADDENDS,
    ) -> None:
        """Add an observation's scalars, or those of `keys`, weighted as by `weigh`.

        `kinds` names the values that were reported as a `Last` or a `Sum`, and are bare now.
        `addends` has those that are summed addend by addend, unless they have been replaced since.
        """
        # A copy, since another thread may report meanwhile.
        for key, value in list(observation.items()):
            if keys is not None and key not in keys:
                continue
            if key in addends and addends[key][0] is value:
                own = addends[key][1]
                for place, addend in enumerate(own):
                    self.add_one(f"{key}{_ADDEND}{len(own)}{_ADDEND}{place}", *addend)
            elif key in kinds:
                self._add_marked(key, kinds[key], value, counts.get(key, default))
            else:
                self.add_one(key, value, counts.get(key, default))

    def add_one(self, key: str, value: Any, count: Any) -> None:
        """Add one value of any kind that may be reported. With a count of 0 it has no effect."""
        if isinstance(value, _Marked):
            self._add_marked(key, value.kind, value.value, count)
        elif (weighed := _weighed(value, count)) is not None:
            value, count = weighed
            pair = self._sums.setdefault(key, [0.0, 0.0])
            if type(value) is not float or type(count) is not float:
                self._add_on_device(key, value, count)
            elif count:
                pair[0] += value * count
                pair[1] += count

    def _add_marked(self, key: str, kind: str, value: Any, count: Any) -> None:
        is_filler = not isinstance(count, Tensor) and not count
        if is_filler or (number := as_number(value)) is None:
            return
        if kind == "last" or key not in self._sums:
            self._on_device.pop(key, None)
            self._sums[key] = [0.0, 0.0, _CODES[kind]]
        self.add_one(key, number, 1)

    def _add_on_device(self, key: str, value: Any, count: Any) -> None:
        if key not in self._on_device:
            device = (value if isinstance(value, Tensor) else count).device
            dtype = float32 if device.type == "mps" else float64
            self._on_device[key] = zeros(2, dtype=dtype, device=device)
        pair = self._on_device[key]
        if isinstance(count, Tensor):
            count = count.to(pair.dtype)
            pair[0].add_((count * value).where(count != 0, 0))
            pair[1].add_(count)
        elif count:
            pair[0].add_(value, alpha=count)
            self._sums[key][1] += count

    def merge(self, sums: Sums) -> None:
        """Add what another summary's `sums` returned."""
        for key, (total, count, *code) in sums.items():
            pair = self._sums.setdefault(key, [0.0, 0.0, *code])
            pair[0] += total
            pair[1] += count

    def sums(self) -> Sums:
        """Return [total, count] by key. This waits for the device."""
        on_device, self._on_device = self._on_device, {}
        self.merge({key: pair.tolist() for key, pair in on_device.items()})
        return {key: list(pair) for key, pair in self._sums.items()}

    def pairs(self) -> dict[str, tuple[Any, Number]]:
        """Return (mean, count) by key, without a wait. A `Last` or a `Sum` stays one."""
        pairs: dict[str, tuple[Any, Number]] = {}
        total: Number
        count: Number
        for key, (total, count, *code) in self._sums.items():
            if key in self._on_device:
                device_total, device_count = self._on_device[key]
                total, count = device_total + total, device_count + count
            elif not count:
                continue
            if code == [_CODES["sum"]]:
                pairs[key] = Sum(total), count
            else:
                pairs[key] = Last(total / count) if code else total / count, count
        return pairs


def means(parts: Iterable[Sums]) -> dict[str, float]:
    """Join the sums of several ranks by name, and return what a row shows of each key."""
    joined = Summary()
    for sums in parts:
        joined.merge(sums)
    pairs = joined.pairs()
    if any(_ADDEND in key for key in pairs):
        pairs = _with_addends_joined(pairs)
    return {key: float(v.value if isinstance(v, _Marked) else v) for key, (v, _) in pairs.items()}


def _with_addends_joined(pairs: Mapping[str, tuple[Any, Any]]) -> dict[str, tuple[Any, Number]]:
    """Add up the means of each value's addends.

    A loss may have a further term in some updates. The updates with each number of terms are
    joined on their own, and then weighted by the count of their main term.
    """
    whole: dict[str, list[Any]] = {}
    for name, (mean, count) in pairs.items():
        group, is_addend, place = name.rpartition(_ADDEND)
        if not is_addend:
            whole[name] = [mean, count]
        else:
            pair = whole.setdefault(group, [0.0, 0.0])
            pair[:] = pair[0] + mean, count if place == "0" else pair[1]
    rows = Summary()
    for name, (mean, count) in whole.items():
        rows.add_one(name.partition(_ADDEND)[0], mean, count)
    return rows.pairs()
