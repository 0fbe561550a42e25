"""What a place of format 1 holds that only its loader can take up.

That format copied the attributes of samplers and streams, and did not record their earlier passes.
Every later checkpoint of such a run therefore starts from those attributes.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import SubsetRandomSampler, WeightedRandomSampler

from ppx_hooks._support.serialization import codec
from ppx_hooks.data import loaders
from ppx_hooks.data.declared import adjustable_arguments

ByName = dict[str, Any]

_TOLD = {"sampler", "batch_sampler", "dataset", "datasets"}


def take_up(place: ByName, loader: Any, is_first: bool) -> ByName:
    """Return `place` as it fits the loader. The first time, also set the loader's attributes."""
    inherited, cursor = place["inherited"], place["cursor"]
    if is_first:
        _set_samplers(loader, inherited.get("samplers") or ())
        _set_stream(loader, inherited.get("stream", ()))
    passes = cursor and cursor.get("order", cursor)
    if inherited["epoch"] is None or not passes or not passes.get("current"):
        return place
    current = passes["current"] | _told(loader, inherited["epoch"])
    if "order" not in cursor:
        count = loader.num_workers if loaders.is_data_loader(loader) else 0
        current["workers"] = current["workers"] | {"count": count}
        # The seed of persistent workers is drawn once, so they must run before the next pass.
        current["starts_workers"] = bool(count and loader.persistent_workers)
        if any(inner.persistent_workers for inner in loaders.inner_loaders(loader)):
            current["reread"] = "first"
    passes = passes | {"current": current}
    if inherited.get("adjusted") and "order" in cursor:
        passes["declared"] = _adjusted(loader, inherited["adjusted"])
    cursor = cursor | {"order": passes} if "order" in cursor else passes
    return place | {"cursor": cursor, "inherited": inherited | {"epoch": None, "adjusted": None}}


def _told(loader: Any, epoch: int) -> ByName:
    """Format 1 told the epoch only to the parts that a loader holds under their usual names."""
    takers = loaders.epoch_takers(loader)
    told = [p for p in takers if all(n in _TOLD or n.isdigit() for n in p.split(".")[1:])]
    return {} if len(told) == len(takers) else {"epoch": None, "epochs": dict.fromkeys(told, epoch)}


def _adjusted(loader: Any, saved: list[Any]) -> ByName:
    """Return the weights and indices of torch's samplers as they were at the place."""
    samplers = _samplers(loader)
    values = {(id(samplers[n]), name): value for n, name, value in saved if n < len(samplers)}
    return {
        key: {"value": _decoded(values[id(argument.sampler), argument.name])}
        for key, argument in adjustable_arguments(loader).items()
        if (id(argument.sampler), argument.name) in values
    }


def _decoded(encoded: Any) -> Any:
    return codec.decode(codec.map_tensors(encoded, torch.clone))


def _set_samplers(loader: Any, saved: Any) -> None:
    samplers = _samplers(loader)
    for number, name, encoded in saved:
        if number < len(samplers):
            value, own = _decoded(encoded), getattr(samplers[number], name, None)
            is_array = isinstance(own, np.ndarray | Tensor) and own.ndim > 0
            if isinstance(own, list) or (is_array and own.shape == value.shape):  # type: ignore[union-attr]
                own[:] = value  # type: ignore[index]
            else:
                setattr(samplers[number], name, value)


def _set_stream(loader: Any, saved: Any) -> None:
    for number, name, value in saved:
        attributes = vars(loader.dataset if number else loader)
        if isinstance(value, int):
            attributes[name] = value
        elif len(items := attributes.get(name, ())) == len(value):  # The order of a list.
            items[:] = [items[place] for place in value]


def _samplers(loader: Any) -> list[Any]:
    """List the samplers in the order by which format 1 numbered them."""
    found = [loader]
    for holder in found:
        for name in ("batch_sampler", "sampler"):
            part = getattr(holder, name, None)
            if part is not None and all(part is not other for other in found):
                found.append(part)

    def was_copied(sampler: Any) -> bool:
        is_torchs = type(sampler).__module__.partition(".")[0] in ("torch", "torchdata")
        is_adjustable = isinstance(sampler, WeightedRandomSampler | SubsetRandomSampler)
        return is_adjustable or not (is_torchs or isinstance(sampler, list | tuple | range))

    return list(filter(was_copied, found[1:]))
