"""Packs of frozen tensors that are sharded. Such a pack is a folder, as a sharded checkpoint is."""

import contextlib
import math
from collections.abc import Collection

import xxhash
from torch import Tensor

from ppx_hooks._support.models import layouts, modules
from ppx_hooks.checkpoints import sharded
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.frozen import Digests, Packs, Weights
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.storage import Location


def joined(own: Digests, weights: Weights, ranks: Ranks) -> Digests:
    """Return digests of the whole tensors for whose shards every rank has one."""
    own = {(n, key): text for (n, key), text in own.items() if modules.is_sharded(weights[n][key])}
    every = ranks.to_main("the frozen tensors", own)

    def digest(name: str, key: str) -> str:
        parts = [repr(layouts.layout_of(weights[name][key])), *(of[name, key] for of in every)]
        return xxhash.xxh3_128_hexdigest("".join(parts).encode())

    whole = {at: digest(*at) for at in own if every and all(at in other for other in every)}
    return ranks.from_main("the frozen tensors", whole)


class ShardedPacks(Packs):
    """Rank 0 keeps the books, and tells the others what to write and what to leave out."""

    def __init__(self, folder: Location, ranks: Ranks) -> None:
        super().__init__(folder)
        self._ranks = ranks

    def find(self, wanted: Collection[str]) -> None:
        def listed() -> dict[str, list[str]]:
            Packs.find(self, ())
            return {name: self._held(name, wanted) for name in sorted(self._present) if wanted}

        ranks = self._ranks
        for name, held in ranks.on_main("finding the frozen tensors", listed).items():
            if held and all(ranks.on_each("verifying a pack", lambda: self._is_sound(name))):  # noqa: B023
                self._stored |= dict.fromkeys(held, name)

    def _held(self, name: str, wanted: Collection[str]) -> list[str]:
        with contextlib.suppress(DamagedCheckpointError):  # It is then written anew.
            if (self.folder / name).is_dir():
                markers = sharded.markers_in(self.folder / name)
                sizes = (math.prod(m["shape"]) * m["dtype"].itemsize for m in markers.values())
                self._sizes[name] = sum(sizes)
                return [digest for digest in wanted if digest in markers]
        return []

    def _is_sound(self, name: str) -> bool:
        try:
            sharded.verify(self.folder / name, self._ranks.rank)
        except DamagedCheckpointError:
            return False
        return True

    def plan(self, weights: Weights, unchanged: Digests) -> dict[Location, dict[str, Tensor]]:
        def on_main() -> tuple[dict[str, str], dict[str, list[str]]]:
            planned = Packs.plan(self, weights, unchanged)
            return self._stored, {pack.name: list(held) for pack, held in planned.items()}

        self._stored, new = self._ranks.on_main("planning a pack", on_main)
        tensors = {digest: weights[name][key] for (name, key), digest in unchanged.items()}
        return {self.folder / name: {d: tensors[d] for d in held} for name, held in new.items()}

    def remove_unneeded(self) -> None:
        if self._ranks.is_main:
            super().remove_unneeded()
