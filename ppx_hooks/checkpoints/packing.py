"""Find the tensors of a run that do not change, and store them once, in packs.

`frozen` describes the packs and reads them. Under sharding a pack is a folder, as a checkpoint is.
"""

import collections
import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import xxhash
from torch import Tensor

from ppx_hooks._support.models import layouts, modules
from ppx_hooks._support.serialization import walk
from ppx_hooks._support.serialization.digests import TensorDigest, tensor_digests
from ppx_hooks.checkpoints import archive, frozen, sharded
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.staging import identity, is_dense
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.storage import Location, names

_LEAST_TENSOR = 1024  # A marker is about a fifth of this.
_LEAST_PACK = 4_000_000
_LEAST_SHARE = 0.1

Weights = Mapping[str, Any]  # By model and key.
Key = tuple[str, str]
Trained = Mapping[str, Collection[str]]


class Packer:
    """Keeps the packs of one run.

    Args:
        ranks: For a sharded run, its ranks, which call each method together.
    """

    def __init__(self, ranks: Ranks | None) -> None:
        self._ranks = ranks
        self._folders: dict[Location, _PackFolder] = {}
        self._last: dict[Key, TensorDigest] = {}  # This rank's digests at the last look.
        self._unchanged: dict[Key, str] = {}

    def add_folder(self, folder: Location, weights: Weights, trained: Trained) -> None:
        """Find the packs in a folder that hold any of the frozen tensors, as after a resume."""
        if folder not in self._folders:
            self._folders[folder] = _PackFolder(folder, self._ranks)
            if len(self._folders) == 1:
                self._last = self._digests(_untrained(weights, trained))
            self._folders[folder].find(set(self._whole(self._last, weights).values()))

    def look(self, weights: Weights, trained: Trained) -> None:
        """Find the tensors that have the same bytes as at the last look."""
        if self._folders:
            before, self._last = self._last, self._digests(_untrained(weights, trained))
            same = {k: d for k, d in self._last.items() if k in before and before[k].text == d.text}
            self._unchanged = self._whole(same, weights)

    def store(
        self, folder: Location, weights: Weights, write: Callable[[Location, Any], None]
    ) -> None:
        """Write the unchanged tensors that the folder lacks into a new pack.

        The loop waits for this, since a copy for the background could be as large as the model.
        """
        tensors = {digest: weights[name][key] for (name, key), digest in self._unchanged.items()}
        if new := self._folders[folder].plan(tensors):
            write(folder / _pack_name(new), {digest: _compact(tensors[digest]) for digest in new})

    def marked(self, folder: Location | None, weights: Weights, seen: Weights | None = None) -> Any:
        """Return the weights with a marker in place of each tensor that a pack holds.

        For other weights than those of the last look, give `seen`. Each tensor that is not in that
        is then read, to see whether it is the frozen one.
        """
        if folder is None:
            return weights
        unchanged = self._unchanged if seen is None else self._also_in(weights, seen)
        marked = {name: walk.rebuild(model, model.items()) for name, model in weights.items()}
        markers: dict[Any, Any] = {}  # Tied weights share one, and so come back tied.
        for (name, key), digest in unchanged.items():
            if pack := self._folders[folder].pack_of.get(digest):
                marker = {frozen.MARKER: digest, "folder": folder.name, "pack": pack}
                marker["tie"] = str(len(markers))
                marked[name][key] = markers.setdefault(identity(weights[name][key]), marker)
        return marked

    def _also_in(self, weights: Weights, seen: Weights) -> dict[Key, str]:
        tensors = {(name, key): weights[name][key] for name, key in self._unchanged}
        other = {(n, k): t for (n, k), t in tensors.items() if t is not seen.get(n, {}).get(k)}
        now = self._whole(self._digests(other), weights)
        return {k: text for k, text in self._unchanged.items() if k not in other or now[k] == text}

    def _digests(self, tensors: dict[Key, Tensor]) -> dict[Key, TensorDigest]:
        """Tied tensors are read once."""
        distinct = {identity(tensor): key for key, tensor in tensors.items()}
        pairs = [(modules.local_part(tensors[k]), self._last.get(k)) for k in distinct.values()]
        digests = dict(zip(distinct, tensor_digests(pairs), strict=True))
        return {key: digests[identity(tensor)] for key, tensor in tensors.items()}

    def _whole(self, digests: dict[Key, TensorDigest], weights: Weights) -> dict[Key, str]:
        """Under sharding, make one digest of each tensor for whose shard every rank has one."""
        own = {key: digest.text for key, digest in digests.items()}
        if self._ranks is None:
            return own
        own = {(n, k): text for (n, k), text in own.items() if modules.is_sharded(weights[n][k])}
        every = self._ranks.to_main("the frozen tensors", own)

        def joined(name: str, key: str) -> str:
            parts = [repr(layouts.layout_of(weights[name][key])), *(of[name, key] for of in every)]
            return xxhash.xxh3_128_hexdigest("".join(parts).encode())

        whole = {key: joined(*key) for key in own if every and all(key in of for of in every)}
        return self._ranks.from_main("the frozen tensors", whole)

    def remove_unneeded(self) -> None:
        """Delete the packs that no checkpoint names. Any thread may call it."""
        for folder in self._folders.values() if self._ranks is None or self._ranks.is_main else ():
            # A checkpoint that is still on its way cannot be asked what it needs.
            if not folder.path.parent.is_busy:
                with contextlib.suppress(OSError):  # It costs only space, and is tried again.
                    folder.remove_unneeded()

    @contextlib.contextmanager
    def forgetting_on_failure(self) -> Iterator[None]:
        """After a failed write, count on no pack."""
        try:
            yield
        except BaseException:
            for folder in self._folders.values():
                folder.pack_of = {}
            raise


