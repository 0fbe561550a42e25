"""Store the large tensors that a run does not change once, and put them back into a checkpoint.

A *pack* is a checkpoint ``frozen/<hash>.pt`` that maps digests to tensors. In the run's own
checkpoints, a marker takes the place of each such tensor, and names its pack and its digest.
"""

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import xxhash
from torch import Tensor

from ppx_hooks._support.models import layouts, modules, states
from ppx_hooks._support.serialization import walk
from ppx_hooks._support.serialization.digests import TensorDigest, tensor_digest, tensor_digests
from ppx_hooks._support.serialization.walk import Place
from ppx_hooks.checkpoints import archive
from ppx_hooks.checkpoints.archive import DamagedCheckpointError
from ppx_hooks.checkpoints.sharded import ShardedFolder
from ppx_hooks.checkpoints.staging import identity, is_dense
from ppx_hooks.checkpoints.targets import Models, Targets
from ppx_hooks.distributed.topology import Ranks
from ppx_hooks.records.layout import STATE
from ppx_hooks.storage import Location, names

FOLDER = "frozen"
_MARKER = "__frozen__"
_PACK = r"[0-9a-f]{16}\.pt"
_LEAST_TENSOR = 1024  # A marker is about a fifth of this.
_LEAST_PACK = 4_000_000
_LEAST_SHARE = 0.1

Weights = Mapping[str, Any]  # By model and key.
Key = tuple[str, str]
Trained = Mapping[str, Collection[str]]
Markers = dict[Place, dict[str, str]]


