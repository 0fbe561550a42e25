"""Read the place in the data from a checkpoint of format 1."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler

from ppx_hooks._support.reachable import reachable
from ppx_hooks._support.rng import GLOBAL, State
from ppx_hooks._support.serialization import codec
from ppx_hooks.batches.structure import leaves


def upgrade(state: State, loader: Any) -> State:
    """Return a feed's state in the present form."""
    if "place" not in state:
        return state
    place, source = state["place"], state["place"]["source"]
    midway, ahead = place["midway"], state["ahead"]
    epoch = state["passes"] - (not midway)
    if source is not None:
        owned = {name: value for name, value in place["random"].items() if name not in GLOBAL}
        if "origin" in source:
            source = _indexed(source, state["memory"], epoch, midway, owned)
        else:
            source = _stream(source, epoch, midway, owned) | {"next": ahead}
            if "own" not in place["source"] and _has_persistent_workers(loader):
                # Their seed is drawn once, so they must be running before the next pass.
                source["tape"] |= {"carries": True, "workers": {"starts": True}}
    return {
        "passes": state["passes"],
        "position": state["position"],
        "midway": midway,
        "end_unclaimed": False,
        "source": source,
        "before_next": None if ahead is None else place["random"],
        "fingerprint": None,
        "sees_all": False,
    }


def _has_persistent_workers(loader: Any) -> bool:
    return any(isinstance(p, DataLoader) and p.persistent_workers for _, p in reachable(loader))


def _replayed(epoch: int, start: State, owned: State, read: int, ended: bool) -> State:
    tape = {"epoch": epoch, "start": start, "opens": 1, "head": None, "tail": None, "format": 1}
    tape |= {name: {} for name in ("told", "declared", "moved", "draws", "workers")}
    tape |= {"carries": False, "hidden": False}
    place = {"earlier": [], "tape": tape, "read": read, "ended": ended, "evidence": None}
    return place | {"owned": owned, "declared": {}, "inherited": None}


def _indexed(old: State, memory: Any, epoch: int, midway: bool, owned: State) -> State:
    origin, is_drawn_whole = old["origin"], old["dealt"] and midway
    drawn, ended = (0, False) if is_drawn_whole else (old["drawn"], old["ended"])
    order = _replayed(epoch, origin.get("random", {}), owned, drawn, ended)
    order["tape"]["moved"] = {1: origin.get("first", {})}
    order["evidence"] = None if is_drawn_whole else old["checksum"] or None
    order["inherited"] = {"samplers": origin["memory"] if midway else memory}
    return {name: old[name] for name in ("offset", "seeding", "read", "dealt", "num_workers")} | {
        "order": order,
        "indices": None,
        "workers_epoch": 0,
        "worker_random": old["workers"],
        "dataset": {},
        "attributes": {"samplers": memory},
    }


def _stream(old: State, epoch: int, midway: bool, owned: State) -> State:
    is_shared = "split" in old  # Then the generators had been read one round further.
    owned = {} if is_shared and midway else owned
    new = _replayed(epoch, old.get("start", {}), owned, old["read"], not midway)
    new |= {"epoch": epoch, "start": old.get("start", {}), "worker_random": {}}
    new |= {"anchor": None, "before": None, "end": None}
    if "own" in old:
        new["tape"]["opens"] = 0  # The start of the pass was not recorded.
        anchor = {"read": old["read"], "own": old["own"], "owned": owned, "witness": None}
        new["anchor"] = anchor | {"worker_random": {}, "draws": {}, "random": {}}
        end = {"epoch": epoch, "told": {}, "own": old["own"], "workers": None}
        new["end"] = None if midway else end
    else:
        new["inherited"] = {"stream": old["remembered"]}
    return new | {name: old[name] for name in ("split", "private") if name in old}


def epoch_holders(tape: State) -> Callable[[str], bool]:
    """Return a test of whether the part at a path was told the epoch when a pass was recorded."""
    names = {"sampler", "batch_sampler", "dataset", "datasets"}
    if tape.get("format") != 1:
        return lambda path: True
    return lambda path: all(name in names or name.isdigit() for name in path.split(".")[1:])


def restore_attributes(loader: Any, saved: State) -> None:
    """Put back the attributes that format 1 copied from samplers and streams."""
    samplers = _samplers(loader)
    for number, name, encoded in saved.get("samplers") or ():
        if number < len(samplers):
            value = codec.decode(codec.map_tensors(encoded, torch.clone))
            own: Any = getattr(samplers[number], name, None)
            is_array = isinstance(own, np.ndarray | Tensor) and own.ndim > 0
            if isinstance(own, list) or (is_array and own.shape == value.shape):
                own[:] = value
            else:
                setattr(samplers[number], name, value)
    for number, name, value in saved.get("stream", ()):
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


def checksum(batch: Any) -> int:
    """Return the checksum that format 1 kept of the batch after its place."""
    total = 0
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
            dense = leaf.detach().cpu().clone(memory_format=torch.contiguous_format)
            leaf = dense.reshape(-1).view(torch.uint8).numpy()
        if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
            total = zlib.crc32(leaf.tobytes(), total)
        elif isinstance(leaf, int | float | str | bytes):
            total = zlib.crc32(ascii(leaf).encode(), total)
        elif hasattr(leaf, "__dict__"):  # A graph batch, say.
            parts = [part for part in leaves(vars(leaf)) if isinstance(part, Tensor | np.ndarray)]
            total = zlib.crc32(b"%d" % checksum(parts), total)
    return total