def _untrained(weights: Weights, trained: Trained) -> dict[Key, Tensor]:
    """Return the tensors that no optimizer changes, if they are enough to be worth a pack."""
    tensors = {
        (name, key): value
        for name, model in weights.items()
        for key, value in model.items()
        if isinstance(value, Tensor) and not value.is_meta and is_dense(modules.local_part(value))
    }
    untrained = {
        (name, key): tensor
        for (name, key), tensor in tensors.items()
        if key not in trained[name] and tensor.nbytes >= _LEAST_TENSOR
    }
    least = max(_LEAST_PACK, _LEAST_SHARE * _size(tensors.values()))
    return untrained if _size(untrained.values()) >= least else {}


def _size(tensors: Collection[Tensor]) -> int:
    return sum({identity(tensor): tensor.nbytes for tensor in tensors}.values())


def _pack_name(digests: Collection[str]) -> str:
    return names.short_hash("".join(sorted(digests))) + ".pt"


def _compact(tensor: Tensor) -> Tensor:
    """Of a view, torch would save the whole storage."""
    is_view = not modules.is_sharded(tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.to("cpu", copy=True) if is_view else tensor


class _PackFolder:
    """The packs in one folder, which serve the checkpoints anywhere in the folder above it.

    Under sharding, rank 0 looks into the folder and decides, and tells the others.

    Attributes:
        pack_of: By digest, the name of the sound pack that holds a tensor.
    """

    def __init__(self, path: Location, ranks: Ranks | None) -> None:
        self.path, self._is_sharded, self._ranks = path, ranks is not None, ranks or Ranks()
        self.pack_of: dict[str, str] = {}
        self._sizes: dict[str, int] = {}
        self._present: set[str] = set()
        self._in_use: set[str] = set()
        self._needed_by: dict[str, Location] = {}  # A checkpoint that was seen to name the pack.

    def find(self, wanted: Collection[str]) -> None:
        """Find the sound packs that hold any of the `wanted` digests. Others are written anew."""

        def listed() -> dict[str, list[str]]:
            for path in self.path.iterdir():
                if frozen.PACK.fullmatch(path.name):
                    self._present.add(path.name)
                elif re.fullmatch(rf"\.+{frozen.PACK.pattern}(\.partial)+", path.name):
                    path.remove()
            return {name: self._held(name, wanted) for name in sorted(self._present) if wanted}

        def is_sound() -> bool:
            with contextlib.suppress(DamagedCheckpointError):
                pack = self.path / name
                sharded.verify(pack, self._ranks.rank) if self._is_sharded else archive.verify(pack)
                return True
            return False

        for name, held in self._ranks.on_main("finding the frozen tensors", listed).items():
            if held and all(self._ranks.on_each("verifying a pack", is_sound)):
                self.pack_of |= dict.fromkeys(held, name)

    def _held(self, name: str, wanted: Collection[str]) -> list[str]:
        """A pack of the other form, from when the run was sharded or was not, is of no use."""
        pack, held = self.path / name, set()
        if not self._is_sharded and pack.is_file():
            held = {d.decode() for d in re.findall(rb"[0-9a-f]{32}", archive.pickled_part(pack))}
            self._sizes[name] = pack.size()
        elif self._is_sharded and pack.is_dir():
            with contextlib.suppress(DamagedCheckpointError):
                markers = sharded.markers_in(pack)
                sizes = (math.prod(m["shape"]) * m["dtype"].itemsize for m in markers.values())
                held, self._sizes[name] = set(markers), sum(sizes)
        return [digest for digest in wanted if digest in held]

    def plan(self, tensors: dict[str, Tensor]) -> list[str]:
        """Choose a pack for each of these digests, and return those that need a new one."""
        self.pack_of, new = self._ranks.on_main("planning a pack", lambda: self._plan(tensors))
        return new

    def _plan(self, tensors: dict[str, Tensor]) -> tuple[dict[str, str], list[str]]:
        used: dict[str, int] = collections.Counter()
        for digest in tensors.keys() & self.pack_of.keys():
            used[self.pack_of[digest]] += tensors[digest].nbytes
        # A pack that is mostly out of date is let go, so that it can be deleted. Whether one is
        # still there is not asked of an object store, since that would hold the loop.
        good = {
            name
            for name, size in used.items()
            if 2 * size >= self._sizes[name]
            and (self.path.is_remote or (self.path / name).exists())
        }
        pack_of = {d: self.pack_of[d] for d in tensors if self.pack_of.get(d) in good}
        new = [digest for digest in tensors if digest not in pack_of]
        if (size := _size([tensors[digest] for digest in new])) >= _LEAST_PACK:
            pack_of |= dict.fromkeys(new, _pack_name(new))
            self._sizes[_pack_name(new)] = size
        self._in_use = set(pack_of.values())
        self._present |= self._in_use
        return pack_of, [digest for digest in new if digest in pack_of]

    def remove_unneeded(self) -> None:
        """Delete the spare packs that no checkpoint names, set aside or renamed ones included."""
        spare = self._present - self._in_use
        spare -= {n for n in spare & self._needed_by.keys() if self._needed_by[n].is_file()}
        for path in self.path.parent.walk() if spare else ():
            if spare and ".pt" in path.name and path.parent != self.path:
                with contextlib.suppress(FileNotFoundError):
                    pickled = archive.pickled_part(path)
                    named = {name for name in spare if name.encode() in pickled}
                    self._needed_by |= dict.fromkeys(named, path)
                    spare -= named
        for name in spare:
            self.pack_of = {d: pack for d, pack in self.pack_of.items() if pack != name}
            (self.path / name).remove()
        self._present -= spare