class Packer:
    """Keeps the packs in one folder, which serve the checkpoints anywhere in the folder above it.

    It begins with the sound packs there that hold any of the frozen `weights`, as after a resume.

    Args:
        ranks: For a sharded run, its ranks, which call each method together.
    """

    def __init__(
        self, folder: Location, ranks: Ranks | None, weights: Weights, trained: Trained
    ) -> None:
        self._folder, self._is_sharded, self._ranks = folder, ranks is not None, ranks or Ranks()
        self._last: dict[Key, TensorDigest] = {}  # This rank's digests at the last save.
        self._unchanged: dict[Key, str] = {}
        self._pack_of: dict[str, str] = {}  # By digest, the name of the pack that holds a tensor.
        self._needed_by: dict[str, Location] = {}  # By pack, a checkpoint that was seen to name it.
        self._sizes: dict[str, int] = {}  # By pack, on rank 0.
        self._last = self._digests(_untrained(weights, trained))
        wanted = set(self._whole(self._last, weights).values())
        found = self._ranks.on_main("finding the frozen tensors", lambda: self._find(wanted))
        self._present = set(found)
        for name, held in found.items():
            is_sound = functools.partial(_is_sound, folder / name, self._ranks.rank)
            if held and all(self._ranks.on_each("verifying a pack", is_sound)):
                self._pack_of |= dict.fromkeys(held, name)

    def _find(self, wanted: set[str]) -> dict[str, set[str]]:
        """Return the `wanted` digests in each pack, and delete what killed writes have left."""
        found = {}
        for pack in self._folder.iterdir():
            if re.fullmatch(_PACK, pack.name):
                is_file = pack.is_file()
                text = _pickled_part(pack if is_file else pack / STATE)
                found[pack.name] = wanted.intersection(re.findall("[0-9a-f]{32}", text))
                self._sizes[pack.name] = sum(f.size() for f in ([pack] if is_file else pack.walk()))
            elif re.fullmatch(rf"\.+{_PACK}(\.partial)+", pack.name):
                pack.remove()
        return found

    def store(
        self, weights: Weights, trained: Trained, write: Callable[[Location, Any], None]
    ) -> None:
        """Find the tensors that are as at the last save, and write those that no pack holds.

        The loop waits for this, since a copy for the background could be as large as the model.
        """
        before, self._last = self._last, self._digests(_untrained(weights, trained))
        same = {k: d for k, d in self._last.items() if k in before and before[k].text == d.text}
        self._unchanged = self._whole(same, weights)
        tensors = {digest: weights[name][key] for (name, key), digest in self._unchanged.items()}
        self._pack_of, new = self._ranks.on_main("planning a pack", lambda: self._plan(tensors))
        if new:
            self._present.add(name := names.short_hash("".join(sorted(new))) + ".pt")
            write(self._folder / name, {digest: _compact(tensors[digest]) for digest in new})
            self._pack_of |= dict.fromkeys(new, name)
            self._sizes[name] = sum(tensors[digest].nbytes for digest in new)

    def _plan(self, tensors: dict[str, Tensor]) -> tuple[dict[str, str], list[str]]:
        """Return the pack of each digest that has one, and the others if they are worth one."""
        used: dict[str, int] = collections.Counter()
        for digest in tensors.keys() & self._pack_of.keys():
            used[self._pack_of[digest]] += tensors[digest].nbytes
        # A pack that is mostly out of date is let go, so that it can be deleted.
        packs = {name for name, size in used.items() if 2 * size >= self._sizes[name]}
        if not self._folder.is_remote:  # To ask an object store would hold the loop.
            packs = {name for name in packs if (self._folder / name).exists()}
        pack_of = {d: pack for d, pack in self._pack_of.items() if d in tensors and pack in packs}
        new = [digest for digest in tensors if digest not in pack_of]
        return pack_of, new if sum(tensors[d].nbytes for d in new) >= _LEAST_PACK else []

    def marked(self, weights: Weights, stored: Weights) -> Any:
        """Return the weights with a marker in place of each tensor that a pack holds.

        A tensor that is not among the weights that were last `stored` is read, to compare it.
        """
        others = {
            (name, key): weights[name][key]
            for name, key in self._unchanged
            if weights[name][key] is not stored.get(name, {}).get(key)
        }
        now = {key: digest for key, digest in self._unchanged.items() if key not in others}
        now |= self._whole(self._digests(others), weights)
        marked = {name: walk.rebuild(model, model.items()) for name, model in weights.items()}
        markers: dict[Any, Any] = {}  # Tied weights share one, and so come back tied.
        for (name, key), digest in now.items():
            if pack := self._pack_of.get(digest):
                marker = {_MARKER: digest, "folder": self._folder.name, "pack": pack}
                marker["tie"] = str(len(markers))
                marked[name][key] = markers.setdefault(identity(weights[name][key]), marker)
        return marked

    def _digests(self, tensors: dict[Key, Tensor]) -> dict[Key, TensorDigest]:
        """Return the digest of this rank's part of each tensor. Tied tensors are read once."""
        distinct = {identity(tensor): key for key, tensor in tensors.items()}
        pairs = [(modules.local_part(tensors[k]), self._last.get(k)) for k in distinct.values()]
        digests = dict(zip(distinct, tensor_digests(pairs), strict=True))
        return {key: digests[identity(tensor)] for key, tensor in tensors.items()}

    def _whole(self, digests: dict[Key, TensorDigest], weights: Weights) -> dict[Key, str]:
        """Under sharding, make one digest of each tensor for whose shard every rank has one."""
        own = {key: digest.text for key, digest in digests.items()}
        if not self._is_sharded:
            return own
        own = {(n, k): text for (n, k), text in own.items() if modules.is_sharded(weights[n][k])}
        every = self._ranks.to_main("the frozen tensors", own)

        def joined(name: str, key: str) -> str:
            parts = [repr(layouts.layout_of(weights[name][key])), *(of[name, key] for of in every)]
            return xxhash.xxh3_128_hexdigest("".join(parts).encode())

        whole = {key: joined(*key) for key in own if every and all(key in of for of in every)}
        return self._ranks.from_main("the frozen tensors", whole)

    def remove_unneeded(self) -> None:
        """Delete the packs that no checkpoint names, set aside or renamed ones included."""
        # A checkpoint that is still on its way cannot be asked what it needs.
        if not self._ranks.is_main or self._folder.parent.is_busy:
            return
        with contextlib.suppress(OSError):  # It costs only space, and is tried again.
            spare = self._present - set(self._pack_of.values())
            spare -= {n for n in spare & self._needed_by.keys() if self._needed_by[n].is_file()}
            for path in self._folder.parent.walk() if spare else ():
                if spare and ".pt" in path.name and path.parent != self._folder:
                    named = spare.intersection(re.findall(_PACK, _pickled_part(path)))
                    self._needed_by |= dict.fromkeys(named, path)
                    spare -= named
            for name in spare:
                (self._folder / name).remove()
            self._present -= spare


def _untrained(weights: Weights, trained: Trained) -> dict[Key, Tensor]:
    """Return the tensors that no optimizer changes, if they are enough to be worth a pack."""
    tensors = {
        (name, key): value
        for name, model in weights.items()
        for key, value in model.items()
        if isinstance(value, Tensor) and is_dense(modules.local_part(value))
    }
    untrained = {
        (name, key): tensor
        for (name, key), tensor in tensors.items()
        if key not in trained[name] and tensor.nbytes >= _LEAST_TENSOR
    }
    size, total = (
        sum({identity(tensor): tensor.nbytes for tensor in part.values()}.values())
        for part in (untrained, tensors)
    )
    return untrained if size >= max(_LEAST_PACK, _LEAST_SHARE * total) else {}


def _compact(tensor: Tensor) -> Tensor:
    """Copy a view, of which torch would save the whole storage."""
    is_view = not modules.is_sharded(tensor) and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.to("cpu", copy=True) if is_view else tensor


def _pickled_part(path: Location) -> str:
    with contextlib.suppress(FileNotFoundError):
        return archive.pickled_part(path).decode("latin-1")
    return ""


def _verify(pack: Location, rank: int | None = None) -> None:
    if pack.is_file():
        archive.verify(pack)
    else:
        ShardedFolder(pack).verify(rank)


def _is_sound(pack: Location, rank: int) -> bool:
    with contextlib.suppress(DamagedCheckpointError):
        _verify(pack, rank)
        return True
    return False


# Reading.


def filled(path: Location, state: Any, models: Models, targets: Targets, mapped: bool) -> Any:
    """Return the state from `path` with its frozen tensors. The arguments are `store.read`'s."""
    if not (markers := _markers_in(state)):
        return state
    own = {name: states.plain_state(model) for name, model in models.items()}
    found: dict[Place, Tensor] = {}
    for place, marker in markers.items():
        tensor: Any = own.get(place[1], {}).get(place[2])
        if is_dense(tensor) and tensor_digest(tensor).text == marker[_MARKER]:
            found[place] = tensor
    for wanted in _by_pack({place: m for place, m in markers.items() if place not in found}):
        with _pack_for(path, wanted) as pack:
            found |= _read_pack(pack, wanted, targets, mapped)
    weights = {part: state[part] for part, _, _ in markers}
    return state | walk.replaced(weights, walk.marked(_MARKER), lambda place, _: found[place])


def verify_packs(path: Location, state: Any, sound: set[Location]) -> None:
    """Verify the packs that the state from `path` names, and add them to those known as `sound`."""
    for markers in _by_pack(_markers_in(state)):
        with _pack_for(path, markers) as pack:
            if pack not in sound:
                _verify(pack)
                sound.add(pack)


def _markers_in(state: Any) -> Markers:
    parts = [p for p in ("models", "training_models") if isinstance(state, dict) and p in state]
    return dict(walk.leaves({part: state[part] for part in parts}, walk.marked(_MARKER)))


def _by_pack(markers: Markers) -> list[Markers]:
    groups: dict[str, Markers] = collections.defaultdict(dict)
    for place, marker in markers.items():
        groups[marker["pack"]][place] = marker
    return list(groups.values())


@contextlib.contextmanager
def _pack_for(path: Location, markers: Markers) -> Iterator[Location]:
    """Give the pack that the markers name. If that is missing or damaged, so is the checkpoint."""
    place, marker = next(iter(markers.items()))
    try:
        yield _locate(path, marker["folder"], marker["pack"])
    except DamagedCheckpointError as error:
        cure = ", or load it into a model with the same frozen weights" if path.is_file() else ""
        raise DamagedCheckpointError(
            f"{path} keeps {place[-1]!r} in a shared file, and {error} Copy the run's "
            f"{marker['folder']} folder along with it{cure}."
        ) from None


def _locate(path: Location, folder: str, pack: str) -> Location:
    """Look in each folder above a checkpoint, which may have been moved within its run."""
    if re.fullmatch(_PACK, pack) and folder.startswith(FOLDER) and "/" not in folder:
        for above in (path, path.resolve()):
            while above != above.parent:
                above = above.parent
                with contextlib.suppress(PermissionError):
                    if (above / folder / pack).exists():
                        return above / folder / pack
    raise DamagedCheckpointError(f"{folder}/{pack} is in none of the folders above it.")


def _read_pack(
    pack: Location, markers: Markers, targets: Targets, mapped: bool
) -> dict[Place, Tensor]:
    """Return each marker's tensor. Equal ones share a digest, but only tied ones an object."""
    if not pack.is_file():
        folder = ShardedFolder(pack)
        shards = {at: folder.state[m[_MARKER]] | {"tie": at} for at, m in markers.items()}
        return folder.load(shards, targets)
    tensors = archive.read(pack, mapped)
    by_tie: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for marker in markers.values():
        tensor, given = tensors[marker[_MARKER]], by_tie[marker[_MARKER]]
        if marker["tie"] not in given:
            given[marker["tie"]] = tensor.clone() if given else tensor
    return {place: by_tie[marker[_MARKER]][marker["tie"]] for place, marker in markers.items()}
